"""A sweep's closing screen: what ran, how fast, what it found, and where the files are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xorjax.core.formatting import MAX_ROWS, counted, duration, printable, wrapped
from xorjax.report.block_screen import block_lines
from xorjax.report.cells_screen import cell_lines
from xorjax.report.data import ReportData
from xorjax.report.findings import conclusions, statistical_cautions
from xorjax.report.outcome import Outcome
from xorjax.report.task_view import task_views
from xorjax.stats.verdicts import JudgedCell
from xorjax.study import describing
from xorjax.study.study import Study


def sweep_screen(outcome: Outcome, data: ReportData, manifest: Mapping[str, Any]) -> str:
    study, rows = outcome.study, outcome.rows
    tasks = {describing.task_name(judged.cell) for judged in rows}
    subject = next(iter(tasks)) if len(tasks) == 1 else counted(len(tasks), "task")
    lines = [
        f"{study.name} on {subject}: {counted(len(rows), 'cell')} x {counted(len(study.seeds), 'seed')}",
        *file_lines(study),
        _timing_line(manifest),
        *_tally(rows),
        "",
        *(block_lines(outcome) if study.is_of_block else cell_lines(outcome, data)),
        *_conclusion_lines(data),
        *(f"BLEU signature: {signature}" for signature in manifest.get("bleu_signature", ())),
    ]
    return printable("\n".join(lines))


def written_screen(folder: Path, files: Sequence[str], models: Sequence[str]) -> str:
    saved = [f"models/{name}" for name in models] if len(models) <= 6 else [f"{len(models)} models in models/"]
    return printable("\n".join([f"Written to {folder}:", *wrapped(", ".join([*files, *saved]), "  ", "  ")]))


def file_lines(study: Study) -> list[str]:
    """Says which columns of each file became the inputs and the output."""
    sentences = dict.fromkeys(describing.read_as(cell) for cell in study.cells if describing.read_as(cell))
    return [line for sentence in list(sentences)[:MAX_ROWS] for line in wrapped(sentence, "", "  ")]


def _conclusion_lines(data: ReportData) -> list[str]:
    """Gives the findings of a small study. Those of a large one would not fit a screen, and it gets an overview."""
    tasks, sentences = task_views(data), list(data.summary.overview)
    for task in tasks if len(data.summary.design.tasks) <= MAX_ROWS else ():
        sentences += [f"{task.name}: " * (len(tasks) > 1) + sentence for sentence in conclusions(task)]
    lines = [line for sentence in sentences + statistical_cautions(data) for line in wrapped(sentence, "", "  ")]
    return ["", *lines] if lines else []


def _tally(rows: Sequence[JudgedCell]) -> list[str]:
    verdicts = Counter(judged.verdict for judged in rows if judged.is_judged)
    by_search = sum(judged.witness_source == "search" for judged in rows)
    diverged = sum(int(judged.trained.runs["diverged"].sum()) for judged in rows)
    judged = (
        f"{verdicts['solved']:,} solved"
        + (f" ({by_search:,} only on a second try)" if by_search else "")
        + f", {verdicts['impossible']:,} proved impossible, {verdicts['not_found']:,} not found"
    )
    parts = [judged] * bool(verdicts) + [f"{counted(diverged, 'run')} diverged"] * bool(diverged)
    return ["; ".join(parts)] if parts else []


def _timing_line(manifest: Mapping[str, Any]) -> str:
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
