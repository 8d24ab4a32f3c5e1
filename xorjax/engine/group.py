"""What the engine needs to know in order to train a group of cells."""

import abc
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.core.runs import CURVE_POINTS, Runs, checkpoint_steps, curve_steps
from xorjax.core.tensors import Tensor
from xorjax.engine.cost import Cost, PlanHints
from xorjax.study.spec import CellSpec

DATA_AXIS = "data"
"""The mesh axis of the devices that share each batch of a run."""
OVER_EXAMPLES = "over_examples"
"""Names a scan whose steps may go side by side, since it only adds to what it carries, and never reads that."""

Tree = Any
Params = dict[str, Array]
Metrics = dict[str, Array]


class Run(NamedTuple):
    """What tells one run of a group from the others. All of it is traced."""

    seed: Any
    initial: Any
    """Its parameters as one vector."""
    trains: Any
    """Marks the entries of that vector that train."""
    settings: Tree
    """The numbers and switches in which its cell may differ from the others."""


class Outputs(NamedTuple):
    """What training gives back for each run."""

    params: Any
    curves: Metrics
    metrics: Metrics


@dataclass(frozen=True)
class ParamLayout:
    """Lays a run's tensors end to end in one vector, with zeros for those that only other cells of the group have."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    all_train: bool = False
    """Whether every cell trains all of these tensors, which saves a mask."""

    @cached_property
    def spans(self) -> dict[str, slice]:
        ends = itertools.accumulate((math.prod(shape) for _, shape in self.shapes), initial=0)
        return {name: slice(*span) for (name, _), span in zip(self.shapes, itertools.pairwise(ends), strict=True)}

    @property
    def size(self) -> int:
        return max(span.stop for span in self.spans.values())

    def split(self, vector: Array) -> Params:
        parts = jnp.split(vector, [span.stop for span in self.spans.values()][:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes, parts, strict=True)}

    def join(self, params: Mapping[str, Array]) -> Array:
        return jnp.concatenate([params[name].ravel() for name, _ in self.shapes])

    def place(self, name: str, tensor: Tensor) -> slice:
        """Says where a cell's tensor lies. A vector may be narrower than the group's, which is then padded."""
        return slice(self.spans[name].start, self.spans[name].start + tensor.size)

    def runs(self, cell: CellSpec, seeds: NDArray[np.uint32], initial: NDArray[np.float32], settings: Tree) -> Run:
        """Describes these runs of a cell in NumPy arrays. Any weights that it goes on from overwrite `initial`."""

        def for_each_seed(value: Any) -> NDArray[Any]:
            value = np.asarray(value, np.float32 if np.asarray(value).dtype == float else None)
            return np.broadcast_to(value, (len(seeds), *value.shape))

        trains = np.zeros(self.size, bool)
        for name, tensor in cell.tensors.items():
            trains[self.place(name, tensor)] = tensor.trains and not (cell.start and name in cell.start.held)
        for name, values in cell.start.values.items() if cell.start else ():
            initial[:, self.place(name, cell.tensors[name])] = values.ravel()
        return Run(seeds, initial, *jax.tree.map(for_each_seed, (self.all_train or trains, settings)))

    def trained_params(self, cell: CellSpec, outputs: Outputs) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Gives a cell's trained parameters in the order in which they are stored, and which of its runs diverged."""
        parts = [outputs.params[:, self.place(name, tensor)] for name, tensor in cell.tensors.items()]
        params = np.concatenate(parts, axis=1)
        # A constant, such as a mask, may well be infinite.
        trains = np.concatenate([np.full(tensor.size, tensor.trains) for tensor in cell.tensors.values()])
        is_finite = (np.isfinite(params) | ~trains).all(1) & np.isfinite(outputs.curves["loss"][:, -1])
        return params, ~is_finite


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """Says which steps a run takes, what it observes on the way, and which checkpoints make its trained model."""

    steps: int
    precision: str
    """Matmul precision of the loss and its gradient."""
    buckets: int = 1
    """How many shapes a batch may have."""
    curves: tuple[str, ...] = ("loss",)
    watched: tuple[str, ...] = ()
    """Further curves. They are compiled apart from the training's code, so they cannot change its rounding."""
    curve_points: int = CURVE_POINTS
    curve_spacing: str = "linear"
    keeps_step_losses: bool = False
    average_last: int = 1
    """The trained model is the mean of the parameters at this many last checkpoints."""
    best_by: str | None = None
    """If this names a curve, the trained model is instead the checkpoint at which that is lowest."""
    stops_when_solved: bool = False
    """Whether a run ends at the first point for which `Learner.is_solved` holds."""

    @cached_property
    def points(self) -> NDArray[np.int64]:
        """The steps at which a run is observed: those of the curves, and any checkpoints that it needs."""
        shown = curve_steps(self.steps, self.curve_points, self.curve_spacing)
        return np.union1d(shown, checkpoint_steps(self.steps)) if self.best_by or self.average_last > 1 else shown

    @property
    def is_checkpoint(self) -> NDArray[np.bool_]:
        """Marks the points that are checkpoints."""
        return np.isin(self.points, checkpoint_steps(self.steps))

    @property
    def average_shares(self) -> NDArray[np.float32]:
        """The weight of each point in the averaged model."""
        averaged = checkpoint_steps(self.steps)[1:][-self.average_last :]
        return (np.isin(self.points, averaged) / len(averaged)).astype(np.float32)

    @property
    def history_bytes(self) -> int:
        """The size of a run's curves and losses."""
        step_losses = self.steps if self.keeps_step_losses else 0
        return 4 * (len(self.points) * (len(self.curves) + len(self.watched)) + step_losses)


