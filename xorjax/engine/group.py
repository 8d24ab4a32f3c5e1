"""What the engine needs to know in order to train a group of cells. A family gives it as a subclass of `Group`."""

import abc
import itertools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.core.runs import CURVE_POINTS, Runs, checkpoint_steps, curve_steps
from xorjax.core.tensors import Tensor

TEAM = "team"
"""The mesh axis of the devices that share each batch of a run."""

Tree = Any
Params = dict[str, Array]
Metrics = dict[str, Array]


@dataclass(frozen=True)
class Cost:
    """Rough figures for one run. They shape the plan, and are never measured, so that plans repeat."""

    seconds: float
    """Training time on one CPU core with XLA, with the usual curves.

    Closer watching must not count, since another plan would round the training differently.
    """
    compile_seconds: float
    working_bytes: int
    """Held while the run trains."""
    param_bytes: int
    cpu_lanes: int
    """How many runs a CPU core trains side by side at its best."""
    max_team: int = 1
    """How many devices can share one run's batch with profit."""
    shared_bytes: int = 0
    """The data set, of which each device has a copy."""
    vector_seconds: float = math.inf
    """Training time of 16 runs on one core, as generated code."""
    evaluation_seconds: float = math.inf
    """The time of `evaluate` on one core."""
    launches: int = 0
    """How many kernels an accelerator runs one after another in the training, however many runs it has."""
    evaluation_launches: int = 0
    max_slices: int = 1
    """Into how many slices `evaluate_slice` can divide the evaluation."""


class Run(NamedTuple):
    """What tells one run of a group from the others. All of it is traced."""

    seed: Any
    initial: Any
    """Its parameters as one vector."""
    trains: Any
    """Marks the entries of that vector that train."""
    settings: Tree


class Outputs(NamedTuple):
    """What training gives back for each run."""

    params: Any
    curves: Metrics
    metrics: Metrics


