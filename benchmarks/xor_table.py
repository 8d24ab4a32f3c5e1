"""The XOR table as a contest of `benchmarks.device`. No way stops a run early because it has solved."""

import json
import math

from benchmarks.contest import Result
from benchmarks.processes import module, side_by_side, sweep, timed

CELLS = 256
STEPS = 1000
# PyTorch's steps all take as long, and the whole table would take it most of the benchmark's time.
TORCH_STEPS = 200


class XorTable:
    operations = None

    def __init__(self, devices, seeds):
        """Rounds the seeds up, so that the peers can give each device as many."""
        self.devices = devices
        self.seeds = math.ceil(seeds / devices.count) * devices.count
        self.runs = CELLS * self.seeds
        self.steps = self.runs * STEPS
        self.title = f"XOR table, {CELLS} cells x {self.seeds:,} seeds x {STEPS:,} steps"

    def in_xorjax(self):
        ours = sweep("--all", "--seeds", self.seeds, platform=self.devices.platform)
        note = f"`{ours.backend}`, {self._share(ours.solved)}"
        return Result(self.steps / ours.timings["train_seconds"], ours.timings["compile_seconds"], note, ours.seconds)

    def in_vmap(self):
        platform = self.devices.platform
        output, whole, _ = timed(*module("xor_vmap"), platform, self.seeds, platform=platform)
        compiling, training, solved = json.loads(output)
        return Result(self.steps / training, compiling, self._share(solved), whole)

    def in_torch(self):
        platform, count, _ = self.devices
        outputs = side_by_side(count, *module("xor_torch"), platform, self.seeds // count, TORCH_STEPS)
        slowest = max(seconds for seconds, _ in map(json.loads, outputs))
        return Result(self.runs * TORCH_STEPS / slowest, 0, f"vmap, timed for {TORCH_STEPS} steps")

    def _share(self, solved):
        return f"{solved / self.runs:.1%} solved"
