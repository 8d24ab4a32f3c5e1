"""Trains a study's cells, chooses their tuned values, and judges them. Only the trainer's store is written."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import pandas as pd

from xorjax.analyses import ANALYSES
from xorjax.analyses.proofs import judge
from xorjax.analyses.selection import chosen_model
from xorjax.core.platforms import chosen_device
from xorjax.engine.backend import backend_name
from xorjax.engine.plan import Job
from xorjax.report.gather import edge_warnings, gather
from xorjax.report.outcome import Outcome, cells_frame, curves_frame, labelled, runs_frame, tuning_frame
from xorjax.report.screen import sweep_screen
from xorjax.runner.results import InMemoryResults
from xorjax.stats.tuning import choose_values, shortlist
from xorjax.store.files import FORMAT_VERSION
from xorjax.study.describing import data_digest, folder_name, task_name
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.tasks.answers import bleu_signature
from xorjax.training.trainer import MAIN_RUNS, Trainer


def execute(study: Study, trainer: Trainer) -> InMemoryResults:
    """Runs a validated study, and makes its tables, its models and the data of its report."""
    start = time.perf_counter()
    with trainer.storing():
        outcome = train_and_judge(study, trainer)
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
    return InMemoryResults(
        manifest=manifest,
        out=None,
        models=models,
        _report_data=data,
        _tables=tables,
        _screen=sweep_screen(outcome, data, ANALYSES, manifest),
        _specs=[judged.cell for judged in outcome.rows],
        _device=chosen_device(),
        _find_run=trainer.find_run,
    )


def train_and_judge(study: Study, trainer: Trainer) -> Outcome:
    """Gives each variant of a study its runs and its verdict, at the best of its tuned values."""
    if not study.tuned:
        return Outcome(study, judge(trainer.train(study.cells, study.seeds, MAIN_RUNS), study, trainer))
    cells, seeds = first_runs(study)
    first = trainer.train(cells, seeds, "tuning" if study.tuning_seeds else MAIN_RUNS)
    tuning = trained = {cell.id: first[stand_in.id] for cell, stand_in in zip(study.cells, cells, strict=True)}
    if study.tuning_seeds:
        finalists = shortlist(study.variants, study.tuned, tuning)
        tuning_jobs = [Job(tried.cell, tried.runs["seed"]) for tried in first.values()]
        trained = trainer.train([variant.cell for variant in finalists], study.seeds, MAIN_RUNS, tuning_jobs)
    choices = choose_values(study.variants, study.tuned, tuning, trained)
    for warning in edge_warnings(choices):
        trainer.progress.warn(warning)
    study = dataclasses.replace(study, variants=tuple(choice.chosen.variant for choice in choices))
    return Outcome(study, judge({cell.id: trained[cell.id] for cell in study.cells}, study, trainer), choices)


def first_runs(study: Study) -> tuple[list[CellSpec], Sequence[int]]:
    """Gives the cells and the seeds that a study trains first."""
    if study.tuning_seeds:
        return [_without_diagnostics(cell) for cell in study.cells], study.tuning_seeds
    return study.cells, study.seeds


def _without_diagnostics(cell: CellSpec) -> CellSpec:
    if not cell.settings.get("train.diagnostics"):
        return cell
    return dataclasses.replace(cell, train=cell.train.model_copy(update={"diagnostics": False}))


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
