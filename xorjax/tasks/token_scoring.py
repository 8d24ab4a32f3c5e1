"""The loss of a model that answers with tokens, and how its answers are read from its logits.

Neither rounding nor the order of the labels may earn a model anything. So a split is scored twice: with every tie
going to its first label, and to its last. The worse score counts. To call every tie a mistake would be unfair. Of two
examples that look alike and have different labels, a model that has learnt to tie would get neither right, and a
model that has not would get one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.core.runs import least_lead
from xorjax.metrics.metric import Prediction
from xorjax.metrics.plug_in import Answer
from xorjax.tasks.encoding import FIRST_TOKEN, PAD, Dataset

_NATS_PER_BYTE = math.log(256)


def cross_entropy(logits: Array, targets: Array, dataset: Dataset, smoothing: Any = 0.0) -> Array:
    """Gives the cross-entropy at each position, and zero where nothing is asked.

    A target that the vocabulary lacks costs saying the unknown token, and then spelling it with bytes drawn at random.
    Without that price, the fewer tokens a model knew, the better its likelihood would be.
    """
    ids, unknown_id = dataset.layout.output_ids, dataset.rare_id
    known = targets if unknown_id is None else jnp.where(targets < 0, unknown_id, targets)
    smoothing = smoothing if isinstance(smoothing, Array) or smoothing else None
    losses = jnp.where(known != PAD, _losses(logits, known - ids.start, smoothing), 0)
    return losses if unknown_id is None else losses + jnp.maximum(-targets, 0) * _NATS_PER_BYTE


def _losses_and_gradient(logits: Array, columns: Array, smoothing: Array | None) -> tuple[Array, Array]:
    """Gives the cross-entropy against labels that have 1 - `smoothing` on these columns, and the rest spread evenly.

    With many outputs, every pass over the logits counts. So the gradient is written out: the softmax less the labels.
    """
    top = logits.max(-1, keepdims=True)
    powers = jnp.exp(logits - top)
    total = powers.sum(-1, keepdims=True)
    right = jnp.take_along_axis(logits, columns[..., None], -1, mode="clip")
    labels = jax.nn.one_hot(columns, logits.shape[-1], dtype=logits.dtype)
    if smoothing is not None:
        right += smoothing * (logits.mean(-1, keepdims=True) - right)
        labels += smoothing * (1 / logits.shape[-1] - labels)
    return (jnp.log(total) + (top - right))[..., 0], powers * (1 / total) - labels


@jax.custom_jvp
def _losses(logits: Array, columns: Array, smoothing: Array | None) -> Array:
    return _losses_and_gradient(logits, columns, smoothing)[0]


@_losses.defjvp
def _losses_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    losses, gradient = _losses_and_gradient(*primals)
    return losses, (tangents[0] * gradient).sum(-1)


def likeliest_tokens(logits: Array, targets: Array, tokens: Array, dataset: Dataset, margin: float) -> list[Prediction]:
    """Takes the likeliest token at each asked position: with ties going to the first label, and to the last."""
    ids, is_asked = dataset.layout.output_ids, targets != PAD
    losses = cross_entropy(logits, targets, dataset)
    right_columns = jnp.where(targets < 0, -1, is_asked * (targets - ids.start))

    columns, highest = jnp.arange(logits.shape[1])[None], logits.max(1, keepdims=True)
    lead = least_lead(highest, margin)
    is_close = logits >= highest - lead
    # A row with NaN has no close column, and so ties between its first and its last.
    first, last = jnp.where(is_close, columns, columns.max()).min(1), jnp.where(is_close, columns, 0).max(1)

    def prediction(winners: Array) -> Prediction:
        # A metric of the user's own sees the winner of each tie raised above the others.
        is_raised = (winners[:, None] == columns) & (first != last)[:, None]
        answer = Answer(jnp.where(is_raised, highest + lead, logits), right_columns, is_asked, tokens)
        predicted = jnp.where(is_asked, winners + ids.start, PAD)
        return Prediction(predicted, targets, is_asked, losses, range(FIRST_TOKEN, ids.stop), answer)

    return [prediction(first), prediction(last)]
