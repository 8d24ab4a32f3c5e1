"""Trains a study's cells, chooses their tuned values, and has their family judge them."""

import dataclasses
from collections.abc import Mapping, Sequence

from xorjax.engine.plan import Job
from xorjax.report.gather import edge_warnings
from xorjax.report.outcome import Outcome
from xorjax.runner.trainer import MAIN_RUNS, Trainer
from xorjax.stats.tuning import choose_values, shortlist
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.spec import Cell
from xorjax.study.study import Study


def first_runs(study: Study) -> tuple[list[Cell], Sequence[int]]:
    """The cells and the seeds that a study trains first."""
    if study.tuning_seeds:
        return [cell.for_tuning() for cell in study.cells], study.tuning_seeds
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


def examine(cells: Sequence[Cell], study: Study, trainer: Trainer) -> dict[str, JudgedCell]:
    """Trains and judges some cells of a study."""
    return _judged(trainer.train(cells, study.seeds, MAIN_RUNS), study, trainer)


def _judged(trained: Mapping[str, TrainedCell], study: Study, trainer: Trainer) -> dict[str, JudgedCell]:
    """Has each family judge its own cells."""
    judged_cells = {cell_id: JudgedCell(own) for cell_id, own in trained.items()}
    for family in dict.fromkeys(own.cell.family for own in trained.values()):
        if family.judge:
            of_family = {cell_id: own for cell_id, own in trained.items() if own.cell.family is family}
            judged_cells |= family.judge(of_family, study, trainer)
    return judged_cells
