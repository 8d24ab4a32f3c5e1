"""Maps a group's functions over runs and trials, on every device, in calls of one shape and of bounded memory.

A trial is one choice of the parts to knock out.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from xorjax.analyses.knockouts.group import Group, Run
from xorjax.analyses.knockouts.metrics import Figures
from xorjax.core.interrupts import interruptibly, result_of
from xorjax.engine.compiling import compiler_options, placed
from xorjax.engine.devices import Hardware
from xorjax.engine.group import Tree
from xorjax.engine.precision import FULL
from xorjax.engine.workers import in_background

# The most runs, and trials of each, that a device takes side by side. A CPU gains nothing from more.
_CPU_LANES, _ACCELERATOR_LANES = (2, 4), (8, 12)
# About a third of a second on a core. Less does not repay XLA's optimisations.
_BRIEF_WORK = 1e10


class Program:
    """A group's compiled code. Each of its functions is compiled once, whatever the numbers of runs and trials."""

    def __init__(self, group: Group, example: Run, runs: int, by_mean: bool, hardware: Hardware) -> None:
        devices = hardware.devices[:runs]
        memory_of_a_device = hardware.memory // len(hardware.devices)
        lanes, self._trials = lanes_within(group, memory_of_a_device, math.ceil(runs / len(devices)))
        self.runs_at_once = lanes * len(devices)
        self._mesh = Mesh(np.array(devices), ("runs",), axis_types=(AxisType.Auto,))
        is_plain = group.static.module.sizes.parts.are_plain and not group.static.metric_parts
        is_brief = is_plain and runs * group.run_work < _BRIEF_WORK
        self._options = compiler_options(group.platform, devices[0], is_brief)
        self._data = placed(group.data, self._mesh, is_split=False)

        chunk = self._stacked([example])
        trials = placed(np.zeros((self.runs_at_once, self._trials, len(group.parts)), bool), self._mesh, is_split=True)
        self._means = self._compile(group.means, chunk) if by_mean else None
        self._scores = {
            split: self._compile(jax.vmap(function, (None, None, 0)), chunk, trials)
            for split, function in (("validation", group.validation), ("test", group.test))
        }

    def _compile(self, of_one_run: Callable[..., Any], *own: Tree) -> Future[Any]:
        """Starts to compile a function of the data and of one run's arguments, for all the runs of a chunk."""
        side_by_side = jax.vmap(of_one_run, (None, *[0] * len(own)))
        split = PartitionSpec("runs")
        specs = (PartitionSpec(), *[split] * len(own))
        sharded = jax.shard_map(side_by_side, mesh=self._mesh, in_specs=specs, out_specs=split, check_vma=False)
        with jax.default_matmul_precision(FULL):
            lowered = jax.jit(sharded, out_shardings=NamedSharding(self._mesh, split)).lower(self._data, *own)
        return in_background(partial(lowered.compile, self._options))

    def _stacked(self, runs: Sequence[Run]) -> Run:
        """Puts runs on the devices. The last one fills the lanes that are left over."""
        filled = [*runs, *[runs[-1]] * (self.runs_at_once - len(runs))]

        def stacked(*values: Any) -> NDArray[Any]:
            return np.array(values, jax.dtypes.canonicalize_dtype(np.array(values).dtype))

        return placed(jax.tree.map(stacked, *filled), self._mesh, is_split=True)

    def chunk(self, runs: Sequence[Run]) -> Run:
        """Gets up to `runs_at_once` runs ready for `scores`, with their means if those stand in for their parts."""
        chunk = self._stacked(runs)
        return chunk if self._means is None else chunk._replace(stand_ins=result_of(self._means)(self._data, chunk))

    def scores(self, split: str, chunk: Run, is_out: NDArray[np.bool_]) -> Figures:
        """Scores trials of shape (runs, trials, parts) on "validation" or "test". Each figure is (runs, trials)."""
        runs, trials, _ = is_out.shape
        is_out = np.pad(is_out, ((0, self.runs_at_once - runs), (0, -trials % self._trials), (0, 0)))
        code = result_of(self._scores[split])

        def call(some: NDArray[np.bool_]) -> Figures:
            arguments = self._data, chunk, placed(some, self._mesh, is_split=True)
            return interruptibly(lambda: jax.device_get(code(*arguments)))

        found = [call(some) for some in np.split(is_out, is_out.shape[1] // self._trials, axis=1)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1)[:runs, :trials], *found)


def lanes_within(group: Group, memory: int, runs: int) -> tuple[int, int]:
    """Says how many runs a device takes at once, and how many trials of each, within so many bytes."""
    most_runs, most_trials = _CPU_LANES if group.platform == "cpu" else _ACCELERATOR_LANES
    most_trials = int(np.clip((memory - group.run_bytes) // group.trial_bytes, 1, most_trials))
    # The test has a trial for each part, for the whole model and for the set. They make calls of one size.
    tested = len(group.parts) + 2
    trials = math.ceil(tested / math.ceil(tested / most_trials))
    fitting = memory // (group.run_bytes + trials * group.trial_bytes)
    return int(np.clip(fitting, 1, min(most_runs, runs))), trials
