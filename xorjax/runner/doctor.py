"""Checks that each kind of device trains every family as the CPU does, and the same way twice."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.core.errors import InputError
from xorjax.core.formatting import aligned, wrapped
from xorjax.core.platforms import allocate_as_needed, computing_on
from xorjax.core.progress import Progress
from xorjax.core.runs import Runs, curve_steps
from xorjax.engine.agreement import MISMATCH
from xorjax.engine.backend import backend_name
from xorjax.engine.devices import Hardware
from xorjax.engine.effort import Lanes
from xorjax.runner.machine import all_hardware, nvidia_cards, software_rows, unseen_gpu_advice
from xorjax.runner.options import load_study
from xorjax.training.trainer import Trainer

# Training amplifies rounding, now and then by much. So only early losses are compared, and those of nearly all runs.
_AGREEING_SHARE = 0.95
_HEADINGS = ("Device", "Model", "Code", "Against the CPU", "Repeat", "Steps a second")


class RunningMean(nn.Module):
    """Stands for a user's own module."""

    vocabulary: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.vocabulary, 8)(tokens)
        means = jnp.tri(len(x)) @ x / jnp.arange(1, len(x) + 1)[:, None]
        return nn.Dense(self.vocabulary)(nn.gelu(nn.Dense(16)(x + means)))


class Trial(NamedTuple):
    """A short training."""

    name: str
    study: Mapping[str, Any]
    tolerance: float = 1e-3
    """For the relative difference of a loss from the CPU's."""
    is_for_cpu: bool = True


def _sequence_study(model: Mapping[str, Any], length: int = 8, seeds: int = 64, **train: Any) -> dict[str, Any]:
    task = {"name": "first", "length": length, "train_size": 200, "test_size": 8}
    # At a constant rate, the first steps are the same however many follow.
    usual = {"steps": 400, "batch_size": 16, "schedule": "constant", "warmup": 0}
    return {"seeds": seeds, "task": task, "model": model, "train": usual | train}


_SMALL = {"kind": "decoder", "layers": 1, "d_model": 8, "heads": 2}
_LONG = _sequence_study(_SMALL | {"d_model": 32}, length=520, seeds=2, steps=100, batch_size=4, precision="bfloat16")
TRIALS = (
    Trial("block", {"seeds": 4096, "train": {"steps": 400}}),
    Trial("Transformer", _sequence_study(_SMALL | {"dropout": 0.1})),
    Trial("own module", _sequence_study({"kind": RunningMean})),
    Trial("long, bfloat16", _LONG, tolerance=0.05, is_for_cpu=False),
)


class Finding(NamedTuple):
    row: tuple[str, ...]
    faults: list[str]
    remarks: Sequence[str] = ()


def check_up(progress: Progress) -> tuple[str, bool]:
    """Gives the screen, and whether every check passed."""
    rows, cards = software_rows(), nvidia_cards()
    allocate_as_needed()
    rows += [("NVIDIA driver", f"{card.driver}, for {card.name}") for card in dict.fromkeys(cards)]
    try:
        present, faults = all_hardware(), []
    except InputError as error:
        present, faults = [], [str(error)]
    rows += [(own.platform.upper(), f"{own.description}; memory budget {own.memory >> 20:,} MiB") for own in present]

    findings = list(_findings(present, progress))
    faults += [fault for finding in findings for fault in finding.faults]
    remarks = list(dict.fromkeys(remark for finding in findings for remark in finding.remarks))
    if all(hardware.platform != "gpu" for hardware in present):
        remarks += filter(None, [unseen_gpu_advice(cards)])

    width = max(len(title) for title, _ in rows) + 2
    facts = [line for title, text in rows for line in wrapped(text, title.ljust(width), " " * width)]
    table = aligned([_HEADINGS, *(finding.row for finding in findings)], "<<<<<>") if findings else []
    checked = " and the ".join(hardware.platform.upper() for hardware in present)
    verdict = [f"FAILED: {fault}" for fault in faults] or [f"All checks passed on the {checked}."]
    blocks = [facts, table, remarks, verdict]
    return "\n\n".join("\n".join(block) for block in blocks if block), not faults


def _findings(present: Sequence[Hardware], progress: Progress) -> Iterator[Finding]:
    cpu = next((hardware for hardware in present if hardware.platform == "cpu"), None)
    plain = cpu and dataclasses.replace(cpu, cpu_lanes=Lanes(0, "it is the reference"))
    for hardware in present:
        for trial in (trial for trial in TRIALS if trial.is_for_cpu or hardware is not cpu):
            with progress.stage(f"Checking the {hardware.platform.upper()} ({trial.name})"):
                try:
                    yield _finding(trial, hardware, plain)
                except Exception as error:
                    # Whatever went wrong is what the user came to learn, and the other checks may still tell more.
                    fault = f"{trial.name} on the {hardware.platform.upper()}: {type(error).__name__}: {error}"
                    yield Finding((hardware.platform, trial.name, "", "error", "", ""), [fault])


def _finding(trial: Trial, hardware: Hardware, plain_cpu: Hardware | None) -> Finding:
    """Trains twice on this hardware, and up to the first point of the curves with XLA on the CPU, if there is one."""
    (first, _), (second, trainer) = (_trained(trial, hardware) for _ in range(2))
    repeats = first.tobytes() == second.tobytes()
    faults = [] if repeats else ["does not repeat bit for bit"]
    faults += [f"lost its generated code: {MISMATCH}" for backend in trainer.backends if MISMATCH in backend]

    steps, against_cpu = trial.study["train"]["steps"], "no CPU to compare"
    if plain_cpu:
        expected = _trained(trial, plain_cpu, int(curve_steps(steps)[1]))[0]["curves"]["loss"][:, -1]
        difference = np.quantile(np.abs(first["curves"]["loss"][:, 1] / expected - 1), _AGREEING_SHARE)
        agrees = bool(difference <= trial.tolerance)
        against_cpu = f"{'agrees' if agrees else 'DIFFERS'} ({difference:.0e})"
        faults += [] if agrees else [f"differs from the CPU by {difference:.1e}, where {trial.tolerance:g} is allowed"]

    speed = len(second) * steps / trainer.timings[trial.name].train_seconds
    code, repeat = str(backend_name(trainer.backends)), "equal" if repeats else "DIFFERS"
    row = (hardware.platform, trial.name, code, against_cpu, repeat, f"{speed:,.0f}")
    return Finding(row, [f"{trial.name} on the {hardware.platform.upper()} {own}" for own in faults], trainer.remarks)


def _trained(trial: Trial, hardware: Hardware, steps: int | None = None) -> tuple[Runs, Trainer]:
    with computing_on(hardware.platform):
        study = load_study(trial.study, None, steps=steps)
        (cell,), trainer = study.cells, Trainer(hardware, Progress(quiet=True))
        return trainer.train([cell], study.seeds, trial.name)[cell.id].runs, trainer
