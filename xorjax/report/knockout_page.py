"""The report's figures and tables of knock-outs."""

import itertools
from collections.abc import Iterator
from functools import partial

import pandas as pd

from xorjax.core.formatting import counted, label_text, number, sentences
from xorjax.report.figures.knockouts import effects_figure, heads_figure
from xorjax.report.knockout_view import KnockoutView, interval_text
from xorjax.report.picture import Picture, wide_and_narrow
from xorjax.report.sheets import MAX_SHEET_ROWS, Column, Sheet, cell_labels, side_by_side

_MAX_SEEDS = 64
_MAX_LINES = 48
_RANKED = "Each seed's heads are ranked within their layer on validation data, where rank 1 is missed most."


def knockout_pictures(view: KnockoutView) -> list[Picture]:
    return [picture for row in view.shown_rows for picture in (_heads(view, row), *_effects(view, row))]


def _subject(view: KnockoutView, row: int, without: str) -> str:
    task, seeds = view.data.summary.design.tasks[row], counted(view.seeds_of(row), "seed")
    where = f"in cell {view.cell_name(row)} on {task}" if view.data.summary.design.name(row) else f"on {task}"
    return f"The change in test {view.metric_of(row)} without {without}, {where}, from {seeds}. {view.method}"


def _heads(view: KnockoutView, row: int) -> Picture:
    parts = view.of_cell(view.parts, row)
    heads = parts[(parts["type"] == "head") & parts["seed"].isin(parts["seed"].unique()[:_MAX_SEEDS])]
    caption = sentences(
        _subject(view, row, "one head"),
        "A dot marks the heads of that seed's small set.",
        "The order of a layer's heads is chance, so a column is not one head. [0] is head 1 of the attention maps.",
        f"Shown are the first {_MAX_SEEDS} seeds." if view.seeds_of(row) > _MAX_SEEDS else "",
    )
    metric = view.metric_of(row)
    drawing = wide_and_narrow(heads_figure, heads, metric, view.data.runs.direction(metric))
    numbers = heads[["seed", "layer", "head", "effect", "in_set"]]
    return Picture(f"knockouts-{row}-heads", f"Cell {view.cell_name(row)}", caption, numbers=numbers, **drawing)


def _effects(view: KnockoutView, row: int) -> Iterator[Picture]:
    """Pictures the effects of whole layers, and then of their heads by rank."""
    effects, runs = view.of_cell(view.effects, row), view.of_cell(view.parts, row).dropna(subset="effect")
    layers, ranked = effects[effects["rank"].isna()], effects[effects["rank"].notna()]
    top_ranks = ranked[ranked["rank"] <= max(1, _MAX_LINES // ranked["layer"].nunique())]
    kinds = [("layers", "a whole layer", "", layers, layers), ("ranks", "one head", _RANKED, top_ranks, ranked)]
    for name, without, note, wanted, everything in kinds:
        shown = wanted[:_MAX_LINES]
        caption = sentences(
            _subject(view, row, without),
            note,
            "Small marks are the seeds, and large ones their mean.",
            "Lines are 95% intervals over the seeds." if shown["low"].notna().any() else "",
            f"Shown are {len(shown)} of {len(everything):,} rows." if len(shown) < len(everything) else "",
        )
        draw = partial(effects_figure, shown, runs, f"change in {view.metric_of(row)}")
        yield Picture(f"knockouts-{row}-{name}", "", caption, draw, numbers=shown)


def knockouts_sheet(view: KnockoutView) -> Sheet:
    effects = view.effects[:MAX_SHEET_ROWS]
    without = ["all of it" if pd.isna(rank) else f"head of rank {rank}" for rank in effects["rank"]]
    columns = [
        _cell_column(view, effects),
        Column("layer", list(effects["layer"]), False),
        Column("without", without, False),
        Column("metric", list(effects["metric"]), False),
        Column("change", [number(effect, "+") for effect in effects["effect"]], True),
        Column("95% interval", list(map(interval_text, effects["low"], effects["high"])), True),
        Column("seeds", list(map(str, effects["seeds"])), True),
    ]
    note = sentences("The mean change on test data without each layer, or one of its heads.", view.method, _RANKED)
    return _sheet(view, "knockouts", columns, note, view.effects, labels=3)


def sets_sheet(view: KnockoutView) -> Sheet:
    sets = view.sets[:MAX_SHEET_ROWS]
    sizes = zip(sets["size"], sets["out_of"], strict=True)
    columns = [
        _cell_column(view, sets),
        Column("seed", list(map(str, sets["seed"])), True),
        Column("heads", ["diverged" if pd.isna(size) else f"{size} of {total}" for size, total in sizes], True),
        Column("metric", list(sets["metric"]), False),
        Column("with all", list(map(number, sets["intact"])), True),
        Column("with the set", list(map(number, sets["score"])), True),
        Column("solved", ["" if pd.isna(solved) else label_text(bool(solved)) for solved in sets["solved"]], False),
        Column("the set", list(map(_by_layer, sets["kept"].fillna(""))), False),
    ]
    note = sentences(
        "For each seed, heads that are enough when all the others are knocked out at once.",
        "They are chosen on validation data, and scored here on test data. No one of them can be dropped.",
        view.method,
    )
    return _sheet(view, "head-sets", columns, note, view.sets, labels=2)


def _by_layer(kept: str) -> str:
    """Shortens the names of some heads, as in "decoder.0.self [0] [2], decoder.1.self [1]"."""
    layers = itertools.groupby((name.split(".heads") for name in kept.split()), lambda pair: pair[0])
    return ", ".join(" ".join([layer, *(head for _, head in pairs)]) for layer, pairs in layers)


def _cell_column(view: KnockoutView, table: pd.DataFrame) -> Column:
    return Column("cell", list(map(view.cell_name, table["cell"])), False)


def _sheet(view: KnockoutView, name: str, columns: list[Column], note: str, table: pd.DataFrame, labels: int) -> Sheet:
    """Makes a sheet of the first rows of `table`, without the columns that are empty."""
    shown = table[:MAX_SHEET_ROWS]
    capped = f"Capped at {len(shown):,} of {len(table):,} rows." if len(shown) < len(table) else ""
    numbers = side_by_side(cell_labels(view.data, list(shown["cell"])), shown)
    return Sheet(name, [column for column in columns if any(column.texts)], sentences(note, capped), labels, numbers)
