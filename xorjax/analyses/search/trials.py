"""Trains a step of the search, and judges its runs by the validation data alone."""

import dataclasses
import math
from collections.abc import Sequence

from xorjax.analyses.proofs.heads.judging import judge
from xorjax.analyses.search.candidates import Candidate
from xorjax.analyses.search.strategy import Step, Trial
from xorjax.core.formatting import counted
from xorjax.core.runs import Runs
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.sequences import SequenceSpec, goal_on_validation
from xorjax.study.study import Study
from xorjax.training.groups import covering
from xorjax.training.trainer import Trainer

BRIEF_SHARE = 1 / 4
"""The share of the seeds and of the steps that a brief trial gets."""
# A brief trial saves about half of the training, and costs a compile.
_COSTLY_AFTER_COMPILES = 3
# The same on every machine, so that the search takes the same steps on all of them.
_ASSUMED_LANES = 16


def is_costly(candidates: Sequence[Candidate], seeds: int) -> bool:
    """Whether, by the engine's estimates, training these in full takes much longer than compiling them."""
    cells = [candidate.cell for candidate in candidates]
    cost = covering(cells).cost
    run_seconds = min(cost.seconds, cost.vector_seconds / _ASSUMED_LANES)
    return bool(len(cells) * seeds * run_seconds > _COSTLY_AFTER_COMPILES * cost.compile_seconds)


def take(step: Step, study: Study, trainer: Trainer) -> list[Trial]:
    """Trains and judges the candidates of a step."""
    cells = [candidate.cell for candidate in step.candidates]
    if step.is_brief:
        cells = list(map(_brief, cells))
        study = dataclasses.replace(study, seeds=study.seeds[: _share_of(len(study.seeds))], second_try=False)
    purpose = f"{counted(len(cells), 'cell')}, {counted(cells[0].train.steps, 'step')}"
    judged_cells = judge(trainer.train(cells, study.seeds, purpose), study, trainer)
    pairs = zip(step.candidates, cells, strict=True)
    return [Trial(candidate, _by_validation(judged_cells[cell.id]), step.is_brief) for candidate, cell in pairs]


def _brief(cell: SequenceSpec) -> SequenceSpec:
    """Shortens a cell's training. A curriculum names its steps, so a cell with one keeps them all."""
    if cell.train.curriculum:
        return cell
    shorter = {name: _share_of(getattr(cell.train, name)) for name in ("steps", "warmup")}
    return dataclasses.replace(cell, train=cell.train.model_copy(update=shorter))


def _share_of(count: int) -> int:
    return math.ceil(count * BRIEF_SHARE)


def _by_validation(judged: JudgedCell) -> JudgedCell:
    """Replaces the test's verdict on each run by that of the validation data. A truth table has no such split."""
    trained = judged.trained
    if not trained.holds_out:
        return judged

    def rejudged(runs: Runs) -> Runs:
        runs = runs.copy()
        runs["solved"] = trained.cell.goal.is_met_by(goal_on_validation(trained.cell, runs["metrics"]))
        return runs

    return JudgedCell(TrainedCell(trained.cell, rejudged(trained.runs), rejudged(trained.kept)))
