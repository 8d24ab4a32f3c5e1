"""Makes the cell that goes on training from a model's weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError, suggestion
from xorjax.core.tensors import Start, Tensor, packed
from xorjax.plugins.finding import name_for
from xorjax.runner.request import task_setting, task_study
from xorjax.study.document import Document
from xorjax.study.keys import flatten
from xorjax.study.spec import Cell
from xorjax.study.stated import OPTAX_NAMES, UNUSED
from xorjax.study.study import Study
from xorjax.study.train_config import SequenceTrain, fitted_warmup
from xorjax.trained.model import Model, saved_parts

_TASKS_ON_EXAMPLES = ("classification", "regression", "pairs")


def going_on(
    model: Model, task: Any, config: Mapping[str, Any], frozen: Any, options: Mapping[str, Any]
) -> tuple[Study, Cell]:
    """Gives a study of the model's own settings, overridden by `config`, and its one cell. With no task, its own."""
    model._refuse_interventions("init")
    config, held_names = _split_frozen(model, config, frozen)
    task = config.pop("task", None) if task is None else task
    # Examples from Python are for the same kind of task, if the model's was of such a kind.
    own_name = {"task": model._task["name"]} if model._task["name"] in _TASKS_ON_EXAMPLES else {}
    setting = None if task is None else task_setting(task, model.config | own_name | config)
    inherited = model._as_study(setting, any(key.endswith("train_file") for key in config))
    stated = {key.rpartition(".")[2]: value for key, value in flatten(config)}
    inherited = _for_optimiser(inherited, model, stated.get("optimiser", stated.get("optimizer")))
    study = task_study(setting or inherited.content["task"]["name"], config, options, inherited)
    cell = study.cells[0]
    if isinstance(cell.train, SequenceTrain) and "warmup" not in stated:
        warmup = fitted_warmup(cell.train.warmup, cell.train.steps)
        cell = dataclasses.replace(cell, train=cell.train.model_copy(update={"warmup": warmup}))
    held = _tensors_named(held_names, cell.tensors, model._freezable)
    cell = cell.starting_from(Start(_fitted(model, cell), held))
    if not cell.num_params:
        raise InputError("frozen leaves nothing to train")
    return study, cell


def _split_frozen(model: Model, config: Mapping[str, Any], frozen: Any) -> tuple[dict[str, Any], list[str]]:
    """Gives the config with those frozen names that it can hold itself, and the other names."""
    config = dict(config)
    # A module of the user's may have a field of that name.
    is_an_option = any("frozen" in part["options"] for part in saved_parts(model._description).values())
    if "frozen" in config and not is_an_option:
        if frozen is not None:
            raise InputError("give frozen once: as an argument, or in config")
        frozen = config.pop("frozen")
    names = _names(frozen)
    if frozen is not None and model._freezable:
        config["frozen"] = [name for name in names if name in model._freezable]
    return config, [name for name in names if name not in model._freezable]


def _for_optimiser(inherited: Document, model: Model, named: Any) -> Document:
    """Keeps of `beta1`, `beta2` and `epsilon` only what was set for the optimiser with which training goes on."""
    before, train = model._description["train"].get("optimiser"), inherited.content["train"]
    if named is None and before != train.get("optimiser"):
        raise InputError(
            f"init: the model trained with the optimiser {before!r}, which it does not hold. "
            "Name that, or another, as config={'optimiser': ...}"
        )
    is_same = named is None or name_for(named) == before
    kept = dict(train)
    for key in OPTAX_NAMES.keys() & train.keys():
        if not is_same or (before, key) in UNUSED or train[key] == SequenceTrain.model_fields[key].default:
            del kept[key]
    return dataclasses.replace(inherited, content=inherited.content | {"train": kept})


def _names(frozen: Any) -> list[str]:
    names = frozen.split() if isinstance(frozen, str) else frozen or []
    if not (isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)):
        raise InputError(f"frozen = {frozen!r}: should be a list of names")
    return list(names)


def _tensors_named(names: Sequence[str], tensors: Mapping[str, Tensor], parts: Sequence[str]) -> frozenset[str]:
    """Finds the tensors that have these names, or lie under them as "decoder.0.self.q.w" does under "decoder.0"."""
    under: dict[str, list[str]] = {}
    for tensor in tensors:
        words = tensor.split(".")
        for count in range(1, len(words) + 1):
            under.setdefault(".".join(words[:count]), []).append(tensor)
    for name in names:
        if name not in under:
            raise InputError(f"frozen: the model has no {name!r}. {suggestion(name, [*parts, *under])}")
    return frozenset(tensor for name in names for tensor in under[name])


def _fitted(model: Model, cell: Cell) -> dict[str, NDArray[np.float32]]:
    """Gives the model's values for the cell's tensors. A table of positions is cut to fit a task of shorter inputs."""
    if spare := [name for name in model.params if name not in cell.tensors]:
        raise InputError(f"init: the model has the tensor {spare[0]!r}, which these settings leave out")
    task = cell.description["task"]
    lengths = model._task.get("longest", 0), task.get("longest", 0)
    values = {}
    for name, tensor in cell.tensors.items():
        if name not in model.params:
            raise InputError(f"init: these settings need the tensor {name!r}, which the model does not have")
        own = packed(np.asarray(model.params[name]).astype(task.get("types", {}).get(name, np.float32)))
        differing = {sizes for sizes in zip(own.shape, tensor.shape, strict=False) if sizes[0] != sizes[1]}
        is_by_length = differing == {lengths}
        if own.ndim != len(tensor.shape) or (differing and not (is_by_length and lengths[1] < lengths[0])):
            cause = f": the task has {lengths[1]} positions, and the model {lengths[0]}" if is_by_length else ""
            raise InputError(f"init: the model's {name!r} has the shape {own.shape}, not {tensor.shape}{cause}")
        if tensor.trains and not np.isfinite(own).all():
            raise InputError(f"init: the model's {name!r} is not finite, as after a run that diverged")
        values[name] = own[tuple(map(slice, tensor.shape))]
    return values
