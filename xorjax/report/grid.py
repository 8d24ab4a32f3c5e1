"""Lays a task's cells out as the ablation grid, which the page and a figure both show."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from xorjax.core.formatting import counted
from xorjax.metrics.names import SOLVED
from xorjax.report.task_view import TaskView, level_text
from xorjax.study.spec import CASE

MAX_COLUMNS = 32
MAX_GRID_ROWS = 64
SOLVED_MARK, IMPOSSIBLE_MARK, NOT_FOUND_MARK = "\N{CHECK MARK}", "\N{MULTIPLICATION SIGN}", "?"
ON, OFF = "\N{BLACK CIRCLE}", "\N{WHITE CIRCLE}"
FILLS = {"impossible": "#e9e9ec", "not_found": "#fde3b0"}
_LIGHT, _DARK = (207, 227, 245), (17, 76, 140)


@dataclass(frozen=True)
class Tile:
    text: str
    fill: str
    ink: str
    title: str
    is_saved: bool


@dataclass(frozen=True)
class Grid:
    row_factors: list[str]
    rows: list[tuple[str, ...]]
    headers: dict[str, list[str]]
    """By factor, its level in each column."""
    tiles: list[list[Tile]]
    key: list[tuple[Tile, str]]
    note: str


def ablation_grid(task: TaskView) -> Grid:
    levels = task.design.levels[task.name]
    across = _column_factors(levels)
    down = [factor for factor in levels if factor not in across]
    columns = list(itertools.product(*(levels[factor] for factor in across)))
    rows = list(itertools.islice(itertools.product(*(levels[factor] for factor in down)), MAX_GRID_ROWS))
    order = [list(levels).index(factor) for factor in down + across]
    place = {tuple(key[i] for i in order): row for key, row in task.design.places[task.name].items()}
    means = task.cells["mean"].replace([math.inf, -math.inf], math.nan)
    span = (0.0, 1.0) if task.metric == SOLVED else (means.min(), means.max())
    span = span[::-1] if task.direction < 0 else span
    # Shades would rank figures that cannot be compared.
    span = span if task.has_one_unit() else (0.0, 0.0)

    def tile(row: int | None) -> Tile:
        return Tile("", "#ffffff", "#000000", "", False) if row is None else _tile(task, row, task.cells.loc[row], span)

    shown = len({place.get(row + column) for row in rows for column in columns} - {None})
    return Grid(
        row_factors=down,
        rows=[tuple(map(_symbol, row)) for row in rows],
        headers={factor: [_symbol(column[i]) for column in columns] for i, factor in enumerate(across)},
        tiles=[[tile(place.get(row + column)) for column in columns] for row in rows],
        key=_key(task),
        note=f"Capped: the first {shown:,} of {len(task.rows):,} cells." if shown < len(task.rows) else "",
    )


def _is_switch(levels: list[str]) -> bool:
    return set(levels) == {"true", "false"}


def _symbol(level: str) -> str:
    return {"true": ON, "false": OFF}.get(level, level)


def _column_factors(levels: dict[str, list[str]]) -> list[str]:
    """Chooses the grid's columns: as many switches as fit, or else one factor. One factor is left for the rows."""
    switches = [factor for factor in list(levels) if _is_switch(levels[factor])]
    if switches and len(levels) > 1:
        return switches[-min(len(levels) - 1, int(math.log2(MAX_COLUMNS))) :]
    narrow = [factor for factor in levels if factor != CASE and len(levels[factor]) <= MAX_COLUMNS]
    return narrow[-1:] if len(levels) > 1 else []


def _tile(task: TaskView, row: int, cell: Any, span: tuple[float, float]) -> Tile:
    verdict, mean = cell["verdict"], cell["mean"]
    if task.metric != SOLVED:
        mark = {"solved": SOLVED_MARK, "impossible": IMPOSSIBLE_MARK, "not_found": NOT_FOUND_MARK}.get(verdict, "")
        text = f"{mark} {level_text(task.metric, mean) or 'n/a'}".strip()
    elif verdict == "solved":
        text = _percentage(mean) if mean else "0*"
    else:
        text = IMPOSSIBLE_MARK if verdict == "impossible" else NOT_FOUND_MARK
    share = (mean - span[0]) / (span[1] - span[0]) if span[1] != span[0] and math.isfinite(mean) else 0.0
    fill, ink = (FILLS[verdict], "#55555c") if verdict in FILLS else _blue(share)
    facts = [
        "" if pd.isna(cell["num_params"]) else counted(int(cell["num_params"]), "parameter"),
        f"mean {task.metric} {level_text(task.metric, mean)}" if task.metric != SOLVED and pd.notna(mean) else "",
        cell["reason"] if isinstance(cell["reason"], str) else "",
    ]
    title = f"{task.cell_name(row)}: {'; '.join(filter(None, facts)) or 'no result'}"
    if cell["diverged_seeds"]:
        text, title = f"{text}!", f"{title}; {cell['diverged_seeds']:,} diverged"
    return Tile(text, fill, ink, title, isinstance(cell["saved_as"], str))


def _percentage(rate: float) -> str:
    """Rounds a success rate, but neither a rare success to 0 nor a rare failure to 100."""
    if rate < 0.01:
        return "<1"
    return "100" if rate == 1 else str(min(round(100 * rate), 99))


def _blue(share: float) -> tuple[str, str]:
    # The ramp skips the middle, where neither black nor white text would be easy to read.
    depth = 0.8 * share + 0.2 * (share > 0.6)
    fill = "#" + "".join(f"{round(a + depth * (b - a)):02x}" for a, b in zip(_LIGHT, _DARK, strict=True))
    return fill, "#ffffff" if share > 0.6 else "#10161d"


def _key(task: TaskView) -> list[tuple[Tile, str]]:
    cells, is_rate = task.cells, task.metric == SOLVED
    verdicts = set(cells["verdict"].dropna())
    blue, plain = _blue(0.9), ("#ffffff", "#10161d")
    shading = f"stronger colour is {'better' if task.direction else 'higher'}"
    entries = [
        ("solved" in verdicts and is_rate, "%", blue, "solved, by this percentage of seeds"),
        ("solved" in verdicts and not is_rate, SOLVED_MARK, blue, "solved"),
        (not task.notes.goal and task.has_one_unit(), "", blue, shading),
        (is_rate and (cells["witness"] == "search").any(), "0*", _blue(0), "solved on a second try"),
        ("impossible" in verdicts, IMPOSSIBLE_MARK, (FILLS["impossible"], "#55555c"), "proved impossible"),
        ("not_found" in verdicts, NOT_FOUND_MARK, (FILLS["not_found"], "#55555c"), "no solution found"),
        (cells["diverged_seeds"].any(), "!", plain, "some runs diverged"),
    ]
    key = [(Tile(text, *colours, "", False), meaning) for is_used, text, colours, meaning in entries if is_used]
    saved = "smallest or best model" if task.data.cells["best"].any() else "a minimal model"
    return key + ([(Tile("", *plain, "", True), saved)] if cells["saved_as"].notna().any() else [])
