"""Describes a model's part for a checkpoint, and finds it again. A checkpoint holds no code."""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.core.parts import Part, with_tuples
from xorjax.core.paths import is_file
from xorjax.core.python_file import file_digest
from xorjax.core.revisions import REVISIONS
from xorjax.core.whereabouts import Whereabouts
from xorjax.parts.plug_ins.binding import Bound, Contract
from xorjax.parts.plug_ins.checking import Checked, blaming

_SKETCH_SIZE = 8
# Wide enough for rounding to tip a few of a part's own choices, such as a nearest neighbour.
_SKETCH_TOLERANCE = 0.01


def part_description(checked: Checked) -> dict[str, Any]:
    part, numbers = checked.part, dict(checked.numbers)
    description: dict[str, Any] = {"name": part.name, "options": dict(checked.bound.options), "numbers": numbers}
    description |= {"file": part.file and str(part.file.absolute()), "digest": part.source_digest}
    if part.is_built_in:
        return description | {"revision": REVISIONS[part.name]}
    if checked.key == "metric":
        return description
    return description | {"sketch": list(_sketch(checked.bound, checked.numbers, checked.sizes))}


@functools.lru_cache(maxsize=1024)
def _sketch(bound: Bound, numbers: tuple[tuple[str, float], ...], sizes: Any) -> list[float]:
    """Takes a few random projections of a part's values. Unlike its digest, they survive another JAX or device."""
    values = np.asarray(bound.part.kind.sample(bound, dict(numbers), sizes), np.float64)
    # Squashed, so that a mask's -1e9 does not drown the rest.
    flat, rng = np.arcsinh(np.nan_to_num(values)).ravel(), np.random.RandomState(3)
    return [float(flat @ rng.normal(size=len(flat))) for _ in range(_SKETCH_SIZE)]


def restored_part(kind: Contract, description: dict[str, Any], given: Any, where: Whereabouts, sizes: Any) -> Bound:
    """Finds a model's part, and warns if it has changed. `given` is the function or `file.py:function`, if any."""
    stored = description["options"] | description["numbers"]
    options = tuple((name, with_tuples(value)) for name, value in stored.items())
    if isinstance(given, Bound):
        return dataclasses.replace(given, options=options, traced=())
    name = description["name"]
    if given is None:
        is_built_in = description["digest"] == name and ".py" not in name
        given = name if is_built_in else where.code(kind.key, name, description)
    part = where.once((kind.key, given if isinstance(given, str) else id(given)), lambda: kind.find(given))
    with blaming(part):
        kind.check_signature(part)
        if missing := stored.keys() - part.options.keys():
            raise InputError(f"{part} lacks the model's options: {', '.join(sorted(missing))}")
        # By identity, since two functions may have one source and differ in their globals.
        bound = Bound(name, str(id(part.function)), part, options)
        change = _change_since_training(part, bound, description, sizes)
    if change:
        warnings.warn(change, stacklevel=2)
    return bound


def setting_for(bound: Bound) -> Any:
    """Names a restored part for a new study: by its file where that still holds it, so that a checkpoint finds it."""
    part = bound.part
    if part.is_built_in:
        return part.name
    if part.file and is_file(part.file) and file_digest(part.file) == part.source_digest:
        return f"{part.file.absolute()}:{part.name.rpartition(':')[2]}"
    return part.function


def _change_since_training(part: Part, bound: Bound, description: dict[str, Any], sizes: Any) -> str:
    if bool(part.file) == bool(description["file"]) and part.source_digest != description["digest"]:
        return f"the source of {part} is not the one that trained this model"
    if part.is_built_in and description.get("revision", 1) != REVISIONS[part.name]:
        return f"the built-in {part} has changed since it trained this model"
    if trained := description.get("sketch"):
        change = np.subtract(_sketch(bound, (), sizes), trained)
        if np.linalg.norm(change) > _SKETCH_TOLERANCE * np.linalg.norm(trained):
            cause = "it, or something that it imports or reads, has changed"
            return f"{part} computes other values than when it trained this model; {cause}"
    return ""
