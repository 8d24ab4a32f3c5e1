"""Trains a study's cells, chooses their tuned values, and has their family judge them."""

import dataclasses
from collections.abc import Mapping, Sequence

from xorjax.core.config import lazy
from xorjax.engine.plan import Job
from xorjax.report.gather import edge_warnings
from xorjax.report.outcome import Outcome
from xorjax.stats.tuning import choose_values, shortlist
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.training.trainer import MAIN_RUNS, Trainer

_JUDGES = {
    "block": lazy("xorjax.analyses.proofs.block.judging:judge"),
    "transformer": lazy("xorjax.analyses.proofs.heads.judging:judge"),
}


def _without_diagnostics(cell: CellSpec) -> CellSpec:
    if not cell.settings.get("train.diagnostics"):
        return cell
    return dataclasses.replace(cell, train=cell.train.model_copy(update={"diagnostics": False}))


def first_runs(study: Study) -> tuple[list[CellSpec], Sequence[int]]:
    """The cells and the seeds that a study trains first."""
    if study.tuning_seeds:
        return [_without_diagnostics(cell) for cell in study.cells], study.tuning_seeds
    return study.cells, study.seeds


def examine_study(study: Study, trainer: Trainer) -> Outcome:
    if not study.tuned:
        return Outcome(study, examine(study.cells, study, trainer))
    cells, seeds = first_runs(study)
    first = trainer.train(cells, seeds, "tuning" if study.tuning_seeds else MAIN_RUNS)
    tuning = trained = {cell.id: first[stand_in.id] for cell, stand_in in zip(study.cells, cells, strict=True)}
    if study.tuning_seeds:
        finalists = shortlist(study.variants, study.tuned, tuning)
        tuning_jobs = [Job(own.cell, own.runs["seed"]) for own in first.values()]
        trained = trainer.train([variant.cell for variant in finalists], study.seeds, MAIN_RUNS, tuning_jobs)
    choices = choose_values(study.variants, study.tuned, tuning, trained)
    for warning in edge_warnings(choices):
        trainer.progress.warn(warning)
    study = dataclasses.replace(study, variants=tuple(choice.chosen.variant for choice in choices))
    return Outcome(study, _judged({cell.id: trained[cell.id] for cell in study.cells}, study, trainer), choices)


def examine(cells: Sequence[CellSpec], study: Study, trainer: Trainer) -> dict[str, JudgedCell]:
    """Trains and judges some cells of a study."""
    return _judged(trainer.train(cells, study.seeds, MAIN_RUNS), study, trainer)


def _judged(trained: Mapping[str, TrainedCell], study: Study, trainer: Trainer) -> dict[str, JudgedCell]:
    """Gives the cells of each family that has proofs to those, and to its second try."""
    judged_cells = {cell_id: JudgedCell(runs) for cell_id, runs in trained.items()}
    for family, judge in _JUDGES.items():
        if of_family := {cell_id: runs for cell_id, runs in trained.items() if runs.cell.family == family}:
            judged_cells |= judge(of_family, study, trainer)
    return judged_cells
