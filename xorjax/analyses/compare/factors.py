"""Finds which columns of a table of runs are its factors, from how they go with the seeds.

Every cell has each seed once. So a factor parts the runs of one seed, and leaves no cell short of a seed.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from xorjax.metrics.names import plain_name
from xorjax.stats.contrasts import Integers

_NAMES = re.compile(r"(\w+_)?(case|name|variant|config|configuration|experiment|group|id|run|trial)")
_COSTS = re.compile(
    r"(\w+_)?(param(eter)?s|param_count|[kmgt]?flops|(memory|runtime|latency|throughput)(_[a-z]+)?)|(model_)?size"
)


def cell_numbers(labels: pd.DataFrame, columns: Sequence[str]) -> Integers:
    """Numbers the combinations of these columns' values, in the order of the file, and gives each run's."""
    if not columns:
        return np.zeros(len(labels), np.int64)
    return np.asarray(labels.groupby(list(columns), sort=False).ngroup(), np.int64)


def find_factors(labels: pd.DataFrame, seeds: Integers, given: Sequence[str], candidates: Sequence[str]) -> list[str]:
    """Chooses the candidates that make cells with each seed once, or as nearly so as they can.

    Args:
        labels: A row for each run.
        seeds: Each run's seed, numbered from 0.
        given: Columns that part the cells in any case.
        candidates: The likeliest first. Of two that say the same, the first is kept.
    """
    unlikeliness = {name: (_faults(labels, [name], seeds)[0], _unevenness(labels[name], seeds)) for name in candidates}
    chosen = list(given)
    for name in sorted(candidates, key=unlikeliness.__getitem__):
        before, after = (_cost(labels, columns, seeds) for columns in (chosen, [*chosen, name]))
        if after < before or (after == before and _count(labels, [*chosen, name]) == _count(labels, chosen)):
            chosen.append(name)
    # In a file with faults, a column of notes may have been tried before a factor.
    cost = _cost(labels, chosen, seeds)
    found = [name for name in candidates if name in chosen and _cost(labels, _without(chosen, name), seeds) >= cost]
    while spare := [name for name in found if _is_spare(labels, name, given, _without(found, name))]:
        # The fewest combinations make the fullest design, as a and b do where a third column names each pair.
        found = min((_without(found, name) for name in reversed(spare)), key=lambda rest: _combinations(labels, rest))
    return found


def with_confounded(
    labels: pd.DataFrame, tasks: Sequence[str], found: Sequence[str], candidates: Sequence[str], names: Sequence[str]
) -> list[str]:
    """Adds the settings that change only when the factors do. Left out, their effects would pass for the factors'.

    Args:
        labels: A row for each run.
        tasks: The column of the task, if there is one.
        found: The fewest columns that tell the cells apart.
        candidates: The likeliest first.
        names: Those of `found` that name a whole configuration, and so stand for all that follows from them.
    """
    settings = [name for name in candidates if follows(labels, name, [*tasks, *found])]
    factors = [*names, *(name for name in settings if not follows(labels, name, [*tasks, *names]))]
    cells = _count(labels, found)
    # Names and costs go first, so that they do not hide a full grid.
    for name in sorted(factors, key=lambda name: is_name(name) or is_cost(name))[::-1]:
        others = _without(factors, name)
        is_full_grid = len(others) > 1 and _combinations(labels, others) == cells
        is_label = _count(labels, [name]) >= cells and (is_name(name) or is_full_grid)
        if name not in names and (is_label or is_cost(name)) and follows(labels, name, [*tasks, *others]):
            factors = others
    return factors


def is_name(column: str) -> bool:
    return bool(_NAMES.fullmatch(plain_name(column)))


def is_cost(column: str) -> bool:
    return bool(_COSTS.fullmatch(plain_name(column)))


def follows(labels: pd.DataFrame, name: str, columns: Sequence[str]) -> bool:
    """Whether a column has one value for each combination of these."""
    return _count(labels, [*columns, name]) == _count(labels, columns)


def _is_spare(labels: pd.DataFrame, name: str, given: Sequence[str], others: Sequence[str]) -> bool:
    """Whether a column says nothing that the others do not.

    One that decides where another is empty is not spare: it is a part, and the other is an option of that part.
    """
    is_empty = labels[list(others)] == ""
    is_decided = (is_empty.groupby(labels[name]).nunique() == 1).all() & is_empty.any() & ~is_empty.all()
    return follows(labels, name, [*given, *others]) and not is_decided.any()


def _without(names: Sequence[str], name: str) -> list[str]:
    return [other for other in names if other != name]


def _count(labels: pd.DataFrame, columns: Sequence[str]) -> int:
    return int(cell_numbers(labels, columns).max()) + 1


def _combinations(labels: pd.DataFrame, columns: Sequence[str]) -> int:
    return math.prod(labels[name].nunique() for name in columns)


def _unevenness(column: "pd.Series[str]", seeds: Integers) -> float:
    """How far a column's values are from being equally common with every seed. A factor of a whole table gives 0."""
    counts = pd.DataFrame({"value": column, "seed": seeds}).value_counts().groupby(level="value")
    return float(counts.max().sum() * (seeds.max() + 1) - len(seeds))


def _faults(labels: pd.DataFrame, columns: Sequence[str], seeds: Integers) -> tuple[int, int]:
    """Counts the runs that would be missing, and those that would be repeated, if these columns made the cells."""
    cells, count = cell_numbers(labels, columns), int(seeds.max()) + 1
    present = len(np.unique(cells * count + seeds))
    return (int(cells.max()) + 1) * count - present, len(seeds) - present


def _cost(labels: pd.DataFrame, columns: Sequence[str], seeds: Integers) -> float:
    """A repeat weighs as much as half a cell of missing runs. So one rerun makes no cell, but two runs may."""
    missing, repeated = _faults(labels, columns, seeds)
    return missing + repeated * max((int(seeds.max()) + 1) / 2, 1)
