"""A sweep's closing screen: what ran, how fast, and what it found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xorjax.core.formatting import DIVERGED_NOTE, MAX_ROWS, amount, counted, duration, number, sentences, wrapped
from xorjax.metrics.names import SOLVED
from xorjax.report.block_screen import block_sections
from xorjax.report.cells import factor_columns, means_and_spreads, outcome_columns, tasks_text
from xorjax.report.contents import Analysis, task_conclusions
from xorjax.report.data import ReportData
from xorjax.report.document import Column, Section, Sentences, Table, Verbatim
from xorjax.report.findings import statistical_cautions
from xorjax.report.markup import terminal_text
from xorjax.report.outcome import Outcome
from xorjax.report.task_view import task_views
from xorjax.study.describing import read_as, screen_metrics, task_name
from xorjax.study.study import Study

_SHORT_TITLES = {"parameters": "params", "solved": "solved", "95% interval": "95%"}
_MAX_PROOFS = 4


def sweep_screen(outcome: Outcome, data: ReportData, analyses: Sequence[Analysis], manifest: Mapping[str, Any]) -> str:
    study, summary = outcome.study, data.summary
    tasks = tasks_text(list(set(map(task_name, study.cells))))
    title = f"{study.name} on {tasks}: {counted(len(outcome.rows), 'cell')} x {counted(data.seeds, 'seed')}"
    heading = Section(title, [*map(Verbatim, [*file_lines(study), _timing(manifest), _tally(data)])])
    if study.is_of_block:
        body = list(block_sections(outcome))
    else:
        models = [] if summary.overview else [*_proofs(data), *_models(data)]
        body = [Section("", [_cells_table(outcome, data)]), Section("", [Sentences(models)])]

    # The findings of a large study would not fit a screen.
    small_tasks = task_views(data) if len(outcome.rows) <= MAX_ROWS else []
    found = [_of_task(data, task.name, text) for task in small_tasks for text in task_conclusions(task, analyses)]
    signatures = [Verbatim(f"BLEU signature: {signature}") for signature in manifest.get("bleu_signature", ())]
    ending = Section("", [Sentences([*summary.overview, *found, *statistical_cautions(data)]), *signatures])
    return terminal_text([heading, *body, ending])


def file_lines(study: Study) -> list[str]:
    """Says which columns of each file became the inputs and the output."""
    readings = list(dict.fromkeys(filter(None, map(read_as, study.cells))))
    return [line for reading in readings[:MAX_ROWS] for line in wrapped(reading, "", "  ")]


def _timing(manifest: Mapping[str, Any]) -> str:
    parts = [manifest["timings"][purpose] for purpose in ("table", "tuning") if purpose in manifest["timings"]]
    timings = {name: sum(part[name] for part in parts) for name in parts[0]}
    reused = f"{counted(timings['reused_runs'], 'run')} reused from the folder's store"
    if not timings["runs"]:
        return f"Nothing to train: {reused}"
    return (
        f"Trained on {manifest['device']['description']} in {duration(timings['train_seconds'])}, "
        f"{duration(timings['train_seconds'] / timings['runs'])} a run, "
        f"after {duration(timings['compile_seconds'])} of compiling" + (f"; {reused}" if timings["reused_runs"] else "")
    )


def _tally(data: ReportData) -> str:
    verdicts, parts = data.cells["verdict"].value_counts(), []
    if len(verdicts):
        solved, impossible, not_found = (verdicts.get(name, 0) for name in ("solved", "impossible", "not_found"))
        retried = data.cells["witness"].eq("search").sum()
        second_try = f" ({retried:,} only on a second try)" if retried else ""
        parts.append(f"{solved:,} solved{second_try}, {impossible:,} proved impossible, {not_found:,} not found")
    if diverged := int(data.runs.diverged.sum()):
        parts.append(f"{counted(diverged, 'run')} diverged")
    return "; ".join(parts)


def _cells_table(outcome: Outcome, data: ReportData) -> Table:
    """Gives the first rows of the page's table of cells, with fewer columns and shorter titles."""
    cells, notes = data.cells[:MAX_ROWS], data.summary.tasks.values()
    rows, outcomes = list(cells.index), outcome_columns(cells)
    columns = [replace(outcomes[title], title=short) for title, short in _SHORT_TITLES.items() if title in outcomes]
    wanted = [task.metric.partition("_at_")[0] for task in notes]
    wanted += [metric for cell in outcome.study.cells for metric in screen_metrics(cell)]
    for metric in dict.fromkeys(wanted):
        if metric != SOLVED:
            columns.append(Column.numeric(metric, (_spread(metric, *x) for x in means_and_spreads(data, metric, rows))))
    is_retried = cells["witness"].eq("search")
    if any(judged.proof or judged.solver for judged in outcome.rows):
        verdicts = cells["verdict"].fillna("-").str.replace("_", " ")
        columns.append(Column.text("verdict", verdicts.mask(is_retried, "solved*")))
    if "diverged" in outcomes:
        columns.append(outcomes["diverged"])

    goals = " or ".join(dict.fromkeys(cell.goal.text for cell in outcome.study.cells if cell.goal.text))
    caption = sentences(
        f"... and {counted(len(data.cells) - MAX_ROWS, 'more cell')}." if len(data.cells) > MAX_ROWS else "",
        "On test data: mean (sd) over the seeds.",
        DIVERGED_NOTE if "diverged" in outcomes else "",
        f"Solved means {goals}." if goals else "",
        "A * marks a cell that only the second try solved." if is_retried.any() else "",
    )
    return Table("cells", factor_columns(data, rows), columns, caption)


def _spread(metric: str, mean: float, spread: float) -> str:
    if not np.isfinite(mean):
        return number(mean) or "-"
    # These have the user's units, and so any size.
    text = partial(amount, like=mean) if metric in ("rmse", "mae") else "{:.3f}".format
    return text(mean) if np.isnan(spread) else f"{text(mean)} ({text(spread)})"


def _proofs(data: ReportData) -> Iterator[str]:
    """Gives the first few different proofs, each for the first cell that has it."""
    design = data.summary.design
    proofs = list(data.cells[data.cells["verdict"] == "impossible"].groupby("reason", sort=False))
    for reason, cells in proofs[:_MAX_PROOFS]:
        first, others = cells.index[0], len(cells) - 1
        name = ", ".join(filter(None, [design.name(first), f"and {counted(others, 'more cell')}" if others else ""]))
        yield _of_task(data, design.tasks[first], f"Impossible{name and f' ({name})'}: {reason}.")
    if len(proofs) > _MAX_PROOFS:
        yield "The other proofs are in cells.csv."


def _models(data: ReportData) -> Iterator[str]:
    verdicts = data.cells["verdict"].dropna()
    if len(verdicts) and not verdicts.eq("solved").any():
        yield "No cell solved the task."
    for task, notes in list(data.summary.tasks.items())[:MAX_ROWS]:
        yield from (_of_task(data, task, sentence) for sentence in notes.models)


def _of_task(data: ReportData, task: str, sentence: str) -> str:
    return f"{task}: {sentence}" if len(data.summary.tasks) > 1 else sentence
