"""The training loop, for any family: pure functions from traced settings to outputs.

A run has three stages: `start`, `advance` and `finish`. A long one advances in stretches, and is saved between them.
A long evaluation is a fourth stage, `evaluate_slice`, whose results `finish` only joins.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.core.runs import STEP_LOSS, checkpoint_steps
from xorjax.engine.accelerator import burst_steps
from xorjax.engine.group import TEAM, Group, Outputs, Run, Tree
from xorjax.engine.lookups import sums_into_rows_as_products
from xorjax.engine.precision import in_precision, rounded
from xorjax.engine.rewriting import call_rewritten


class Notes(NamedTuple):
    """What a run keeps from the points of its curves. What its group does not ask for is None."""

    curves: Array
    """A row for each point, and a column for each curve."""
    average: Array | None
    best: tuple[Array, Array] | None
    """The lowest validation loss so far, and the parameters that had it."""


class State(NamedTuple):
    """All that a run carries from step to step."""

    params: Array
    moments: Tree
    losses: Array | None
    """Every step's loss, if that is asked for. One more entry takes those of any steps past the end."""
    notes: Notes
    watched: Array | None = None
    """The group's further curves, laid out as the others."""
    slices: Tree = None
    """The stacked results of `evaluate_slice`, which only `finish` is given."""


def average_shares(group: Group) -> NDArray[np.float32]:
    """The weight of each of the group's points in the averaged model."""
    averaged = checkpoint_steps(group.steps)[1:][-group.average_last :]
    return (np.isin(group.points, averaged) / len(averaged)).astype(np.float32)


Stage = Callable[[Tree, Tree], Tree]
"""A function of `(data, stretch)`, which all runs share, and of a run's own `(run, state)`."""


def stage_of_run(name: str, group: Group, every_step: bool) -> Stage:
    """Gives a stage for one run. `start` and `advance` return its state, and `finish` its outputs."""

    def stage(shared: Tree, own: Tree) -> Tree:
        (data, stretch), (run, state) = shared, own
        return getattr(_Stages(group, every_step, data, run), name)(state, *stretch)

    return stage


def whole_stretch(group: Group) -> tuple[np.int32, np.int32]:
    return np.int32(0), np.int32(group.steps)


def usual_arguments(stage: str, group: Group) -> tuple[np.int32, ...]:
    """Gives an example of the numbers that a stage takes beside its state."""
    return {"advance": whole_stretch(group), "evaluate_slice": (np.int32(0),)}.get(stage, ())


def with_watching(group: Group, advance: Stage, watch: Stage) -> Stage:
    """Makes the `advance` of a group that has further curves, from that of its `for_training` and its own `watch`."""

    def stage(shared: Tree, own: Tree) -> State:
        (data, stretch), (runs, state) = shared, own

        def segment(point: Array, first: Array, last: Array, is_due: Array, state: State) -> State:
            trained = advance((data, (first, last)), (runs, state._replace(watched=None)))
            trained = trained._replace(watched=state.watched)
            watched = jax.lax.cond(is_due, lambda: watch((data, (point,)), (runs, trained)), lambda: state.watched)
            return trained._replace(watched=watched)

        return _in_segments(group, segment, state, *stretch)

    return stage


def _in_segments(group: Group, segment: Callable[..., State], state: State, start: Array, stop: Array) -> State:
    """Cuts a stretch at the group's points, and calls `segment(point, first, last, is_due, state)` on each part.

    A part leads up to its point, and `is_due` says whether it gets there.
    """
    points = group.points.astype(np.int32)
    # The last segment has no end, so that steps can be timed without observations.
    bounds = jnp.asarray([0, *points, np.iinfo(np.int32).max], jnp.int32)

    def within_stretch(point: Array, state: State) -> State:
        first, last = bounds[point], bounds[point + 1]
        return segment(point, jnp.maximum(first, start), jnp.minimum(last, stop), last <= stop, state)

    observed = jnp.where(start > 0, (points <= start).sum(), 0)
    return jax.lax.fori_loop(observed, (points < stop).sum() + 1, within_stretch, state)


