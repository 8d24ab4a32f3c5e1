"""The frame of a sweep's closing screen: what ran, how fast, and where the files are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xorjax.analysis.verdicts import Finding
from xorjax.report.words import counted, duration, printable, wrapped
from xorjax.study.study import Study


def sweep_screen(
    study: Study, findings: Mapping[str, Finding], body: Sequence[str], manifest: Mapping[str, Any], out: Path | None
) -> str:
    rows = [findings[variant.cell.id] for variant in study.variants]
    verdicts = Counter(finding.verdict for finding in rows)
    by_search = sum(finding.witness_source == "search" for finding in rows)
    diverged = sum(int(finding.table.runs["diverged"].sum()) for finding in rows)
    tasks = {finding.cell.task_name for finding in rows}
    subject = next(iter(tasks)) if len(tasks) == 1 else counted(len(tasks), "task")
    lines = [
        f"{study.name} on {subject}: {counted(len(rows), 'cell')} x {counted(len(study.seeds), 'seed')}",
        _timing_line(manifest),
        f"{verdicts['solved']:,} solved"
        + (f" ({by_search:,} only on a second try)" if by_search else "")
        + f", {verdicts['impossible']:,} proved impossible, {verdicts['not_found']:,} not found"
        + (f"; {counted(diverged, 'run')} diverged" if diverged else ""),
        "",
        *body,
    ]
    if out is not None:
        names = manifest["models"]
        models = ", ".join(f"models/{name}" for name in names) if len(names) <= 6 else f"{len(names)} models in models/"
        lines += [
            "",
            f"Written to {out}:",
            *wrapped(", ".join([*manifest["tables"], "manifest.json", models]).strip(", "), "  ", "  "),
        ]
    return printable("\n".join(lines))


def _timing_line(manifest: Mapping[str, Any]) -> str:
    timings = manifest["timings"]["table"]
    reused = f"{counted(timings['reused_runs'], 'run')} reused from the folder's store"
    if not timings["runs"]:
        return f"Nothing to train: {reused}"
    return (
        f"Trained on {manifest['device']['description']} in {duration(timings['train_seconds'])}, "
        f"{duration(timings['train_seconds'] / timings['runs'])} a run, "
        f"after {duration(timings['compile_seconds'])} of compiling" + (f"; {reused}" if timings["reused_runs"] else "")
    )
