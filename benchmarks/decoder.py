"""Training a causal decoder, one run a core, as a contest of `benchmarks.device`."""

import functools
import json
import random
import string
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.contest import PEER_SECONDS, TRIAL_SECONDS, Result
from benchmarks.processes import module, side_by_side, sweep

# The forms of each mixer that PyTorch tries. For a recurrence, they are the tokens in a chunk.
FORMS = {"attention": ("fused", "plain"), "gated_deltanet": (8, 16, 32), "mamba2": (16, 32, 64)}
MICRO_BATCHES = (16, 32, 64, 128)
# The forms are compared at this micro-batch, before the best of them tries the others.
USUAL_MICRO_BATCH = 64
# In MQAR's training set, each key and each value occurs this often on average, so that none is missing.
OCCURRENCES = 16
TEXT_LENGTH = 20_000


class SetUp(NamedTuple):
    """One way in which PyTorch can train the decoder."""

    form: str | int
    micro_batch: int
    is_compiled: bool = False

    def description(self, batch):
        words = ["`torch.compile`" if self.is_compiled else "eager"]
        words.append(f"chunks of {self.form}" if isinstance(self.form, int) else f"{self.form} attention")
        if self.micro_batch < batch:
            words.append(f"micro-batches of {self.micro_batch}")
        return ", ".join(words)


class Timing(NamedTuple):
    """What PyTorch reports of one set-up."""

    speed: float
    compile_seconds: float
    parameters: int


def write_study(folder, shape, runs, steps):
    """Writes the study into the folder, and gives its path. Nearly all of its training time goes into the steps."""
    study = f"""
        seeds = {runs}
        task = {_mqar_task(shape) if shape.pairs else _text_task(shape, folder)}
        train = {{ steps = {steps}, batch_size = {shape.batch}, learning_rate = 1e-3, curve_points = 2 }}

        [model]
        kind = "decoder"
        mixer = "{shape.mixer}"
        d_model = {shape.width}
        layers = {shape.layers}
        feed_forward = {json.dumps(shape.feed_forward)}
        norm = "pre"
        positions = "learned"
        scale_embeddings = false
        {f"head_size = {shape.mamba_head_size}" if shape.mixer == "mamba2" else f"heads = {shape.heads}"}
    """
    path = Path(folder, "study.toml")
    path.write_text(study)
    return path


def _mqar_task(shape):
    options = f"length = {shape.length}, pairs = {shape.pairs}, symbols = {shape.symbols}"
    return f"{{ name = 'mqar', {options}, train_size = {OCCURRENCES * shape.outputs // shape.pairs}, test_size = 1 }}"


def _text_task(shape, folder):
    """Writes random running text. xorjax adds a symbol for unknown characters, so the text has one fewer."""
    characters = string.ascii_letters[: shape.symbols - 1]
    Path(folder, "text.txt").write_text("".join(random.Random(0).choices(characters, k=TEXT_LENGTH)))
    return f'{{ name = "text", train_file = "text.txt", length = {shape.length}, test_size = {shape.length + 1} }}'


class DecoderTraining:
    """Stops the benchmark if the two contestants differ in their number of parameters."""

    in_vmap = None

    def __init__(self, name, devices, shape, steps, may_compile):
        self.runs = devices.count
        self.shape = shape
        self.steps_a_run = steps
        self.steps = self.runs * steps
        self.operations = shape.operations
        self.may_compile = may_compile
        self.title = f"`{name}` {shape.sizes}, {self.runs:,} x {steps:,} steps"
        self._parameters = None

    def in_xorjax(self):
        with tempfile.TemporaryDirectory() as folder:
            ours = sweep(write_study(folder, self.shape, self.runs, self.steps_a_run))
        self._check_parameters(ours.parameters)
        note = f"`{ours.backend}`, {ours.parameters:,} parameters"
        return Result(self.steps / ours.timings["train_seconds"], ours.timings["compile_seconds"], note)

    def in_torch(self):
        way, compile_seconds, remark = self._fastest_in_torch
        timing = self._torch_timings([way], PEER_SECONDS)[way]
        self._check_parameters(timing.parameters)
        return Result(timing.speed, compile_seconds, way.description(self.shape.batch) + remark)

    def _check_parameters(self, count):
        if self._parameters not in (None, count):
            raise SystemExit(f"{self.title}: one model has {self._parameters:,} parameters, and the other {count:,}")
        self._parameters = count

    @functools.cached_property
    def _fastest_in_torch(self):
        """The set-up that wins short trials, the seconds that its first compilation took, and a remark on the loser."""
        batch = self.shape.batch
        sizes = [size for size in MICRO_BATCHES if size < batch] + [batch]
        eager = self._winner([SetUp(form, min(batch, USUAL_MICRO_BATCH)) for form in FORMS[self.shape.mixer]])
        eager = self._winner([eager._replace(micro_batch=size) for size in sizes])
        if not self.may_compile:
            return eager, 0, "; `torch.compile` was not tried"

        # Compiling can take minutes, so only the winner is compiled.
        compiled = eager._replace(is_compiled=True)
        timings = self._torch_timings([compiled, eager], PEER_SECONDS)
        if compiled not in timings:
            return eager, 0, "; `torch.compile` failed"
        gain = timings[compiled].speed / timings[eager].speed
        if gain > 1:
            return compiled, timings[compiled].compile_seconds, f"; eager is {1 / gain:.2f}x as fast"
        return eager, 0, f"; `torch.compile` is {gain:.2f}x as fast"

    def _winner(self, set_ups):
        timings = self._torch_timings(set_ups, TRIAL_SECONDS)
        return max(timings, key=lambda way: timings[way].speed)

    def _torch_timings(self, set_ups, seconds):
        """Times each set-up on all the cores at once. One that does not compile is left out."""
        arguments = map(json.dumps, (self.shape, set_ups, seconds, self._compiled_code.name))
        outputs = side_by_side(self.runs, *module("decoder_torch"), *arguments)
        timings = {}
        for way, by_core in zip(set_ups, zip(*map(json.loads, outputs), strict=True), strict=True):
            if all(by_core):
                speeds, compile_seconds, parameters = zip(*by_core, strict=True)
                timings[way] = Timing(sum(speeds), max(compile_seconds), parameters[0])
        return timings

    @functools.cached_property
    def _compiled_code(self):
        """The cache of `torch.compile`, which starts empty and lasts as long as the contest."""
        return tempfile.TemporaryDirectory()
