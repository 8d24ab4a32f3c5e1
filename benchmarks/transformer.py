"""Training a Transformer as a contest of `benchmarks.device`. Every position is asked, so all do the same work."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.contest import PEER_SECONDS, TRIAL_SECONDS, Result
from benchmarks.processes import CORES, module, side_by_side, sweep, timed
from benchmarks.shapes import Shape

SYMBOLS = 10
# The plain JAX peer's scan covers the steps in this many calls, so that it can stop in time.
CALLS = 40


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    length: int
    batch: int
    runs_per_device: int
    """On a CPU, each core is a device."""
    steps: int


def sweep_of(size, checkout=None, platform="cpu", devices=CORES, **model):
    """Through the public command, so the time includes learning curves and an evaluation, on one example."""
    study = f"""
        seeds = {size.runs_per_device * devices}
        task = {{ name = "reverse", length = {size.length}, test_size = 1 }}
        model = {{ kind = "encoder", d_model = {size.width}, layers = {size.layers}, heads = {size.heads} }}
        train = {{ steps = {size.steps}, batch_size = {size.batch}, learning_rate = 1e-3 }}
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text(study)
        settings = [word for key, value in model.items() for word in ("--set", f"{key}={value}")]
        return sweep(Path(folder, "study.toml"), *settings, checkout=checkout, platform=platform)


class Transformer:
    def __init__(self, devices, size):
        self.devices = devices
        self.size = size
        self.shape = (size.width, size.layers, size.heads, size.length, size.batch)
        self.runs = size.runs_per_device * devices.count
        self.steps = self.runs * size.steps
        self.operations = Shape(*self.shape, symbols=SYMBOLS).operations
        self.title = f"Transformer {self.shape}, {self.runs:,} x {size.steps:,} steps"

    def in_xorjax(self):
        ours = sweep_of(self.size, platform=self.devices.platform, devices=self.devices.count)
        return Result(self.steps / ours.timings["train_seconds"], ours.timings["compile_seconds"], f"`{ours.backend}`")

    def in_vmap(self):
        platform = self.devices.platform
        arguments = (*self.shape, self.runs, self.size.steps // CALLS, PEER_SECONDS)
        output, *_ = timed(*module("transformer_vmap"), platform, *arguments, platform=platform)
        compiling, speed = json.loads(output)
        return Result(speed, compiling, "")

    def in_torch(self):
        runs, attention = self._fastest_in_torch
        (speed,) = self._torch_speeds([(runs, attention)], PEER_SECONDS)
        return Result(speed, 0, f"vmap of {runs:,}" if runs > 1 else f"one model, {attention} attention")

    @functools.cached_property
    def _fastest_in_torch(self):
        """The runs that a process batches and its attention, in the set-up that wins a short trial."""
        most = max(self.size.runs_per_device, 2)
        batched = sorted(runs for runs in {2, 8, 16, 32, most} if runs <= most)
        set_ups = [(1, "fused"), (1, "plain"), *((runs, "plain") for runs in batched)]
        speeds = self._torch_speeds(set_ups, TRIAL_SECONDS)
        return set_ups[speeds.index(max(speeds))]

    def _torch_speeds(self, set_ups, seconds):
        """The steps a second of each set-up, over all the devices."""
        platform, count, _ = self.devices
        outputs = side_by_side(count, *module("transformer_torch"), platform, *self.shape, json.dumps(set_ups), seconds)
        return [sum(speeds) for speeds in zip(*map(json.loads, outputs), strict=True)]