@dataclass(frozen=True)
class Placement:
    """Says how a group's code is fitted to the hardware."""

    platform: str = "cpu"
    """It is "cpu", "gpu" or "tpu"."""
    data_parallel_size: int = 1
    """How many devices share each batch. Their losses and gradients are added."""
    slices: int = 1
    """Into how many slices a long evaluation is divided, so that it can be saved between them."""
    in_lanes: bool = False
    """Whether it is traced for generated code, which is fastest on one example at a time."""
    uses_cudnn: bool = False


class Learner(abc.ABC):
    """The pure functions that train and evaluate one run. JAX traces them, and the engine maps them over runs."""

    @abc.abstractmethod
    def optimiser(self) -> optax.GradientTransformation: ...

    @abc.abstractmethod
    def bucket(self, step: Array) -> Array:
        """Chooses the shape of a step's batch."""

    @abc.abstractmethod
    def batch(self, step: Array, bucket: int) -> Tree: ...

    @abc.abstractmethod
    def microbatches(self, batch: Tree) -> Tree | None:
        """Splits a batch into a stack of smaller ones whose losses add up, if a CPU is faster on those."""

    @abc.abstractmethod
    def loss(self, params: Params, batch: Tree) -> Array: ...

    @abc.abstractmethod
    def observe(self, params: Params, curves: tuple[str, ...]) -> Metrics:
        """Gives one point of these learning curves."""

    def is_solved(self, point: Metrics) -> Array:
        """Says whether a point of the curves meets the run's goal. Only a loop that `stops_when_solved` asks."""
        raise NotImplementedError

    @abc.abstractmethod
    def evaluate(self, params: Params, index: Array | None) -> Tree:
        """Scores the examples in the slice of that index, or all of them if the evaluation is not in slices."""

    @abc.abstractmethod
    def summarise(self, scores: Tree) -> Metrics:
        """Makes the final metrics of what `evaluate` gave. Any slices are stacked on a first axis."""


@dataclass(frozen=True, kw_only=True)
class Group(abc.ABC):
    """What the cells of one `static_key` share. Its fields select compiled code, so they must be hashable."""

    layout: ParamLayout
    loop: LoopConfig
    placement: Placement

    @property
    @abc.abstractmethod
    def cost(self) -> Cost: ...

    @property
    @abc.abstractmethod
    def hints(self) -> PlanHints: ...

    @abc.abstractmethod
    def data(self) -> Tree:
        """Gives the NumPy arrays that every run reads."""

    @abc.abstractmethod
    def runs(self, cell: Any, seeds: NDArray[np.uint32]) -> Run:
        """Describes these runs of one cell, as NumPy arrays with the runs on their first axis."""

    @abc.abstractmethod
    def learner(self, run: Run, data: Tree) -> Learner: ...

    @abc.abstractmethod
    def records(self, cell: Any, seeds: NDArray[np.uint32], outputs: Outputs) -> Runs:
        """Turns one cell's outputs, which have the runs on their first axis, into what is stored."""

    @abc.abstractmethod
    def for_training(self) -> Self:
        """Leaves out the watched curves and the evaluation, so that groups which differ in no more share code."""


G = TypeVar("G", bound=Group)


def with_placement(group: G, **changes: Any) -> G:
    return replace(group, placement=replace(group.placement, **changes))


def unit_draws(seed: int | tuple[int, ...], shape: int | tuple[int, ...]) -> NDArray[np.float64]:
    """Draws uniformly from [-1, 1), for initial weights. A longer draw starts with the shorter one.

    It runs on the host: JAX's generator takes longer to compile than the XOR table takes to train, and PCG64's raw
    stream is the same in every release and for every device.
    """
    return np.random.PCG64(seed).random_raw(shape) / 2.0**63 - 1
