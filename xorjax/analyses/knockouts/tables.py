"""Knocks out the parts of every run of some cells, and tabulates what is left of their scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xorjax.analyses.knockouts.group import Group, Member, Static
from xorjax.analyses.knockouts.metrics import Figures, Judging
from xorjax.analyses.knockouts.parts import Part
from xorjax.analyses.knockouts.program import Program
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted
from xorjax.core.progress import Progress
from xorjax.engine.devices import Hardware
from xorjax.stats.head_sets import Flags, Verdicts, small_sets
from xorjax.trained.transformer import TransformerModel

MAX_HEADS = 1024
MAX_ROWS = 1_000_000

Row = dict[str, Any]


class _Cell(NamedTuple):
    row: int
    model: Callable[[int], TransformerModel]
    """Gives a seed's model."""
    judging: Judging
    member: Member


class _Scores(NamedTuple):
    """One run's figures. Their trials are the whole model, each part knocked out, and the set of heads."""

    validation: Figures
    test: Figures
    in_set: Flags
    """For each part."""


def knock_out(
    models: Mapping[int, Callable[[int], TransformerModel]],
    seeds: Sequence[int],
    method: str,
    metric: str | None,
    hardware: Hardware,
    progress: Progress,
) -> tuple[list[Row], list[Row], dict[int, str]]:
    """Gives the rows of `knockouts.csv` and of `head_sets.csv`, and by row why any cell was left out.

    `models` has for each row of `cells.csv` a function that gives a seed's model.
    """
    groups, left_out = _grouped(models, seeds, metric)
    parts, sets = [], []
    for number, cells in enumerate(groups, 1):
        group, count = Group([cell.member for cell in cells], hardware.platform), len(cells) * len(seeds)
        title = f"Knocking out {counted(len(group.parts), 'part')} in {counted(count, 'run')}"
        with progress.stage(f"{title} (group {number} of {len(groups)})") as advance:
            for done, (cell, model, scores) in enumerate(_scored_runs(group, cells, seeds, method, hardware), 1):
                part_rows, set_row = _rows(group.parts, cell, model, scores)
                parts += part_rows
                sets.append(set_row)
                advance(done / count)
    return parts, sets, left_out


def _grouped(
    models: Mapping[int, Callable[[int], TransformerModel]], seeds: Sequence[int], metric: str | None
) -> tuple[list[list[_Cell]], dict[int, str]]:
    """Gathers the cells that can share compiled code, and says why any cannot be done."""
    groups: dict[Static, list[_Cell]] = defaultdict(list)
    left_out, rows = {}, 0
    for row, model in models.items():
        try:
            cell = _checked_cell(row, model, seeds[0], metric)
        except InputError as error:
            left_out[row] = str(error)
            continue
        groups[cell.member.static].append(cell)
        rows += len(seeds) * len(cell.member.parts)
        if rows > MAX_ROWS:
            raise InputError(f"these cells have more than {MAX_ROWS:,} parts in all their runs. Choose fewer cells")
    return list(groups.values()), left_out


def _checked_cell(row: int, model: Callable[[int], TransformerModel], seed: int, metric: str | None) -> _Cell:
    """Finds a cell's data and code, and refuses one that cannot be done."""
    judging = Judging(model(seed), metric)
    member = Member.of(judging)
    heads = sum(part.head is not None for part in member.parts)
    if not heads:
        raise InputError("it has no layers")
    if heads > MAX_HEADS:
        raise InputError(f"it has {heads:,} heads, and knock-outs take at most {MAX_HEADS:,}")
    return _Cell(row, model, judging, member)


def _scored_runs(
    group: Group, cells: Sequence[_Cell], seeds: Sequence[int], method: str, hardware: Hardware
) -> Iterator[tuple[_Cell, TransformerModel, _Scores]]:
    """Scores a group's runs, a chunk at a time. A run's weights are read only for its chunk."""
    runs = [(cell, seed) for cell in cells for seed in seeds]
    example = group.run(cells[0].member, cells[0].judging.model.params)
    program = Program(group, example, len(runs), method == "mean", hardware)
    for start in range(0, len(runs), program.runs_at_once):
        own_cells, own_seeds = zip(*runs[start : start + program.runs_at_once], strict=True)
        models = [cell.model(seed) for cell, seed in zip(own_cells, own_seeds, strict=True)]
        yield from zip(own_cells, models, _scored_chunk(group, program, own_cells, models), strict=True)


