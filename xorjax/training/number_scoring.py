"""The loss and the metrics of a regression. The model's one logit is its prediction of the standardised output."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from xorjax.engine.group import Metrics
from xorjax.metrics.plug_in import Answer
from xorjax.models.network import Network
from xorjax.tasks.encoding import PAD, Arrays, Dataset
from xorjax.tasks.scaling import Scale
from xorjax.training.mapping import joined
from xorjax.training.scoring import Measures, logits_where_asked, measured


def squared_errors(logits: Array, targets: Array) -> Array:
    """The squared error at each position, and zero where nothing is asked."""
    return jnp.where(targets != PAD, optax.squared_error(logits[..., 0], targets), 0)


def score_number(network: Network, dataset: Dataset, measures: Measures, scale: Scale, example: Arrays) -> Metrics:
    """Gives an example's standardised prediction and truth. Plug-in metrics get both in the user's units."""
    source, tokens, targets = map(jnp.asarray, example)
    if measures:
        logits = network.logits(source, tokens)
    else:
        (logits,), (targets,) = logits_where_asked(network, jax.tree.map(lambda x: x[None], example), dataset)
    is_asked = targets != PAD
    truths = jnp.where(is_asked, scale.mean + scale.spread * targets, 0)
    answer = Answer(scale.mean + scale.spread * logits, truths, is_asked, tokens)
    # No plug-in metric can have the name of a key such as `output`.
    scores = {"answers": jnp.where(is_asked, logits[:, 0], 0).sum(keepdims=True), "output": targets.sum()}
    return scores | {name: measure(answer) for name, measure in measures.items()}


def number_summary(buckets: Sequence[Metrics], measures: Iterable[str], scale: Scale) -> Metrics:
    """Gives a split's `rmse`, `mae` and `r2` in the user's units, and its `loss` on the standardised output."""
    each = joined(buckets)
    truths = each["output"]
    errors = each["answers"][:, 0] - truths
    loss, variance = jnp.mean(errors**2), jnp.var(truths - truths[0])
    return measured(each, measures) | {
        "loss": loss,
        "rmse": scale.spread * jnp.sqrt(loss),
        "mae": scale.spread * jnp.abs(errors).mean(),
        # Where all the truths are equal it is undefined, and 0 by convention.
        "r2": jnp.where(variance > 0, 1 - loss / variance, 0),
    }
