"""Runs a validated study, and gives its results. Only the trainer's store is written."""

import dataclasses
import time
from typing import Any

import pandas as pd

from xorjax.analyses import ANALYSES
from xorjax.analyses.selection import chosen_model
from xorjax.core.platforms import chosen_device
from xorjax.engine.backend import backend_name
from xorjax.report.gather import gather
from xorjax.report.outcome import Outcome, cells_frame, curves_frame, labelled, runs_frame, tuning_frame
from xorjax.report.screen import sweep_screen
from xorjax.runner.examine import examine_study
from xorjax.runner.made import Made
from xorjax.store.files import FORMAT_VERSION
from xorjax.study.describing import data_digest, folder_name, task_name
from xorjax.study.study import Study
from xorjax.tasks.bleu import bleu_signature
from xorjax.training.trainer import Trainer


def execute(study: Study, trainer: Trainer) -> tuple[dict[str, Any], Made]:
    """Gives the manifest, and all else that the sweep makes."""
    start = time.perf_counter()
    with trainer.storing():
        outcome = examine_study(study, trainer)
    models = {folder_name(judged.cell): chosen_model(judged, goal) for goal in outcome.goals for judged in goal.models}
    analysed, provenance = _analysis_tables(outcome, trainer), _provenance(outcome.study)

    cell_table, warnings = cells_frame(outcome), trainer.progress.report_warnings
    data = gather(outcome, ANALYSES, analysed, cell_table, trainer.provenance | provenance, warnings)
    tables = {"cells.csv": cell_table, "runs.csv": runs_frame(outcome, data.runs)}
    # As a table, the block's curves would be twenty times the size of runs.csv. They stay in the store.
    tables |= {} if study.is_of_block else {"curves.csv": curves_frame(outcome)}
    tables |= data.statistics
    tables |= {"tuning.csv": tuning_frame(outcome.choices)} if outcome.choices else {}
    tables |= {name: labelled(outcome.study.variants, table) for name, table in analysed.items()}

    manifest = _manifest(outcome.study, trainer, time.perf_counter() - start) | provenance
    manifest |= {"tables": [*tables], "models": [*models]}
    cells = [judged.cell for judged in outcome.rows]
    made = Made(
        tables=tables,
        models=models,
        report_data=data,
        screen=sweep_screen(outcome, data, ANALYSES, manifest),
        cells=cells,
        device=chosen_device(),
        find_run=trainer.find_run,
    )
    return manifest, made


def _analysis_tables(outcome: Outcome, trainer: Trainer) -> dict[str, pd.DataFrame]:
    """Gives the tables that the analyses have for this study, by file name. Their index is the row of each cell."""
    parts = {analysis.table: analysis.measure(outcome, trainer) for analysis in ANALYSES if analysis.measure}
    return {name: pd.concat(dict(sorted(rows.items()))).droplevel(1) for name, rows in parts.items() if rows}


def _provenance(study: Study) -> dict[str, list[str]]:
    signatures = sorted(set(filter(None, map(bleu_signature, {cell.task for cell in study.cells}))))
    return {"bleu_signature": signatures} if signatures else {}


def _manifest(study: Study, trainer: Trainer, seconds: float) -> dict[str, Any]:
    data = dict.fromkeys((task_name(cell), data_digest(cell)) for cell in study.cells)
    timings = {purpose: dataclasses.asdict(spent) for purpose, spent in trainer.timings.items()}
    return {
        "format_version": FORMAT_VERSION,
        "name": study.name,
        "study": study.resolved,
        "data": [{"task": task, "digest": digest} for task, digest in data],
        **trainer.provenance,
        "backend": backend_name(trainer.backends),
        "backend_groups": dict(trainer.backends),
        "reused_from": trainer.reused_from,
        "warnings": list(trainer.progress.warnings),
        "timings": {**timings, "total_seconds": seconds},
    }
