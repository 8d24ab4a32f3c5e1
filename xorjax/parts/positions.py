"""The ways in which a model learns where a token is. `at` holds the tokens' positions, out of `length`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from xorjax.parts import may_be_on
from xorjax.plugins.binding import Bound, Fault
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_part import Arguments, LayerPart, checked_shape
from xorjax.plugins.layer_probes import CallSite, LayerInputs

USUAL_BASE = 10_000.0


class Positions(NamedTuple):
    """A built-in scheme acts through any of these."""

    table: Callable[[int, int], NDArray[np.float64]] | None = None
    """Gives fixed rows to add to the embeddings."""
    is_learned: bool = False
    """Whether rows that train are added to the embeddings."""
    rotate: Callable[..., Array] | None = None
    """Turns the queries and the keys of self-attention."""
    logits: Callable[[int, Array, int], dict[str, Array]] | None = None
    """Gives terms to add to the logits of self-attention, by name."""


def _angles(length: int, width: int) -> NDArray[np.float64]:
    return np.outer(np.arange(length), USUAL_BASE ** (-np.arange(0, width, 2) / width))


def sinusoids(length: int, width: int) -> NDArray[np.float64]:
    """Puts sines in the even features and cosines in the odd ones (Vaswani et al. 2017)."""
    angles = _angles(length, width)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, -1)[:, :width]


def start_marks(length: int, width: int) -> NDArray[np.float64]:
    """Marks the first two positions, one-hot, and no others. So no length has a position that is new."""
    return np.eye(length, width) * (np.arange(length) < 2)[:, None]


def rope(x: Float[Array, "batch heads tokens d_k"], at: Int[Array, " tokens"], length: int, base: Any = 0.0) -> Array:
    """RoPE (Su et al. 2021), pairing feature i with i + d_k // 2. An odd last feature stays as it is.

    A `base` of 0 stands for the usual one, whose table is worked out before training.
    """
    half = x.shape[-1] // 2
    if may_be_on(base):
        frequencies = jnp.where(base > 0, base, USUAL_BASE) ** (-np.arange(half, dtype=np.float32) / half)
        angles = jnp.outer(at, frequencies)[None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
    else:
        table = _angles(length, 2 * half)
        cos, sin = (jnp.asarray(values, x.dtype)[at][None, None] for values in (np.cos(table), np.sin(table)))
    first, second, rest = jnp.split(x, [half, 2 * half], -1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, rest], -1)


def alibi(
    heads: int, at: Int[Array, "batch queries"], keys: int
) -> dict[str, Float[Array, "batch heads queries keys"]]:
    """ALiBi (Press et al. 2022): head h loses 2^(-8 h / heads) for each step of distance, in either direction."""
    slopes = 2.0 ** (-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)
    distances = jnp.abs(at[..., None] - jnp.arange(keys)[None, None]).astype(jnp.float32)
    return {"ALiBi": -distances[:, None] * slopes[None, :, None, None]}


def acts_on_embeddings(part: Part) -> bool:
    """Whether a plug-in changes each stack's input. Otherwise it changes each self-attention's queries and keys."""
    return not part.takes("q", "k")


class PositionsContract(LayerPart):
    """Says what a plug-in for positions is given, and what it must return."""

    is_token_wise = True

    def check_signature(self, part: Part) -> None:
        if [name for name in "xqk" if part.takes(name)] not in (["x"], ["q", "k"]):
            raise Fault(
                "it must take `x` and return it with positions added, or take `q` and `k` and return both. "
                "A term of the logits is a logit_bias"
            )

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        at = place.start + jnp.arange(len(inputs.x))
        return {"x": inputs.x, "q": inputs.q, "k": inputs.k, "at": at, "max_length": place.max_length}

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Any:
        if acts_on_embeddings(bound.part):
            return checked_shape(returned, arguments["x"].shape, "its result", arguments["x"].dtype)
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TypeError("it takes q and k, so it should return the pair (q, k)")
        shape, dtype = arguments["q"].shape, arguments["q"].dtype
        return tuple(
            checked_shape(side, shape, f"its {name}", dtype) for name, side in zip("qk", returned, strict=True)
        )


POSITIONS = PositionsContract(
    "positions",
    {
        "none": Positions(),
        "sinusoidal": Positions(table=sinusoids),
        "learned": Positions(is_learned=True),
        "rope": Positions(rotate=rope),
        "alibi": Positions(logits=alibi),
        "start": Positions(table=start_marks),
    },
    given=("x", "q", "k", "at", "max_length", "param", "show"),
)
