"""Makes models of checkpoints, of stored runs, and of judged cells with the note that says how each was chosen."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xorjax.core.errors import InputError, NoModelFound
from xorjax.core.formatting import counted, wrapped
from xorjax.core.platforms import chosen_device
from xorjax.core.runs import Runs
from xorjax.plugins.locator import FileLocator
from xorjax.stats.minimality import Minimality, RuledOut, minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.store.catalogue import Entry
from xorjax.store.legacy import tie_corrections
from xorjax.store.models import checkpoint_fields, run_fields
from xorjax.study.describing import added_part, task_name
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.trained.block import BlockModel
from xorjax.trained.model import Model
from xorjax.trained.sequences import SequenceModel


def saved_model(folder: Path, locator: FileLocator, code: Mapping[str, Any] | None = None) -> Model:
    """Opens a checkpoint. `code` has what the user gave for its parts, by key."""
    (fields, release), chosen = checkpoint_fields(folder), {}
    for key, given in (code or {}).items():
        # A hybrid may have built-in mixers beside its plug-in.
        parts = [part for part in fields["_spec"].parts if part.key == key]
        parts = [part for part in parts if not part.is_built_in] or parts
        if not parts:
            noun = "logit bias" if key == "logit_bias" else f"plug-in under {key!r}"
            raise InputError(f"the model at {folder} has no {noun}")
        if len(parts) > 1:
            raise InputError(f"the model at {folder} has {len(parts)} parts under {key!r}; give them as plug_ins=[...]")
        chosen[key, parts[0].name] = given
    return _judged_today(_model(**fields, _locator=dataclasses.replace(locator, chosen=chosen)), release)


def stored_model(entry: Entry, run: Runs, note: str, locator: FileLocator, release: str) -> Model:
    """Makes a model of a run that this release stored in a folder."""
    return _judged_today(_model(**run_fields(entry, run), note=note, _locator=locator), release)


def trained_model(cell: CellSpec, run: Runs, note: str = "", device: str | None = None) -> Model:
    """Makes a model of a run in the process that trained it, where its code and its data are at hand."""
    fields = run_fields(Entry.of(cell), run)
    if cell.family != "block":
        data = dataclasses.replace(fields["_spec"].data, dataset=cell.data.dataset)
        fields["_spec"] = dataclasses.replace(fields["_spec"], data=data)
    # A metric in a file can be found again, and its function would keep the model from being pickled.
    needed = (
        part for part in cell.parts if part.section == "model" or (part.key == "metrics" and not part.bound.part.file)
    )
    locator = FileLocator(chosen={(part.key, part.name): part.bound.part for part in needed})
    return _model(**fields, note=note, _locator=locator, _device=device or chosen_device())


def _model(**fields: Any) -> Model:
    return BlockModel(**fields) if fields["_spec"].family == "block" else SequenceModel(**fields)


def _judged_today(model: Model, release: str) -> Model:
    corrections = tie_corrections(model, release, model._with_data)
    return dataclasses.replace(model, **corrections) if corrections else model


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
