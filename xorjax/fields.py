"""The base of every config, and the mark that declares a field traced."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from xorjax.errors import suggestion

TRACED = "traced"
"""In a field's `Annotated`: cells that differ only here share a compiled program. Other fields are static."""


class Config(BaseModel):
    """Immutable, hashable and strictly typed, so that `softmax = "false"` is an error and not true."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    def static_values(self) -> tuple[tuple[str, Any], ...]:
        fields = type(self).model_fields
        return tuple((name, value) for name, value in self if TRACED not in fields[name].metadata)


def known_names(names: Any, known: Sequence[str], noun: str) -> tuple[str, ...]:
    """Validates a field that lists names, and puts them in one order, so that equal sets are equal cells."""
    names = names.split() if isinstance(names, str) else names
    if not isinstance(names, list | tuple):
        raise ValueError(f"should be a list of {noun} names")
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {noun} {name!r}. {suggestion(str(name), known)}")
    return tuple(name for name in known if name in names)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]
