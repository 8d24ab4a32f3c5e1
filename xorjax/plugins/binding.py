"""A part with its options, and what a kind of part must say so that its plug-ins can be checked."""

import abc
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xorjax.core.config import validated
from xorjax.plugins.finding import Part, PartKind, name_for

Numbers = Mapping[str, Any]
"""Traced options by name."""
Options = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Bound:
    """A part with the options that select compiled code."""

    name: str
    digest: str
    """Changes when what the part computes at the study's sizes does, and only then."""
    part: Part = field(compare=False, repr=False)
    options: Options = ()
    traced: tuple[str, ...] = ()
    """Its other options, which each call gives."""
    source: str = ""
    """The digest of its source. Compiled code is kept by `Bound`, and also holds what no id covers, such as maps."""
    slot: int = 0
    """Its place among a cell's parts of its kind, such as the mixers of a hybrid."""
    rereads: bool = False
    """Whether it takes `scan`, but mixes tokens in another way too. Decoding must then give it all of them."""

    def __call__(self, offered: Mapping[str, Any], numbers: Numbers) -> Any:
        """Calls the function with its options, and with those of the offered arguments that it takes."""
        part = self.part
        first = [offered[part.kind.first]] if part.kind.first else []
        given = {name: value for name, value in offered.items() if part.is_given(name)}
        return part.function(*first, **given, **dict(self.options), **{name: numbers[name] for name in self.traced})

    @property
    def carries_state(self) -> bool:
        """Whether the states of its scans are all that it needs of earlier tokens."""
        return self.part.is_given("scan") and not self.rereads

    def traced_name(self, option: str) -> str:
        """Names one of its options among those of all of a cell's parts."""
        return f"{self.part.kind.key}{self.slot or ''}.{option}"

    def select(self, numbers: Numbers) -> dict[str, Any]:
        """Picks its own traced options out of those of all of a cell's parts."""
        return {name: numbers[self.traced_name(name)] for name in self.traced}

    def with_traced_switches(self) -> "Bound":
        """Gives one `Bound` for all that differ from this one only in their switches, or in a name for those."""
        if not (switches := self.part.switches):
            return self
        name, fixed = name_for(self.part.function), tuple(item for item in self.options if item[0] not in switches)
        return replace(self, name=name, digest=name, options=fixed, traced=self.traced + switches)


@dataclass(frozen=True)
class Fingerprint:
    """What a checkpoint holds in the place of a part's code, so as to find it again and to tell if it has changed."""

    file: str | None
    digest: str
    """Of its source. A built-in part has its name here."""
    revision: int | None = None
    """Of a built-in part."""
    identity: str | None = None
    """The `digest` of its `Bound`, which holds at these `sizes` and in this `environment`."""
    sizes: Mapping[str, Any] | None = None
    environment: Any = None
    sketch: Sequence[float] | None = None
    """A few numbers that follow from its values on fixed inputs."""


@dataclass(frozen=True)
class PartSpec:
    """One part of a cell, such as its attention or its optimiser, with that part's own options."""

    key: str
    """The key of the study that names it."""
    name: str
    options: Options = ()
    traced: tuple[str, ...] = ()
    """The options that are inputs of the compiled code."""
    bound: Any = None
    """The `Bound` that runs it. A part that was read from a checkpoint has none until its code is found."""
    sizes: Any = field(default=None, compare=False)
    """Those at which the cell calls it."""
    report: str = field(default="", compare=False)
    """What its checks found."""
    fingerprint: Fingerprint | None = field(default=None, compare=False)
    """Only a part that was read from a checkpoint has one."""

    @property
    def section(self) -> str:
        return section_of(self.key)

    @property
    def is_built_in(self) -> bool:
        if self.bound:
            return bool(self.bound.part.is_built_in)
        return self.fingerprint is not None and self.fingerprint.digest == self.name and ".py" not in self.name

    @property
    def numbers(self) -> dict[str, float]:
        """Its traced options."""
        return {name: value for name, value in self.options if name in self.traced}

    @property
    def fixed(self) -> Bound:
        """The part with all its options built in, for a model that runs alone."""
        bound: Bound = self.bound
        return replace(bound, options=self.options, traced=())


def section_of(key: str) -> str:
    """Says which section of a study names the parts of this kind."""
    return "train" if key in ("optimiser", "metrics") else "model"


def numbers_of(parts: Iterable[PartSpec]) -> dict[str, float]:
    """Gathers the traced options of these parts."""
    return {part.bound.traced_name(name): value for part in parts for name, value in part.numbers.items()}


def shared_options(parts: Iterable[PartSpec]) -> dict[tuple[str, str], Any]:
    """Gives the options of these parts by key and name, as a study would set them.

    A study sets one value for all the parts under a key. So an option for which their defaults differ is left out.
    """
    options = [((part.key, name), value) for part in parts for name, value in part.options]
    last = dict(options)
    differing = {place for place, value in options if value != last[place]}
    return {place: value for place, value in last.items() if place not in differing}


def placed(part: PartSpec, others: Iterable[PartSpec]) -> PartSpec:
    """Gives a part its slot, after those of the other parts that have its key."""
    return replace(part, bound=replace(part.bound, slot=sum(other.key == part.key for other in others)))


def with_options(part: Part, options: Mapping[str, Any]) -> Bound:
    """Validates a part's options, none of which is traced."""
    values = validated(part.options_class, options, "options")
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

    def rereads(self, bound: Bound, numbers: Numbers, sizes: Any) -> bool:
        """Finds out what `Bound.rereads` says of a plug-in."""
        return False

    def checked_alike(self, sizes: Any) -> Hashable:
        """Equal for the sizes for which one `check` is enough."""
        return sizes

    def sample(self, bound: Bound, numbers: Numbers, sizes: Any) -> Any:
        """Gives its values on fixed inputs, by which a saved model knows it again."""
        raise NotImplementedError


class Fault(Exception):
    """What is wrong with a plug-in, as sentences that start with "it" or "its"."""
