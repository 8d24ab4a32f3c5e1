"""Makes models of checkpoints and of stored runs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xorjax.core.errors import InputError
from xorjax.core.platforms import chosen_device
from xorjax.core.runs import Runs
from xorjax.plugins.locator import FileLocator
from xorjax.store.catalogue import Entry
from xorjax.store.legacy import tie_corrections
from xorjax.store.models import checkpoint_fields, run_fields
from xorjax.study.spec import CellSpec, part_of
from xorjax.trained.block import BlockModel
from xorjax.trained.model import Model
from xorjax.trained.sequences import SequenceModel


def saved_model(folder: Path, locator: FileLocator, code: Mapping[str, Any] | None = None) -> Model:
    """Opens a checkpoint. `code` has what the user gave for its parts, by key."""
    (fields, release), chosen = checkpoint_fields(folder), {}
    for key, given in (code or {}).items():
        if (part := part_of(fields["_spec"], key)) is None:
            noun = "logit bias" if key == "logit_bias" else f"plug-in under {key!r}"
            raise InputError(f"the model at {folder} has no {noun}")
        chosen[key, part.name] = given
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
