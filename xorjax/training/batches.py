"""Draws the training batches. They follow from the seed and step alone, which pairs the cells."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.engine.group import TEAM
from xorjax.parts import noise
from xorjax.study.train_config import Stages
from xorjax.tasks.curriculum import OpenRows, open_rows, stage_at
from xorjax.tasks.encoding import PAD, Arrays, Dataset

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


class Batch(NamedTuple):
    examples: Any
    stream: Array
    """For dropout."""
    asked: Array
    """How many tokens count, over all the devices that share the batch."""
    part: Any
    """Which part of the batch this device has."""


def batch_shapes(dataset: Dataset, batch_size: int) -> list[tuple[int, int, int, float]]:
    """Lists for each bucket the rows of a batch, its source and token columns, and its share of the steps."""
    if dataset.window:
        return [(batch_size, 0, dataset.window, 1.0)]
    buckets = dataset.splits["train"]
    rows = [min(batch_size, len(bucket.tokens)) for bucket in buckets]
    batches = np.array([len(bucket.tokens) for bucket in buckets]) / rows
    shares = (batches / batches.sum()).tolist()
    return [(n, b.source.shape[1], b.tokens.shape[1], s) for n, b, s in zip(rows, buckets, shares, strict=True)]


def bucket_at(dataset: Dataset, batch_size: int, step: Array, stages: Stages = ()) -> Array:
    """Chooses a step's bucket, by golden-ratio strides. It is the same for every seed, so all runs take one branch."""
    shares = np.array([[share for *_, share in batch_shapes(dataset, batch_size)]])
    if stages:
        shares = shares * np.array([open_rows(own, stages).size / len(own) for own in dataset.train_lengths]).T
        shares /= shares.sum(1, keepdims=True)
    ends = (shares.cumsum(1)[:, :-1].clip(max=1) * (2**32 - 1)).astype(np.uint32)
    own_ends = jnp.asarray(ends)[stage_at(stages, step)] if stages else ends[0]
    return (step.astype(jnp.uint32) * _GOLDEN_RATIO >= own_ends).sum()


def draw_batch(
    train: Arrays, batch_size: int, window: int | None, team: int, stream: Array, allowed: OpenRows | None = None
) -> Batch:
    """Draws from one bucket, and under a curriculum from the rows that the step's stage has `allowed`."""
    draws = noise.random_bits(noise.substream(stream, "rows"), (batch_size,))
    examples: Any = jax.tree.map(jnp.asarray, train)
    if window:
        at = (draws % np.uint32(train.tokens.shape[1] - window + 1)).astype(int)[:, None] + jnp.arange(window)[None]
        examples = Arrays(np.zeros((batch_size, 0), np.int32), examples.tokens[0][at], examples.targets[0][at])
    elif allowed and batch_size < len(train.tokens):
        chosen = allowed.order[draws % allowed.size.clip(1).astype(jnp.uint32)]
        examples = jax.tree.map(lambda x: x[chosen], examples)
    elif allowed:
        examples = jax.tree.map(lambda x: x[allowed.order], examples)
        is_open = jnp.arange(len(train.tokens)) < allowed.size
        examples = examples._replace(targets=jnp.where(is_open[:, None], examples.targets, PAD))
    elif batch_size < len(train.tokens):
        examples = jax.tree.map(lambda x: x[draws % np.uint32(len(x))], examples)
    asked = (examples.targets != PAD).sum()
    if team == 1:
        return Batch(examples, stream, asked, 0)

    part, count = jax.lax.axis_index(TEAM), len(examples.tokens)
    size = -(-count // team)
    rows = part * size + jnp.arange(size)
    source, tokens, targets = (jnp.asarray(x)[rows % count] for x in examples)
    return Batch((source, tokens, jnp.where(rows[:, None] < count, targets, PAD)), stream, asked, part)


def split_batch(batch: Batch, count: int) -> Batch:
    """Splits a batch into equal parts, stacked on a new first axis. Each draws the dropout that it has in the whole."""
    examples = tuple(array.reshape(count, len(array) // count, array.shape[1]) for array in batch.examples)
    stream, asked = (jnp.broadcast_to(value, count) for value in (batch.stream, batch.asked))
    return Batch(examples, stream, asked, batch.part * count + jnp.arange(count))
