"""A part with its options, and what a kind of part must say so that its plug-ins can be checked."""

import abc
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xorjax.core.config import Config, validated
from xorjax.plugins.finding import Part, PartKind

Numbers = Mapping[str, Any]
"""The traced options of a cell's parts, by name."""


@dataclass(frozen=True)
class Bound:
    """A part with the options that select compiled code."""

    name: str
    digest: str
    """Changes when what the part computes at the study's sizes does, and only then."""
    part: Part = field(compare=False, repr=False)
    options: tuple[tuple[str, Any], ...] = ()
    traced: tuple[str, ...] = ()
    """Its other options, which each call gives."""
    source: str = ""
    """The digest of its source. Compiled code is kept by `Bound`, and also holds what no id covers, such as maps."""

    def __call__(self, offered: Mapping[str, Any], numbers: Numbers) -> Any:
        """Calls the function with its options, and with those of the offered arguments that it takes."""
        part = self.part
        first = [offered[part.kind.first]] if part.kind.first else []
        given = {name: value for name, value in offered.items() if name in part.kind.given and part.takes(name)}
        return part.function(*first, **given, **dict(self.options), **{name: numbers[name] for name in self.traced})

    def with_traced_switches(self) -> "Bound":
        """Gives one `Bound` for all that differ from this one only in their switches."""
        fixed = tuple((name, value) for name, value in self.options if name not in self.part.switches)
        return replace(self, options=fixed, traced=self.traced + self.part.switches)


def with_options(part: Part, options: Mapping[str, Any]) -> Bound:
    """Validates a part's options, none of which is traced."""
    values = validated(part.config_class(Config) if part.options else Config, options, "options")
    # By identity, since two functions may have one source and differ in their globals.
    return Bound(part.name, part.name if part.is_built_in else str(id(part.function)), part, tuple(values))


@dataclass(frozen=True, eq=False)
class Contract(PartKind, abc.ABC):
    """A kind of part whose plug-ins are traced by JAX. `sizes` are those of the cell, in the kind's own form."""

    takes_plug_ins: bool = True
    takes_lists: bool = True

    @abc.abstractmethod
    def programs(self, bound: Bound, numbers: Numbers, sizes: Any) -> list[Any]:
        """Digests what the part computes and its gradient, helpers and globals included. That is its identity."""

    @abc.abstractmethod
    def check(self, bound: Bound, numbers: Numbers, sizes: Any) -> str:
        """Runs the part, and says what it passed. Raises `Fault` for what it did not."""

    def check_signature(self, part: Part) -> None:
        """Raises `Fault` if the part cannot be called as this kind is."""

    def traces_floats(self, part: Part) -> bool:
        return True

    def checked_alike(self, sizes: Any) -> Hashable:
        """Equal for the sizes for which one `check` is enough."""
        return sizes

    def sample(self, bound: Bound, numbers: Numbers, sizes: Any) -> Any:
        """Gives its values on fixed inputs, by which a saved model knows it again."""
        raise NotImplementedError


class Fault(Exception):
    """What is wrong with a plug-in, as sentences that start with "it" or "its"."""
