"""Arranges a table's runs as cells and seeds, and makes their design."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xorjax.analyses.compare.factors import cell_numbers, find_factors, follows, is_name, with_confounded
from xorjax.analyses.compare.table import RunTable, level_key
from xorjax.core.errors import InputError, suggestion
from xorjax.core.formatting import counted, listed, visible
from xorjax.stats.contrasts import Integers
from xorjax.stats.design import ABSENT, Design
from xorjax.study.spec import CASE, TASK

MAX_COMBINATIONS = 65_536
_USUAL_BASELINES = ("baseline", "control")


@dataclass(frozen=True, eq=False)
class Layout:
    """Which run of the file is where."""

    seed: str
    task: str | None
    factors: list[str]
    """These three are names of columns."""
    labels: pd.DataFrame
    """A row for each cell, with the task, the factors, and the other candidates that have one value in each cell."""
    runs: Integers
    """The index of each run in the table, as (cells, seeds)."""


def arrange(table: RunTable, given: Sequence[str], reserved: Collection[str]) -> Layout:
    """Takes the `given` columns as the factors, or else finds them among those that are not `reserved`."""
    seed = table.seed
    if seed in given:
        raise InputError(f"--factor {seed}: the seed pairs the runs, and cannot be a factor")
    task = table.find(TASK, "task")
    task = None if task in given else task
    candidates = [name for name in table.columns if name not in (seed, task, *given, *reserved)]
    named = [*filter(None, [task]), *given]
    labels = pd.DataFrame({name: table.labels(name) for name in (seed, *named, *candidates)})
    if task and (labels[task] == "").any():
        raise InputError(f"{table.place(labels[task].tolist().index(''))} has no {task}")

    seeds = cell_numbers(labels, [seed])
    factors = list(given) or _found_factors(table, labels, seeds, named, candidates)
    keys = [*filter(None, [task]), *factors]
    runs = _paired_runs(table, labels, seed, keys)
    shared = [name for name in candidates if name not in keys and follows(labels, name, keys)]
    return Layout(seed, task, factors, labels.loc[runs[:, 0], [*keys, *shared]].reset_index(drop=True), runs)


def _found_factors(
    table: RunTable, labels: pd.DataFrame, seeds: Integers, tasks: Sequence[str], candidates: Sequence[str]
) -> list[str]:
    order, seed = list(table.columns), table.seed
    seed_place = order.index(seed)
    likeliest = sorted(candidates, key=lambda name: (order.index(name) > seed_place, table.is_numeric(name)))
    # A case's name stands for all that the case sets.
    case = [CASE] if CASE in candidates else []
    found = case + find_factors(labels, seeds, [*tasks, *case], [name for name in likeliest if name != CASE])

    def looks_like_a_factor(name: str) -> bool:
        is_placed = order.index(name) < seed_place or not (found or table.is_numeric(name))
        return is_placed and 1 < labels[name].nunique() <= (seeds.max() + 1) / 2 and follows(labels, name, [seed])

    # Groups that share no seed would pass for one cell. As a factor, they are refused with the reason.
    found += [name for name in likeliest if name not in found and looks_like_a_factor(name)][:1]

    def names_cells(name: str) -> bool:
        has_baseline = bool(labels[name].str.casefold().isin(_USUAL_BASELINES).any())
        return name == CASE or has_baseline or (is_name(name) and not table.is_numeric(name))

    names = [name for name in found if names_cells(name)]
    return sorted(with_confounded(labels, tasks, found, likeliest, names), key=order.index)


def _paired_runs(table: RunTable, labels: pd.DataFrame, seed: str, keys: Sequence[str]) -> Integers:
    """Gives the run of each cell and seed. A seed that is repeated in a cell, or missing from one, is an error."""
    cells, seeds = cell_numbers(labels, keys), cell_numbers(labels, [seed])
    seed_names = labels[seed].unique()
    taken = f"The cells were told apart by {', '.join(keys) or 'no column'}; --factor names the columns outright"

    def cell_of(run: int) -> str:
        return ", ".join(f"{key} = {labels[key][run] or '(empty)'}" for key in keys) or "the only cell"

    places = cells * len(seed_names) + seeds
    if len(repeats := np.flatnonzero(pd.Series(places).duplicated())):
        run, first = repeats[0], np.argmax(places == places[repeats[0]])
        others = f" In all, {len(repeats):,} rows repeat a seed." if len(repeats) > 1 else ""
        raise InputError(
            f"{table.place(run)}: seed {labels[seed][run]} is repeated for {cell_of(run)}, after line "
            f"{table.lines[first]}.{others} Keep one row for each cell and seed. {taken}"
        )
    if len(short := np.flatnonzero(np.bincount(cells) < len(seed_names))):
        run = int(np.argmax(cells == short[0]))
        missing = np.delete(seed_names, seeds[cells == short[0]]).tolist()
        elsewhere = table.lines[labels[seed].tolist().index(missing[0])]
        others = f" In all, {len(short):,} cells miss a seed." if len(short) > 1 else ""
        raise InputError(
            f"{table.source.name}: {cell_of(run)} (line {table.lines[run]}) is missing "
            f"seed{'s' * (len(missing) > 1)} {listed(missing, 6).replace(';', ',')}. Line {elsewhere} has seed "
            f"{missing[0]} for another cell.{others} Runs are paired by seed, so "
            f"every cell needs the same seeds: add the runs, with nan for any that diverged. {taken}"
        )
    return np.argsort(places).reshape(-1, len(seed_names))


def design_of(layout: Layout, name: str, asked: Sequence[str], usual: Mapping[str, str] | None) -> Design:
    """Makes the design. Its baseline is the one `asked` for, as KEY=VALUE, or else the `usual`, or else a guess."""
    tasks = layout.labels[layout.task].tolist() if layout.task else [name] * len(layout.labels)
    factors = {factor: [label or "default" for label in layout.labels[factor]] for factor in layout.factors}
    _check_size(Design(tasks, factors, {}), name)
    for factor in layout.factors:
        # An empty label is a factor that the cell does not take, unless a cell that takes it would stand in its place.
        lacking = factors | {factor: [label or ABSENT for label in layout.labels[factor]]}
        factors = lacking if lacking != factors and _has_room(Design(tasks, lacking, {})) else factors
    design = Design(tasks, factors, {})
    if not _has_room(design):
        raise InputError(
            f"{name}: {ABSENT} marks a cell that does not take a factor, but another cell differs from such a one "
            "only by taking it. Give that level another name"
        )
    if asked:
        baseline = dict(_baseline_level(factors, text) for text in asked)
        if not _is_in(design, baseline):
            raise InputError(f"--baseline: no cell has {' and '.join(f'{f} = {v}' for f, v in baseline.items())}")
        return Design(tasks, factors, baseline)
    known = {factor: _level(factors.get(factor, ()), level) for factor, level in (usual or {}).items()}
    return Design(tasks, factors, {factor: level for factor, level in known.items() if level} or _guess(design))


def _check_size(design: Design, name: str) -> None:
    if not any(design.levels.values()):
        raise InputError(
            f"{name} has nothing to compare: no column parts the runs of a task into cells. Name one with --factor"
        )
    size = sum(math.prod(map(len, levels.values())) for levels in design.levels.values())
    if size > MAX_COMBINATIONS:
        raise InputError(
            f"{name}: the levels of {', '.join(design.factors)} make {counted(size, 'combination')}, and the limit is "
            f"{MAX_COMBINATIONS:,}. Give each cell a name in one column, and choose that with --factor"
        )


def _has_room(design: Design) -> bool:
    """Whether each cell has its places to itself. One that lacks a factor stands at all its levels."""
    needed = 0
    for row, task in enumerate(design.tasks):
        lacked = [levels for factor, levels in design.levels[task].items() if design.factors[factor][row] == ABSENT]
        needed += math.prod(map(len, lacked))
    return needed == sum(map(len, design.places.values()))


def _level(labels: Collection[str], value: str) -> str | None:
    """The level that a value names: as it is spelt, or else as a number, or else in any case."""
    levels = list(dict.fromkeys(labels))
    exact = (level for level in levels if level == visible(value))
    equal = (level for level in levels if level_key(level) == level_key(visible(value)))
    loose = (level for level in levels if level.casefold() == value.casefold())
    return next(itertools.chain(exact, equal, loose), None)


def _baseline_level(factors: Mapping[str, list[str]], text: str) -> tuple[str, str]:
    """Reads KEY=VALUE, or a value that only one factor has."""
    owners = [(factor, level) for factor, labels in factors.items() if (level := _level(labels, text))]
    if len(owners) == 1:
        return owners[0]
    if not (parts := re.fullmatch(r"(.+?) *= *(.*)", text)):
        raise InputError(f"--baseline {text}: write KEY=VALUE, where KEY is one of {', '.join(factors)}")
    key, value = parts.groups()
    if not (factor := _level(factors, key)):
        raise InputError(f"--baseline: {key!r} is not a factor. {suggestion(key, factors)}")
    if not (level := _level(factors[factor], value)):
        raise InputError(f"--baseline: no cell has {factor} = {value}. {suggestion(value, factors[factor])[:300]}")
    return factor, level


def _is_in(design: Design, baseline: Mapping[str, str]) -> bool:
    """Whether some cell has all these levels."""
    matches = [[label in (level, ABSENT) for label in design.factors[factor]] for factor, level in baseline.items()]
    return bool(np.all(matches, axis=0).any())


def _guess(design: Design) -> dict[str, str]:
    """A level that is called the baseline, or else the first case, or else each factor's reference."""
    for factor, word in itertools.product(design.factors, _USUAL_BASELINES):
        if level := _level(design.factors[factor], word):
            return {factor: level}
    if CASE in design.factors:
        return {CASE: design.factors[CASE][0]}
    references = {
        factor: design.reference(task, factor) for task in reversed(design.rows) for factor in design.levels[task]
    }
    if _is_in(design, references):
        return references
    return {factor: labels[0] for factor, labels in design.factors.items() if labels[0] != ABSENT}