@dataclass(frozen=True)
class _Stages:
    group: Group
    every_step: bool
    data: Tree
    run: Run

    def start(self, _: None) -> State:
        group, initial = self.group, self.run.initial
        notes = Notes(
            curves=jnp.zeros((len(group.points), len(group.curves)), initial.dtype),
            average=jnp.zeros_like(initial) if average_shares(group)[-1] < 1 else None,
            best=(jnp.full((), jnp.inf, initial.dtype), initial) if group.keeps_best else None,
        )
        losses = jnp.zeros(group.steps + 1, initial.dtype) if self.every_step else None
        watched = jnp.zeros((len(group.points), len(group.watched)), initial.dtype) if group.watched else None
        return State(initial, group.optimiser(self.run).init(group.split(initial)), losses, notes, watched)

    def advance(self, state: State, start: Array, stop: Array) -> State:
        """Takes the steps from `start` up to `stop`, and observes the model at each point of the curves on the way."""

        def segment(point: Array, first: Array, last: Array, is_due: Array, state: State) -> State:
            state = self._steps(first, last, state)
            observe = partial(self._observe, point, state.params)
            return state._replace(notes=jax.lax.cond(is_due, observe, lambda notes: notes, state.notes))

        return _in_segments(self.group, segment, state, start, stop)

    def watch(self, state: State, point: Array) -> Array:
        """Gives the further curves, with this point added."""
        figures = self.group.watch(self.group.split(state.params), self.run, self.data)
        return _with_row(cast(Array, state.watched), point, jnp.stack([figures[name] for name in self.group.watched]))

    def evaluate_slice(self, state: State, index: Array) -> Tree:
        return self.group.evaluate_slice(self.group.split(self._trained(state)), self.run, self.data, index)

    def finish(self, state: State) -> Outputs:
        params = self._trained(state)
        curves = dict(zip(self.group.curves, state.notes.curves.T, strict=True))
        curves |= {} if state.watched is None else dict(zip(self.group.watched, state.watched.T, strict=True))
        curves |= {} if state.losses is None else {STEP_LOSS: state.losses[:-1]}
        given = self.group.split(params), self.run, self.data
        metrics = self.group.join_slices(*given, state.slices) if self.group.slices > 1 else self.group.evaluate(*given)
        return Outputs(params, curves, metrics)

    def _trained(self, state: State) -> Array:
        """Gives the parameters of the trained model: the last, the best or the averaged ones."""
        notes = state.notes
        params = state.params if notes.best is None else notes.best[1]
        return params if notes.average is None else jnp.where(self.run.trains, notes.average, params)

    def _observe(self, point: Array, params: Array, notes: Notes) -> Notes:
        figures = self.group.monitor(self.group.split(params), self.run, self.data)
        row = jnp.stack([figures[name] for name in self.group.curves])
        notes = notes._replace(curves=_with_row(notes.curves, point, row))
        if notes.average is not None:
            notes = notes._replace(average=notes.average + jnp.asarray(average_shares(self.group))[point] * params)
        if notes.best is not None:
            now = figures[self.group.chosen_by], params
            is_checkpoint = jnp.asarray(np.isin(self.group.points, checkpoint_steps(self.group.steps)))[point]
            is_best = is_checkpoint & (now[0] < notes.best[0])
            notes = notes._replace(best=jax.tree.map(partial(jnp.where, is_best), now, notes.best))
        return notes

    def _steps(self, start: Array, stop: Array, state: State) -> State:
        """Takes these steps. An accelerator takes them in bursts of a fixed length, and drops any that are spare.

        In a loop whose length it does not know, XLA's GPU runtime waits for the host after every turn.
        """
        if self.group.platform == "cpu":
            return jax.lax.fori_loop(start, stop, self._step, state)
        length = burst_steps(self.group)

        def step_if_due(state: State, index: Array) -> tuple[State, None]:
            stepped = self._step(index, state)
            new, old = (stepped.params, stepped.moments), (state.params, state.moments)
            params, moments = jax.tree.map(partial(jnp.where, index < stop), new, old)
            # A spare step's loss may stay, since the real step of that index writes over it.
            return stepped._replace(params=params, moments=moments), None

        def burst(number: Array, state: State) -> State:
            return jax.lax.scan(step_if_due, state, start + number * length + jnp.arange(length))[0]

        return jax.lax.fori_loop(0, (stop - start + length - 1) // length, burst, state)

    def _step(self, index: Array, state: State) -> State:
        group, run, params = self.group, self.run, state.params
        buckets = [partial(self._loss_and_gradient, bucket, index) for bucket in range(group.buckets)]
        loss, grads = jax.lax.switch(group.bucket(index), buckets, params) if buckets[1:] else buckets[0](params)
        if group.team > 1:
            loss, grads = jax.lax.psum((loss, grads), TEAM)
        # Frozen and switched-off tensors have gradients too, which must not count towards a norm.
        grads = grads if group.all_train else jnp.where(run.trains, grads, 0)
        updates, moments = group.optimiser(run).update(group.split(grads), state.moments, group.split(params))
        return state._replace(
            # A select, not a product: a frozen tensor keeps its bits whatever its update is, NaN included.
            params=jnp.where(run.trains, optax.apply_updates(params, group.join(updates)), params),
            moments=moments,
            losses=None if state.losses is None else _with_row(state.losses, index, loss),
        )

    def _loss_and_gradient(self, bucket: int, index: Array, params: Array) -> tuple[Array, Array]:
        group, batch = self.group, self.group.batch(index, self.run, self.data, bucket)
        if group.precision == "bfloat16":
            # The optimiser keeps the float32 weights. What does not train may be a table that has to stay exact.
            params = jnp.where(self.run.trains, rounded(params), params)
        on_batch = partial(self._on_batch, batch, params)
        if group.platform != "cpu":
            on_batch = partial(call_rewritten, sums_into_rows_as_products, on_batch)
        return in_precision(group.precision, group.platform, on_batch)

    def _on_batch(self, batch: Tree, params: Array) -> tuple[Array, Array]:
        pieces = self.group.pieces(batch) if self.group.platform == "cpu" else None

        of = partial(jax.value_and_grad(self.group.loss), self.group.split(params), run=self.run)
        if pieces is None:
            loss, grads = of(batch)
        else:
            zeros = jax.tree.map(jnp.zeros_like, (params[0], self.group.split(params)))
            loss, grads = jax.lax.scan(lambda sums, one: (jax.tree.map(jnp.add, sums, of(one)), None), zeros, pieces)[0]
        return loss, self.group.join(grads)


def _with_row(array: Array, index: Array, row: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, row.astype(array.dtype), index, 0)
