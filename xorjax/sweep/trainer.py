"""Joins the engine to the store: trains the runs that are missing, and keeps each call's results."""

import dataclasses
import importlib.metadata
import platform
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xorjax import __version__
from xorjax.analysis.verdicts import Trained
from xorjax.engine.compiling import PRECISION
from xorjax.engine.devices import Hardware
from xorjax.engine.plan import Job, Program, make_plan
from xorjax.engine.running import CompiledProgram
from xorjax.report.progress import Progress
from xorjax.report.words import counted
from xorjax.runs import Runs, best_run, merge_runs, without_curves
from xorjax.store.shards import Stored, append_shard, read_shards
from xorjax.study.kinds import Cell

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "z3-solver")


@dataclasses.dataclass
class Timings:
    runs: int = 0
    reused_runs: int = 0
    programs: int = 0
    calls: int = 0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0


class Trainer:
    def __init__(self, hardware: Hardware, progress: Progress, store: Path | None = None, every_step: bool = False):
        self.hardware, self.progress = hardware, progress
        self._store, self._every_step = store, every_step
        self.timings: dict[str, Timings] = defaultdict(Timings)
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

    def plan(self, cells: Sequence[Cell], seeds: Sequence[int]) -> tuple[list[Program], Stored]:
        """The plan for the runs that the store lacks, and those that it has."""
        stored = read_shards(self._store, (cell.id for cell in cells), seeds) if self._store else Stored({}, [], [])
        wanted = np.array(seeds, np.uint32)
        jobs = [
            Job(cell, np.setdiff1d(wanted, stored.runs[cell.id]["seed"]) if cell.id in stored.runs else wanted)
            for cell in cells
        ]
        return make_plan(jobs, self.hardware, self._every_step), stored

    def train(self, cells: Sequence[Cell], seeds: Sequence[int], purpose: str) -> dict[str, Trained]:
        """Every run of these cells, by cell id. `purpose` names the work in progress lines and timings."""
        cells = list({cell.id: cell for cell in cells}.values())
        programs, stored = self.plan(cells, seeds)
        timings = self.timings[purpose]
        timings.reused_runs += sum(map(len, stored.runs.values()))
        for origin in stored.provenance:
            if origin not in self.reused_from:
                self.reused_from.append(origin)
        for path in stored.damaged if purpose == "table" else ():
            self.progress.warn(f"{path} is damaged and is ignored; runs that only it held are trained again")

        parts: dict[str, list[Runs]] = defaultdict(list)
        bests: dict[str, list[Runs]] = defaultdict(list)

        def keep(cell_id: str, runs: Runs) -> None:
            # Curves at every step would outgrow memory, so only the best run keeps its own.
            parts[cell_id].append(without_curves(runs) if self._every_step else runs)
            bests[cell_id] = [best_run(merge_runs([*bests[cell_id], best_run(runs)]))]

        for cell_id in list(stored.runs):
            keep(cell_id, stored.runs.pop(cell_id))
        for number, program in enumerate(programs, 1):
            label = purpose.replace("_", " ") + (f", program {number} of {len(programs)}" if len(programs) > 1 else "")
            with self.progress.stage(f"Compiling ({label})"):
                compiled = CompiledProgram(program, self.hardware)
            timings.programs += 1
            timings.compile_seconds += compiled.compile_seconds
            title = f"Training {counted(program.runs, 'run')} on {self.hardware.description} ({label})"
            with self.progress.stage(title) as advance:
                for done, call in enumerate(compiled.calls(), 1):
                    finished = {cell.id: runs for cell, runs in call.runs}
                    if self._store:
                        append_shard(self._store, finished, self.provenance)
                    for cell_id, runs in finished.items():
                        keep(cell_id, runs)
                    timings.calls += 1
                    timings.train_seconds += call.seconds
                    advance(done / program.calls)
            timings.runs += program.runs
        return {cell.id: Trained(cell, merge_runs(parts.pop(cell.id)), bests[cell.id][0]) for cell in cells}
