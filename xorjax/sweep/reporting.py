"""Writes the statistics and the report of an output folder: at the end of a sweep, and again on request."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from xorjax.errors import InputError
from xorjax.report.evidence import Evidence
from xorjax.report.exhibit import Exhibit
from xorjax.report.findings import cautions, task_findings
from xorjax.report.progress import Progress
from xorjax.report.task_view import task_views
from xorjax.report.words import printable, wrapped
from xorjax.store.folder import FIGURES, REPORT, TABLES, claimed
from xorjax.store.snapshot import check_snapshot, read_snapshot, write_snapshot
from xorjax.store.tables import csv_bytes
from xorjax.store.views import replace_views

REPORT_NAMES = (REPORT, f"{FIGURES}/", f"{TABLES}/")


def statistics_tables(evidence: Evidence) -> dict[str, pd.DataFrame]:
    return {"effects.csv": evidence.effects} | (
        {"comparisons.csv": evidence.comparisons} if len(evidence.comparisons) else {}
    )


def write_tables(folder: Path, group: str, tables: Mapping[str, pd.DataFrame], progress: Progress) -> None:
    _replace(folder, group, {name: csv_bytes(table) for name, table in tables.items()}, progress)


def finish_report(folder: Path, evidence: Evidence, models: Mapping[str, Any], progress: Progress) -> bool:
    """Whether the report was written. The runs and tables are on disk by now, so a failure here is only a warning."""
    exhibits = {}
    for task, notes in evidence.summary.tasks.items():
        try:
            if notes.shown_row is not None:
                exhibits[task] = models[evidence.summary.cells["saved_as"][notes.shown_row]]._exhibit()
        except Exception as error:
            progress.warn(f"the report lacks the model of {task}: {type(error).__name__}: {error}")
    try:
        summary, arrays = evidence.stored()
        write_snapshot(
            folder, {"summary": summary, "exhibits": {t: dataclasses.asdict(e) for t, e in exhibits.items()}}, arrays
        )
        _write_report(folder, evidence, exhibits, None, progress)
    except Exception as error:
        progress.warn(f"the runs and tables are saved, but the report failed: {type(error).__name__}: {error}")
        # An earlier study's report would pass for this one's.
        _replace(folder, "report", {}, progress)
        return False
    return True


def report_again(folder: Path, metric: str | None, progress: Progress) -> str:
    """From the folder alone. Gives the closing screen."""
    check_snapshot(folder)
    with claimed(folder, progress.warn):
        description, arrays = read_snapshot(folder)
        try:
            evidence = Evidence.restored(description["summary"], arrays)
            exhibits = TypeAdapter(dict[str, Exhibit]).validate_python(description["exhibits"])
        except (KeyError, ValidationError):
            raise InputError(
                f"{folder} is from another release of xorjax. Run the sweep again: it reuses the runs"
            ) from None
        tasks, tables = task_views(evidence, metric), statistics_tables(evidence)
        with progress.stage("Writing the report"):
            write_tables(folder, "statistics", tables, progress)
            _write_report(folder, evidence, exhibits, metric, progress)
    lines = []
    for task in tasks:
        lines += [f"{evidence.summary.name} on {task.name}"]
        lines += [line for sentence in task_findings(task) for line in wrapped(sentence, "- ", "  ")] + [""]
    lines += [line for sentence in cautions(evidence) for line in wrapped(sentence)]
    return printable("\n".join([*lines, f"Written to {folder}: {', '.join([*REPORT_NAMES, *tables])}"]))


def _write_report(
    folder: Path, evidence: Evidence, exhibits: Mapping[str, Exhibit], metric: str | None, progress: Progress
) -> None:
    # Matplotlib loads only here, so that a sweep without a folder never pays for it.
    from xorjax.report.files import report_files

    _replace(folder, "report", report_files(evidence, exhibits, metric, progress.warn), progress)


def _replace(folder: Path, group: str, files: Mapping[str, bytes], progress: Progress) -> None:
    for name in replace_views(folder, group, files):
        progress.warn(f"{folder / name} was not written by xorjax and is left as it is; move it away to get xorjax's")
