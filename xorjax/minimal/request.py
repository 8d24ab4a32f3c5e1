"""Checks the arguments of `fit` and turns them into a study, before JAX loads."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.errors import InputError, suggestion
from xorjax.models.block_config import NEUTRAL, TENSORS, BlockConfig
from xorjax.study.cell import BlockCell
from xorjax.study.document import Document, read_document
from xorjax.study.study import Study, build_study, plain
from xorjax.study.text import read_text
from xorjax.tasks.truth_table import table_from_arrays

_DEFAULT_SEEDS = 64


def config_settings(config: Any) -> dict[str, Any]:
    """From a dict, a `BlockConfig`, JSON text, or the path of a JSON file."""
    if isinstance(config, BlockConfig):
        return config.model_dump(mode="json")
    if isinstance(config, str | os.PathLike):
        is_text = isinstance(config, str) and config.lstrip().startswith("{")
        try:
            config = json.loads(config if is_text else read_text(Path(config).expanduser()))  # type: ignore[arg-type]
        except json.JSONDecodeError as error:
            raise InputError(f"{'config' if is_text else config} is not valid JSON: {error}") from None
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a dict of settings, not {type(config).__name__}")
    return dict(plain(config))


def task_name(task: Any) -> str:
    if isinstance(task, str | os.PathLike):
        return os.fspath(task)
    if isinstance(task, tuple | list) and len(task) == 2:
        return f"table:{table_from_arrays(*task).code}"
    raise InputError(f"a task is a name, the path of a file, or a pair (X, y), not {type(task).__name__}")


def block_study(task: str, config: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Study:
    """The one cell of `config`, or with no config the whole table."""
    content = read_document("xor-all").content if config is None else {"seeds": _DEFAULT_SEEDS}
    study = build_study(Document("fit", "fit", content), {"task": task, **(config or {}), **options})
    if config is not None and len(study.variants) > 1:
        raise InputError("config describes one model, so it takes no lists; use xorjax.sweep.run for a grid")
    return study


def with_initial_weights(cell: BlockCell, init: Any) -> BlockCell:
    if not isinstance(init, Mapping):
        raise InputError(f"init must be a dict from tensor names to values, not {type(init).__name__}")
    model, given = cell.model, {}
    for name, value in init.items():
        if name not in TENSORS:
            raise InputError(f"init: unknown tensor {name!r}. {suggestion(str(name), TENSORS)}")
        try:
            values = np.asarray(value, np.float64)
        except (TypeError, ValueError):
            raise InputError(f"init[{name!r}] must hold numbers") from None
        if values.squeeze().shape != np.empty(model.shape(name)).squeeze().shape:
            raise InputError(f"init[{name!r}]: expected shape {model.shape(name)}, got {values.shape}")
        if not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise InputError(f"init[{name!r}] must be finite in float32")
        if name in model.trained:
            given[name] = tuple(values.ravel().tolist())
        elif (values != NEUTRAL[name]).any():
            raise InputError(f"init[{name!r}]: this config does not train {name}, which stays at {NEUTRAL[name]:g}")
    return dataclasses.replace(cell, init=tuple(sorted(given.items())))
