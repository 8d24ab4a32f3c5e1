"""Runs a program: packs jobs into arrays, calls the compiled code, and unpacks a record for each run."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np

from xorjax.core.interrupts import interruptibly, result_of
from xorjax.core.runs import Runs
from xorjax.engine import accelerator
from xorjax.engine.agreement import one_after_another
from xorjax.engine.backend import Backend, checked, checked_again, forget_backends, start_backend, translated
from xorjax.engine.cluster import to_host
from xorjax.engine.compiling import compile_stages, compile_whole, forget_programs, mesh_of, placed
from xorjax.engine.devices import Hardware
from xorjax.engine.group import Outputs, Run, Tree
from xorjax.engine.long_call import Driver, SavedWork
from xorjax.engine.plan import Job, Program, Shape
from xorjax.engine.workers import drop_waiting_work, thread_count
from xorjax.store.array_file import ArrayFile

_TIMING_ROUNDS, _TIMING_SECONDS = 5, 0.1

Report = Callable[[float], None]
"""Is told the share of some work that is done."""


@dataclass(frozen=True)
class Call:
    """The runs that one call finished, by cell id."""

    runs: dict[str, Runs]
    seconds: float
    resumed_at: int


class CompiledProgram:
    """A program's code. Making one traces it, and leaves the compilers at work in the background."""

    def __init__(self, program: Program, hardware: Hardware) -> None:
        self.program = program
        self._devices = hardware.devices[: program.teams * program.shapes[0].group.team]
        self._mesh = mesh_of(program.shapes, self._devices)
        self._driver = Driver(program.shapes[0].group.steps, self._mesh)
        # The first call's arrays give the compiler its shapes, and are kept for that call.
        self._packed = {0: arguments(program, 0)}
        self.backends = list(map(start_backend, program.shapes, *self._packed[0]))
        self._start_compiling()

    def wait(self) -> None:
        """Waits until the code is compiled, and its backends are settled."""
        if (backends := list(map(checked, self.backends))) != self.backends:
            self.backends = backends
            self._start_compiling()
        for stage in self._stages.values():
            result_of(stage.code)

    def call(self, index: int, file: ArrayFile | None, report: Report) -> Call | None:
        """Makes the call of that index, and keeps what it has done so far in the file.

        It gives None if generated code disagrees with XLA at the trained weights. Then the call is to be made again,
        and it and all later ones are XLA's.
        """
        self.wait()
        program, start, resumed_at = self.program, time.perf_counter(), 0
        data, runs = self._packed.pop(index) if index in self._packed else arguments(program, index)
        shared, jobs = placed(data, self._mesh, is_split=False), program.jobs_of_call(index)
        with SavedWork(file) as saved:
            if program.is_whole:
                outputs = to_host(self._run("whole", shared, placed(runs, self._mesh, is_split=True)))
            else:
                count = sum(len(job.seeds) for job in jobs[0])
                outputs, resumed_at = self._in_stages(shared, runs, count, saved, report)
            backends = list(map(checked_again, self.backends, data, map(_with_trained_weights, runs, outputs, jobs)))
        if backends != self.backends:
            self.backends, self._packed = backends, {0: arguments(program, 0)}
            self._start_compiling()
            return None
        groups = zip(program.shapes, jobs, outputs, strict=True)
        records = dict(pair for group in groups for pair in _records(*group))
        return Call(records, time.perf_counter() - start, resumed_at)

    def step_seconds(self) -> float:
        """Times a step, as the least of a few rounds. Runs that train side by side share the time."""
        self.wait()
        (shape,), (data, runs) = self.program.shapes, arguments(self.program, 0)
        data, chunk = placed(data, self._mesh, is_split=False), placed(self._chunk(runs, 0), self._mesh, is_split=True)
        state, end = self._run("start", data, chunk), shape.group.steps

        def timed(steps: int) -> float:
            start = time.perf_counter()
            self._run("advance", data, chunk, state, (np.int32(end), np.int32(end + steps)))
            return (time.perf_counter() - start) / steps

        # From the estimate, and not from a first timing, since the processes of a cluster must all take as many.
        if shape.group.platform == "cpu":
            estimate = shape.lanes * shape.group.cost.seconds / end
            steps = max(2 * shape.group.buckets, int(_TIMING_SECONDS / max(estimate, 1e-6)))
        else:
            steps = 2 * shape.group.buckets * accelerator.burst_steps(shape.group)
        return min(timed(steps) for _ in range(_TIMING_ROUNDS)) / shape.lanes

    def _start_compiling(self) -> None:
        kernels = tuple(backend.kernel for backend in self.backends)
        if not any(kernels) and (narrow := self.program.on_xla()) is not self.program:
            self.program, self._packed = narrow, {0: arguments(narrow, 0)}
        program, (data, runs) = self.program, self._packed[0]
        if program.is_whole:
            self._stages = {"whole": compile_whole(program.shapes, kernels, self._devices, (data, runs))}
        else:
            example = data, self._chunk(runs, 0)
            self._stages = compile_stages(program.shapes[0], self.backends[0].kernels, self._devices, example)

    def _run(self, stage: str, data: Tree, runs: Tree, state: Tree = None, stretch: Tree = ()) -> Tree:
        code = self._stages[stage].code.result()
        return interruptibly(lambda: jax.block_until_ready(code(data, runs, state, stretch)))

    def _chunk(self, runs: Tree, number: int) -> Tree:
        """Gives each team one chunk."""
        return jax.tree.map(lambda array: array[number * self.program.teams :][: self.program.teams], runs)

    def _in_stages(self, data: Tree, runs: Tree, count: int, saved: SavedWork, report: Report) -> tuple[Tree, int]:
        """Trains the first `count` runs, chunk by chunk. Gives their outputs, and how many steps were saved already."""
        (shape,), resumed_steps = self.program.shapes, 0
        at_once = self.program.teams * shape.lanes
        chunks = math.ceil(count / at_once)
        # A vector may hold more runs than XLA evaluates well side by side. Then a chunk is evaluated in parts.
        lanes = shape.lanes if self.backends[0].evaluator else shape.xla_lanes
        outputs = []
        for number in range(chunks):
            parts = math.ceil(min(at_once, count - number * at_once) / (self.program.teams * lanes))
            names, chunk = [f"outputs {number} {part}" for part in range(parts)], self._chunk(runs, number)
            if names[-1] in saved:
                resumed_steps += shape.group.steps
            else:
                report_chunk = functools.partial(report_share, report, number, chunks)
                report_training = functools.partial(_report_between, report_chunk, 0, shape.training_share)
                report_evaluation = functools.partial(_report_between, report_chunk, shape.training_share, 1)
                state, step = self._trained(data, chunk, saved, f"state {number}", report_training)
                resumed_steps += step
                trained = self._in_parts((chunk, state), lanes)
                for part, (own, state) in zip(range(parts), trained, strict=False):
                    if names[part] not in saved:
                        report_part = functools.partial(report_share, report_evaluation, part, parts)
                        self._evaluate(data, own, state, saved, names[part], report_part)
                saved.drop(f"state {number}")
            outputs += [saved.get(name, like=self._stages["finish"].results) for name in names]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs), resumed_steps

    def _trained(self, data: Tree, chunk: Tree, saved: SavedWork, name: str, report: Report) -> tuple[Tree, int]:
        own = placed(chunk, self._mesh, is_split=True)
        advance = functools.partial(self._run, "advance", data, own)
        return self._driver.drive(advance, self._run("start", data, own), saved, name, report)

    def _in_parts(self, trained: tuple[Tree, Tree], lanes: int) -> Iterator[tuple[Tree, Tree]]:
        """Gives a chunk's runs and their state on the devices, so many for each team at a time."""
        (shape,), (chunk, state) = self.program.shapes, trained
        if lanes == shape.lanes:
            yield placed(chunk, self._mesh, is_split=True), state
            return
        rows = self.program.teams * shape.lanes // lanes
        narrow = jax.tree.map(lambda array: array.reshape(rows, lanes, *array.shape[2:]), (chunk, to_host(state)))
        for number in range(shape.lanes // lanes):
            yield placed(self._chunk(narrow, number), self._mesh, is_split=True)

    def _evaluate(self, data: Tree, runs: Tree, state: Tree, saved: SavedWork, name: str, report: Report) -> None:
        """Evaluates trained runs, slice by slice if that takes long, and keeps their outputs under that name."""
        count = self.program.shapes[0].group.slices
        names = [f"{name} slice {index}" for index in range(count) if count > 1]
        for index, slice_name in enumerate(names):
            if slice_name not in saved:
                saved.keep(slice_name, to_host(self._run("evaluate_slice", data, runs, state, (np.int32(index),))))
                report((index + 1) / count)
        if names:
            slices = [saved.get(own, like=self._stages["evaluate_slice"].results[0]) for own in names]
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays, axis=2), *slices)
            state = (state[0]._replace(slices=placed(stacked, self._mesh, is_split=True)),)
        saved.keep(name, to_host(self._run("finish", data, runs, state)))
        saved.drop(*names)
        report(1)


