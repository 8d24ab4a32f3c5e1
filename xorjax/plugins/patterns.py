"""Patterns of mixers, such as "gated_deltanet+attention", which repeat over a model's layers."""

import re
from dataclasses import dataclass
from typing import Any

from xorjax.plugins.finding import name_for

# A folder's name may hold a plus sign.
_ONE_MIXER = re.compile(r"[^+]*[/\\].*?\.py:[^+]*|[^+]+")


@dataclass(frozen=True, init=False)
class Hybrid:
    """A pattern of mixers that may hold functions: `Hybrid(mine, "attention")` is "mine.py:mine+attention"."""

    mixers: tuple[Any, ...]

    def __init__(self, first: Any, *others: Any) -> None:
        object.__setattr__(self, "mixers", sum(map(pattern_of, (first, *others)), ()))

    @property
    def __name__(self) -> str:
        return "+".join(str(name_for(mixer)) for mixer in self.mixers)


def pattern_of(mixer: Any) -> tuple[Any, ...]:
    """Lists the mixers that a value of the key `mixer` names. Text with a stray plus sign is left whole."""
    if isinstance(mixer, Hybrid):
        return mixer.mixers
    names = _ONE_MIXER.findall(mixer) if isinstance(mixer, str) else []
    return tuple(name.strip() for name in names) if names and "+".join(names) == mixer else (mixer,)


def joined(mixers: Any) -> Any:
    """Undoes `pattern_of`. It gives text wherever that can hold the pattern."""
    mixers = tuple(mixers)
    if all(isinstance(mixer, str) for mixer in mixers):
        return "+".join(mixers)
    return Hybrid(*mixers) if len(mixers) > 1 else mixers[0]
