"""Runs a program: packs jobs into arrays, calls the compiled code, and unpacks a record for each run."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from xorjax.engine.compiling import compile_training
from xorjax.engine.devices import Hardware
from xorjax.engine.family import Outputs, Tree
from xorjax.engine.plan import Job, Program, Shape
from xorjax.runs import Runs
from xorjax.study.kinds import Cell


@dataclass(frozen=True)
class Call:
    """The runs that one call finished."""

    runs: list[tuple[Cell, Runs]]
    seconds: float


class CompiledProgram:
    def __init__(self, program: Program, hardware: Hardware) -> None:
        start = time.perf_counter()
        self._program, self._devices = program, len(hardware.devices)
        self._function = compile_training(program.shapes, hardware.devices, arguments(program, self._devices, 0))
        self.compile_seconds = time.perf_counter() - start

    def calls(self) -> Iterator[Call]:
        program = self._program
        for index in range(program.calls):
            start = time.perf_counter()
            outputs = jax.device_get(self._function(*arguments(program, self._devices, index)))
            groups = zip(program.shapes, _jobs_of_call(program, self._devices, index), outputs, strict=True)
            runs = [pair for group in groups for pair in _records(*group)]
            yield Call(runs, time.perf_counter() - start)


def arguments(program: Program, devices: int, index: int) -> tuple[Tree, Tree]:
    """The arrays for the program's call of that index."""
    groups = zip(program.shapes, _jobs_of_call(program, devices, index), strict=True)
    runs = tuple(_packed(shape, jobs, devices) for shape, jobs in groups)
    return tuple(shape.family.data() for shape in program.shapes), runs


def _jobs_of_call(program: Program, devices: int, index: int) -> Iterator[list[Job]]:
    for shape, jobs in zip(program.shapes, program.jobs, strict=True):
        size = devices * shape.chunks * shape.lanes
        offsets = np.cumsum([0] + [len(job.seeds) for job in jobs]) - index * size
        spans = zip(jobs, offsets, offsets[1:], strict=False)
        yield [
            Job(job.cell, job.seeds[max(0, -first) : size - first])
            for job, first, end in spans
            if end > 0 and first < size
        ]


def _packed(shape: Shape, jobs: Sequence[Job], devices: int) -> Tree:
    """Traced settings for whole chunks. The spare lanes repeat earlier runs, whose copies are dropped."""
    runs = [shape.family.traced(job.cell, job.seeds) for job in jobs]
    grid = (devices * shape.chunks, shape.lanes)
    return jax.tree.map(lambda *parts: np.resize(np.concatenate(parts), grid + parts[0].shape[1:]), *runs)


def _records(shape: Shape, jobs: Sequence[Job], outputs: Outputs) -> Iterator[tuple[Cell, Runs]]:
    leaves, structure = jax.tree.flatten(outputs)
    leaves = [leaf.reshape(-1, *leaf.shape[2:]) for leaf in leaves]
    start = 0
    for job in jobs:
        own = jax.tree.unflatten(structure, [leaf[start : start + len(job.seeds)] for leaf in leaves])
        yield job.cell, shape.family.records(job.cell, job.seeds, own)
        start += len(job.seeds)