def report_share(report: Report, done: int, count: int, share: float) -> None:
    """Reports the progress of some equal pieces of work, from that of the one under way."""
    _report_between(report, done / count, (done + 1) / count, share)


def _report_between(report: Report, start: float, end: float, share: float) -> None:
    report(start + share * (end - start))


@contextmanager
def compiled_ahead(programs: Sequence[Program], hardware: Hardware) -> Iterator[Iterator[CompiledProgram]]:
    """Gives each program's code in turn. The next few are under way by then, and compile while the caller trains."""

    def in_turn() -> Iterator[CompiledProgram]:
        started: deque[CompiledProgram] = deque()
        for program in programs:
            started.append(CompiledProgram(program, hardware))
            if len(started) > thread_count():
                yield started.popleft()
        while started:
            yield started.popleft()

    try:
        yield in_turn()
    except BaseException:
        # So that Ctrl-C does not wait for code that nobody needs, and a later sweep finds none that was cancelled.
        drop_waiting_work()
        forget_programs()
        forget_backends()
        raise


def forget_all_code() -> None:
    """Empties this process's caches of traced and compiled code, which for JAX's include the user's own functions."""
    forget_programs()
    forget_backends()
    jax.clear_caches()


def expected_backends(program: Program) -> list[Backend]:
    """The backend that each group will get, unless its generated code fails the check. Nothing is compiled."""
    if all(shape.why_xla for shape in program.shapes):
        return [Backend(None, shape.why_xla) for shape in program.shapes]
    return list(map(translated, program.shapes, *arguments(program, 0)))


