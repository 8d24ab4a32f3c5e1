"""Describes a model's part for a checkpoint, and finds it again. A checkpoint holds no code."""

import dataclasses
import functools
import uuid
from typing import Any

import numpy as np

from xorjax.core.config import with_tuples
from xorjax.core.errors import CheckpointError, InputError, is_file
from xorjax.plugins.binding import Bound, Contract, Fingerprint, PartSpec
from xorjax.plugins.checking import blaming, identified
from xorjax.plugins.finding import Part
from xorjax.plugins.locator import FileLocator
from xorjax.plugins.probing import environment
from xorjax.plugins.python_file import file_digest
from xorjax.plugins.revisions import REVISIONS

_SKETCH_SIZE = 8
# The first is wide enough for rounding to tip a few of a part's own choices, such as a nearest neighbour.
_SKETCH_TOLERANCE, _SKETCH_TOLERANCE_AFTER_AN_EDIT = 0.01, 1e-4


def fingerprint_of(spec: PartSpec) -> Fingerprint:
    if spec.fingerprint:
        return spec.fingerprint
    part = spec.bound.part
    file = part.file and str(part.file.absolute())
    if part.is_built_in:
        return Fingerprint(file, part.source_digest, revision=REVISIONS.get(part.name, 1))
    sketch = _sketch(spec.bound, tuple(spec.numbers.items()), spec.sizes)
    return Fingerprint(file, part.source_digest, None, spec.bound.digest, spec.sizes._asdict(), environment(), sketch)


@functools.lru_cache(maxsize=1024)
def _sketch(bound: Bound, numbers: tuple[tuple[str, float], ...], sizes: Any) -> list[float]:
    """Takes a few random projections of a part's values. Unlike its identity, they survive another JAX or device."""
    values = np.asarray(bound.part.kind.sample(bound, dict(numbers), sizes), np.float64)
    # Squashed, so that a mask's -1e9 does not drown the rest.
    flat, rng = np.arcsinh(np.nan_to_num(values)).ravel(), np.random.RandomState(3)
    return [float(flat @ rng.normal(size=len(flat))) for _ in range(_SKETCH_SIZE)]


def restored_part(spec: PartSpec, kind: Contract, sizes: Any, locator: FileLocator) -> PartSpec:
    """Finds the code of a part that was read from a checkpoint, and refuses code that has changed."""
    saved = fingerprint_of(spec)
    code = locator.chosen.get((spec.key, spec.name))
    if code is None:
        code = spec.name if spec.is_built_in else locator.code(kind.key, spec.name, vars(saved))
    part = code if isinstance(code, Part) else locator.once((kind.key, _identity(code)), lambda: kind.find(code))

    with blaming(part):
        kind.check_signature(part)
        if missing := dict(spec.options).keys() - part.options.keys():
            raise InputError(f"{part} lacks the model's options: {', '.join(sorted(missing))}")
        bound, is_unchanged = _compared(spec, part, sizes, locator)
    if not (is_unchanged or locator.allows_changes):
        raise CheckpointError(
            f"{part} is not the code that trained this model: it, or something that it imports or reads, has changed. "
            "Restore that, or to run the model with the code as it is now, open its checkpoint with "
            "xorjax.minimal.load(..., allow_changed_code=True)"
        )
    return dataclasses.replace(spec, bound=bound, sizes=sizes)


def _identity(code: Any) -> str | int:
    return code if isinstance(code, str) else id(code)


def _compared(spec: PartSpec, part: Part, sizes: Any, locator: FileLocator) -> tuple[Bound, bool]:
    """Binds a part, and says whether it is the one saved: by its identity if that can tell, else by its values."""
    saved, static = fingerprint_of(spec), tuple(item for item in spec.options if item[0] not in spec.traced)
    bound = Bound(spec.name, part.name, part, static, spec.traced)
    if part.is_built_in:
        return bound, saved.digest == part.name and (saved.revision or 1) == REVISIONS.get(part.name, 1)

    if saved.sizes and not locator.allows_changes:
        sizes = sizes._replace(**{name: with_tuples(value) for name, value in saved.sizes.items()})
        bound = identified(bound, spec.numbers, sizes, locator.once)
        if bound.digest == saved.identity or saved.environment == environment():
            return bound, bound.digest == saved.identity
    else:
        # Without an identity, it must not share compiled code with any part that was loaded before.
        bound = dataclasses.replace(bound, digest=locator.once(part, lambda: uuid.uuid4().hex))

    is_edited = bool(part.file) == bool(saved.file) and part.source_digest != saved.digest
    if locator.allows_changes or not saved.sketch:
        return bound, not is_edited
    tolerance = _SKETCH_TOLERANCE_AFTER_AN_EDIT if is_edited else _SKETCH_TOLERANCE
    moved = np.linalg.norm(np.subtract(_sketch(bound, tuple(spec.numbers.items()), sizes), saved.sketch))
    return bound, bool(moved <= tolerance * np.linalg.norm(saved.sketch))


def setting_for(bound: Bound) -> Any:
    """Names a restored part for a new study: by its file where that still holds it, so that a checkpoint finds it."""
    part = bound.part
    if part.is_built_in:
        return part.name
    if part.file and is_file(part.file) and file_digest(part.file) == part.source_digest:
        return f"{part.file.absolute()}:{part.name.rpartition(':')[2]}"
    return part.function
