"""The training loop of one run, as pure functions.

A run has three stages: `start`, `advance` and `finish`. A long one advances in stretches, and is saved between them.
A long evaluation is a fourth stage, `evaluate_slice`, whose results `finish` only sums up.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from xorjax.core.runs import CURVE_INTERVALS, FINAL_STEP, STEP_LOSS
from xorjax.engine.cost import accelerator_seconds
from xorjax.engine.group import DATA_AXIS, OVER_EXAMPLES, Group, LoopConfig, Outputs, Run, Tree
from xorjax.engine.precision import in_precision, rounded, scatter_add_as_product
from xorjax.engine.rewriting import call_rewritten

_BURST_SECONDS = 0.05

Stage = Callable[[Tree, Tree], Tree]
"""A function of `(data, arguments)`, which all runs share, and of a run's own `(run, state)`."""


class Stop(NamedTuple):
    """Where a run ends. It may take further steps beside runs that go on, but nothing of those is kept."""

    point: Array
    """The first point after the start at which it was solved, or until then the last."""
    params: Array


class History(NamedTuple):
    """What a run keeps from the points of its curves. What its group does not ask for is None."""

    curves: Array
    """A row for each point, and a column for each curve."""
    average: Array | None
    best: tuple[Array, Array] | None
    """The lowest validation loss so far, and the parameters that had it."""
    stop: Stop | None = None


class TrainState(NamedTuple):
    """All that a run carries from step to step."""

    params: Array
    opt_state: Tree
    losses: Array | None
    """Every step's loss, if that is asked for. One more entry takes those of any steps past the end."""
    history: History
    watched: Any = None
    """The group's further curves, laid out as the others."""
    slices: Tree = None
    """The stacked results of `evaluate_slice`, which only `finish` is given."""


def stage_of_run(name: str, group: Group) -> Stage:
    """Gives a stage for one run. `start` and `advance` return its state, and `finish` its outputs."""

    def stage(shared: Tree, per_run: Tree) -> Tree:
        (data, arguments), (run, state) = shared, per_run
        return _STAGES[name](_Training(group, run, data), state, *arguments)

    return stage


def example_arguments(stage: str, group: Group) -> tuple[np.int32, ...]:
    """Gives numbers that a stage can take beside its state. For `advance`, they are the whole training."""
    return {"advance": (np.int32(0), np.int32(group.loop.steps)), "evaluate_slice": (np.int32(0),)}.get(stage, ())


def burst_steps(group: Group) -> int:
    """Says how many steps an accelerator takes with no word from the host. Whole bursts nearly fill a curve's gaps."""
    gap = math.ceil(group.loop.steps / max(group.loop.curve_points - 1, CURVE_INTERVALS))
    step_seconds = accelerator_seconds(group.cost, 1)[0] / group.loop.steps
    return math.ceil(gap / math.ceil(gap * step_seconds / _BURST_SECONDS))


def with_watching(loop: LoopConfig, advance: Stage, watch: Stage) -> Stage:
    """Makes the `advance` of a group that has further curves, from that of its `for_training` and its own `watch`."""

    def stage(shared: Tree, per_run: Tree) -> TrainState:
        (data, stretch), (runs, state) = shared, per_run

        def segment(point: Array, first: Array, last: Array, is_due: Array, state: TrainState) -> TrainState:
            trained = advance((data, (first, last)), (runs, state._replace(watched=None)))
            trained = trained._replace(watched=state.watched)
            watched = jax.lax.cond(is_due, lambda: watch((data, (point,)), (runs, trained)), lambda: state.watched)
            return trained._replace(watched=watched)

        return _in_segments(loop, segment, state, *stretch)

    return stage


def _in_segments(loop: LoopConfig, segment: Any, state: TrainState, start: Array, stop: Array) -> TrainState:
    """Cuts a stretch at the loop's points, and calls `segment(point, first, last, is_due, state)` on each part.

    A part leads up to its point, and `is_due` says whether it gets there.
    """
    points = loop.points.astype(np.int32)
    # The last segment has no end, so that steps can be timed without observations.
    bounds = jnp.asarray([0, *points, np.iinfo(np.int32).max], jnp.int32)

    def within_stretch(point: Array, state: TrainState) -> TrainState:
        first, last = bounds[point], bounds[point + 1]
        return segment(point, jnp.maximum(first, start), jnp.minimum(last, stop), last <= stop, state)

    observed = jnp.where(start > 0, (points <= start).sum(), 0)
    return jax.lax.fori_loop(observed, (points < stop).sum() + 1, within_stretch, state)


