"""The training loop, for any family: a pure function from seeds and traced settings to outputs."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from xorjax.engine.family import Family, Metrics, Outputs, Tree
from xorjax.runs import curve_steps


def train_chunk(family: Family, stride: int, tuned: bool, data: Tree, seeds: Array, traced: Tree) -> Outputs:
    """Trains runs side by side. Inputs and outputs have the runs on their first axis."""
    train = partial(_train, family, stride, data)
    start = partial(_start, family)
    if not family.broadcasts:
        return _each_run(lambda seed, traced: train(*start(seed, traced), traced), len(seeds))(seeds, traced)

    def train_runs_last(seeds: Array, traced: Tree) -> Outputs:
        traced = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), traced)
        outputs = train(*jax.vmap(start, in_axes=-1, out_axes=-1)(seeds, traced), traced)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), outputs)

    if not tuned:
        return train_runs_last(seeds, traced)
    # One native function for the whole chunk. XLA's CPU runtime would otherwise compile each of a step's
    # fifty tiny kernels apart, and dispatch them through a thread pool.
    return set_xla_metadata(jax.jit(train_runs_last)(seeds, traced), xla_cpu_small_call="true", inlineable="false")


def _each_run(train: Callable[..., Outputs], lanes: int) -> Callable[..., Outputs]:
    if lanes > 1:
        return jax.vmap(train)
    # Even a batch axis of size 1 turns plain matrix products into slower batched ones.
    return lambda *args: jax.tree.map(lambda x: x[None], train(*jax.tree.map(lambda x: x[0], args)))


def _start(family: Family, seed: Array, traced: Tree) -> tuple[Tree, Tree, Array]:
    # Keys come from the seed alone, so cells with the same seed are paired. Any two Threefry keys give
    # independent streams.
    init_key, batch_key = (
        jax.random.wrap_key_data(jnp.stack([jnp.uint32(stream), seed]), impl="threefry2x32") for stream in (0, 1)
    )
    return family.init(init_key, traced), family.trainable(traced), batch_key


def _train(family: Family, stride: int, data: Tree, params: Tree, trainable: Tree, key: Array, traced: Tree) -> Outputs:
    optimiser = family.optimiser(traced)

    def step(index: Array, state: Tree) -> Tree:
        params, moments = state
        batch = family.batch(key, index, traced, data)
        # Runs share no parameter, so the gradient of their sum is each run's own.
        grads = jax.grad(lambda params: family.loss(params, batch, traced).sum())(params)
        updates, moments = optimiser.update(grads, moments, params)
        # A select, not a product: a frozen tensor keeps its bits whatever its update is, NaN included.
        return jax.tree.map(lambda on, p, u: jnp.where(on, p + u, p), trainable, params, updates), moments

    def monitor_then_train(state: Tree, start: Array) -> tuple[Tree, Metrics]:
        point = family.monitor(state[0], traced, data)
        return jax.lax.fori_loop(start, jnp.minimum(start + stride, family.steps), step, state), point

    starts = jnp.asarray(curve_steps(family.steps, stride), jnp.int32)
    (params, _), curves = jax.lax.scan(monitor_then_train, (params, optimiser.init(params)), starts)
    return Outputs(params, curves, family.evaluate(params, traced, data))
