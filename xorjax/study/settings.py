"""A study's keys as they are written, before it is known which keys the study may set."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from xorjax.study.keys import ALIASES
from xorjax.study.spec import TASK
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.settings import FILE_KEYS, OWN_TASKS
from xorjax.tasks.generated import TASKS
from xorjax.tasks.truth_table import names_a_file

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """A study's keys as they are written. A few of them decide which others it may set."""

    places: Sequence[Mapping[str, Any]]
    """The shared values, the grid, each case and each `[when]`."""
    overrides: Mapping[str, Any]
    folder: Path
    """Where its relative paths start."""
    encoding: Any = None
    """How a trained model that the study goes on from has encoded its data."""
    made: dict[Hashable, Any] = field(default_factory=dict)
    """What its builders have made of them so far."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Calls `make` once for each key, so that cells share such things as their data."""
        if key not in self.made:
            self.made[key] = make()
        return cast(T, self.made[key])

    def values(self, dotted: str) -> list[Any]:
        """Lists every value that the study gives to a key, under any of its spellings."""
        return _values([self.overrides], dotted) or self.written(dotted)

    def written(self, dotted: str) -> list[Any]:
        """Lists the values that the study gives to a key before the overrides."""
        return _values(self.places, dotted)

    def replaced(self, dotted: str) -> list[Any]:
        return self.written(dotted) if _values([self.overrides], dotted) else []

    @property
    def has_own_data(self) -> bool:
        names = self.values(TASK)
        return any(isinstance(name, InMemory) or (isinstance(name, str) and name in OWN_TASKS) for name in names)


def from_working_folder(key: str, value: Any) -> Any:
    """Makes a file in an override absolute, since it lies relative to where the user is and not to the study file."""
    if isinstance(value, list):
        return [from_working_folder(key, item) for item in value]
    if isinstance(value, dict):
        return {from_working_folder(key, name): item for name, item in value.items()}
    if not isinstance(value, str):
        return value
    is_part = key in _spellings(TASK) or ".py:" in value
    is_built_in = value in TASKS.built_in or value in OWN_TASKS
    if key.removeprefix("task.") in FILE_KEYS or (is_part and not is_built_in and names_a_file(value, Path())):
        return str(Path(value).expanduser().absolute())
    return value


def _spellings(dotted: str) -> tuple[str, ...]:
    section, _, name = dotted.partition(".")
    return dotted, name, f"{section}.{dotted}", *(alias for alias, key in ALIASES.items() if key == dotted)


def _values(places: Sequence[Mapping[str, Any]], dotted: str) -> list[Any]:
    given = (place[key] for place in places for key in _spellings(dotted) if key in place)
    return [item for value in given for item in (value if isinstance(value, list) else [value])]
