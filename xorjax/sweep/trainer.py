"""Joins the engine to the store: trains the runs that are missing, and keeps each call's results."""

import dataclasses
import importlib.metadata
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax import __version__
from xorjax.analysis.verdicts import Trained
from xorjax.engine.cluster import check_same, from_leader, is_leader
from xorjax.engine.compiling import PRECISION
from xorjax.engine.devices import Hardware
from xorjax.engine.plan import Job, Program, make_plan
from xorjax.engine.running import CompiledProgram
from xorjax.fields import digest
from xorjax.report.progress import Progress
from xorjax.report.words import counted
from xorjax.store.resuming import plan_file, state_file
from xorjax.store.shards import append_shard
from xorjax.study.block_cell import BlockCell
from xorjax.study.kinds import Cell
from xorjax.study.transformer_cell import TransformerCell
from xorjax.sweep.collected import KEPT_PARAM_BYTES, Collected

# Python, JAX and its compiler; and the results as records, as tables, and while those are written.
_PROCESS_BYTES = 700 * 2**20
_HELD_COPIES = 3
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "z3-solver")


@dataclasses.dataclass
class Timings:
    runs: int = 0
    reused_runs: int = 0
    programs: int = 0
    calls: int = 0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    resumed_steps: int = 0
    """Steps that long calls took from their saved state."""


@dataclasses.dataclass(frozen=True)
class Plan:
    programs: list[tuple[Program, list[int]]]
    """Each program that has work left, with the indices of the calls that are to do."""
    stored: Collected
    missing: int
    held_bytes: int
    """About what the process takes beside the arrays of a call."""
    key: str
    """Names the plan in the store."""
    new_runs: NDArray[np.bool_] | None
    """Which cells and seeds it is made for, unless it takes up an interrupted plan or has nothing to train."""