def _scored_chunk(
    group: Group, program: Program, cells: Sequence[_Cell], models: Sequence[TransformerModel]
) -> list[_Scores]:
    chunk = program.chunk([group.run(cell.member, model.params) for cell, model in zip(cells, models, strict=True)])
    runs, count = len(cells), len(group.parts)
    is_head = np.array([part.head is not None for part in group.parts])
    judgings = list(enumerate(cell.judging for cell in cells))

    def all_but(kept: Flags) -> Flags:
        """Gives the trials that knock out every head but the kept ones."""
        is_out = np.zeros((*kept.shape[:-1], count), bool)
        is_out[..., is_head] = ~kept
        return is_out

    def judged(found: Figures) -> Verdicts:
        is_enough = [judging.is_enough(_of_run(found, run), _of_run(validation, run)) for run, judging in judgings]
        return np.array(is_enough), found[cells[0].judging.loss]

    # The first trial knocks out nothing.
    each_alone = np.broadcast_to(np.eye(count + 1, count, -1, bool), (runs, count + 1, count))
    validation = program.scores("validation", chunk, each_alone)
    of_heads = judged({name: values[:, 1:][:, is_head] for name, values in validation.items()})
    kept = small_sets(lambda kept: judged(program.scores("validation", chunk, all_but(kept))), of_heads)
    test = program.scores("test", chunk, np.concatenate([each_alone, all_but(kept[:, None])], 1))
    return [_Scores(_of_run(validation, run), _of_run(test, run), is_head & ~all_but(kept[run])) for run in range(runs)]


def _of_run(figures: Figures, run: int) -> Figures:
    return {name: values[run] for name, values in figures.items()}


def _rows(parts: Sequence[Part], cell: _Cell, model: TransformerModel, scores: _Scores) -> tuple[list[Row], Row]:
    """Gives a run's row for each part that it has, and that of its set. If it diverged, they have no figures."""
    judging, has_diverged = cell.judging, math.isnan(model.metrics["loss"])
    run = {"cell": cell.row, "seed": model.seed, "status": "diverged" if has_diverged else "ok"}
    metrics = {"metric": judging.metric, "validation_metric": judging.on_validation(judging.metric)}
    figures = [{}] * len(parts) if has_diverged else _part_figures(parts, judging, scores)
    own_parts = set(cell.member.parts)
    part_rows = [
        run | metrics | {"part": part.name, "type": part.kind, "layer": part.layer, "head": part.head} | own
        for part, own in zip(parts, figures, strict=True)
        if part in own_parts
    ]
    set_row = run | {"metric": judging.goal, "out_of": sum(part.head is not None for part in parts)}
    return part_rows, set_row | ({} if has_diverged else _set_figures(parts, judging, scores))


def _part_figures(parts: Sequence[Part], judging: Judging, scores: _Scores) -> list[Row]:
    intact, *without, _ = judging.test_scores(judging.metric, scores.test).tolist()
    validated = scores.validation[judging.on_validation(judging.metric)]
    ranks = _ranks(parts, judging.sign(judging.metric) * validated[1:], scores.validation[judging.loss][1:])
    return [
        {
            "intact": intact,
            "score": without[index],
            "effect": without[index] - intact,
            "validation_effect": float(validated[index + 1]) - float(validated[0]),
            "rank": ranks[index],
            "in_set": None if part.head is None else bool(scores.in_set[index]),
        }
        for index, part in enumerate(parts)
    ]


def _ranks(parts: Sequence[Part], merits: NDArray[Any], losses: NDArray[Any]) -> list[int | None]:
    """Numbers each attention's heads from 1, starting with the one without which the model does worst."""
    ranks: list[int | None] = [None] * len(parts)
    seen: Counter[str] = Counter()
    # A model that gives NaN is the worst.
    for index in np.lexsort((np.nan_to_num(-losses, nan=-np.inf), np.nan_to_num(merits, nan=-np.inf))):
        if parts[index].head is not None:
            seen[parts[index].layer] += 1
            ranks[index] = seen[parts[index].layer]
    return ranks


def _set_figures(parts: Sequence[Part], judging: Judging, scores: _Scores) -> Row:
    first_and_last = {name: values[[0, -1]] for name, values in scores.test.items()}
    intact, score = judging.test_scores(judging.goal, first_and_last).tolist()
    kept = [part.name for part, is_in in zip(parts, scores.in_set, strict=True) if is_in]
    figures = {"size": len(kept), "kept": " ".join(kept), "intact": intact, "score": score}
    return figures | {"intact_solved": judging.solves(intact), "solved": judging.solves(score)}
