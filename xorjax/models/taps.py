"""Reads and replaces a model's activations, by name, on one example at a time."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import TracerArrayConversionError

from xorjax.core.errors import InputError
from xorjax.plugins.python_file import describe_error

LOGITS = "logits"


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement:
    """What the user puts in the place of one activation: a function of it, or else a value.

    No two are equal, so none gets code that was compiled when its function read other values of its variables.
    """

    name: str
    new: Any

    def __call__(self, x: Array) -> Array:
        try:
            new = jnp.asarray(self.new(x) if callable(self.new) else self.new, x.dtype)
        except Exception as error:
            advice = ". Use jax.numpy in the place of numpy" if isinstance(error, TracerArrayConversionError) else ""
            cause = describe_error(error, self.new if callable(self.new) else len)
            raise InputError(f"replacing {self.name!r}, of shape {x.shape}, failed: {cause}{advice}") from error
        if not _fits(new.shape, x.shape):
            raise InputError(
                f"{self.name!r} has the shape {x.shape} here, but its replacement has {new.shape}. It is one "
                "example's array, and in evaluate and predict it may end in padding or in room for the answer"
            )
        return jnp.broadcast_to(new, x.shape)


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(shape, wanted) == wanted
    except ValueError:
        return False


@dataclasses.dataclass(frozen=True)
class Taps(Mapping[str, Callable[[Array], Array]]):
    """Maps the name of each activation that is wanted to the function that a module must pass it through."""

    replacements: tuple[Replacement, ...] = ()
    seen: dict[str, Array] | None = dataclasses.field(default=None, compare=False)
    """If this is given, every activation is wanted, and is noted here after any replacement."""
    in_a_batch: bool = False
    """Whether the module's arrays have a first axis of length 1, which the user must not see."""

    def __getitem__(self, name: str) -> Callable[[Array], Array]:
        if self.seen is None and name not in list(self):
            raise KeyError(name)
        return partial(self._passed, name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(replacement.name for replacement in self.replacements))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __bool__(self) -> bool:
        return bool(self.replacements) or self.seen is not None

    def through(self, name: str, x: Array) -> Array:
        """Passes an activation through its tap, if it has one."""
        return self[name](x) if name in self else x

    def recorded(self, run: Callable[[Self], Any]) -> dict[str, Array]:
        """Gives every activation of a call, in the order in which they are computed."""
        # JAX sorts the keys of a plain dict.
        seen: dict[str, Array] = OrderedDict()
        run(dataclasses.replace(self, seen=seen))
        return seen

    def _passed(self, name: str, x: Array) -> Array:
        example = x[0] if self.in_a_batch else x
        for replacement in self.replacements:
            if replacement.name == name:
                example = replacement(example)
        if self.seen is not None:
            self.seen[name] = example
        return example[None] if self.in_a_batch else example
