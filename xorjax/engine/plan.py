"""Chooses how runs are grouped, batched and split into calls."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.config import lazy
from xorjax.core.errors import InputError
from xorjax.engine import accelerator
from xorjax.engine.cluster import is_joined
from xorjax.engine.devices import Hardware
from xorjax.engine.effort import Lanes, choose_lanes, generates_finish, is_brief, scratch_allowance, vector_seconds
from xorjax.engine.group import Group
from xorjax.study.spec import CellSpec

covering = lazy("xorjax.training.groups:covering")

# By the groups' estimates. Runs are stored when their call ends.
_CALL_SECONDS = 30
# What is one execution cannot be saved on the way. It is planned so much shorter, for a slow or a busy machine.
_SAFETY_FACTOR = 10
# Fixing a flag saves about a third of a group's time, so it pays once a part trains for three compiles' time.
_SPECIALISE_AFTER_COMPILES = 3
# Groups that compile in no more time than this may share a program. Slower ones compile apart, while others train.
_QUICK_COMPILE_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    cell: CellSpec
    seeds: NDArray[np.uint32]


@dataclass(frozen=True)
class Shape:
    """All that a group contributes to compiled code. In each call a team trains `chunks` of `lanes` runs."""

    group: Group
    every_step: bool
    lanes: int
    chunks: int
    is_long: bool
    """Whether even one chunk takes too long for a call."""
    why_xla: str
    """Why it gets no generated code, or "" if it is to."""
    brief_stages: tuple[str, ...] = ()
    """The stages whose work is too little to repay XLA's optimisations."""
    generates_finish: bool = False
    """Whether the evaluation gets generated code as well as the training."""

    @property
    def xla_lanes(self) -> int:
        """How many of a chunk's runs XLA takes side by side. A vector may hold more than suits it."""
        most = self.lanes if self.why_xla else self.group.cost.cpu_lanes
        return max(size for size in range(1, most + 1) if self.lanes % size == 0)

    @property
    def training_share(self) -> float:
        """About what share of a chunk's time goes to training, and not to the evaluation."""
        cost = self.group.cost
        if not math.isfinite(cost.evaluation_seconds):
            return 1.0
        is_only_training_generated = not self.why_xla and not self.generates_finish
        training = vector_seconds(cost, self.lanes) / self.lanes if is_only_training_generated else cost.seconds
        return training / (training + cost.evaluation_seconds)

    @property
    def evaluation_stage(self) -> str:
        """Names the stage that does the work of the evaluation."""
        return "evaluate_slice" if self.group.slices > 1 else "finish"


