"""The report's tables, as text that the page, Markdown and LaTeX each escape in their own way."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import DIVERGED_NOTE, counted, number, rate_interval, sentences
from xorjax.metrics.names import SOLVED, SOLVED_STEP
from xorjax.report.data import ReportData
from xorjax.report.solving_findings import NOT_REACHED
from xorjax.report.task_view import change_text, effect_names, largest, level_text
from xorjax.stats.effects import NEVER_SOLVED
from xorjax.stats.paired import MIN_SEEDS

MAX_SHEET_ROWS = 1000
FACTORS = (
    "A main effect is averaged over the other factors. "
    "An interaction (\N{MULTIPLICATION SIGN}) is how much one effect changes with the other."
)
REFERENCES = "Each is measured from a baseline: the level after vs, or a switch's other state."
_NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")


@dataclass(frozen=True)
class Column:
    title: str
    texts: list[str]
    is_numeric: bool
    """Whether it is aligned right, and sorted by the number that each text starts with."""
    is_printed: bool = True
    """False for what only the page has room for."""

    @property
    def is_aside(self) -> bool:
        """Whether it is text at the far end of the page's table, which a filter's plain words do not search."""
        return not (self.is_printed or self.is_numeric)


@dataclass(frozen=True, eq=False)
class Sheet:
    name: str
    columns: list[Column]
    note: str
    """The caption, on the page and in the exports."""
    labels: int = 1
    """How many of the first columns name a row. They stay in view while the others scroll."""
    numbers: pd.DataFrame | None = None
    """The rows for its CSV file, with their numbers in full. Without it, the file holds what the table shows."""

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.texts for column in self.columns), strict=True))

    @property
    def styles(self) -> list[str]:
        """Each column's classes on the page."""
        styles = []
        for place, column in enumerate(self.columns):
            is_label = place < self.labels
            is_long = not is_label and max(map(len, column.texts), default=0) > 36
            styles.append(" ".join(["label"] * is_label + ["n"] * column.is_numeric + ["long"] * is_long))
        return styles

    @property
    def frame(self) -> pd.DataFrame:
        return _as_frame(self.columns) if self.numbers is None else self.numbers


def _as_frame(columns: Sequence[Column]) -> pd.DataFrame:
    """Gives the columns' texts, but as numbers where a column holds nothing else."""

    def values(column: Column) -> Any:
        # A name such as 007 would lose its zeros.
        are_numbers = all(_NUMBER.fullmatch(text) and not re.match(r"0\d", text) for text in column.texts if text)
        if not (column.is_numeric and are_numbers):
            return column.texts
        numbers = pd.to_numeric([text.replace(",", "") for text in column.texts])
        # The versions 1.1 and 1.10 would become one.
        return numbers if len(np.unique(numbers)) == len(set(column.texts)) else column.texts

    return side_by_side(*(pd.DataFrame({column.title: values(column)}) for column in columns))


def side_by_side(*tables: pd.DataFrame) -> pd.DataFrame:
    """Joins tables of one length. A column whose name is taken, as by a user's factor, gets an underscore after it."""
    columns: dict[str, Any] = {}
    for table in tables:
        for title, values in table.reset_index(drop=True).items():
            name = str(title)
            while name in columns:
                name += "_"
            columns[name] = values
    return pd.DataFrame(columns)


def cell_labels(data: ReportData, rows: Sequence[int]) -> pd.DataFrame:
    """Gives the task and the levels of these cells, as the first columns of a CSV file."""
    design = data.summary.design
    labels = [("task", design.tasks), *design.factors.items(), *data.summary.tuned.items()]
    return _as_frame([_text_column(title, (texts[row] for row in rows)) for title, texts in labels])


