"""Turns a judged cell into a model, with the note that says how it was chosen."""

import dataclasses
from collections.abc import Sequence

from xorjax.core.errors import NoModelFound
from xorjax.core.formatting import counted, wrapped
from xorjax.core.runs import Runs
from xorjax.stats.minimality import Minimality, RuledOut, minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.study.describing import added_part, task_name
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.trained.opening import trained_model


def model_of(
    judged: JudgedCell, note: Sequence[str] = (), proved_minimal: bool = False, saved: Runs | None = None
) -> Model:
    """Makes a model of the `saved` run. By default that is the cell's best, in the training that solved if one did."""
    trained = judged.witness or judged.trained
    cell, run = trained.cell, trained.best if saved is None else saved
    if trained.holds_out and len(trained.runs) > 1 and run["seed"][0] == trained.best["seed"][0]:
        note = [f"Seed {run['seed'][0]} is the best of the {len(trained.runs):,} on validation data.", *note]
    model = trained_model(cell, run, "\n".join([*wrapped(_verdict_sentence(judged)), *note]))
    return dataclasses.replace(model, proved_minimal=proved_minimal)


def smallest_model(judged: JudgedCell, smaller: RuledOut, scope: str, more: Sequence[str] = ()) -> Model:
    """Makes a model of the smallest cell that solved, and says what became of the `smaller` ones in the `scope`."""
    which = f"{scope} with fewer than {counted(judged.cell.num_params, 'parameter')}"
    note = [*wrapped(smaller.sentence(which)), *smaller.claim_lines, *more]
    return model_of(judged, note, not smaller.not_found, (judged.witness or judged.trained).best_solved)


def chosen_model(judged: JudgedCell, goal: Minimality) -> Model:
    """Makes one of the `models` of a goal."""
    if judged is goal.best and judged is not goal.smallest:
        return model_of(judged, ["Its cell has the best mean validation score of the study."])
    if judged is goal.best_with_part and judged is not goal.smallest:
        part = added_part(judged.cell)
        return model_of(judged, [f"Its cell has the best mean validation score of those with {part}."])
    if goal.smallest and judged.cell.num_params == goal.smallest.cell.num_params:
        return smallest_model(judged, goal.smaller, "of the study", wrapped(" ".join(goal.test_cautions)))
    return model_of(judged, ["No subset of its components solved the task in the study."])


def model_of_study(study: Study, cells: Sequence[JudgedCell]) -> Model:
    """Gives the smallest successful model, or where the task has no threshold, the best."""
    goal = minimality(cells)
    if goal.smallest:
        return chosen_model(goal.smallest, goal)
    if goal.best and not goal.best.is_judged:
        return chosen_model(goal.best, goal)
    raise nothing_found(study, goal.smaller, "of the study")


def nothing_found(study: Study, ruled_out: RuledOut, scope: str) -> NoModelFound:
    advice = " More seeds or steps may find one." if ruled_out.not_found else ""
    message = f"no model solved {task_name(study.cells[0])}. {ruled_out.sentence(scope)}{advice}"
    return NoModelFound("\n".join([*wrapped(message), *ruled_out.claim_lines]))


def _verdict_sentence(judged: JudgedCell) -> str:
    if judged.proof:
        return f"Proved impossible: {judged.reason}."
    if not judged.is_judged:
        return "The task sets no threshold, so nothing counts as solved."
    return f"{judged.reason}." if judged.witness else f"Not found: {judged.reason}."
