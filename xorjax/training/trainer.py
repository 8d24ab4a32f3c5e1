"""Joins the engine to the store: trains the runs that are missing, and keeps each call's results."""

import dataclasses
import importlib.metadata
import platform
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax import __version__
from xorjax.core.config import digest
from xorjax.core.formatting import counted
from xorjax.core.progress import Progress
from xorjax.core.runs import Runs
from xorjax.core.tensors import unpacked
from xorjax.engine.backend import backend_name, fallback_warning
from xorjax.engine.cache import bypassing_cache
from xorjax.engine.cluster import check_same, from_leader, is_leader
from xorjax.engine.devices import Hardware
from xorjax.engine.plan import Job, Program, make_plan
from xorjax.engine.precision import FULL
from xorjax.engine.running import CompiledProgram, compiled_ahead, report_share
from xorjax.stats.verdicts import TrainedCell
from xorjax.store.array_file import ArrayFile
from xorjax.store.collected import Collected
from xorjax.store.held_runs import HeldRuns
from xorjax.store.shards import adopt_fresh_runs, append_shard, fresh_store, stored_run
from xorjax.study.describing import warnings_of
from xorjax.study.sequences import SequenceSpec, curve_names
from xorjax.study.spec import CellSpec
from xorjax.training.evaluation import evaluate

MAIN_RUNS = "table"
"""The purpose of the runs on a study's own seeds, under the name that `manifest.json` has for it."""
# Python, JAX and its compiler; and the results as records, as tables, and while those are written.
_PROCESS_BYTES = 700 * 2**20
_HELD_COPIES = 3
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "z3-solver", "llvmlite")