@dataclass(frozen=True, kw_only=True)
class Group(abc.ABC):
    """What the cells of one `static_key` share. Its fields select compiled code, so they must be hashable.

    The methods that take a `Run` are written for one, and the engine vmaps them. They get the parameters as a dict.
    Between steps those lie end to end in one vector, with zeros for what only other cells of the group have.
    """

    steps: int
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of every tensor that any of the cells has."""
    all_train: bool = False
    """Whether every cell trains all of those, which saves a mask."""
    average_last: int = 1
    """The trained model is the mean of the parameters at this many last checkpoints."""
    keeps_best: bool = False
    """Whether the trained model is instead the checkpoint at which the curve `chosen_by` is lowest."""
    curve_points: int = CURVE_POINTS
    curve_spacing: str = "linear"
    buckets: int = 1
    """How many shapes a batch may have."""
    team: int = 1
    """How many devices share each batch. The planner sets it, and their losses and gradients are added."""
    platform: str = "cpu"
    """What the methods are traced for: "cpu", "gpu" or "tpu". The planner sets it."""
    precision: str = "highest"
    """That of `loss` and its gradient in a step. The planner takes it from the cells."""
    has_parts: bool = False
    """Whether it runs a plug-in, or a built-in part that is written as one. The planner takes it from the cells."""
    slices: int = 1
    """Into how many slices the planner has divided a long evaluation, so that it can be saved between them."""

    remark: str = ""
    """What the user should know of how it computes on that platform."""

    in_lanes: bool = False
    """Whether the methods are traced for generated code, which is fastest on one example at a time."""

    curves: ClassVar[tuple[str, ...]] = ("loss",)
    """The names of what `monitor` gives."""
    always_generated: ClassVar[bool] = False
    """Whether even a few short runs get generated code. Then a run rounds alike, however many there are."""

    @abc.abstractmethod
    def settings(self, cell: Any) -> Tree:
        """The numbers and switches in which this cell may differ from the others of the group."""

    @abc.abstractmethod
    def optimiser(self, run: Run) -> optax.GradientTransformation: ...

    @abc.abstractmethod
    def loss(self, params: Params, batch: Tree, run: Run) -> Array: ...

    @abc.abstractmethod
    def records(self, cell: Any, seeds: NDArray[Any], outputs: Outputs) -> Runs:
        """Turns one cell's outputs, which have the runs on their first axis, into what is stored."""

    def data(self) -> Tree:
        """NumPy arrays that every run of the group reads."""
        return ()

    def bucket(self, step: Array) -> Array:
        return jnp.zeros_like(step)

    def batch(self, step: Array, run: Run, data: Tree, bucket: int = 0) -> Tree:
        return data

    def pieces(self, batch: Tree) -> Tree | None:
        """Splits a batch into a stack of smaller ones whose losses add up, if a CPU is faster on those."""
        return None

    def monitor(self, params: Params, run: Run, data: Tree) -> Metrics:
        """Gives one point of the learning curves."""
        return {"loss": self.loss(params, data, run)}

    @property
    def watched(self) -> tuple[str, ...]:
        """The names of what `watch` gives."""
        return ()

    def watch(self, params: Params, run: Run, data: Tree) -> Metrics:
        """Gives one point of further curves. It runs apart from the training's code, so it has no say in that."""
        return {}

    def evaluate(self, params: Params, run: Run, data: Tree) -> Metrics:
        """Gives the final figures that are computed on the device."""
        return {}

    def evaluate_slice(self, params: Params, run: Run, data: Tree, index: Array) -> Tree:
        """Does one of the `slices` of the work of `evaluate`. Only a group whose cost allows several needs it."""
        raise NotImplementedError

    def join_slices(self, params: Params, run: Run, data: Tree, slices: Tree) -> Metrics:
        """Gives what `evaluate` would, from the results of all the slices, which are stacked on a first axis."""
        raise NotImplementedError

    @property
    def chosen_by(self) -> str:
        return "validation_nll"

    @property
    def specialisable(self) -> tuple[str, ...]:
        """Traced model fields that make the code faster when they are fixed, best first."""
        return ()

    @property
    def evaluates_in_lanes(self) -> bool:
        """Whether `evaluate` may be given to generated code too."""
        return False

    @property
    def is_timed(self) -> bool:
        """Whether the time of a step is to be measured, after the training."""
        return False

    def on_platform(self, platform: str) -> Self:
        """Gives the group whose methods suit that kind of device."""
        return replace(self, platform=platform)

    def for_training(self) -> Self:
        """Leaves out what only `watch` and `evaluate` read, so that groups which differ in no more share code."""
        return replace(self, slices=1)

    @property
    def cost(self) -> Cost:
        seconds = self.steps * self.size * 1e-7
        return Cost(
            seconds=seconds,
            vector_seconds=4 * seconds,
            launches=100 * self.steps,
            compile_seconds=1.0,
            working_bytes=256 * self.size,
            param_bytes=4 * self.size,
            cpu_lanes=16,
        )

    def initial(self, cell: Any, seeds: NDArray[np.uint32]) -> NDArray[np.float32]:
        """Draws each run's parameters. A tensor's stream follows from its name, so cells with one seed start alike."""
        initial = np.zeros((len(seeds), self.size), np.float32)
        for name, tensor in cell.tensors.items():
            for row, seed in zip(initial, seeds.tolist(), strict=True):
                draws = unit_draws((seed, zlib.crc32(name.encode())), tensor.size) if tensor.spread else 0
                row[self.place(name, tensor)] = tensor.centre + tensor.spread * draws
        return initial

    def runs(self, cell: Any, seeds: NDArray[np.uint32]) -> Run:
        """Describes these runs of one cell, as NumPy arrays with the runs on their first axis."""

        def for_each_seed(value: Any) -> NDArray[Any]:
            value = np.asarray(value, np.float32 if np.asarray(value).dtype == float else None)
            return np.broadcast_to(value, (len(seeds), *value.shape))

        trains = np.zeros(self.size, bool)
        for name, tensor in cell.tensors.items():
            trains[self.place(name, tensor)] = tensor.trains
        initial = self.initial(cell, seeds)
        for name, values in cell.start.values.items() if cell.start else ():
            place = self.place(name, cell.tensors[name])
            initial[:, place] = values.ravel()
            trains[place] &= name not in cell.start.held
        shared = jax.tree.map(for_each_seed, (self.all_train or trains, self.settings(cell)))
        return Run(seeds, initial, *shared)

    def own_params(self, cell: Any, outputs: Outputs) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Gives a cell's trained parameters in the order in which they are stored, and which of its runs diverged."""
        parts = [outputs.params[:, self.place(name, tensor)] for name, tensor in cell.tensors.items()]
        params = np.concatenate(parts, axis=1)
        # A constant, such as a mask, may well be infinite.
        trains = np.concatenate([np.full(tensor.size, tensor.trains) for tensor in cell.tensors.values()])
        is_finite = (np.isfinite(params) | ~trains).all(1) & np.isfinite(outputs.curves["loss"][:, -1])
        return params, ~is_finite

    @cached_property
    def points(self) -> NDArray[np.int64]:
        """The steps at which a run is observed: those of the curves, and any checkpoints that it needs."""
        shown = curve_steps(self.steps, self.curve_points, self.curve_spacing)
        return np.union1d(shown, checkpoint_steps(self.steps)) if self.keeps_best or self.average_last > 1 else shown

    @property
    def curve_bytes(self) -> int:
        return 4 * len(self.points) * (len(self.curves) + len(self.watched))

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each tensor lies in the vector."""
        ends = itertools.accumulate((math.prod(shape) for _, shape in self.shapes), initial=0)
        return {name: slice(*span) for (name, _), span in zip(self.shapes, itertools.pairwise(ends), strict=True)}

    @property
    def size(self) -> int:
        return max(span.stop for span in self.spans.values())

    def split(self, vector: Array) -> Params:
        """Names and shapes the tensors of a vector."""
        parts = jnp.split(vector, [span.stop for span in self.spans.values()][:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes, parts, strict=True)}

    def join(self, params: Mapping[str, Array]) -> Array:
        return jnp.concatenate([params[name].ravel() for name, _ in self.shapes])

    def place(self, name: str, tensor: Tensor) -> slice:
        """Where a cell's tensor lies. A vector may be narrower than the group's, which is then padded."""
        return slice(self.spans[name].start, self.spans[name].start + tensor.size)


def unit_draws(seed: int | tuple[int, ...], shape: int | tuple[int, ...]) -> NDArray[np.float64]:
    """Draws uniformly from [-1, 1), for initial weights. A longer draw starts with the shorter one.

    It runs on the host: JAX's generator takes longer to compile than the XOR table takes to train, and PCG64's raw
    stream is the same in every release and for every device.
    """
    return np.random.PCG64(seed).random_raw(shape) / 2.0**63 - 1