class Trainer:
    def __init__(self, hardware: Hardware, progress: Progress, store: Path | None = None, every_step: bool = False):
        self.hardware, self.progress = hardware, progress
        self._store, self._every_step = store, every_step
        self._said: set[str] = set()
        self.timings: dict[str, Timings] = defaultdict(Timings)
        self.cell_ids: set[str] = set()
        """Of every cell that it has been asked for."""
        self.reused_from: list[dict[str, Any]] = []
        self.provenance: dict[str, Any] = {
            "versions": {"xorjax": __version__, "python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "device": {
                "platform": hardware.platform,
                "count": len(hardware.devices),
                "description": hardware.description,
            },
            "precision": {"training": "float32", "matmul": PRECISION},
        }

    def plan(self, cells: Sequence[Cell], seeds: Sequence[int]) -> Plan:
        """For the runs that the store lacks. Another plan would round differently, so an interrupted one is
        taken up again."""
        hardware, wanted = self.hardware, np.array(seeds, np.uint32)
        key = digest([[cell.id for cell in cells], wanted.tolist(), self.provenance["device"], hardware.memory])
        check_same(digest([key, __version__]))
        stored = from_leader(Collected.read(self._store, cells, seeds))
        missing = np.array([~np.isin(wanted, stored.seeds(cell.id)) for cell in cells], bool).reshape(-1, len(seeds))
        earlier = from_leader(plan_file(self._store, key).load() if self._store else None)
        is_resumed = earlier is not None and not (missing & ~earlier["planned"]).any()
        planned = earlier["planned"] if earlier and is_resumed else missing

        held = _PROCESS_BYTES + _HELD_COPIES * len(seeds) * sum(map(_record_bytes, cells))
        jobs = [Job(cell, wanted[row]) for cell, row in zip(cells, planned, strict=True)]
        programs = make_plan(jobs, hardware, self._every_step, held if hardware.platform == "cpu" else 0)

        def is_open(jobs: Sequence[Sequence[Job]]) -> bool:
            return not all(np.isin(job.seeds, stored.seeds(job.cell.id)).all() for group in jobs for job in group)

        calls = [[i for i in range(p.calls) if not is_resumed or is_open(p.jobs_of_call(i))] for p in programs]
        unfinished = [pair for pair in zip(programs, calls, strict=True) if pair[1]]
        new_runs = missing if missing.any() and not is_resumed else None
        return Plan(unfinished, stored, int(missing.sum()), held, key, new_runs)

    def train(self, cells: Sequence[Cell], seeds: Sequence[int], purpose: str) -> dict[str, Trained]:
        """Every run of these cells, by cell id. `purpose` names the work in progress lines and timings."""
        cells = list({cell.id: cell for cell in cells}.values())
        self.cell_ids |= {cell.id for cell in cells}
        self.warn_about(cells)
        for report in bias_reports(cells):
            self._once(self.progress.note, report)
        plan, timings = self.plan(cells, seeds), self.timings[purpose]
        if self._store and plan.new_runs is not None:
            plan_file(self._store, plan.key).save({"planned": plan.new_runs})
        timings.reused_runs += len(plan.stored)
        timings.runs += plan.missing
        for origin in plan.stored.provenance:
            if origin not in self.reused_from:
                self.reused_from.append(origin)
        for path in plan.stored.damaged:
            self._warn(f"{path} is damaged and is ignored; runs that only it held are trained again")
        for warning in outdated_warnings(plan.stored, cells):
            self._warn(warning)
        if self.hardware.platform == "cpu" and plan.missing and plan.held_bytes > self.hardware.memory:
            self._warn(
                f"JAX and this study's results take about {plan.held_bytes >> 20:,} MiB, which is more than the memory "
                f"budget of {self.hardware.memory / 2**20:,.1f} MiB. Only the arrays of a call will keep to it"
            )

        for number, (program, calls) in enumerate(plan.programs, 1):
            label = purpose.replace("_", " ")
            label += f", program {number} of {len(plan.programs)}" if len(plan.programs) > 1 else ""
            self._run(program, calls, label, plan.stored, timings)
        return {cell.id: plan.stored.pop(cell) for cell in cells}

    def _run(self, program: Program, calls: Sequence[int], label: str, collected: Collected, timings: Timings) -> None:
        with self.progress.stage(f"Compiling ({label})"):
            compiled = CompiledProgram(program, self.hardware)
        timings.programs += 1
        timings.compile_seconds += compiled.compile_seconds
        runs = sum(len(job.seeds) for index in calls for group in program.jobs_of_call(index) for job in group)
        with self.progress.stage(f"Training {counted(runs, 'run')} on {self.hardware.description} ({label})") as report:
            for done, index in enumerate(calls):
                state = state_file(self._store, _call_key(program, index)) if self._store else None
                call = compiled.call(index, state, lambda share, done=done: report((done + share) / len(calls)))  # type: ignore[misc]
                if self._store and state:
                    append_shard(self._store, call.runs, self.provenance)
                    state.remove()
                collected.add(call.runs)
                timings.calls += 1
                timings.train_seconds += call.seconds
                timings.resumed_steps += call.resumed_at
                report((done + 1) / len(calls))

    def warn_about(self, cells: Sequence[Cell]) -> None:
        for note in (note for cell in cells for note in cell.notes):
            self._warn(note)

    def _warn(self, message: str) -> None:
        self._once(self.progress.warn, message)

    def _once(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._said and is_leader():
            self._said.add(message)
            say(message)


def bias_reports(cells: Sequence[Cell]) -> list[str]:
    """What the checks of the cells' plug-ins found."""
    reports = (cell.bias.report for cell in cells if isinstance(cell, TransformerCell) and cell.bias)
    return list(dict.fromkeys(filter(None, reports)))


def outdated_warnings(stored: Collected, cells: Sequence[Cell]) -> list[str]:
    """Why stored runs are trained again though the study has not changed."""

    def reason(cell: Any) -> str:
        if cell.data.former_digest != cell.data.digest:
            return "xorjax 0.1.1 or earlier scored them, and counted an unknown target as a right answer"
        if cell.bias and cell.bias.former_digest != cell.bias.bias.digest:
            name = cell.bias.bias.name
            return f"xorjax 0.1.1 or earlier did not record the gradient of {name!r}, which may have changed"
        return "a built-in part has changed"

    by_id = {cell.id: cell for cell in cells}
    counts = Counter(reason(by_id[cell_id]) for cell_id in stored.outdated)
    return [f"training {counted(count, 'stored run')} again: {why}" for why, count in sorted(counts.items())]


def _record_bytes(cell: Cell) -> int:
    return 250 + 4 * cell.num_params if isinstance(cell, BlockCell) else 2000 + KEPT_PARAM_BYTES


def _call_key(program: Program, index: int) -> str:
    """Everything that decides the layout and meaning of a call's state."""
    shape, jobs = program.shapes[0], program.jobs_of_call(index)[0]
    runs = [(job.cell.id, job.seeds.tolist()) for job in jobs]
    return digest([runs, repr(shape), program.teams, __version__, importlib.metadata.version("optax")])
