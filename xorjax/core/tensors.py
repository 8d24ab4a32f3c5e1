"""Describes a model's parameters without building them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

TENSOR_KINDS = ("embedding", "norm", "bias", "matrix", "other")


class Tensor(NamedTuple):
    """A parameter that starts uniform in `centre` ± `spread`."""

    shape: tuple[int, ...]
    centre: float = 0.0
    spread: float = 0.0
    trains: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Start:
    """A trained model's weights, for a run to go on from."""

    values: Mapping[str, Any]
    held: frozenset[str] = frozenset()
    """The tensors that keep these values."""


def count_params(tensors: Mapping[str, Tensor]) -> int:
    """Counts the scalars that train."""
    return sum(tensor.size for tensor in tensors.values() if tensor.trains)


def is_chosen(name: str, kind: str, choices: Iterable[str]) -> bool:
    """Whether one of the choices is a tensor's kind, or a part of its name between dots, in which `*` is any text."""
    return any(
        choice == kind if choice in TENSOR_KINDS else fnmatchcase(f".{name}.", f"*.{choice}.*") for choice in choices
    )


def unflatten(tensors: Mapping[str, Tensor], flat: Any) -> dict[str, Any]:
    """Names and shapes the tensors that lie end to end along the last axis of an array."""
    named, start = {}, 0
    for name, tensor in tensors.items():
        named[name] = flat[..., start : start + tensor.size].reshape(flat.shape[:-1] + tensor.shape)
        start += tensor.size
    return named
