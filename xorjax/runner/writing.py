"""Writes results to an output folder: all at the end of a sweep, and the report again on request."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from xorjax.analyses import ANALYSES
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, printable, wrapped
from xorjax.core.progress import Progress
from xorjax.report.contents import findings_sections, full_report, notebook_blocks
from xorjax.report.data import ReportData
from xorjax.report.markup import terminal_text
from xorjax.report.model_view import ModelView
from xorjax.runner.knockout_tables import kept_knockouts
from xorjax.runner.made import Made
from xorjax.runner.results import Results
from xorjax.store.catalogue import CELLS_COPY, Entry, manifest_digest, write_catalogue
from xorjax.store.derived import EVERYTHING, drafting
from xorjax.store.files import replacing, write_json
from xorjax.store.folder import FIGURES, MANIFEST, MODELS, REPORT, TABLES, claimed
from xorjax.store.legacy import upgraded_summary
from xorjax.store.snapshot import SNAPSHOT, check_snapshot, read_snapshot, write_snapshot
from xorjax.store.tables import column_types, write_csv
from xorjax.trained.model import Model

_VIEWS = "exhibits"  # their key in format 1
_REPORT_NAMES = (REPORT, f"{FIGURES}/", f"{TABLES}/")
_STATISTICS = ("effects.csv", "comparisons.csv")

ModelViews = Mapping[str, ModelView]


def write(manifest: dict[str, Any], made: Made, folder: Path, progress: Progress) -> Results:
    """Writes the tables, models, manifest and report. Gives the results with their folder."""
    title = f"Writing the tables and {counted(len(made.models), 'model')}"
    with progress.stage(title), drafting(folder, EVERYTHING, progress.warn) as draft:
        data, knockouts = kept_knockouts(folder, Results(manifest, folder, made), [], progress.warn)
        _write_tables(draft, made.tables | knockouts)
        for name, model in made.models.items():
            model.save(draft / MODELS / name)
        write_json(draft / MANIFEST, manifest)
        write_csv(draft / CELLS_COPY, made.tables["cells.csv"])
        types = {name: column_types(table) for name, table in made.tables.items()}
        write_catalogue(
            draft,
            {"manifest": manifest_digest(manifest), "cells": made.cell_count, "types": types},
            (Entry.of(cell).line for cell in made.cells),
        )
        model_views = _model_views(data, made.models, progress)
        _write_snapshot(draft, data, model_views)

    files = [*made.tables, *knockouts, MANIFEST]
    try:
        with progress.stage("Writing the report"), drafting(folder, _REPORT_NAMES, progress.warn) as draft:
            _write_report(draft, data, model_views, None, progress)
        files = [*_REPORT_NAMES, *files]
    except Exception as error:
        progress.warn(f"the runs and tables are saved, but the report failed: {type(error).__name__}: {error}")
    if progress.warnings != manifest["warnings"]:
        manifest = manifest | {"warnings": list(progress.warnings)}
        # They are on the screen too, so a full disk need not fail the sweep.
        with suppress(OSError), drafting(folder, (), progress.warn) as draft:
            write_json(draft / MANIFEST, manifest)
    screen = f"{made.screen}\n\n{_written(folder, files, list(made.models))}"
    return Results(manifest, folder, dataclasses.replace(made, screen=screen))


def write_knockouts(
    folder: Path, data: ReportData, model_views: ModelViews, tables: Mapping[str, pd.DataFrame], progress: Progress
) -> None:
    """Writes the tables of knock-outs, and the report with their sections, to a folder that has been claimed."""
    with progress.stage("Writing the knock-outs and the report"):
        with drafting(folder, (), progress.warn) as draft:
            _write_tables(draft, tables)
            _write_snapshot(draft, data, model_views)
        with drafting(folder, _REPORT_NAMES, progress.warn) as draft:
            _write_report(draft, data, model_views, None, progress)


def write_comparison(folder: Path, data: ReportData, progress: Progress) -> str:
    """Writes the results of `compare`. Gives the findings, for the screen."""
    with (
        claimed(folder, progress.warn),
        drafting(folder, (*_REPORT_NAMES, *_STATISTICS, SNAPSHOT), progress.warn) as draft,
    ):
        _write_snapshot(draft, data, {})
        return _write_statistics_and_report(folder, draft, data, {}, None, progress)


def report_again(folder: Path, metric: str | None, progress: Progress) -> str:
    """Writes the statistics and the report from the folder alone. Gives the closing screen."""
    check_snapshot(folder)
    with claimed(folder, progress.warn), drafting(folder, (*_REPORT_NAMES, *_STATISTICS), progress.warn) as draft:
        data, model_views = stored_report_data(folder)
        return _write_statistics_and_report(folder, draft, data, model_views, metric, progress)


def stored_report_data(folder: Path) -> tuple[ReportData, dict[str, ModelView]]:
    description, arrays = read_snapshot(folder)
    try:
        metrics = [name for name in arrays if name != "diverged" and not name.startswith("rivals.")]
        data = ReportData.restored(upgraded_summary(folder, description["summary"], metrics), arrays)
        return data, TypeAdapter(dict[str, ModelView]).validate_python(description[_VIEWS])
    except (KeyError, ValidationError):
        raise InputError(
            f"{folder} is from another release of xorjax. Run the sweep again: it reuses the runs"
        ) from None


def findings_screen(data: ReportData, last_line: str, metric: str | None = None) -> str:
    return f"{terminal_text(findings_sections(data, ANALYSES, metric))}\n{printable(last_line)}"


def results_html(data: ReportData) -> str:
    from xorjax.report.page import notebook_html

    return notebook_html(notebook_blocks(data, ANALYSES))


def findings_lines(data: ReportData, metric: None) -> list[str]:  # FORWARD
    return findings_screen(data, "").splitlines()  # FORWARD


def warning_lines(data: ReportData) -> list[str]:  # FORWARD
    return []  # FORWARD


def _written(folder: Path, files: Sequence[str], models: Sequence[str]) -> str:
    saved = [f"{MODELS}/{name}" for name in models] if len(models) <= 6 else [f"{len(models)} models in {MODELS}/"]
    return printable("\n".join([f"Written to {folder}:", *wrapped(", ".join([*files, *saved]), "  ", "  ")]))


def _model_views(data: ReportData, models: Mapping[str, Model], progress: Progress) -> ModelViews:
    """Gives what the report shows of each task's model. A failure here must not cost the sweep its tables."""
    model_views = {}
    for task, notes in data.summary.tasks.items():
        try:
            if notes.shown_row is not None:
                model_views[task] = models[data.summary.cells["saved_as"][notes.shown_row]]._view()
        except Exception as error:
            progress.warn(f"the report lacks the model of {task}: {type(error).__name__}: {error}")
    return model_views


def _write_statistics_and_report(
    folder: Path, draft: Path, data: ReportData, model_views: ModelViews, metric: str | None, progress: Progress
) -> str:
    """Gives the closing screen."""
    screen = findings_screen(data, f"Written to {folder}: {', '.join([*_REPORT_NAMES, *data.statistics])}", metric)
    with progress.stage("Writing the report"):
        _write_tables(draft, data.statistics)
        _write_report(draft, data, model_views, metric, progress)
    return screen


def _write_tables(draft: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        write_csv(draft / name, table)


def _write_snapshot(draft: Path, data: ReportData, model_views: ModelViews) -> None:
    """Keeps all that `report_again` needs."""
    summary, arrays = data.stored()
    views = {task: dataclasses.asdict(view) for task, view in model_views.items()}
    write_snapshot(draft, {"summary": summary, _VIEWS: views}, arrays)


def _write_report(
    draft: Path, data: ReportData, model_views: ModelViews, metric: str | None, progress: Progress
) -> None:
    from xorjax.report.page import report_files

    for name, content in report_files(full_report(data, ANALYSES, model_views, metric), progress.warn).items():
        (draft / name).parent.mkdir(exist_ok=True)
        with replacing(draft / name) as file:
            file.write(content)
