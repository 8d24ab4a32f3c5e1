"""The training loop, for any family: a pure function from traced settings to outputs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from xorjax.engine.family import Family, Metrics, Outputs, Tree
from xorjax.runs import STEP_LOSS, curve_steps


def train_chunk(family: Family, every_step: bool, tuned: bool, data: Tree, traced: Tree) -> Outputs:
    """Trains runs side by side. Inputs and outputs have the runs on their first axis."""
    train = partial(_train, family, every_step, data)
    if not family.broadcasts:
        if len(traced["initial"]) > 1:
            return jax.vmap(train)(traced)
        # Even a batch axis of size 1 turns plain matrix products into slower batched ones.
        return jax.tree.map(lambda x: x[None], train(jax.tree.map(lambda x: x[0], traced)))

    def train_runs_last(traced: Tree) -> Outputs:
        outputs = train(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), traced))
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), outputs)

    if not tuned:
        return train_runs_last(traced)
    # One native function for the whole chunk. XLA's CPU runtime would otherwise compile each of a step's
    # fifty tiny kernels apart, and dispatch them through a thread pool.
    return set_xla_metadata(jax.jit(train_runs_last)(traced), xla_cpu_small_call="true", inlineable="false")


def _train(family: Family, every_step: bool, data: Tree, traced: Tree) -> Outputs:
    optimiser, initial, trains = family.optimiser(traced), traced["initial"], traced["trains"]

    def step(index: Array, state: Tree) -> Tree:
        params, moments, losses = state
        batch = family.batch(index, traced, data)
        loss, pull_back = jax.vjp(lambda params: family.loss(params, batch, traced), params)
        # Runs share no parameter, so the gradient of the sum of their losses is each run's own.
        updates, moments = optimiser.update(*pull_back(jnp.ones_like(loss)), moments, params)
        # A select, not a product: a frozen tensor keeps its bits whatever its update is, NaN included.
        return (
            jnp.where(trains, params + updates, params),
            moments,
            losses.at[index].set(loss) if every_step else losses,
        )

    def monitor_then_train(carry: Tree, segment: tuple[Array, Array, Array]) -> tuple[Tree, Metrics]:
        (state, average), (start, stop, share) = carry, segment
        point = family.monitor(state[0], traced, data)
        average = None if average is None else average + share * state[0]
        return (jax.lax.fori_loop(start, stop, step, state), average), point

    # The last segment is empty: it only monitors the trained model.
    starts = jnp.asarray(curve_steps(family.steps), jnp.int32)
    averaged = min(family.average_last, len(starts) - 1)
    shares = jnp.zeros(len(starts), initial.dtype).at[-averaged:].set(1 / averaged)
    losses = jnp.zeros((family.steps, *initial.shape[1:]), initial.dtype) if every_step else None
    carry = (initial, optimiser.init(initial), losses), jnp.zeros_like(initial) if averaged > 1 else None
    segments = starts, jnp.append(starts[1:], starts[-1]), shares
    ((params, _, losses), average), curves = jax.lax.scan(monitor_then_train, carry, segments)

    params = params if average is None else jnp.where(trains, average, params)
    return Outputs(
        params, curves | ({} if losses is None else {STEP_LOSS: losses}), family.evaluate(params, traced, data)
    )
