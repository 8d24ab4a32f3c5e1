"""The base of every config, and the mark that declares a field traced."""

from typing import Any

from pydantic import BaseModel, ConfigDict

TRACED = "traced"
"""In a field's `Annotated`: cells that differ only here share a compiled program. Other fields are static."""


class Config(BaseModel):
    """Immutable, hashable and strictly typed, so that `softmax = "false"` is an error and not true."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    def static_values(self) -> tuple[tuple[str, Any], ...]:
        fields = type(self).model_fields
        return tuple((name, value) for name, value in self if TRACED not in fields[name].metadata)
