"""Writes results to an output folder: all at the end of a sweep, and the report again on request."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, printable, wrapped
from xorjax.core.progress import Progress
from xorjax.families.model import Model
from xorjax.report.data import ReportData
from xorjax.report.findings import cautions, task_findings
from xorjax.report.model_view import ModelView
from xorjax.report.screen import written_screen
from xorjax.report.task_view import task_views
from xorjax.runner.made import Made
from xorjax.runner.results import Results
from xorjax.store.catalogue import write_catalogue
from xorjax.store.checkpoint import INDEX, set_damaged_index_aside
from xorjax.store.files import write_json
from xorjax.store.folder import FIGURES, MANIFEST, MODELS, REPORT, TABLES, claimed
from xorjax.store.owned_files import replace_files
from xorjax.store.snapshot import check_snapshot, read_snapshot, remove_snapshot, write_snapshot
from xorjax.store.tables import column_types, csv_bytes, write_csv

_VIEWS = "exhibits"  # their key in format 1
_MAIN_TABLES = ("cells.csv", "runs.csv", "curves.csv")
KNOCKOUT_FILES = ("knockouts.csv", "head_sets.csv")
_REPORT_NAMES = (REPORT, f"{FIGURES}/", f"{TABLES}/")


def write(manifest: dict[str, Any], made: Made, folder: Path, progress: Progress) -> Results:
    """Writes the tables, models, manifest and report. Gives the results with their folder."""
    data, tables = made.report_data, made.tables
    occasional = {name: table for name, table in tables.items() if name not in (*_MAIN_TABLES, *data.statistics)}
    with progress.stage(f"Writing the tables and {counted(len(made.models), 'model')}"):
        # It describes the study whose tables are about to be replaced.
        remove_snapshot(folder)
        _write_tables(folder, "knockouts", {}, progress)
        for name in tables.keys() & _MAIN_TABLES:
            write_csv(folder / name, tables[name])
        _write_tables(folder, "occasional", occasional, progress)
        for name, model in made.models.items():
            _save_model(model, folder / MODELS / name, progress)
        _write_tables(folder, "statistics", data.statistics, progress)
        write_json(folder / MANIFEST, manifest)
        types = {name: column_types(table) for name, table in tables.items()}
        write_catalogue(folder, {"manifest": digest(manifest), "cells": made.cell_count, "types": types}, made.entries)
    with progress.stage("Writing the report"):
        has_report = _finish_report(folder, data, made.models, progress)
    files = [*(_REPORT_NAMES if has_report else ()), *tables, MANIFEST]
    screen = f"{made.screen}\n\n{written_screen(folder, files, list(made.models))}"
    return Results(manifest, folder, dataclasses.replace(made, screen=screen))


def _save_model(model: Model, folder: Path, progress: Progress) -> None:
    if aside := set_damaged_index_aside(folder):
        progress.warn(f"{folder / INDEX} was damaged, so the model is written again; the old file is now {aside.name}")
    model.save(folder)


def _write_tables(folder: Path, group: str, tables: Mapping[str, pd.DataFrame], progress: Progress) -> None:
    _replace(folder, group, {name: csv_bytes(table) for name, table in tables.items()}, progress)


def _finish_report(folder: Path, data: ReportData, models: Mapping[str, Model], progress: Progress) -> bool:
    """Writes the report, and says whether it could. The tables are on disk by now, so a failure is only a warning."""
    model_views = {}
    for task, notes in data.summary.tasks.items():
        try:
            if notes.shown_row is not None:
                model_views[task] = models[data.summary.cells["saved_as"][notes.shown_row]]._view()
        except Exception as error:
            progress.warn(f"the report lacks the model of {task}: {type(error).__name__}: {error}")
    try:
        store_report_data(folder, data, model_views)
        _write_report(folder, data, model_views, None, progress)
    except Exception as error:
        progress.warn(f"the runs and tables are saved, but the report failed: {type(error).__name__}: {error}")
        # An earlier study's report would pass for this one's.
        _replace(folder, "report", {}, progress)
        return False
    return True


def store_report_data(folder: Path, data: ReportData, model_views: Mapping[str, ModelView]) -> None:
    """Keeps all that `report_again` needs."""
    summary, arrays = data.stored()
    views = {task: dataclasses.asdict(view) for task, view in model_views.items()}
    write_snapshot(folder, {"summary": summary, _VIEWS: views}, arrays)


def report_again(folder: Path, metric: str | None, progress: Progress) -> str:
    """Writes the statistics and the report from the folder alone. Gives the closing screen."""
    check_snapshot(folder)
    with claimed(folder, progress.warn):
        return write_analysis(folder, *stored_report_data(folder), metric, progress)


def stored_report_data(folder: Path) -> tuple[ReportData, dict[str, ModelView]]:
    description, arrays = read_snapshot(folder)
    try:
        data = ReportData.restored(description["summary"], arrays)
        return data, TypeAdapter(dict[str, ModelView]).validate_python(description[_VIEWS])
    except (KeyError, ValidationError):
        raise InputError(
            f"{folder} is from another release of xorjax. Run the sweep again: it reuses the runs"
        ) from None


def add_knockouts(folder: Path, data: ReportData, tables: Sequence[pd.DataFrame], progress: Progress) -> None:
    """Writes knock-outs to the folder of their sweep, if it still holds that sweep."""
    check_snapshot(folder)
    with claimed(folder, progress.warn):
        latest, model_views = stored_report_data(folder)
        if not latest.is_of_same_runs(data):
            raise InputError("another study has been swept into it since")
        write_knockouts(folder, data, model_views, tables, progress)


def write_knockouts(
    folder: Path,
    data: ReportData,
    model_views: Mapping[str, ModelView],
    tables: Sequence[pd.DataFrame],
    progress: Progress,
) -> None:
    """Writes the `KNOCKOUT_FILES`, and the report with their sections, to a folder that has been claimed."""
    with progress.stage("Writing the knock-outs and the report"):
        _write_tables(folder, "knockouts", dict(zip(KNOCKOUT_FILES, tables, strict=True)), progress)
        store_report_data(folder, data, model_views)
        _write_report(folder, data, model_views, None, progress)


def write_analysis(
    folder: Path, data: ReportData, model_views: Mapping[str, ModelView], metric: str | None, progress: Progress
) -> str:
    """Writes the statistics and the report to a folder that has been claimed. Gives the findings, for the screen."""
    findings, tables = findings_lines(data, metric), data.statistics
    with progress.stage("Writing the report"):
        _write_tables(folder, "statistics", tables, progress)
        _write_report(folder, data, model_views, metric, progress)
    return printable("\n".join([*findings, f"Written to {folder}: {', '.join([*_REPORT_NAMES, *tables])}"]))


def findings_lines(data: ReportData, metric: str | None) -> list[str]:
    lines = []
    for task in task_views(data, metric):
        lines += [f"{data.summary.name} on {task.name}"]
        lines += [line for sentence in task_findings(task) for line in wrapped(sentence, "- ", "  ")] + [""]
    return lines + [line for sentence in cautions(data) for line in wrapped(sentence)]


def _write_report(
    folder: Path, data: ReportData, model_views: Mapping[str, ModelView], metric: str | None, progress: Progress
) -> None:
    # Matplotlib loads only here, so that a sweep without a folder never pays for it.
    from xorjax.report.page import report_files

    _replace(folder, "report", report_files(data, model_views, metric, progress.warn), progress)


def _replace(folder: Path, group: str, files: Mapping[str, bytes], progress: Progress) -> None:
    for name in replace_files(folder, group, files):
        progress.warn(f"{folder / name} was not written by xorjax and is left as it is; move it away to get xorjax's")
