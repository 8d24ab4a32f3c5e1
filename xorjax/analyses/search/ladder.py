"""Searches a ladder of sizes for a Transformer that learns the user's data."""

from xorjax.analyses.selection import model_of, nothing_found
from xorjax.core.errors import InputError
from xorjax.stats.minimality import minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.training.trainer import MAIN_RUNS, Trainer


def search(study: Study, trainer: Trainer, granularity: str) -> Model:
    """Trains the cells from the smallest up, until one's best seed meets the threshold on validation data.

    If none does, the best on validation data is returned. So the test data chooses nothing.
    """
    if granularity == "tensor":
        raise InputError("granularity='tensor' is for truth tables")
    tried = []
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        judged = JudgedCell(trainer.train([cell], study.seeds, MAIN_RUNS)[cell.id])
        if cell.goal.is_met_by(judged.trained.best["metrics"][f"validation_{cell.task.metric}"])[0]:
            return model_of(judged, [f"It is the first size to reach {cell.goal.text} on validation data."])
        tried.append(judged)
    goal = minimality(tried)
    if goal.best is None:
        raise nothing_found(study, goal.smaller, "of the study")
    missed = f"No size reached {goal.best.cell.goal.text} on validation data, and this did best."
    return model_of(goal.best, [missed if goal.best.is_judged else "This size did best on validation data."])
