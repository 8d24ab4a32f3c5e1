"""The keys of a study: dotted (`model.d_k`), or short where that is unambiguous."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from xorjax.core.config import Config
from xorjax.core.errors import InputError, suggestion
from xorjax.study.spec import SECTIONS

ALIASES = {
    "task": "task.name",
    "D_k": "model.d_k",
    "optimizer": "train.optimiser",
    "train.optimizer": "train.optimiser",
}


@dataclass(frozen=True)
class Keys:
    """The fields that a study may set, given the config class of each of its sections."""

    classes: Mapping[str, type[Config]]
    owner_of: Callable[[str], str | None]
    """What takes a field that these classes lack, if anything does."""
    yielding: Collection[str] = ()
    """The dotted keys whose short name goes to another section's key, if that has the same."""

    @cached_property
    def dotted(self) -> list[str]:
        return [f"{section}.{name}" for section, cls in self.classes.items() for name in cls.model_fields]

    @cached_property
    def names(self) -> list[str]:
        """The keys without their sections."""
        return [dotted.partition(".")[2] for dotted in self.dotted]

    def _ending_in(self, name: str) -> list[str]:
        matches = [key for key in self.dotted if key.partition(".")[2] == name]
        return [key for key in matches if key not in self.yielding] or matches

    def resolve(self, key: str, place: str) -> str:
        """The dotted form of a key, or an error that suggests the nearest."""
        key = ALIASES.get(key, key).replace(".D_k", ".d_k")
        matches = [key] if key in self.dotted else self._ending_in(key)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{place}: {key!r} is ambiguous; write {' or '.join(matches)}")
        section, _, name = key.rpartition(".")
        if name not in self.names and (owner := self.owner_of(name)):
            raise InputError(f"{place}: no cell of this study takes {key!r}, which is for {owner}")
        for nearest in difflib.get_close_matches(name.lower(), self.names, n=1):
            home = self._ending_in(nearest)[0]
            meant = home if section else self.column(home)
            raise InputError(f"{place}: unknown key {key!r}. Did you mean {meant!r}?")
        raise InputError(f"{place}: unknown key {key!r}. {suggestion(key, self.dotted)}")

    def resolve_all(self, values: Mapping[str, Any], place: str) -> dict[str, Any]:
        """Writes every key in its dotted form. With no `place`, messages name the key's own section."""
        resolved: dict[str, Any] = {}
        for key, value in values.items():
            dotted = self.resolve(key, place or f"[{key.partition('.')[0]}]")
            if dotted in resolved:
                raise InputError(f"{place or 'the study'} sets {dotted} twice")
            resolved[dotted] = value
        return resolved

    def column(self, dotted: str) -> str:
        name = dotted.partition(".")[2]
        return name if name != "name" and self._ending_in(name) == [dotted] else dotted

    def takes_one_or_a_list(self, dotted: str) -> bool:
        """Whether one setting may be a single value or a list of them, as a regression's `input` may."""
        section, _, name = dotted.partition(".")
        kind = self.classes[section].model_fields[name].annotation
        origins = [get_origin(member) for member in get_args(kind) if member is not NoneType]
        return get_origin(kind) in (Union, UnionType) and tuple in origins and len(origins) > 1

    def is_axis(self, dotted: str, value: Any) -> bool:
        """Whether a value lists several settings. For a field that is itself a list, that takes a list of lists."""
        section, _, name = dotted.partition(".")
        kind = self.classes[section].model_fields[name].annotation
        if get_origin(kind) is not tuple and not self.takes_one_or_a_list(dotted):
            return isinstance(value, list)
        lists = [item for item in value if isinstance(item, list | tuple)] if isinstance(value, list) else []
        if get_args(kind)[0] == tuple[int, int]:
            # One setting is already a list of pairs.
            return any(not items or isinstance(items[0], list | tuple) for items in lists)
        return bool(lists)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Gives back the dotted keys, such as `model.d_k`, that TOML has read as nested tables."""
    for key, value in table.items():
        if not prefix and key in SECTIONS and isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        else:
            yield f"{prefix}{key}", value
