"""Maps a function of one example over buckets of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.engine.group import TEAM, Metrics
from xorjax.models.network import Network
from xorjax.tasks.encoding import Arrays, Buckets

T = TypeVar("T")


def of_like_buckets(function: Callable[[Arrays], Metrics], splits: Buckets) -> dict[str, list[Metrics]]:
    """Calls a function of examples on each bucket. Those of one width go together, so that it is compiled once."""
    like = defaultdict(list)
    for name, buckets in splits.items():
        for number, bucket in enumerate(buckets):
            like[bucket.source.shape[1], bucket.tokens.shape[1]].append((name, number))
    results = {}
    for places in like.values():
        together = [splits[name][number] for name, number in places]
        found, start = function(joined(together)), 0
        for place, bucket in zip(places, together, strict=True):
            results[place] = {name: values[start : start + len(bucket.tokens)] for name, values in found.items()}
            start += len(bucket.tokens)
    return {name: [results[name, number] for number in range(len(buckets))] for name, buckets in splits.items()}


def for_each_example(
    function: Callable[[Arrays], Metrics],
    network: Network,
    bucket: Arrays,
    team: int,
    beam: int = 1,
    shows_attention: bool = False,
) -> Metrics:
    """Maps a function over the examples of a bucket, in batches that suit the device."""
    most = network.examples_at_once(bucket.source.shape[1] + bucket.tokens.shape[1], shows_attention) // beam
    return _in_batches(function, bucket, max(1, most), team)


def slice_of(bucket: Arrays, index: Array, slices: int) -> Arrays:
    """Gives one of so many equal slices of a bucket. The last are filled up with its first examples."""
    count = len(bucket.tokens)
    size = -(-count // slices)
    rows = (index * size + jnp.arange(size)) % count
    return jax.tree.map(lambda array: jnp.asarray(array)[rows], bucket)


def unsliced(stacked: Sequence[Metrics], split: Sequence[Arrays]) -> list[Metrics]:
    """Takes each bucket's scores with the leading axes (slices, examples), and gives those of its own examples."""
    return [
        {name: values.reshape(-1, *values.shape[2:])[: len(bucket.tokens)] for name, values in scores.items()}
        for scores, bucket in zip(stacked, split, strict=True)
    ]


def joined(trees: Sequence[T]) -> T:
    """Puts the examples of several buckets, or their scores, one after another."""
    return cast(T, jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees))


def _in_batches(function: Callable[[Arrays], Metrics], split: Arrays, most: int, team: int) -> Metrics:
    """Maps over equal batches, padding the last. `lax.map` would compile the model again for the remainder."""
    count = len(split.tokens)
    batches = -(-count // (most * team))
    size = -(-count // (batches * team))
    order = jnp.arange(batches * team * size).reshape(batches, team, size) % count

    def on_batch(rows: Array) -> Metrics:
        own = rows[jax.lax.axis_index(TEAM) if team > 1 else 0]
        results = jax.vmap(function)(jax.tree.map(lambda x: jnp.asarray(x)[own], split))
        # After every batch, since XLA ends the process when one device waits long for another.
        return jax.lax.all_gather(results, TEAM, tiled=True) if team > 1 else results

    results = jax.lax.map(on_batch, order)
    return {name: values.reshape(-1, *values.shape[2:])[:count] for name, values in results.items()}
