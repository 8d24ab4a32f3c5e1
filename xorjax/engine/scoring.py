"""A Transformer's loss and metrics."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.engine.family import Metrics
from xorjax.models.decoding import decode
from xorjax.models.switching import may_be_on
from xorjax.models.transformer import Network
from xorjax.tasks.encoding import END, FIRST_TOKEN, PAD, Arrays

_EVALUATION_ELEMENTS = 2**18


def token_losses(logits: Array, targets: Array, ids: range, smoothing: Any = 0.0) -> Array:
    """Cross-entropy at each position, and zero where nothing is asked."""
    log_p = jax.nn.log_softmax(logits)
    losses = -jnp.where(targets[:, None] == jnp.arange(ids.start, ids.stop)[None], log_p, 0).sum(-1)
    if may_be_on(smoothing):
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(-1)
    return jnp.where(targets != PAD, losses, 0)


def token_f1(said: Array, targets: Array, ids: range) -> Array:
    """F1 of the two bags of tokens."""
    ours, theirs = (jnp.bincount(tokens, length=ids.stop)[FIRST_TOKEN:] for tokens in (said, targets))
    total = ours.sum() + theirs.sum()
    return jnp.where(total > 0, 2 * jnp.minimum(ours, theirs).sum() / total, 1)


def score_split(network: Network, split: Arrays, beam: int | None = None, length_penalty: Any = 0.0) -> Metrics:
    """Accuracy and NLL are per asked token, given the true tokens before it. With a `beam`, exact match and F1
    are those of the decoded output; without, of the likeliest token at each asked position."""
    ids = network.sizes.output_ids

    def score(example: Arrays) -> Metrics:
        source, tokens, targets = map(jnp.asarray, example)
        logits, is_asked = network.logits(source, tokens), targets != PAD
        said = jnp.where(is_asked, logits.argmax(-1) + ids.start, PAD)
        counts = {
            "asked": is_asked.sum(),
            "accuracy": (is_asked & (said == targets)).sum(),
            "nll": token_losses(logits, targets, ids).sum(),
        }
        if beam and END in ids:
            prompt = jnp.where(jnp.arange(len(tokens)) <= is_asked.argmax(), tokens, PAD)
            said = decode(network, source, prompt, beam, length_penalty)
        return counts | {"exact_match": (said == targets).all(), "token_f1": token_f1(said, targets, ids)}

    length = split.source.shape[1] + split.tokens.shape[1]
    elements = length * (network.sizes.heads * length + network.sizes.d_ff + len(ids)) * (beam or 1)
    each = _in_batches(score, split, max(1, _EVALUATION_ELEMENTS // elements))
    metrics = {name: each[name].sum(dtype=jnp.float32) / each["asked"].sum() for name in ("accuracy", "nll")}
    metrics |= {name: each[name].mean(dtype=jnp.float32) for name in ("exact_match", "token_f1")}
    return metrics | {"perplexity": jnp.exp(metrics["nll"])}


def _in_batches(function: Callable[[Arrays], Metrics], split: Arrays, most: int) -> Metrics:
    """`lax.map` with a batch size would compile the model a second time for the remainder; this pads instead."""
    count = len(split.tokens)
    batches = -(-count // most)
    size = -(-count // batches)
    order = jnp.arange(batches * size).reshape(batches, size) % count
    results = jax.lax.map(jax.vmap(function), jax.tree.map(lambda x: jnp.asarray(x)[order], split))
    return {name: values.ravel()[:count] for name, values in results.items()}