@dataclasses.dataclass
class Timings:
    runs: int = 0
    reused_runs: int = 0
    programs: int = 0
    calls: int = 0
    compile_seconds: float = 0.0
    """The time spent waiting for code. What compiles during training does not count."""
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
    def __init__(
        self,
        hardware: Hardware,
        progress: Progress,
        store: Path | None = None,
        every_step: bool = False,
        fresh: bool = False,
        holds_runs: bool = False,
    ):
        """Sets up training on this hardware. With `fresh`, nothing that the store holds is reused.

        Without a store, only the best runs keep large weights, unless it `holds_runs`.
        """
        self.hardware, self.progress = hardware, progress
        self._held = HeldRuns() if holds_runs and not store else None
        self._home, self._every_step, self._fresh = store, every_step, fresh
        self._store = fresh_store(store) if store and fresh else store
        self._measured: dict[str, Mapping[str, Any]] = {}
        self._said: set[str] = set()
        self.timings: dict[str, Timings] = defaultdict(Timings)
        self.backends: Counter[str] = Counter()
        """How many groups each backend has trained, by its description."""
        self.remarks: list[str] = []
        """What the groups have had to say of their code."""
        self.step_seconds: dict[str, float] = {}
        """By cell id, for the cells that have trained and were to be timed."""
        self._cell_ids: set[str] = set()
        self._precisions: set[str] = set()
        self.reused_from: list[dict[str, Any]] = []
        self.provenance: dict[str, Any] = {
            "versions": library_versions(),
            "device": {
                "platform": hardware.platform,
                "count": len(hardware.devices),
                "description": hardware.description,
            },
            "precision": _precision_of([]),
        }

    @property
    def find_run(self) -> Callable[[str, int], Runs]:
        """Gives a function that finds a finished run by its cell's id and its seed, and that outlives the trainer."""
        return partial(stored_run, self._home.absolute()) if self._home else (self._held or HeldRuns()).find

    @contextmanager
    def storing(self) -> Iterator[None]:
        """Surrounds a sweep's training. Once all of it has finished, fresh runs take the place of the stored ones."""
        is_replacing = self._fresh and self._home is not None
        if is_replacing and self._store:
            if self._store.is_dir():
                advice = f"to start again, delete {self._store}"
                self._warn(f"going on with the fresh sweep that was interrupted; {advice}")
            self._store.mkdir(exist_ok=True)
        with bypassing_cache() if self._fresh else nullcontext():
            yield
        if is_replacing and self._home:
            adopt_fresh_runs(self._home, self._cell_ids)

    def measured_once(self, code: str, measure: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
        """Measures compiled code once on this hardware. The store keeps the figures, so that a rerun repeats them."""
        key = digest([code, self.hardware.description, __version__])
        file = ArrayFile(self._home / "costs" / f"{key}.npz") if self._home else None
        if key not in self._measured:
            stored = file.load() if file and not self._fresh else None
            self._measured[key] = stored or measure()
            if file and not stored:
                file.save(self._measured[key])
        return self._measured[key]

    def _file(self, folder: str, key: str) -> ArrayFile | None:
        return ArrayFile(self._store / folder / f"{key}.npz") if self._store else None

    def plan(self, cells: Sequence[CellSpec], seeds: Sequence[int], earlier_jobs: Sequence[Job] = ()) -> Plan:
        """Plans the runs that the store lacks. An interrupted plan is taken up, as another would round differently."""
        hardware, wanted = self.hardware, np.array(seeds, np.uint32)
        machine = self.provenance["device"], hardware.memory, hardware.lanes.width
        key = digest([[cell.id for cell in cells], wanted.tolist(), *machine])
        check_same(digest([key, __version__]))
        stored = from_leader(Collected.read(self._store, cells, seeds, _rescored))
        missing = np.array([~np.isin(wanted, stored.seeds(cell.id)) for cell in cells], bool).reshape(-1, len(seeds))
        file = self._file("plans", key)
        earlier = from_leader(file.load() if file else None)
        is_resumed = earlier is not None and not (missing & ~earlier["planned"]).any()
        planned = earlier["planned"] if earlier and is_resumed else missing

        held = _PROCESS_BYTES + _HELD_COPIES * len(seeds) * sum(_run_bytes(cell) for cell in cells)
        jobs = [Job(cell, wanted[row]) for cell, row in zip(cells, planned, strict=True)]
        programs = make_plan(jobs, hardware, self._every_step, held if hardware.platform == "cpu" else 0, earlier_jobs)

        def is_open(jobs: Sequence[Sequence[Job]]) -> bool:
            return not all(np.isin(job.seeds, stored.seeds(job.cell.id)).all() for group in jobs for job in group)

        calls = [[i for i in range(p.calls) if not is_resumed or is_open(p.jobs_of_call(i))] for p in programs]
        unfinished = [pair for pair in zip(programs, calls, strict=True) if pair[1]]
        new_runs = missing if missing.any() and not is_resumed else None
        return Plan(unfinished, stored, int(missing.sum()), held, key, new_runs)

    def train(
        self, cells: Sequence[CellSpec], seeds: Sequence[int], purpose: str, earlier_jobs: Sequence[Job] = ()
    ) -> dict[str, TrainedCell]:
        """Trains the runs that the store lacks, and gives all by cell id.

        `purpose` names the work in the timings. `earlier_jobs` came before in this study, and may have code to share.
        """
        cells = list({cell.id: cell for cell in cells}.values())
        self._cell_ids |= {cell.id for cell in cells}
        self._precisions |= {cell.train.precision for cell in cells}
        self.provenance["precision"] = _precision_of(self._precisions)
        self.warn_about(cells)
        for check in checks_of(cells):
            self._note(check)
        plan, timings = self.plan(cells, seeds, earlier_jobs), self.timings[purpose]
        if plan.new_runs is not None and (file := self._file("plans", plan.key)):
            file.save({"planned": plan.new_runs})
        timings.reused_runs += len(plan.stored)
        timings.runs += plan.missing
        for origin in plan.stored.provenance:
            if origin not in self.reused_from:
                self.reused_from.append(origin)
        for path in plan.stored.damaged:
            self._warn(f"{path} is damaged and is ignored; runs that only it held are trained again")
        for warning in outdated_warnings(plan.stored):
            self._warn(warning)
        if self.hardware.platform == "cpu" and plan.missing and plan.held_bytes > self.hardware.memory:
            self._warn(
                f"JAX and this study's results take about {plan.held_bytes >> 20:,} MiB, which is more than the memory "
                f"budget of {self.hardware.memory / 2**20:,.1f} MiB. Only the arrays of a call will keep to it"
            )

        with compiled_ahead([program for program, _ in plan.programs], self.hardware) as compiling:
            for number, (_, calls) in enumerate(plan.programs, 1):
                label = purpose.replace("_", " ")
                label += f", program {number} of {len(plan.programs)}" if len(plan.programs) > 1 else ""
                with self.progress.stage(f"Compiling ({label})"):
                    start, compiled = time.perf_counter(), next(compiling)
                    compiled.wait()
                timings.programs += 1
                timings.compile_seconds += time.perf_counter() - start
                self._run(compiled, calls, label, plan.stored, timings)
                self._note_code(compiled)
        return {cell.id: plan.stored.pop(cell) for cell in cells}

    def _note_code(self, compiled: CompiledProgram) -> None:
        """Records the backends of a program that has trained, and the time of its step if that is wanted."""
        program = compiled.program
        self.backends.update(backend.description for backend in compiled.backends)
        for remark in filter(None, (shape.group.remark for shape in program.shapes)):
            self.remarks.append(remark)
            self._note(remark)
        if program.shapes[0].group.is_timed:
            self.step_seconds |= dict.fromkeys((job.cell.id for job in program.jobs[0]), compiled.step_seconds())

    def _run(
        self, compiled: CompiledProgram, calls: Sequence[int], label: str, collected: Collected, timings: Timings
    ) -> None:
        program = compiled.program
        precision = _precision_of(shape.group.precision for shape in program.shapes)
        runs = sum(len(job.seeds) for index in calls for group in program.jobs_of_call(index) for job in group)
        with self.progress.stage(f"Training {counted(runs, 'run')} on {self.hardware.description} ({label})") as report:
            for done, index in enumerate(calls):
                call, files = None, []
                while call is None:
                    self._warn_of_fallbacks(compiled)
                    files.append(self._file("unfinished", _call_key(compiled, index)))
                    call = compiled.call(index, files[-1], partial(report_share, report, done, len(calls)))
                if self._store:
                    backend = backend_name(own.description for own in compiled.backends)
                    append_shard(self._store, call.runs, self.provenance | {"precision": precision, "backend": backend})
                for file in filter(None, files):
                    file.remove()
                if self._held:
                    self._held.add(call.runs)
                collected.add(call.runs)
                timings.calls += 1
                timings.train_seconds += call.seconds
                timings.resumed_steps += call.resumed_at
                report((done + 1) / len(calls))

    def _warn_of_fallbacks(self, compiled: CompiledProgram) -> None:
        for backend, shape, jobs in zip(compiled.backends, compiled.program.shapes, compiled.program.jobs, strict=True):
            if warning := fallback_warning(backend, shape, sum(len(job.seeds) for job in jobs), self.hardware):
                self._warn(warning)

    def warn_about(self, cells: Sequence[CellSpec]) -> None:
        for note in (note for cell in cells for note in warnings_of(cell)):
            self._warn(note, in_report=True)

    def _warn(self, message: str, in_report: bool = False) -> None:
        """Warns once. What tells only how this invocation went stays out of the report, which a rerun must repeat."""
        if is_leader():
            self.progress.warn(message, in_report)

    def _note(self, message: str) -> None:
        if message not in self._said and is_leader():
            self._said.add(message)
            self.progress.note(message)


def library_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"xorjax": __version__, "python": platform.python_version()} | libraries


