"""What a metric of the user's own is given, what it must return, and how it is checked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from xorjax.core.parts import Part
from xorjax.parts.plug_ins.binding import Bound, Contract, Fault, Numbers
from xorjax.parts.plug_ins.probing import TOLERANCE, are_finite, change, program_digest, trying

_TOKENS, _REAL = 9, 6


class Answer(NamedTuple):
    """One example, with what a model makes of it."""

    logits: Float[Array, "tokens outputs"]
    targets: Shaped[Array, " tokens"]
    """The right column of `logits`. It is 0 where nothing is asked, and -1 for a target that the model cannot give.

    In a regression it is the true number, and `logits` has one column: the prediction.
    """
    asked: Bool[Array, " tokens"]
    tokens: Int[Array, " tokens"]


def measure(bound: Bound, numbers: Numbers, answer: Answer) -> Float[Array, "2"]:
    """Gives an example's total and its weight: the sum over asked tokens and their number, or one figure and 1."""
    value = bound(answer._asdict(), numbers)
    if not isinstance(value, jax.Array | np.ndarray | float | int) or np.shape(value) not in ((), answer.asked.shape):
        found = np.shape(value) if hasattr(value, "shape") else type(value).__name__
        raise TypeError(f"it should return one number, or one for each of the {len(answer.asked)} tokens, not {found}")
    value = jnp.asarray(value, jnp.float32)
    if value.ndim == 0:
        return jnp.stack([value, 1])
    return jnp.stack([jnp.where(answer.asked, value, 0).sum(), answer.asked.sum()])


class MetricContract(Contract):
    """Its `sizes` are the number of outputs, or None for a regression."""

    def check_signature(self, part: Part) -> None:
        if not part.takes("logits"):
            raise Fault(f"it must take `logits`, and may take {', '.join(Answer._fields[1:])}, by those names")

    def programs(self, bound: Bound, numbers: Numbers, sizes: int | None) -> list[Any]:
        return [program_digest(lambda *traced: measure(bound, *traced), dict(numbers), _probe(sizes))]

    def check(self, bound: Bound, numbers: Numbers, sizes: int | None) -> str:
        padded = _probe(sizes)
        with trying("random logits"):
            figures = jax.jit(lambda answer: measure(bound, numbers, answer))
            with_padding, without = figures(padded), figures(Answer._make(array[:_REAL] for array in padded))
        if not are_finite([with_padding, without]):
            raise Fault("its value is not finite for random logits")
        if (by := change(without, with_padding)) > TOLERANCE:
            advice = "return a figure for each token, or take every sum and mean over `asked`"
            raise Fault(f"it leaks padding: more padding moves it by {by:.2g}; {advice}")
        return "right shape, finite, no leak of padding"


def _probe(outputs: int | None) -> Any:
    """Makes an example that ends in padding. Most of its answers are right, so a hit rate has something to lose."""
    rng, at = np.random.default_rng(0), np.arange(_TOKENS)
    logits, asked = rng.standard_normal((_TOKENS, outputs or 1), np.float32), (at > 0) & (at < _REAL)
    targets: Any = (np.where(at == 1, logits.argmin(1), logits.argmax(1)) * asked).astype(np.int32)
    if outputs is None:
        # Positive numbers, so that a metric may divide by them or take their logarithm.
        logits, targets = np.exp(logits), np.exp(logits[::-1, 0]) * asked
    arrays: Any = logits, targets, asked, np.where(at < _REAL, 4, 0).astype(np.int32)
    return Answer(*arrays)


METRICS = MetricContract("metric", {}, Answer._fields)
