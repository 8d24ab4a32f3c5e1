"""Settles ties between logits, so that neither rounding nor the order of the labels earns a model anything.

A split is scored twice: with every tie going to its first label, and to its last. The worse score counts.
To call every tie a mistake would be unfair. Of two examples that look alike and have different labels, a model
that has learnt to tie would get neither right, and a model that has not would get one.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xorjax.core.solving import HALF_PRECISION_TIE_MARGIN, TIE_MARGIN, least_lead
from xorjax.engine.group import Metrics
from xorjax.models.network import Network
from xorjax.tasks.encoding import Dataset


def tie_margin(network: Network, dataset: Dataset) -> float:
    """Gives the margin for this network's answers.

    On a truth table, two lucky roundings solve the task. On other data, the wider margin of half precision would
    only lower the scores of such a model against those of its rivals.
    """
    return HALF_PRECISION_TIE_MARGIN if dataset.table_inputs and network.uses_half_precision else TIE_MARGIN


def both_ways(logits: Array, margin: float) -> tuple[Array, Array]:
    """Settles the ties of (tokens, outputs) logits for the first column and for the last, along a new first axis.

    It gives the winning columns, and the logits with the winner of each tie raised above the others.
    """
    columns, highest = jnp.arange(logits.shape[1])[None], logits.max(1, keepdims=True)
    lead = least_lead(highest, margin)
    is_close = logits >= highest - lead
    # A row with NaN has no close column, and so ties between its first and its last.
    first, last = jnp.where(is_close, columns, columns.max()).min(1), jnp.where(is_close, columns, 0).max(1)
    winners = jnp.stack([first, last])
    is_raised = (winners[:, :, None] == columns[None]) & (first != last)[None, :, None]
    return winners, jnp.where(is_raised, (highest + lead)[None], logits[None])


def worse_way(buckets: Sequence[Metrics]) -> list[Metrics]:
    """Takes a split's scores of shape (examples, 2, ...), and keeps the way that gets fewer tokens right."""
    right = jnp.stack([bucket["accuracy"].sum(0) for bucket in buckets]).sum(0)
    is_last = right[1] < right[0]
    return [{name: jnp.where(is_last, both[:, 1], both[:, 0]) for name, both in own.items()} for own in buckets]


def handicapped(logits: Array, right_column: Array) -> Array:
    """Lowers one column of (beams, outputs) logits, so that it loses its ties. That spares decoding twice."""
    is_right = jnp.arange(logits.shape[1])[None] == right_column
    return jnp.where(is_right, logits - least_lead(logits), logits)
