"""Describes a model's part for a checkpoint, and finds it again. A checkpoint holds no code."""

import dataclasses
import functools
import uuid
from typing import Any

import numpy as np

from xorjax.core.errors import CheckpointError, InputError
from xorjax.core.paths import is_file
from xorjax.plugins.binding import Bound, Contract
from xorjax.plugins.checking import Checked, blaming, identified
from xorjax.plugins.finding import Part, with_tuples
from xorjax.plugins.identity import environment
from xorjax.plugins.locator import Whereabouts
from xorjax.plugins.python_file import file_digest
from xorjax.plugins.revisions import REVISIONS

_SKETCH_SIZE = 8
# The first is wide enough for rounding to tip a few of a part's own choices, such as a nearest neighbour.
_SKETCH_TOLERANCE, _SKETCH_TOLERANCE_AFTER_AN_EDIT = 0.01, 1e-4


def part_description(checked: Checked) -> dict[str, Any]:
    part, numbers = checked.part, dict(checked.numbers)
    description: dict[str, Any] = {"name": part.name, "options": dict(checked.bound.options), "numbers": numbers}
    description |= {"file": part.file and str(part.file.absolute()), "digest": part.source_digest}
    if part.is_built_in:
        return description | {"revision": REVISIONS[part.name]}
    description |= {"identity": checked.bound.digest, "sizes": checked.sizes._asdict(), "environment": environment()}
    return description | {"sketch": list(_sketch(checked.bound, checked.numbers, checked.sizes))}


@functools.lru_cache(maxsize=1024)
def _sketch(bound: Bound, numbers: tuple[tuple[str, float], ...], sizes: Any) -> list[float]:
    """Takes a few random projections of a part's values. Unlike its identity, they survive another JAX or device."""
    values = np.asarray(bound.part.kind.sample(bound, dict(numbers), sizes), np.float64)
    # Squashed, so that a mask's -1e9 does not drown the rest.
    flat, rng = np.arcsinh(np.nan_to_num(values)).ravel(), np.random.RandomState(3)
    return [float(flat @ rng.normal(size=len(flat))) for _ in range(_SKETCH_SIZE)]


def restored_part(kind: Contract, description: dict[str, Any], given: Any, where: Whereabouts, sizes: Any) -> Bound:
    """Finds a model's part, and refuses one that has changed. `given` is the function or `file.py:function`, if any."""
    name, stored = description["name"], description["options"] | description["numbers"]
    if isinstance(given, Bound):
        part = given.part
    else:
        if given is None:
            is_built_in = description["digest"] == name and ".py" not in name
            given = name if is_built_in else where.code(kind.key, name, description)
        part = where.once((kind.key, given if isinstance(given, str) else id(given)), lambda: kind.find(given))
    with blaming(part):
        kind.check_signature(part)
        if missing := stored.keys() - part.options.keys():
            raise InputError(f"{part} lacks the model's options: {', '.join(sorted(missing))}")
        bound, is_unchanged = _compared(part, description, sizes, where)
    if not (is_unchanged or where.allows_changes):
        raise CheckpointError(
            f"{part} is not the code that trained this model: it, or something that it imports or reads, has changed. "
            "Restore that, or to run the model with the code as it is now, open its checkpoint with "
            "xorjax.minimal.load(..., allow_changed_code=True)"
        )
    return dataclasses.replace(bound, options=_as_options(stored), traced=())


def _as_options(stored: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, with_tuples(value)) for name, value in stored.items())


def _compared(part: Part, description: dict[str, Any], sizes: Any, where: Whereabouts) -> tuple[Bound, bool]:
    """Binds a part, and says whether it is the one described: by its identity if that can tell, else by its values."""
    numbers = description["numbers"]
    bound = Bound(description["name"], part.name, part, _as_options(description["options"]), tuple(numbers))
    if part.is_built_in:
        return bound, description["digest"] == part.name and description.get("revision", 1) == REVISIONS[part.name]
    if "identity" in description and not where.allows_changes:
        sizes = sizes._replace(**dict(_as_options(description["sizes"])))
        bound = identified(bound, numbers, sizes, where.once)
        if bound.digest == description["identity"] or description["environment"] == environment():
            return bound, bound.digest == description["identity"]
    else:
        # Without an identity, it must not share compiled code with any part that was loaded before.
        bound = dataclasses.replace(bound, digest=where.once(part, lambda: uuid.uuid4().hex))
    is_edited = bool(part.file) == bool(description["file"]) and part.source_digest != description["digest"]
    if where.allows_changes or not (trained := description.get("sketch")):
        return bound, not is_edited
    tolerance = _SKETCH_TOLERANCE_AFTER_AN_EDIT if is_edited else _SKETCH_TOLERANCE
    moved = np.linalg.norm(np.subtract(_sketch(bound, tuple(numbers.items()), sizes), trained))
    return bound, bool(moved <= tolerance * np.linalg.norm(trained))


def setting_for(bound: Bound) -> Any:
    """Names a restored part for a new study: by its file where that still holds it, so that a checkpoint finds it."""
    part = bound.part
    if part.is_built_in:
        return part.name
    if part.file and is_file(part.file) and file_digest(part.file) == part.source_digest:
        return f"{part.file.absolute()}:{part.name.rpartition(':')[2]}"
    return part.function
