"""Turns checkpoints and stored runs into the fields of a `Model`, and those into a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.core.runs import FINAL_STEP, STEP_LOSS, Runs
from xorjax.core.tensors import Tensor, unflatten, unpacked
from xorjax.store.catalogue import Entry
from xorjax.store.checkpoint import load_checkpoint, save_checkpoint
from xorjax.store.descriptions import Description, describe, read_spec
from xorjax.store.legacy import upgraded_description

Fields = dict[str, Any]

_DESCRIBED = ("seed", "solved", "metrics", "proved_minimal", "note")
_ARRAYS = ("params", "losses", "loss_steps")


def description_of(model: Any) -> Description:
    dtypes = {name: array.dtype.name for name, array in model.params.items() if array.dtype != np.float32}
    return dict(json.loads(json.dumps(describe(model._spec, model.num_params, dtypes))))


def save_model(model: Any, folder: Path) -> None:
    index = description_of(model) | {name: getattr(model, name) for name in _DESCRIBED}
    save_checkpoint(folder, index, {name: getattr(model, name) for name in _ARRAYS})


def checkpoint_fields(folder: Path) -> tuple[Fields, str]:
    """Reads a checkpoint, and says which release wrote it."""
    index, arrays = load_checkpoint(folder)
    return {name: index[name] for name in _DESCRIBED} | arrays | _described(index, arrays["params"]), index["xorjax"]


def run_fields(entry: Entry, run: Runs) -> Fields:
    """Reads the first of these runs. It leaves out `note` and `proved_minimal`, which no run decides."""
    record = run[0]
    tensors = unflatten({name: Tensor(tuple(shape)) for name, shape in entry.shapes.items()}, record["params"])
    has_every_step = STEP_LOSS in record["curves"].dtype.names
    loss_steps = np.arange(entry.curve_steps[-1]) if has_every_step else np.array(entry.curve_steps[:-1], np.int64)
    metrics = {name: float(record["metrics"][name]) for name in record["metrics"].dtype.names}
    losses = record["curves"][STEP_LOSS] if has_every_step else record["curves"]["loss"][:-1]
    is_past_the_end = loss_steps >= (
        metrics[FINAL_STEP] if entry.description["train"].get("stop_when_solved") else np.inf
    )
    return {
        "seed": int(record["seed"]),
        "solved": bool(record["solved"]),
        "metrics": metrics,
        "losses": losses[~is_past_the_end],
        "loss_steps": loss_steps[~is_past_the_end],
        **_described(json.loads(json.dumps(entry.description)), {name: x.copy() for name, x in tensors.items()}),
    }


def _described(description: Mapping[str, Any], params: Mapping[str, Any]) -> Fields:
    """Gives the fields that follow from a description. A run holds every tensor in float32, whatever its type."""
    description = upgraded_description(description)
    dtypes = description["task"].get("types", {})
    packed = [name for name, array in params.items() if name in dtypes and array.dtype == np.float32]
    return {
        "params": {**params, **{name: np.asarray(unpacked(params[name], dtypes[name])) for name in packed}},
        "num_params": int(description["task"]["num_params"]),
        "_spec": read_spec(description),
    }