def cells_sheet(data: ReportData, metrics: Sequence[str]) -> Sheet:
    """Tabulates the cells. Markdown and LaTeX get only these `metrics`, and the page all of them."""
    summary, cells = data.summary, data.cells
    design = summary.design
    is_plain = cells["saved_as"].isna() & cells["on_front"].ne(True)
    rows = np.sort(np.argsort(is_plain, kind="stable")[:MAX_SHEET_ROWS]).tolist()
    cells = cells.loc[rows]
    labels = ({"task": design.tasks} if len(design.rows) > 1 else {}) | design.factors
    varied = [
        _text_column(title, (texts[row] for row in rows)) for title, texts in labels.items() if len(set(texts)) > 1
    ]
    columns = varied + [_text_column(title, (texts[row] for row in rows)) for title, texts in summary.tuned.items()]
    outcomes, fields = _outcome_columns(cells, data.seeds)
    columns += outcomes
    numbers = [cell_labels(data, rows), cells[fields]]
    for metric in dict.fromkeys([*metrics, *data.runs.values]):
        if metric != SOLVED and not (metric == SOLVED_STEP and data.runs.last_steps):
            means, spreads = np.transpose([_mean_and_spread(values) for values in data.shown(metric)[rows]])
            columns.append(Column(metric, list(map(_mean_text, means, spreads)), True, metric in metrics))
            numbers.append(pd.DataFrame({f"{metric}_mean": means, f"{metric}_sd": spreads}))
    asides = {"saved_as": cells["saved_as"].notna().any()}
    asides["reason"] = cells["verdict"].eq("impossible").any() or cells["witness"].eq("search").any()
    for field in (field for field, is_shown in asides.items() if is_shown):
        columns.append(Column(field.replace("_", " "), list(cells[field].fillna("")), False, False))
        numbers.append(cells[[field]])
    note = [
        f"Each cell's results on {_tasks_text(design.rows)}, from {counted(data.seeds, 'seed')}.",
        "Metrics are the mean (and standard deviation) over the seeds." if data.seeds > 1 else "",
        "The 95% interval is of the share of seeds that solve, by Clopper and Pearson." * ("success_low" in fields),
        DIVERGED_NOTE if cells["diverged_seeds"].any() else "",
    ]
    caption = sentences(*note) + _capped(len(rows), len(design.tasks), "cells")
    return Sheet("cells", columns, caption, len(varied), side_by_side(*numbers))


def _outcome_columns(cells: pd.DataFrame, seeds: int) -> tuple[list[Column], list[str]]:
    """Gives the columns for the sizes, verdicts and failures that are known, and the fields that they show."""
    columns, fields = [], []
    if cells["num_params"].notna().any():
        columns.append(Column("parameters", ["" if pd.isna(n) else f"{int(n):,}" for n in cells["num_params"]], True))
        fields.append("num_params")
    judged = cells["verdict"].notna()
    if judged.any():
        counts = (cells["solved_seeds"].astype(str) + f"/{seeds}").where(judged, "")
        columns.append(_text_column("verdict", cells["verdict"].fillna("").str.replace("_", " ")))
        columns.append(Column("solved", list(counts), True))
        fields += ["verdict", "seeds", "solved_seeds"]
    if judged.any() and seeds >= MIN_SEEDS:
        ends = zip(cells["success_low"], cells["success_high"], judged, strict=True)
        intervals = [rate_interval(low, high) if is_judged else "" for low, high, is_judged in ends]
        columns.append(Column("95% interval", intervals, True))
        fields += ["success_low", "success_high"]
    if cells["diverged_seeds"].any():
        columns.append(_text_column("diverged", map(str, cells["diverged_seeds"])))
        fields.append("diverged_seeds")
    return columns, fields


def effects_sheet(name: str, effects: pd.DataFrame) -> Sheet:
    shown = _at_most(effects)
    labels = [*_scope(shown), _text_column("effect of", effect_names(shown))]
    subject = (
        f"The effect of each factor on {_subject(shown)}. {FACTORS if shown['kind'].eq('interaction').any() else ''}"
    )
    note = f"{subject.strip()} {REFERENCES} {_test_note(shown)}{_capped(len(shown), len(effects), 'effects')}"
    return Sheet(name, labels + _test_columns(shown, "size"), note, len(labels), shown)


