"""What the engine needs to know of a model family."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from xorjax.runs import Runs

TEAM = "team"
"""The mesh axis of the devices that share each batch of a run."""

Tree = Any
Metrics = dict[str, Array]


@dataclass(frozen=True)
class Cost:
    """Rough figures for one run. They shape the plan, and are never measured, so that plans repeat."""

    seconds: float
    """Training time on one CPU core."""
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


class Outputs(NamedTuple):
    """What training gives back for each run."""

    params: Any
    curves: Metrics
    metrics: Metrics


class Family(Hashable, Protocol):
    """The static side of a group of cells: it selects compiled code. What varies by run is in `traced`.

    The methods that are traced are written for one run, and the engine vmaps them. If `broadcasts` is set,
    they instead take arrays with a trailing run axis.
    """

    broadcasts: ClassVar[bool]
    specialisable: ClassVar[tuple[str, ...]]
    """Traced model fields that make the code faster when they are fixed, best first."""

    @classmethod
    def covering(cls, cells: Sequence[Any]) -> Self:
        """The leanest family that can train all of these cells, which share their `static_key`."""

    @property
    def steps(self) -> int: ...

    @property
    def average_last(self) -> int:
        """The trained model is the mean of the parameters at this many last points of the curves."""

    @property
    def keeps_best(self) -> bool:
        """Whether the trained model is instead the one at the lowest point of the curve `validation_nll`."""

    @property
    def team(self) -> int:
        """How many devices share each batch. Their losses and gradients are added."""

    @property
    def buckets(self) -> int:
        """How many shapes a batch may have."""

    def bucket(self, step: Array) -> Array: ...

    @property
    def cost(self) -> Cost: ...

    def data(self) -> Tree:
        """NumPy arrays that every run of the group reads."""

    def traced(self, cell: Any, seeds: NDArray[np.uint32]) -> Tree:
        """NumPy arrays that describe these runs of one cell, with the runs on their first axis.

        Among them are `initial`, each run's parameters as one vector, and `trains`, which marks those that train.
        """

    def optimiser(self, traced: Tree) -> optax.GradientTransformation: ...

    def batch(self, step: Array, traced: Tree, data: Tree, bucket: int = 0) -> Tree: ...

    def pieces(self, batch: Tree) -> Tree | None:
        """The batch as a stack of smaller ones whose losses add up, if a CPU is faster on those."""

    def loss(self, params: Array, batch: Tree, traced: Tree) -> Array: ...

    def monitor(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        """One point of the learning curves."""

    def evaluate(self, params: Array, traced: Tree, data: Tree) -> Metrics:
        """The final figures that are computed on the device."""

    def records(self, cell: Any, seeds: NDArray[Any], outputs: Outputs) -> Runs:
        """One cell's outputs, with the runs on the first axis, as they are stored."""


def for_each_seed(settings: Tree, seeds: NDArray[np.uint32]) -> Tree:
    return jax.tree.map(lambda value: np.broadcast_to(value, (len(seeds), *value.shape)), settings)


def unit_draws(seed: int | tuple[int, ...], shape: int | tuple[int, ...]) -> NDArray[np.float64]:
    """Uniform in [-1, 1), for initial weights. A longer draw starts with the shorter one.

    Drawn on the host: JAX's generator takes longer to compile than the XOR table takes to train, and
    PCG64's raw stream is the same in every release and for every device.
    """
    return np.random.PCG64(seed).random_raw(shape) / 2.0**63 - 1
