"""Turns a judged cell into a model, with the note that says how it was chosen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xorjax.core.errors import NoModelFound
from xorjax.core.formatting import counted, wrapped
from xorjax.core.platforms import chosen_device
from xorjax.core.runs import STEP_LOSS, Runs
from xorjax.core.tensors import Tensor, unflatten
from xorjax.stats.minimality import Minimality, RuledOut
from xorjax.stats.verdicts import JudgedCell
from xorjax.store.catalogue import Entry
from xorjax.study.spec import Cell, Family
from xorjax.study.study import Study
from xorjax.trained.model import Model


def model_of(
    judged: JudgedCell, note: Sequence[str] = (), proved_minimal: bool = False, saved: Runs | None = None
) -> Model:
    """Makes a model of the `saved` run. By default that is the cell's best, in the training that solved if one did."""
    trained = judged.witness or judged.trained
    cell, run = trained.cell, (trained.best if saved is None else saved)[0]
    if trained.holds_out and len(trained.runs) > 1 and run["seed"] == trained.best["seed"][0]:
        note = [f"Seed {run['seed']} is the best of the {len(trained.runs):,} on validation data.", *note]
    return model_of_run(
        cell.family,
        Entry.of(cell),
        run,
        proved_minimal=proved_minimal,
        note="\n".join([*wrapped(_verdict_sentence(judged)), *note]),
        **at_hand(cell),
    )


def at_hand(cell: Cell) -> dict[str, Any]:
    """Gives what a model has in the process that trained it, and must otherwise find again."""
    return {"_plug_ins": cell.plug_ins, "_examples": cell.examples, "_device": chosen_device()}


def model_of_run(family: Family, entry: Entry, run: Any, **fields: Any) -> Model:
    """Makes a model of one stored run. `fields` are those of `Model` that neither the run nor its cell decides."""
    is_dense = STEP_LOSS in run["curves"].dtype.names
    tensors = {name: Tensor(tuple(shape)) for name, shape in entry.shapes.items()}
    model: Model = family.model(
        params={name: tensor.copy() for name, tensor in unflatten(tensors, run["params"]).items()},
        seed=int(run["seed"]),
        solved=bool(run["solved"]),
        metrics={name: float(run["metrics"][name]) for name in run["metrics"].dtype.names},
        losses=run["curves"][STEP_LOSS].copy() if is_dense else run["curves"]["loss"][:-1].copy(),
        loss_steps=np.arange(entry.curve_steps[-1]) if is_dense else np.array(entry.curve_steps[:-1], np.int64),
        _description=entry.description,
        **fields,
    )
    return model


def smallest_model(judged: JudgedCell, smaller: RuledOut, scope: str, more: Sequence[str] = ()) -> Model:
    which = f"{scope} with fewer than {counted(judged.cell.num_params, 'parameter')}"
    note = [*wrapped(smaller.sentence(which)), *smaller.claim_lines, *more]
    return model_of(judged, note, not smaller.not_found, (judged.witness or judged.trained).best_solved)


def chosen_model(judged: JudgedCell, goal: Minimality) -> Model:
    """Makes one of the `models` of a goal."""
    if judged is goal.best and judged is not goal.smallest:
        return model_of(judged, ["Its cell has the best mean validation score of the study."])
    if judged is goal.best_with_part and judged is not goal.smallest:
        return model_of(
            judged, [f"Its cell has the best mean validation score of those with {judged.cell.added_part}."]
        )
    if goal.smallest and judged.cell.num_params == goal.smallest.cell.num_params:
        return smallest_model(judged, goal.smaller, "of the study", wrapped(" ".join(goal.test_cautions)))
    return model_of(judged, ["No subset of its components solved the task in the study."])


def nothing_found(study: Study, ruled_out: RuledOut, scope: str) -> NoModelFound:
    advice = " More seeds or steps may find one." if ruled_out.not_found else ""
    message = f"no model solved {study.cells[0].task_name}. {ruled_out.sentence(scope)}{advice}"
    return NoModelFound("\n".join([*wrapped(message), *ruled_out.claim_lines]))


def _verdict_sentence(judged: JudgedCell) -> str:
    if judged.proof:
        return f"Proved impossible: {judged.reason}."
    if not judged.is_judged:
        return "The task sets no threshold, so nothing counts as solved."
    return f"{judged.reason}." if judged.witness else f"Not found: {judged.reason}."