@dataclass(frozen=True)
class Program:
    """Groups that are compiled together and called `calls` times."""

    shapes: tuple[Shape, ...]
    jobs: tuple[tuple[Job, ...], ...]
    teams: int
    calls: int
    bytes_per_call: int

    @property
    def is_whole(self) -> bool:
        """Whether a call is one compiled function. Otherwise the host takes each chunk through the stages."""
        return all(_compiles_quickly(shape.group) and not shape.is_long for shape in self.shapes)

    def on_xla(self) -> "Program":
        """The same calls, in the narrower chunks that suit XLA: for when the generated code has come to nothing."""
        shape = self.shapes[0]
        if self.is_whole or shape.is_long or shape.why_xla:
            return self
        narrow = dataclasses.replace(shape, lanes=shape.xla_lanes, chunks=shape.chunks * shape.lanes // shape.xla_lanes)
        return dataclasses.replace(self, shapes=(narrow,))

    def jobs_of_call(self, index: int) -> list[list[Job]]:
        """The runs that the call of this index trains, for each group."""
        groups = []
        for shape, jobs in zip(self.shapes, self.jobs, strict=True):
            size = self.teams * shape.chunks * shape.lanes
            offsets = np.cumsum([0] + [len(job.seeds) for job in jobs]) - index * size
            inside = np.flatnonzero((offsets[1:] > 0) & (offsets[:-1] < size))
            groups.append([Job(jobs[i].cell, jobs[i].seeds[max(0, -offsets[i]) : size - offsets[i]]) for i in inside])
        return groups


@dataclass(frozen=True)
class _Load:
    """A group with its runs."""

    group: Group
    jobs: tuple[Job, ...]
    every_step: bool
    lanes: Lanes

    @classmethod
    def of(cls, jobs: tuple[Job, ...], hardware: Hardware, every_step: bool) -> "_Load":
        group = group_of([job.cell for job in jobs], hardware)
        return cls(group, jobs, every_step, choose_lanes(group, _count(jobs), len(hardware.devices), hardware.lanes))

    def with_ready_code(self, ready: Mapping[Group, int], hardware: Hardware) -> "_Load":
        """Chooses the lanes again, given the width of the generated code that some groups have already."""
        if not (width := ready.get(self.group.for_training())):
            return self
        lanes = choose_lanes(self.group, _count(self.jobs), len(hardware.devices), hardware.lanes, width)
        return dataclasses.replace(self, lanes=lanes)

    @property
    def working_bytes(self) -> int:
        return self.group.cost.working_bytes + (scratch_allowance(self.group.cost) if self.lanes.width else 0)

    @property
    def kept_bytes(self) -> int:
        """A run's inputs and outputs, which stay for the whole call, on the device and on the host."""
        group = self.group
        return 2 * (4 * group.cost.param_bytes + 2 * group.curve_bytes + 8 * self.every_step * group.steps)

    def seconds(self, runs: float) -> float:
        """The time for which this many runs keep a team busy. An accelerator takes them side by side."""
        cost, width, share = self.group.cost, self.lanes.width, runs / self.group.team
        if self.group.platform != "cpu":
            return accelerator.training_seconds(cost, share) + accelerator.evaluation_seconds(cost, share)
        return share * (vector_seconds(cost, width) / width if width else cost.seconds)


def group_of(cells: Sequence[CellSpec], hardware: Hardware) -> Group:
    """Makes the group that trains these cells on this hardware."""
    group: Group = covering(cells)
    group = dataclasses.replace(group, precision=cells[0].train.precision, has_parts=has_parts(cells[0]))
    return group.on_platform(hardware.platform)


def has_parts(cell: CellSpec) -> bool:
    return bool(cell.parts)


def make_plan(
    jobs: Sequence[Job], hardware: Hardware, every_step: bool = False, held: int = 0, earlier: Sequence[Job] = ()
) -> list[Program]:
    """Plans one program and one call if all is quick and fits, and otherwise a program a group, called repeatedly.

    `held` is the memory that is taken already. The calls get the rest, or a quarter of the budget if that is more.
    `earlier` are the study's runs before these, whose generated code may serve again. They count even if they came
    from the store, so that an interruption does not change the plan.
    """
    room = max(hardware.memory - held, hardware.memory // 4)
    ready = {load.group.for_training(): load.lanes.width for load in _loads(earlier, hardware, every_step)}
    loads = [load.with_ready_code(ready, hardware) for load in _loads(jobs, hardware, every_step)]

    programs = [_program(load, hardware, room) for load in loads]
    total_bytes = sum(program.bytes_per_call for program in programs)
    total_seconds = sum(load.seconds(_count(load.jobs) / len(hardware.devices)) for load in loads)
    is_short = total_seconds <= _CALL_SECONDS / _SAFETY_FACTOR
    is_plain = all(p.calls == 1 and p.teams == len(hardware.devices) and p.is_whole for p in programs)
    if programs and is_short and is_plain and total_bytes <= room:
        shapes = tuple(program.shapes[0] for program in programs)
        return [Program(shapes, tuple(load.jobs for load in loads), len(hardware.devices), 1, total_bytes)]
    return programs


def _loads(jobs: Sequence[Job], hardware: Hardware, every_step: bool) -> list[_Load]:
    loads = []
    for static in _split((job for job in jobs if len(job.seeds)), lambda job: (job.cell.family, job.cell.static_key)):
        load = _Load.of(static, hardware, every_step)
        loads += _specialised(load, load.group.specialisable if hardware.platform == "cpu" else (), hardware)
    return loads


def _compiles_quickly(group: Group) -> bool:
    return group.cost.compile_seconds <= _QUICK_COMPILE_SECONDS


def _count(jobs: Iterable[Job]) -> int:
    return sum(len(job.seeds) for job in jobs)


def _split(jobs: Iterable[Job], key: Callable[[Job], Any]) -> list[tuple[Job, ...]]:
    parts: dict[Any, list[Job]] = defaultdict(list)
    for job in jobs:
        parts[key(job)].append(job)
    return [tuple(part) for part in parts.values()]


def _specialised(load: _Load, fields: Sequence[str], hardware: Hardware) -> list[_Load]:
    """Splits jobs by one field after another while that pays: masks win for few runs, and static code for many."""
    if not fields:
        return [load]
    split = _split(load.jobs, lambda job: job.cell.settings[fields[0]])
    if load.seconds(_count(load.jobs) / len(split)) < _SPECIALISE_AFTER_COMPILES * load.group.cost.compile_seconds:
        return [load]
    parts = [_Load.of(jobs, hardware, load.every_step) for jobs in split] if split[1:] else [load]
    if min(part.lanes.width for part in parts) < load.lanes.width:
        # Emptier vectors would cost more than fixing the field saves.
        return [load]
    return [piece for part in parts for piece in _specialised(part, fields[1:], hardware)]


def _program(load: _Load, hardware: Hardware, room: int) -> Program:
    cost, devices, runs = load.group.cost, len(hardware.devices), _count(load.jobs)
    if devices * (load.lanes.width * (load.working_bytes + load.kept_bytes) + cost.shared_bytes) > room:
        load = dataclasses.replace(load, lanes=Lanes(0, load.lanes.why_none or "its lanes do not fit in --memory"))
    if hardware.platform == "cpu" and not is_joined():
        # Cores share one memory, so some stay idle where it cannot hold a run for each.
        devices = max(1, min(devices, hardware.memory // (cost.working_bytes + load.kept_bytes + cost.shared_bytes)))
    # Devices that would have no run of their own help with the others' batches.
    largest_team = 1 if load.lanes.width else max(1, min(devices // runs, cost.max_team))
    team = max(size for size in range(1, largest_team + 1) if devices % size == 0)
    if team > 1:
        load = dataclasses.replace(load, group=dataclasses.replace(load.group, team=team))

    teams, working_bytes, run_bytes = devices // team, load.working_bytes, load.working_bytes + load.kept_bytes
    if (least := devices * (run_bytes + cost.shared_bytes)) > hardware.memory:
        raise InputError(
            f"one run on each of {devices} device(s) needs about {least / 2**20:,.2f} MiB, "
            f"which is more than the memory budget of {hardware.memory / 2**20:,.2f} MiB; raise --memory"
        )
    budget = max(room // devices - cost.shared_bytes, run_bytes)
    per_team = math.ceil(runs / teams)

    call_seconds = _CALL_SECONDS / _SAFETY_FACTOR if _compiles_quickly(load.group) else _CALL_SECONDS
    suited = cost.cpu_lanes if hardware.platform == "cpu" else accelerator.most_lanes(cost, call_seconds)
    most = min(suited, budget // run_bytes)
    lanes = load.lanes.width or math.ceil(per_team / math.ceil(per_team / most))
    affordable = int(call_seconds / load.seconds(lanes))
    needed = math.ceil(per_team / lanes)
    fitting = (budget - lanes * working_bytes) // (lanes * load.kept_bytes)
    calls = math.ceil(needed / max(1, min(fitting, affordable)))
    chunks = math.ceil(needed / calls)
    bytes_per_call = devices * (cost.shared_bytes + lanes * (working_bytes + chunks * load.kept_bytes))
    in_lanes = generates_finish(load.group, runs, devices, load.lanes.width)
    shape = Shape(load.group, load.every_step, lanes, chunks, not affordable, load.lanes.why_none, (), in_lanes)
    shape = _with_brief_stages(_with_slices(shape), runs / devices)
    return Program((shape,), (load.jobs,), teams, math.ceil(runs / (teams * lanes * chunks)), bytes_per_call)


def _with_slices(shape: Shape) -> Shape:
    """Divides an evaluation that is too long for one execution."""
    group, cost = shape.group, shape.group.cost
    if cost.max_slices == 1:
        return shape
    if group.platform != "cpu":
        seconds = accelerator.evaluation_seconds(cost, shape.lanes / group.team)
    elif shape.generates_finish:
        seconds = cost.evaluation_seconds * vector_seconds(cost, shape.lanes) / cost.seconds
    else:
        seconds = cost.evaluation_seconds * shape.xla_lanes / group.team
    slices = min(math.ceil(seconds * _SAFETY_FACTOR / _CALL_SECONDS), cost.max_slices)
    return dataclasses.replace(shape, group=dataclasses.replace(group, slices=slices))


def _with_brief_stages(shape: Shape, runs_per_device: float) -> Shape:
    """Marks the stages that have too little work to repay XLA's optimisations, which only a plain model can skip."""
    if shape.group.has_parts:
        return shape
    cost = shape.group.cost
    # The time of an unoptimised step would say little about the model.
    training = math.inf if shape.group.is_timed else cost.seconds
    work = {"start": 0, "advance": training, "finish": 0} | {shape.evaluation_stage: cost.evaluation_seconds}
    brief = tuple(stage for stage, seconds in work.items() if is_brief(runs_per_device * seconds, cost))
    return dataclasses.replace(shape, brief_stages=brief)
