"""The loss and the metrics of a model of sequences."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from xorjax.engine.group import Metrics
from xorjax.metrics.plug_in import Answer
from xorjax.models.network import Network
from xorjax.tasks.asked import asked_in
from xorjax.tasks.encoding import FIRST_TOKEN, PAD, Arrays, Dataset
from xorjax.tasks.ties import both_ways, tie_margin
from xorjax.training.decoding import decode
from xorjax.training.mapping import joined

_NATS_A_BYTE = math.log(256)

Measures = Mapping[str, Callable[[Answer], Array]]


def token_losses(logits: Array, targets: Array, ids: range, smoothing: Any = 0.0, rare_id: int | None = None) -> Array:
    """Cross-entropy at each position, and zero where nothing is asked.

    A target that the vocabulary lacks costs saying `rare_id`, and then spelling it with bytes drawn at random.
    Without that price, the fewer tokens a model knew, the better its likelihood would be.
    """
    if rare_id is not None:
        spelling = jnp.maximum(-targets, 0) * _NATS_A_BYTE
        return token_losses(logits, jnp.where(targets < 0, rare_id, targets), ids, smoothing) + spelling
    labels = jax.nn.one_hot(targets - ids.start, len(ids), dtype=logits.dtype)
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, smoothing))
    return jnp.where(targets != PAD, losses, 0)


def logits_where_asked(network: Network, batch: Arrays, dataset: Dataset) -> tuple[Array, Array]:
    """Gives the logits and the targets of a batch, with most unasked positions left out."""
    source, tokens, targets = map(jnp.asarray, batch)
    if asked := asked_in(targets, dataset):
        return network.asked_logits(source, tokens, asked), asked.of(targets, axis=-1)
    return network.logits(source, tokens), targets


def token_f1(said: Array, targets: Array, ids: range) -> Array:
    """F1 of the two bags of tokens. An unknown target is in the bag, and matches nothing."""
    ours, theirs = (jnp.bincount(tokens.clip(PAD), length=ids.stop)[FIRST_TOKEN:] for tokens in (said, targets))
    total = ours.sum() + theirs.sum() + (targets < 0).sum()
    return jnp.where(total > 0, 2 * jnp.minimum(ours, theirs).sum() / total, 1)


def score_example(
    network: Network, example: Arrays, dataset: Dataset, measures: Measures, everywhere: bool = False
) -> Metrics:
    """Scores the likeliest token at each asked position, given the true tokens before it.

    Each figure comes twice, for the two ways of settling ties.
    With `everywhere` no position is left out, which test examples need if they may ask for more than the others.
    """
    ids, (source, tokens, targets) = network.output_ids, map(jnp.asarray, example)
    if measures or everywhere:
        logits = network.logits(source, tokens)
    else:
        (logits,), (targets,) = logits_where_asked(network, jax.tree.map(lambda x: x[None], example), dataset)
    is_asked = targets != PAD
    columns = jnp.where(targets < 0, -1, is_asked * (targets - ids.start))
    nll = token_losses(logits, targets, ids, rare_id=dataset.rare_id).sum()

    def scores(winners: Array, settled_logits: Array) -> Metrics:
        said = jnp.where(is_asked, winners + ids.start, PAD)
        counts = {"asked": is_asked.sum(), "accuracy": (is_asked & (said == targets)).sum(), "nll": nll}
        answer = Answer(settled_logits, columns, is_asked, tokens)
        return counts | {name: measure(answer) for name, measure in measures.items()} | _judged(said, targets, ids)

    return jax.vmap(scores)(*both_ways(logits, tie_margin(network, dataset)))


def decode_example(network: Network, example: Arrays, length: int, beam: int, length_penalty: Any) -> Metrics:
    """Scores the network's own output. It may grow to this total length, or to the example's if that is more."""
    source, tokens, targets = map(jnp.asarray, example)
    prompt = jnp.where(jnp.arange(len(tokens)) <= (targets != PAD).argmax(), tokens, PAD)
    prompt, targets = (jnp.pad(x, (0, max(length - len(x), 0))) for x in (prompt, targets))
    return _judged(decode(network, source, prompt, beam, length_penalty, targets), targets, network.output_ids)


def _judged(said: Array, targets: Array, ids: range) -> Metrics:
    return {"answers": said, "exact_match": (said == targets).all(), "token_f1": token_f1(said, targets, ids)}


def summary(buckets: Sequence[Metrics], measures: Iterable[str] = ()) -> Metrics:
    """Gives a split's metrics from its examples' scores. Accuracy and NLL are per asked token."""
    each = joined([{name: values for name, values in bucket.items() if name != "answers"} for bucket in buckets])
    metrics = {name: each[name].sum(dtype=jnp.float32) / each["asked"].sum() for name in ("accuracy", "nll")}
    metrics |= {name: each[name].mean(dtype=jnp.float32) for name in ("exact_match", "token_f1")}
    return metrics | measured(each, measures) | {"perplexity": jnp.exp(metrics["nll"])}


def measured(each: Metrics, measures: Iterable[str]) -> Metrics:
    """Gives the plug-in metrics, from each example's total and weight."""
    return {name: each[name][:, 0].sum() / each[name][:, 1].sum() for name in measures}