def comparisons_sheet(name: str, comparisons: pd.DataFrame) -> Sheet:
    shown = _at_most(comparisons)
    labels = [*_scope(shown), _text_column("variant", shown["variant"])]
    columns = [_text_column("baseline", shown["baseline"])] if shown["baseline"].nunique() > 1 else []
    means, bases = (list(map(level_text, shown["metric"], shown[column])) for column in ("mean", "baseline_mean"))
    columns += [Column("mean", means, True)] + [Column("baseline mean", bases, True)] * (len(set(bases)) > 1)
    at = f", with a mean of {bases[0]}" if len(set(bases)) == 1 and bases[0] else ""
    is_shared = shown["baseline"].nunique() == 1
    baseline = f"The baseline is {shown['baseline'].iloc[0]}{at}." if is_shared else "Each row names its baseline."
    note = f"Each variant minus the baseline in {_subject(shown)}. {baseline} {_test_note(shown)}"
    note += _capped(len(shown), len(comparisons), "comparisons")
    return Sheet(name, labels + columns + _test_columns(shown, "difference"), note, len(labels), shown)


def _text_column(title: str, texts: Iterable[Any]) -> Column:
    given = list(texts)
    return Column(title, given, all(map(_NUMBER.fullmatch, given)))


def _mean_and_spread(values: Any) -> tuple[float, float]:
    known = values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):
        return known.mean() if len(known) else np.nan, known.std(ddof=1) if len(known) > 1 else np.nan


def _mean_text(mean: float, spread: float) -> str:
    if np.isnan(spread):
        return number(mean)
    # A spread far below the mean's last digit is rounding noise.
    return f"{number(mean)} ({number(round(spread, 3) if abs(mean) >= 1e-3 else spread)})"


def _at_most(contrasts: pd.DataFrame) -> pd.DataFrame:
    return largest(contrasts, MAX_SHEET_ROWS).sort_index()


def _scope(contrasts: pd.DataFrame) -> list[Column]:
    return [_text_column(column, contrasts[column]) for column in ("task", "metric") if contrasts[column].nunique() > 1]


def _test_columns(tests: pd.DataFrame, title: str) -> list[Column]:
    size, low, high = (list(map(change_text, tests["metric"], tests[column])) for column in ("effect", "low", "high"))
    p_values = ["" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}" for p in tests["p_adjusted"]]
    columns = [
        Column(title, size, True),
        Column("95% interval", [a and f"{a} to {b}" for a, b in zip(low, high, strict=True)], True),
        Column("p (Holm)", p_values, True),
        _text_column("conclusion", tests["conclusion"].replace(NEVER_SOLVED, NOT_REACHED).str.replace("_", " ")),
        Column("seeds needed", ["" if pd.isna(seeds) else f"{seeds:,}" for seeds in tests["seeds_needed"]], True),
        Column("diverged runs", [str(runs or "") for runs in tests["diverged_runs"]], True),
    ]
    return [column for column in columns if any(column.texts)]


def _tasks_text(tasks: Collection[str]) -> str:
    return next(iter(tasks)) if len(tasks) == 1 else counted(len(tasks), "task")


def _subject(tests: pd.DataFrame) -> str:
    """Names the metric, the task and the seeds of these tests."""
    metrics = ["success rate" if metric == SOLVED else metric for metric in tests["metric"].unique()]
    metric = metrics[0] if len(metrics) == 1 else "the metric of its row"
    seeds = f", from {counted(tests['seeds'].max(), 'seed')}" if tests["seeds"].any() else ""
    return f"{metric}, on {_tasks_text(tests['task'].unique().tolist())}{seeds}"


def _test_note(tests: pd.DataFrame) -> str:
    parts = [
        "Success rates differ by percentage points." if tests["metric"].eq(SOLVED).any() else "",
        "Differences are paired by seed.",
        f"{DIVERGED_NOTE} A difference of those leaves out its seed." if tests["diverged_runs"].any() else "",
        "The 95% intervals cover the seeds, and are not corrected for their number."
        if tests["low"].notna().any()
        else "",
        "Holm's method corrects p within each task and metric." if tests["p_adjusted"].notna().any() else "",
    ]
    return sentences(*parts)


def _capped(shown: int, total: int, table: str) -> str:
    return f" Capped at {shown:,} of {total:,} rows; {table}.csv has them all." if shown < total else ""