def arguments(program: Program, index: int) -> tuple[Tree, Tree]:
    """The arrays for the program's call of that index."""
    groups = zip(program.shapes, program.jobs_of_call(index), strict=True)
    runs = tuple(_packed(shape, jobs, program.teams) for shape, jobs in groups)
    return tuple(shape.group.data() for shape in program.shapes), runs


def _packed(shape: Shape, jobs: Sequence[Job], teams: int) -> Tree:
    """Stacks the runs into whole chunks. The spare lanes repeat earlier runs, whose copies are dropped."""
    runs = [shape.group.runs(job.cell, job.seeds) for job in jobs]
    grid = (teams * shape.chunks, shape.lanes)
    return jax.tree.map(lambda *parts: np.resize(np.concatenate(parts), grid + parts[0].shape[1:]), *runs)


def _with_trained_weights(runs: Run, outputs: Outputs, jobs: Sequence[Job]) -> Run:
    """Gives a call's real runs one after another, with their trained weights in the place of the initial ones."""
    count = sum(len(job.seeds) for job in jobs)
    runs, params = jax.tree.map(lambda array: array[:count], one_after_another((runs, outputs.params)))
    return runs._replace(initial=params)


def _records(shape: Shape, jobs: Sequence[Job], outputs: Outputs) -> Iterator[tuple[str, Runs]]:
    leaves, structure = jax.tree.flatten(one_after_another(outputs))
    start = 0
    for job in jobs:
        own = jax.tree.unflatten(structure, [leaf[start : start + len(job.seeds)] for leaf in leaves])
        yield job.cell.id, shape.group.records(job.cell, job.seeds, own)
        start += len(job.seeds)