class _Training:
    """The stages of one run."""

    def __init__(self, group: Group, run: Run, data: Tree) -> None:
        self.group, self.run, self.learner = group, run, group.learner(run, data)
        self.layout, self.loop, self.placement = group.layout, group.loop, group.placement

    def start(self, _: None) -> TrainState:
        loop, initial = self.loop, self.run.initial
        history = History(
            curves=jnp.zeros((len(loop.points), len(loop.curves)), initial.dtype),
            average=jnp.zeros_like(initial) if loop.average_shares[-1] < 1 else None,
            best=(jnp.full((), jnp.inf, initial.dtype), initial) if loop.best_by else None,
            stop=Stop(jnp.int32(len(loop.points) - 1), initial) if loop.stops_when_solved else None,
        )
        losses = jnp.zeros(loop.steps + 1, initial.dtype) if loop.keeps_step_losses else None
        watched = jnp.zeros((len(loop.points), len(loop.watched)), initial.dtype) if loop.watched else None
        return TrainState(initial, self.learner.optimiser().init(self.layout.split(initial)), losses, history, watched)

    def advance(self, state: TrainState, start: Array, stop: Array) -> TrainState:
        """Takes the steps from `start` up to `stop`, and observes the model at each point of the curves on the way."""

        def segment(point: Array, first: Array, last: Array, is_due: Array, state: TrainState) -> TrainState:
            state = self._steps(first, last, state)
            observe = partial(self._observe, point, state.params)
            return state._replace(history=jax.lax.cond(is_due, observe, lambda history: history, state.history))

        return _in_segments(self.loop, segment, state, start, stop)

    def watch(self, state: TrainState, point: Array) -> Array:
        """Gives the further curves, with this point added."""
        values = self.learner.observe(self.layout.split(state.params), self.loop.watched)
        return _with_row(state.watched, point, jnp.stack([values[name] for name in self.loop.watched]))

    def evaluate_slice(self, state: TrainState, index: Array) -> Tree:
        return self.learner.evaluate(self.layout.split(self._trained_params(state)), index)

    def finish(self, state: TrainState) -> Outputs:
        params, state = self._trained_params(state), self._as_it_stopped(state)
        curves = dict(zip(self.loop.curves, state.history.curves.T, strict=True))
        curves |= {} if state.watched is None else dict(zip(self.loop.watched, state.watched.T, strict=True))
        curves |= {} if state.losses is None else {STEP_LOSS: state.losses[:-1]}
        scores = state.slices if self.placement.slices > 1 else self.learner.evaluate(self.layout.split(params), None)
        stop = state.history.stop
        ending = {FINAL_STEP: self._step_of(stop).astype(jnp.float32)} if stop else {}
        return Outputs(params, curves, self.learner.summarise(scores) | ending)

    def _step_of(self, stop: Stop) -> Array:
        return jnp.asarray(self.loop.points, jnp.int32)[stop.point]

    def _as_it_stopped(self, state: TrainState) -> TrainState:
        """Holds a run's curves at their values where it stopped. The steps after that have no loss."""
        if (stop := state.history.stop) is None:
            return state
        rows = jnp.minimum(jnp.arange(len(self.loop.points)), stop.point)
        curves, watched = jax.tree.map(lambda curves: curves[rows], (state.history.curves, state.watched))
        steps = self._step_of(stop)
        losses = jax.tree.map(lambda losses: jnp.where(jnp.arange(len(losses)) < steps, losses, jnp.nan), state.losses)
        return state._replace(history=state.history._replace(curves=curves), watched=watched, losses=losses)

    def _trained_params(self, state: TrainState) -> Array:
        """Gives the last, the best or the averaged parameters."""
        _, average, best, stop = state.history
        params = stop.params if stop else best[1] if best else state.params
        return params if average is None else jnp.where(self.run.trains, average, params)

    def _observe(self, point: Array, params: Array, history: History) -> History:
        loop, (curves, average, best, stop) = self.loop, history
        values = self.learner.observe(self.layout.split(params), loop.curves)
        curves = _with_row(curves, point, jnp.stack([values[name] for name in loop.curves]))
        if average is not None:
            average += jnp.asarray(loop.average_shares)[point] * params
        if best is not None and loop.best_by:
            is_best = jnp.asarray(loop.is_checkpoint)[point] & (values[loop.best_by] < best[0])
            best = jax.tree.map(partial(jnp.where, is_best), (values[loop.best_by], params), best)
        if stop is not None:
            now = Stop(jnp.where(self.learner.is_solved(values) & (point > 0), point, stop.point), params)
            stop = jax.tree.map(partial(jnp.where, point <= stop.point), now, stop)
        return History(curves, average, best, stop)

    def _steps(self, start: Array, stop: Array, state: TrainState) -> TrainState:
        """Takes these steps. An accelerator takes them in bursts of a fixed length, and drops any that are spare.

        In a loop whose length it does not know, XLA's GPU runtime waits for the host after every turn.
        """
        if self.placement.platform == "cpu":
            return jax.lax.fori_loop(start, stop, self._step, state)
        length = burst_steps(self.group)

        def step_if_due(state: TrainState, index: Array) -> tuple[TrainState, None]:
            stepped = self._step(index, state)
            new, old = (stepped.params, stepped.opt_state), (state.params, state.opt_state)
            params, opt_state = jax.tree.map(partial(jnp.where, index < stop), new, old)
            # A spare step's loss may stay, since the real step of that index writes over it.
            return stepped._replace(params=params, opt_state=opt_state), None

        def burst(number: Array, state: TrainState) -> TrainState:
            return jax.lax.scan(step_if_due, state, start + number * length + jnp.arange(length))[0]

        return jax.lax.fori_loop(0, (stop - start + length - 1) // length, burst, state)

    def _step(self, index: Array, state: TrainState) -> TrainState:
        learner, layout, trains, params = self.learner, self.layout, self.run.trains, state.params
        buckets = [partial(self._loss_and_grads, bucket, index) for bucket in range(self.loop.buckets)]
        loss, grads = jax.lax.switch(learner.bucket(index), buckets, params) if buckets[1:] else buckets[0](params)
        if self.placement.data_parallel_size > 1:
            loss, grads = jax.lax.psum((loss, grads), DATA_AXIS)
        # Frozen and switched-off tensors have gradients too, which must not count towards a norm.
        grads = grads if layout.all_train else jnp.where(trains, grads, 0)
        updates, opt_state = learner.optimiser().update(layout.split(grads), state.opt_state, layout.split(params))
        return state._replace(
            # A select, not a product: a frozen tensor keeps its bits whatever its update is, NaN included.
            params=jnp.where(trains, optax.apply_updates(params, layout.join(updates)), params),
            opt_state=opt_state,
            losses=None if state.losses is None else _with_row(state.losses, index, loss),
        )

    def _loss_and_grads(self, bucket: int, index: Array, params: Array) -> tuple[Array, Array]:
        batch, platform = self.learner.batch(index, bucket), self.placement.platform
        if self.loop.precision == "bfloat16":
            # The optimiser keeps the float32 weights. What does not train may be a table that has to stay exact.
            params = jnp.where(self.run.trains, rounded(params), params)
        on_batch = partial(self._on_batch, batch, params)
        if platform != "cpu":
            on_batch = partial(call_rewritten, scatter_add_as_product, on_batch)
        return in_precision(self.loop.precision, platform, on_batch)

    def _on_batch(self, batch: Tree, params: Array) -> tuple[Array, Array]:
        microbatches = self.learner.microbatches(batch) if self.placement.platform == "cpu" else None
        loss_and_grads = partial(jax.value_and_grad(self.learner.loss), self.layout.split(params))

        def accumulate(sums: Tree, microbatch: Tree) -> tuple[Tree, None]:
            return jax.tree.map(jnp.add, sums, loss_and_grads(microbatch)), None

        if microbatches is None:
            loss, grads = loss_and_grads(batch)
        else:
            zeros = jax.tree.map(jnp.zeros_like, (params[0], self.layout.split(params)))
            with jax.named_scope(OVER_EXAMPLES):
                (loss, grads), _ = jax.lax.scan(accumulate, zeros, microbatches)
        return loss, self.layout.join(grads)


_STAGES: dict[str, Callable[..., Tree]] = {
    stage.__name__: stage
    for stage in (_Training.start, _Training.advance, _Training.watch, _Training.evaluate_slice, _Training.finish)
}


def _with_row(array: Array, index: Array, row: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, row.astype(array.dtype), index, 0)
