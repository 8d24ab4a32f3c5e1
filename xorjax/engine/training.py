"""The training loop, for any family: pure functions from traced settings to outputs.

A short run is `whole`. A long one is driven from the host through the same four stages, so it can be saved midway.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from numpy.typing import NDArray

from xorjax.engine.family import TEAM, Family, Metrics, Outputs, Tree
from xorjax.runs import STEP_LOSS, curve_steps


class State(NamedTuple):
    """All that a run carries from step to step. What its family does not ask for is None."""

    params: Array
    moments: Tree
    losses: Array | None
    average: Array | None
    best: tuple[Array, Array] | None
    """The lowest validation loss so far, and the parameters that had it."""


def average_shares(family: Family) -> NDArray[np.float32]:
    """The weight of each point of the curves in the averaged model."""
    points = len(curve_steps(family.steps))
    averaged = min(family.average_last, points - 1)
    return np.where(np.arange(points) >= points - averaged, 1 / averaged, 0).astype(np.float32)


@dataclass(frozen=True)
class _Run:
    """Each stage takes the state, and gives the next state and a result."""

    family: Family
    every_step: bool
    tuned: bool
    """For a CPU."""
    data: Tree
    traced: Tree

    def start(self, _: None) -> tuple[State, None]:
        family, initial = self.family, self.traced["initial"]
        state = State(
            params=initial,
            moments=family.optimiser(self.traced).init(initial),
            losses=jnp.zeros((family.steps, *initial.shape[1:]), initial.dtype) if self.every_step else None,
            average=jnp.zeros_like(initial) if average_shares(family)[-1] < 1 else None,
            best=(jnp.full((), jnp.inf, initial.dtype), initial) if family.keeps_best else None,
        )
        return state, None

    def observe(self, state: State, share: Array) -> tuple[State, Metrics]:
        point = self.family.monitor(state.params, self.traced, self.data)
        if state.average is not None:
            state = state._replace(average=state.average + share * state.params)
        if state.best is not None:
            now = point["validation_nll"], state.params
            state = state._replace(best=jax.tree.map(partial(jnp.where, now[0] < state.best[0]), now, state.best))
        return state, point

    def advance(self, state: State, start: Array, stop: Array) -> tuple[State, None]:
        return jax.lax.fori_loop(start, stop, self._step, state), None

    def finish(self, state: State) -> tuple[None, Outputs]:
        params = state.params if state.best is None else state.best[1]
        params = params if state.average is None else jnp.where(self.traced["trains"], state.average, params)
        curves = {} if state.losses is None else {STEP_LOSS: state.losses}
        return None, Outputs(params, curves, self.family.evaluate(params, self.traced, self.data))

    def whole(self, _: None) -> tuple[None, Outputs]:
        def observe_then_advance(state: State, segment: tuple[Array, Array, Array]) -> tuple[State, Metrics]:
            state, point = self.observe(state, segment[0])
            return self.advance(state, *segment[1:])[0], point

        # The last segment is empty: it only observes the trained model.
        starts = curve_steps(self.family.steps).astype(np.int32)
        segments: Any = average_shares(self.family), starts, np.append(starts[1:], starts[-1])
        state, curves = jax.lax.scan(observe_then_advance, self.start(None)[0], segments)
        outputs = self.finish(state)[1]
        return None, outputs._replace(curves=curves | outputs.curves)

    def _step(self, index: Array, state: State) -> State:
        family, traced, params = self.family, self.traced, state.params
        buckets = [partial(self._loss_and_gradient, bucket, index) for bucket in range(family.buckets)]
        loss, grads = jax.lax.switch(family.bucket(index), buckets, params) if buckets[1:] else buckets[0](params)
        if family.team > 1:
            loss, grads = jax.lax.psum((loss, grads), TEAM)
        updates, moments = family.optimiser(traced).update(grads, state.moments, params)
        return state._replace(
            # A select, not a product: a frozen tensor keeps its bits whatever its update is, NaN included.
            params=jnp.where(traced["trains"], params + updates, params),
            moments=moments,
            losses=None if state.losses is None else state.losses.at[index].set(loss),
        )

    def _loss_and_gradient(self, bucket: int, index: Array, params: Array) -> tuple[Array, Array]:
        batch = self.family.batch(index, self.traced, self.data, bucket)
        pieces = self.family.pieces(batch) if self.tuned else None

        def of(batch: Tree) -> tuple[Array, Array]:
            loss, pull_back = jax.vjp(lambda params: self.family.loss(params, batch, self.traced), params)
            # Runs share no parameter, so the gradient of the sum of their losses is each run's own.
            return loss, pull_back(jnp.ones_like(loss))[0]

        if pieces is None:
            return of(batch)
        zeros = jnp.zeros((), params.dtype), jnp.zeros_like(params)
        return jax.lax.scan(lambda sums, piece: (jax.tree.map(jnp.add, sums, of(piece)), None), zeros, pieces)[0]


def run_stage(
    stage: str, family: Family, every_step: bool, tuned: bool, data: Tree, numbers: Tree, traced: Tree, state: Tree
) -> tuple[Tree, Tree]:
    """One stage for a chunk of runs side by side. `traced` and the result have the runs on their first axis."""

    def one(traced: Tree, state: Tree) -> tuple[Tree, Tree]:
        return getattr(_Run(family, every_step, tuned, data, traced), stage)(state, *numbers)

    if not family.broadcasts:
        if len(traced["initial"]) > 1:
            return jax.vmap(one)(traced, state)
        # Even a batch axis of size 1 turns plain matrix products into slower batched ones.
        return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], (traced, state))))

    def runs_last(traced: Tree, state: Tree) -> tuple[Tree, Tree]:
        state, result = one(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), traced), state)
        return state, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), result)

    if not tuned or stage not in ("whole", "advance"):
        return runs_last(traced, state)
    # One native function for the whole chunk. XLA's CPU runtime would otherwise compile each of a step's
    # fifty tiny kernels apart, and dispatch them through a thread pool.
    return set_xla_metadata(jax.jit(runs_last)(traced, state), xla_cpu_small_call="true", inlineable="false")
