"""The ways in which `fit` trains any family: one given cell, or a whole study."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable

from xorjax.core.family import Cell
from xorjax.core.formatting import wrapped
from xorjax.families.model import Model
from xorjax.families.selection import chosen_model, model_of, nothing_found
from xorjax.families.trainer import Trainer
from xorjax.runner.examine import examine, examine_study
from xorjax.stats.minimality import minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.study.study import Study


def fit_cell(cell: Cell, study: Study, trainer: Trainer) -> Model:
    judged = examine([cell], dataclasses.replace(study, second_try=False), trainer)[cell.id]
    if cell.start:
        return model_of(judged, ["It went on from a trained model's weights."])
    return model_of(judged, [] if judged.witness else wrapped(cell.advice))


def fit_study(study: Study, trainer: Trainer) -> Model:
    """Gives the smallest successful model, or where the task has no threshold, the best."""
    # Tuning compares the cells of each variant, so none of those can be skipped.
    cells = list(examine_study(study, trainer).judged.values()) if study.tuned else _smallest_first(study, trainer)
    goal = minimality(cells)
    if goal.smallest:
        return chosen_model(goal.smallest, goal)
    if goal.best and not goal.best.is_judged:
        return chosen_model(goal.best, goal)
    raise nothing_found(study, goal.smaller, "of the study")


def _smallest_first(study: Study, trainer: Trainer) -> list[JudgedCell]:
    """Trains one compiled group after another, and skips what is larger than a success."""
    groups: dict[Hashable, list[Cell]] = defaultdict(list)
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        groups[cell.static_key].append(cell)
    done: list[JudgedCell] = []
    for group in groups.values():
        size = min((judged.cell.num_params for judged in done if judged.witness), default=math.inf)
        done += examine([cell for cell in group if cell.num_params <= size], study, trainer).values()
    return done