def checks_of(cells: Iterable[CellSpec]) -> list[str]:
    """Says what the checks of these cells' plug-ins found."""
    return list(dict.fromkeys(part.report for cell in cells for part in cell.parts if part.report))


def _run_bytes(cell: CellSpec) -> int:
    """Estimates what one finished run takes in memory."""
    if isinstance(cell, SequenceSpec):
        return 6096 + 4 * len(curve_names(cell)) * cell.train.curve_points
    return 250 + 4 * cell.num_params


def _rescored(cell: SequenceSpec, params: Mapping[str, Any]) -> dict[str, float]:
    typed = {name: unpacked(params[name], dtype) for name, dtype in cell.architecture.dtypes.items()}
    return evaluate(cell, cell.architecture.network({**params, **typed}))


def outdated_warnings(stored: Collected) -> list[str]:
    """Says why stored runs are trained again though the study has not changed."""
    reasons = sorted(stored.retraining_reasons.items())
    return [f"training {counted(count, 'stored run')} again: {why}" for why, count in reasons]


def _precision_of(precisions: Iterable[str]) -> dict[str, str]:
    """Records the type of the weights, and the precisions of the steps' products."""
    return {"training": "float32", "matmul": ", ".join(sorted(set(precisions))) or FULL}


def _call_key(compiled: CompiledProgram, index: int) -> str:
    """Names a call's saved work, by everything that decides its layout and meaning."""
    program, backends = compiled.program, [list(backend.kernels) for backend in compiled.backends]
    shape, jobs = program.shapes[0], program.jobs_of_call(index)[0]
    runs = [(job.cell.id, job.seeds.tolist()) for job in jobs]
    return digest([runs, repr(shape), backends, program.teams, __version__, importlib.metadata.version("optax")])
