"""The frame of a sweep's closing screen: what ran, how fast, and where the files are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xorjax.analysis.verdicts import Finding
from xorjax.report.evidence import Evidence
from xorjax.report.findings import cautions, conclusions
from xorjax.report.task_view import task_views
from xorjax.report.words import MAX_ROWS, counted, duration, printable, wrapped
from xorjax.study.study import Study


def sweep_screen(
    study: Study,
    findings: Mapping[str, Finding],
    body: Sequence[str],
    manifest: Mapping[str, Any],
    out: Path | None,
    written: Sequence[str],
) -> str:
    rows = [findings[variant.cell.id] for variant in study.variants]
    tasks = {finding.cell.task_name for finding in rows}
    subject = next(iter(tasks)) if len(tasks) == 1 else counted(len(tasks), "task")
    lines = [
        f"{study.name} on {subject}: {counted(len(rows), 'cell')} x {counted(len(study.seeds), 'seed')}",
        *file_lines(study),
        _timing_line(manifest),
        *_tally(rows),
        "",
        *body,
        *(f"BLEU signature: {signature}" for signature in manifest.get("bleu_signature", ())),
    ]
    if out is not None:
        names = manifest["models"]
        models = ", ".join(f"models/{name}" for name in names) if len(names) <= 6 else f"{len(names)} models in models/"
        lines += ["", f"Written to {out}:", *wrapped(", ".join([*written, models]).strip(", "), "  ", "  ")]
    return printable("\n".join(lines))


def file_lines(study: Study) -> list[str]:
    """Which columns of each file became the inputs and the output."""
    sentences = dict.fromkeys(cell.read_as for cell in study.cells if cell.read_as)
    return [line for sentence in list(sentences)[:MAX_ROWS] for line in wrapped(sentence, "", "  ")]


def conclusion_lines(evidence: Evidence) -> list[str]:
    """What the statistics say of a small study. Those of a large one would not fit a screen, and are in its report."""
    tasks, sentences = task_views(evidence), []
    for task in tasks if len(evidence.summary.design.tasks) <= MAX_ROWS else ():
        sentences += [f"{task.name}: " * (len(tasks) > 1) + sentence for sentence in conclusions(task)]
    lines = [line for sentence in sentences + cautions(evidence) for line in wrapped(sentence, "", "  ")]
    return ["", *lines] if lines else []


def _tally(rows: Sequence[Finding]) -> list[str]:
    verdicts = Counter(finding.verdict for finding in rows if finding.is_judged)
    by_search = sum(finding.witness_source == "search" for finding in rows)
    diverged = sum(int(finding.table.runs["diverged"].sum()) for finding in rows)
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
