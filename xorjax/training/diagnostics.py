"""What a trained model's confidence and attention are like. docs/reference/diagnostics.md defines each score."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.engine.group import Metrics, Placement
from xorjax.models.architecture import Network
from xorjax.parts import noise
from xorjax.parts.biases.ascender import unit
from xorjax.tasks.encoding import END, FIRST_TOKEN, PAD, Arrays
from xorjax.training.batches import for_each_example, joined

BINS = 15
_NOISE = 0.1
_CLUSTER = 4

Sums = dict[str, Array]
"""For each score, its numerator and its denominator."""


def diagnose_examples(network: Network, split: Sequence[Arrays], placement: Placement) -> list[Sums]:
    """Gives each example's share of the diagnostics, bucket by bucket."""

    def measure(example: Arrays) -> Metrics:
        source, tokens, targets = map(jnp.asarray, example)
        logits, attentions = network.attentions(source, tokens)
        sums = [] if targets.dtype.kind == "f" else [_answer_sums(network, example, logits)]
        if source.dtype.kind == "f":
            # These are the values of numeric columns. None is padding, and only an encoder-decoder has them apart.
            is_apart = any(name.endswith("cross") for name in attentions)
            source = jnp.ones(len(source) * is_apart, int)
        for stack in ("encoder", "decoder"):
            is_real = (source if stack == "encoder" and len(source) else tokens) != PAD
            layers = [layer for name, layer in attentions.items() if name.startswith(stack) and name.endswith("self")]
            sums += [_attention_sums(layer["weights"], layer["visible"], is_real) for layer in layers]
            clusters = [_clusters(layer["x"], is_real) for layer in layers]
            for below, above in itertools.pairwise(clusters):
                overlap = (below & above).sum(-1) / (below | above).sum(-1).clip(1)
                sums.append({"cluster_persistence": _summed(overlap, is_real & below.any(-1))})
        totals: Any = {name: sum(each[name] for each in sums if name in each) for name in sorted(set().union(*sums))}
        return dict(totals)

    return [for_each_example(measure, network, bucket, placement, shows_attention=True) for bucket in split]


def summed_diagnostics(buckets: Sequence[Sums]) -> Metrics:
    """Sums up what `diagnose_examples` gives."""
    totals = {name: values.sum(0) for name, values in joined(buckets).items()}
    reliability = totals.pop("reliability", None)
    metrics = {name: total / jnp.maximum(weight, 1) for name, (total, weight) in totals.items()}
    if reliability is None:
        return metrics
    count, confidence, right = reliability
    return metrics | {"ece": jnp.abs(confidence - right).sum() / count.sum(), "reliability": reliability}


def _answer_sums(network: Network, example: Arrays, logits: Array) -> Sums:
    ids, (source, tokens, targets) = network.output_ids, map(jnp.asarray, example)
    shares = jax.nn.softmax(logits)
    is_asked, confidence = targets != PAD, shares.max(-1)
    bins = jnp.clip(jnp.ceil(confidence * BINS) - 1, 0, BINS - 1)
    in_bin = (is_asked[:, None] & (bins[:, None] == jnp.arange(BINS)[None])).astype(confidence.dtype)
    is_right = shares.argmax(-1) + ids.start == targets
    noisy = network.logits(*_with_noise(source, tokens, is_asked.argmax() if END in ids else len(tokens)))
    return {
        "noisy_accuracy": _summed(noisy.argmax(-1) + ids.start == targets, is_asked),
        "reliability": jnp.stack([jnp.ones_like(confidence), confidence, is_right]) @ in_bin,
    }


def _summed(values: Array, counts: Array) -> Array:
    return jnp.stack([jnp.where(counts, values, 0).sum(), counts.sum()]).astype(jnp.float32)


def _with_noise(source: Array, tokens: Array, last_input: Any) -> tuple[Array, Array]:
    """Replaces some input tokens by others of the same input. The draws follow from the example, so runs share them."""
    row = source if len(source) else tokens
    at = jnp.arange(len(row))
    is_input = (row >= FIRST_TOKEN) & ((at <= last_input) | (len(source) > 0))
    stream = noise.substream(noise.substream(row.astype(jnp.uint32), at).sum(where=is_input), "noise")
    chances, picks = (noise.random_bits(noise.substream(stream, tag), row.shape) for tag in ("chance", "pick"))
    others = row[jnp.argsort(~is_input)[picks % is_input.sum().clip(1).astype(jnp.uint32)]]
    row = jnp.where(is_input & (chances < np.uint32(_NOISE * 2**32)), others, row)
    return (row, tokens) if len(source) else (source, row)


def _attention_sums(weights: Array, visible: Array, is_real: Array) -> Sums:
    heads, at, seen = len(weights), jnp.arange(len(visible)), visible.sum(-1).clip(1)
    # Without softmax the weights are no distribution, so their sizes are made one.
    shares = jnp.abs(weights) / jnp.abs(weights).sum(-1, keepdims=True).clip(1e-30)
    is_far = 4 * jnp.abs(at[:, None] - at[None]) > is_real.sum()
    by_query = {
        "attention_entropy": jax.scipy.special.entr(shares).sum(-1).mean(0),
        "attention_sparsity": (visible[None] & (shares < 0.1 / seen[None, :, None])).sum(-1).mean(0) / seen,
        "long_range_share": (shares * is_far[None]).sum(-1).mean(0),
    }
    if heads > 1:
        directions = unit(shares)
        pairs = (directions.sum(0) ** 2).sum(-1) - (directions**2).sum((0, 2))
        by_query["head_redundancy"] = pairs / (heads * (heads - 1))
    return {name: _summed(values, is_real) for name, values in by_query.items()}


def _clusters(x: Array, is_real: Array) -> Array:
    allowed = is_real[None] & ~jnp.eye(len(x), dtype=bool)
    _, closest = jax.lax.top_k(jnp.where(allowed, unit(x) @ unit(x).T, -2), min(_CLUSTER, len(x)))
    return allowed & jax.nn.one_hot(closest, len(x), dtype=bool).any(1)
