"""What a metric of the user's own is given, what it must return, and how it is checked."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from xorjax.plugins.binding import Bound, Contract, Fault, Numbers
from xorjax.plugins.finding import Part
from xorjax.plugins.probing import TOLERANCE, are_finite, probed_on, program_digest, relative_difference

_MORE_PADDING, _DISTINCT_ROWS = 3, 61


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
    """Gives an example's total and its weight: the sum over asked tokens and their number, or one value and 1."""
    value = bound(answer._asdict(), numbers)
    if not isinstance(value, jax.Array | np.ndarray | float | int) or np.shape(value) not in ((), answer.asked.shape):
        found = np.shape(value) if hasattr(value, "shape") else type(value).__name__
        raise TypeError(f"it should return one number, or one for each of the {len(answer.asked)} tokens, not {found}")
    value = jnp.asarray(value, jnp.float32)
    if value.ndim == 0:
        return jnp.stack([value, 1])
    return jnp.stack([jnp.where(answer.asked, value, 0).sum(), answer.asked.sum()])


class MetricSizes(NamedTuple):
    """What a probe needs to know of the examples that a metric meets."""

    outputs: int | None = None
    """A regression has None."""
    spans: tuple[tuple[int, int, int, int], ...] = ()
    """An example of each length: that length, its tokens without padding, and the start and end of the asked ones."""


class MetricContract(Contract):
    def check_signature(self, part: Part) -> None:
        if not part.takes("logits"):
            raise Fault(f"it must take `logits`, and may take {', '.join(Answer._fields[1:])}, by those names")

    def programs(self, bound: Bound, numbers: Numbers, sizes: MetricSizes) -> list[Any]:
        digests = []
        for span in sizes.spans:
            with probed_on(span[0]):
                digests.append(program_digest(partial(measure, bound), dict(numbers), _probe(sizes.outputs, *span)))
        return digests

    def check(self, bound: Bound, numbers: Numbers, sizes: MetricSizes) -> str:
        for tokens, real, *asked in sizes.spans:
            found = _measured(bound, numbers, _probe(sizes.outputs, tokens, real, *asked))
            if not are_finite(found):
                raise Fault(f"its value is not finite for random logits on {tokens} tokens")
            other = _probe(sizes.outputs, real if real < tokens else tokens + _MORE_PADDING, real, *asked)
            try:
                by = relative_difference(found, _measured(bound, numbers, other))
            except Exception:
                # It need not accept a length that the study lacks.
                continue
            if by > TOLERANCE:
                advice = "return a value for each token, or take every sum and mean over `asked`"
                raise Fault(f"it leaks padding: on {tokens} tokens, more padding moves it by {by:.2g}; {advice}")
        return "right shape, finite, no leak of padding"

    def sample(self, bound: Bound, numbers: Numbers, sizes: MetricSizes) -> Any:
        total, weight = _measured(bound, numbers, _probe(sizes.outputs, *sizes.spans[-1]))
        return total / weight


def _measured(bound: Bound, numbers: Numbers, answer: Answer) -> Any:
    with probed_on(len(answer.asked)):
        return jax.device_get(jax.jit(measure, static_argnums=0)(bound, dict(numbers), answer))


def _probe(outputs: int | None, tokens: int, real: int, start: int, end: int) -> Any:
    """Makes an example whose first tokens do not depend on its padding.

    Most of its answers are right, so that a hit rate has something to lose.
    """
    # Checkpoints hold values that follow from these draws, and only RandomState promises never to change them.
    rows, at = np.random.RandomState(0).normal(size=(_DISTINCT_ROWS, outputs or 2)), np.arange(tokens)
    draws = rows.astype(np.float32)[at % _DISTINCT_ROWS]
    asked = (start <= at) & (at < end)
    if outputs is None:
        # Positive numbers, so that a metric may divide by them or take their logarithm.
        logits, targets = np.exp(draws[:, :1]), np.exp(draws[:, 1]) * asked
    else:
        is_wrong = (at - start) % 4 == 1
        logits, targets = draws, (np.where(is_wrong, draws.argmin(1), draws.argmax(1)) * asked).astype(np.int32)
    arrays: Any = logits, targets, asked, np.where(at < real, 4, 0).astype(np.int32)
    return Answer(*arrays)


METRICS = MetricContract("metric", {}, Answer._fields)
