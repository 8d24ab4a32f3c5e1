"""Checks the arguments of `fit` and turns them into a study, before JAX loads."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.core.config import Config
from xorjax.core.errors import InputError
from xorjax.data.examples import as_rows
from xorjax.data.own.in_memory import InMemory, are_amounts, in_memory
from xorjax.data.text import read_text
from xorjax.data.truth_table import table_from_arrays
from xorjax.families import FAMILIES
from xorjax.runner.options import load_study
from xorjax.study.document import Document, bundled_studies, read_document
from xorjax.study.study import Study, build_study, plain

_LADDER: dict[str, Any] = {
    "model": {"norm": "pre"},
    "case": [{"layers": 1, "d_model": 8, "heads": 2}, {"layers": 1, "d_model": 32}, {"layers": 2, "d_model": 32}],
}
_NO_SETTINGS = Document("fit", "fit", {})
_OTHER_ARRAYS = (
    "For sequences of numbers, add config={'kind': 'encoder'}, and to predict an amount config={'task': 'regression'}"
)


def config_settings(config: Any) -> dict[str, Any]:
    """Reads `fit`'s config from a dict, a config object, JSON text, or the path of a JSON file."""
    if isinstance(config, Config):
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


def is_study(task: Any) -> bool:
    if isinstance(task, str | os.PathLike):
        return task in bundled_studies() or os.fspath(task).lower().endswith(".toml")
    return isinstance(task, Mapping)


def given_study(study: Any, config: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Study:
    checked = load_study(study, config, **options)
    if len({cell.goal for cell in checked.cells}) > 1:
        raise InputError(
            "fit returns one model, but this study has several tasks; choose one with config={'task': ...}"
        )
    return checked


def task_setting(task: Any, config: Mapping[str, Any]) -> Any:
    """Turns `fit`'s task into what a study has as the task's name."""
    if isinstance(task, str | os.PathLike):
        return os.fspath(task)
    if isinstance(task, tuple | list) and len(task) == 2:
        name = config.get("task")
        if name is None and not _holds_sequences(*task) and not _holds_amounts(task[1]):
            try:
                return f"table:{table_from_arrays(*task).code}"
            except InputError as error:
                if config.get("kind", "block") == "block":
                    raise InputError(f"{error}. {_OTHER_ARRAYS}") from None
        return in_memory(task[0], task[1], name)
    if callable(task) or isinstance(task, InMemory):
        return task
    raise InputError(f"a task is a name, a path, a pair (X, y) or a function, not {type(task).__name__}")


def _holds_sequences(X: Any, y: Any) -> bool:
    """Whether there is text anywhere, or rows of several lengths. No truth table has those."""
    if not all(isinstance(side, Iterable) for side in (X, y)):
        return False
    rows = [row for row in (*as_rows(X), *as_rows(y)) if isinstance(row, Sized)]
    has_text = any(isinstance(item, str) for row in rows for item in (row, *row))  # type: ignore[misc]
    return has_text or len({len(row) for row in as_rows(X) if isinstance(row, Sized)}) > 1


def _holds_amounts(y: Any) -> bool:
    return are_amounts(np.ravel(np.asarray(y))) if hasattr(y, "shape") else isinstance(y, Iterable) and are_amounts(y)


def task_study(
    task: Any, config: Mapping[str, Any] | None, options: Mapping[str, Any], base: Document = _NO_SETTINGS
) -> Study:
    """The one cell of `config`. With no config, the block's whole table, or for sequences a ladder of sizes.

    `base` has the settings that `config` overrides.
    """
    setting = task_setting(task, config or {})
    is_own = isinstance(setting, InMemory)
    content = base.content if config is not None else _LADDER if is_own else read_document("xor-all").content
    is_share = (config or {}).get("metric") in (None, "accuracy", "exact_match")
    is_judged = is_own and is_share and setting.__name__ != "regression"
    content = content | ({"task": content.get("task", {}) | {"threshold": 0.99}} if is_judged else {})
    given = {key: value for key, value in (config or {}).items() if not (is_own and key == "task")}
    study = build_study(dataclasses.replace(base, content=content), FAMILIES, {"task": setting, **given, **options})
    if config is not None and len(study.variants) > 1:
        raise InputError("config describes one model, so it takes no lists; use xorjax.sweep.run for a grid")
    if "seeds" in options or "seeds" in (config or {}):
        return study
    return dataclasses.replace(study, seeds=tuple(range(study.family.fit_seeds)))
