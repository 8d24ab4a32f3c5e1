"""Finds the logit bias of a saved model. A checkpoint holds no code, only what identifies the function."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.errors import CheckpointError, InputError
from xorjax.fields import file_digest
from xorjax.models.transformer_config import Architecture
from xorjax.revisions import REVISIONS
from xorjax.study.text import is_file
from xorjax.study.transformer_cell import CellBias

# Wide enough for rounding to tip a few of a bias's own choices, such as a nearest neighbour.
_SKETCH_TOLERANCE = 0.01


def bias_description(own: CellBias, sizes: Architecture) -> dict[str, Any]:
    from xorjax.models.biases.probing import sketch

    numbers = dict(own.numbers)
    description = {"name": own.bias.name, "options": dict(own.bias.options), "numbers": numbers, **own.origin}
    return description if _is_built_in(description) else description | {"sketch": sketch(own.bias, numbers, sizes)}


def restored_bias(description: dict[str, Any], given: Any, checkpoint: Path | None, sizes: Architecture) -> Any:
    """`given` is the function or `file.py:function`. Without it, the file of training runs, if it is unchanged."""
    from xorjax.models.biases.plug_in import Bias
    from xorjax.models.biases.probing import sketch
    from xorjax.study.bias_source import find_bias

    name, file = description["name"], description["file"] and Path(description["file"])
    if given is None and _is_built_in(description):
        given = name
    elif given is None:
        # A file that came with the checkpoint is a stranger's code, which only the user may choose to run.
        is_beside = checkpoint and file and file.resolve().is_relative_to(checkpoint.resolve())
        if not (file and not is_beside and is_file(file) and file_digest(file) == description["digest"]):
            where = f"{file} is gone, has changed or lies in the checkpoint" if file else "it was a Python function"
            raise CheckpointError(
                f"this model needs its logit bias {name!r}, but {where}. "
                "Give it as load(path, logit_bias=...) or as --logit-bias file.py:function"
            )
        given = f"{file}:{name.rpartition(':')[2]}"
    source = find_bias(given, Path())
    if missing := (description["options"] | description["numbers"]).keys() - source.options.keys():
        raise InputError(f"logit_bias {source.name!r} lacks the model's options: {', '.join(sorted(missing))}")
    # By identity, since two functions may have one source and differ in their globals.
    bias = Bias(name, str(id(source.function)), source.function, tuple(description["options"].items()))
    if bool(source.file) == bool(file) and source.source_digest != description["digest"]:
        warnings.warn(f"the source of logit_bias {source.name!r} is not the one that trained this model", stacklevel=2)
    elif source.is_built_in and description.get("revision", 1) != REVISIONS[source.name]:
        warnings.warn(f"the built-in logit_bias {source.name!r} has changed since it trained this model", stacklevel=2)
    elif trained := description.get("sketch"):
        change = np.subtract(sketch(bias, description["numbers"], sizes), trained)
        if np.linalg.norm(change) > _SKETCH_TOLERANCE * np.linalg.norm(trained):
            warnings.warn(
                f"logit_bias {source.name!r} computes other values than when it trained this model; "
                "it, or something that it imports or reads, has changed",
                stacklevel=2,
            )
    return bias


def _is_built_in(description: dict[str, Any]) -> bool:
    return description["digest"] == description["name"] and ".py" not in description["name"]
