"""Describes this machine, and checks that each device trains every model as the CPU does, and the same way twice."""

import dataclasses
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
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
from xorjax.engine.backend import MISMATCH, backend_name
from xorjax.engine.cost import Lanes
from xorjax.engine.devices import PLATFORMS, Hardware, find_hardware
from xorjax.runner.options import load_study
from xorjax.training.trainer import Trainer, library_versions

# Training amplifies rounding, now and then by much. So only early losses are compared, and those of nearly all runs.
_AGREEING_SHARE = 0.95
_HEADINGS = ("Device", "Model", "Code", "Against the CPU", "Repeat", "Steps a second")
_PLUG_IN = re.compile(r"jax[-_](cuda|rocm)\d*[-_]plugin|libtpu")
_SETTINGS = ("JAX_", "XLA_", "XORJAX_", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
_AMD_DRIVER = Path("/dev/kfd")
_FIRST_CUDA_13_DRIVER = 580


class RunningMean(nn.Module):
    """Stands for a user's own module."""

    vocabulary: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.vocabulary, 8)(tokens)
        means = jnp.tri(len(x)) @ x / jnp.arange(1, len(x) + 1)[:, None]
        return nn.Dense(self.vocabulary)(nn.gelu(nn.Dense(16)(x + means)))


class DeviceCheck(NamedTuple):
    """A short training that each device must pass."""

    name: str
    study: Mapping[str, Any]
    tolerance: float = 1e-3
    """A loss may differ from the CPU's by this share."""
    is_for_cpu: bool = True


def _sequence_study(model: Mapping[str, Any], length: int = 8, seeds: int = 64, **train: Any) -> dict[str, Any]:
    task = {"name": "first", "length": length, "train_size": 200, "test_size": 8}
    # At a constant rate, the first steps are the same however many follow.
    usual = {"steps": 400, "batch_size": 16, "schedule": "constant", "warmup": 0}
    return {"seeds": seeds, "task": task, "model": model, "train": usual | train}


_SMALL = {"kind": "decoder", "layers": 1, "d_model": 8, "heads": 2}
_LONG = _sequence_study(_SMALL | {"d_model": 32}, length=520, seeds=2, steps=100, batch_size=4, precision="bfloat16")
CHECKS = (
    DeviceCheck("block", {"seeds": 4096, "train": {"steps": 400}}),
    DeviceCheck("Transformer", _sequence_study(_SMALL | {"dropout": 0.1})),
    DeviceCheck("own module", _sequence_study({"kind": RunningMean})),
    DeviceCheck("long, bfloat16", _LONG, tolerance=0.05, is_for_cpu=False),
)


class CheckResult(NamedTuple):
    """A row of the screen's table, with what went wrong and what else there is to say."""

    row: tuple[str, ...]
    faults: list[str]
    remarks: Sequence[str] = ()


class NvidiaCard(NamedTuple):
    name: str
    driver: str


def check_up(progress: Progress) -> tuple[str, bool]:
    """Gives the screen, and whether every check passed."""
    rows, cards = software_rows(), nvidia_cards()
    allocate_as_needed()
    rows += [("NVIDIA driver", f"{card.driver}, for {card.name}") for card in dict.fromkeys(cards)]
    try:
        present, faults = all_hardware(), []
    except InputError as error:
        present, faults = [], [str(error)]
    for hardware in present:
        rows.append((hardware.platform.upper(), f"{hardware.description}; memory budget {hardware.memory >> 20:,} MiB"))

    results = list(_results(present, progress))
    faults += [fault for result in results for fault in result.faults]
    remarks = list(dict.fromkeys(remark for result in results for remark in result.remarks))
    if all(hardware.platform != "gpu" for hardware in present):
        remarks += filter(None, [unseen_gpu_advice(cards)])

    width = max(len(title) for title, _ in rows) + 2
    facts = [line for title, text in rows for line in wrapped(text, title.ljust(width), " " * width)]
    table = aligned([_HEADINGS, *(result.row for result in results)], "<<<<<>") if results else []
    checked = " and the ".join(hardware.platform.upper() for hardware in present)
    verdict = [f"FAILED: {fault}" for fault in faults] or [f"All checks passed on the {checked}."]
    blocks = [facts, table, remarks, verdict]
    return "\n\n".join("\n".join(block) for block in blocks if block), not faults


def _results(present: Sequence[Hardware], progress: Progress) -> Iterator[CheckResult]:
    cpu = next((hardware for hardware in present if hardware.platform == "cpu"), None)
    plain = cpu and dataclasses.replace(cpu, cpu_lanes=Lanes(0, "it is the reference"))
    for hardware in present:
        for check in (check for check in CHECKS if check.is_for_cpu or hardware is not cpu):
            with progress.stage(f"Checking the {hardware.platform.upper()} ({check.name})"):
                try:
                    yield _result(check, hardware, plain)
                except Exception as error:
                    # Whatever went wrong is what the user came to learn, and the other checks may still tell more.
                    fault = f"{check.name} on the {hardware.platform.upper()}: {type(error).__name__}: {error}"
                    yield CheckResult((hardware.platform, check.name, "", "error", "", ""), [fault])


def _result(check: DeviceCheck, hardware: Hardware, plain_cpu: Hardware | None) -> CheckResult:
    """Trains twice on this hardware, and up to the first point of the curves with XLA on the CPU, if there is one."""
    (first, _), (second, trainer) = (_trained(check, hardware) for _ in range(2))
    repeats = first.tobytes() == second.tobytes()
    faults = [] if repeats else ["does not repeat bit for bit"]
    faults += [f"lost its generated code: {MISMATCH}" for backend in trainer.backends if MISMATCH in backend]

    steps, against_cpu = check.study["train"]["steps"], "no CPU to compare"
    if plain_cpu:
        expected = _trained(check, plain_cpu, int(curve_steps(steps)[1]))[0]["curves"]["loss"][:, -1]
        difference = np.quantile(np.abs(first["curves"]["loss"][:, 1] / expected - 1), _AGREEING_SHARE)
        agrees = bool(difference <= check.tolerance)
        against_cpu = f"{'agrees' if agrees else 'DIFFERS'} ({difference:.0e})"
        faults += [] if agrees else [f"differs from the CPU by {difference:.1e}, where {check.tolerance:g} is allowed"]

    speed = len(second) * steps / trainer.timings[check.name].train_seconds
    code, repeat = str(backend_name(trainer.backends)), "equal" if repeats else "DIFFERS"
    row = (hardware.platform, check.name, code, against_cpu, repeat, f"{speed:,.0f}")
    subject = f"{check.name} on the {hardware.platform.upper()}"
    return CheckResult(row, [f"{subject} {fault}" for fault in faults], trainer.remarks)


def _trained(check: DeviceCheck, hardware: Hardware, steps: int | None = None) -> tuple[Runs, Trainer]:
    with computing_on(hardware.platform):
        study = load_study(check.study, None, steps=steps)
        (cell,), trainer = study.cells, Trainer(hardware, Progress(quiet=True))
        return trainer.train([cell], study.seeds, check.name)[cell.id].runs, trainer


def all_hardware() -> list[Hardware]:
    """Finds each kind of device that JAX has, the CPU first."""
    found = [find_hardware()]
    for other in (name for name in PLATFORMS if name != found[0].platform):
        with suppress(InputError):
            found.append(find_hardware(other))
    return sorted(found, key=lambda hardware: PLATFORMS.index(hardware.platform))


def software_rows() -> list[tuple[str, str]]:
    """Lists the system, the versions, and the variables that change what JAX does."""
    versions = library_versions() | accelerator_packages()
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    return [
        ("System", platform.platform()),
        ("Versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("Settings", ", ".join(settings) or "none"),
    ]


def accelerator_packages() -> dict[str, str]:
    """Gives the versions of JAX's builds for GPUs and TPUs that are installed."""
    packages = importlib.metadata.distributions()
    return {package.name: package.version for package in packages if _PLUG_IN.fullmatch(package.name or "")}


def nvidia_cards() -> list[NvidiaCard]:
    """Lists the cards that NVIDIA's driver reports, whether JAX sees them or not."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [NvidiaCard(*line.strip().rsplit(", ", 1)) for line in listing.splitlines() if ", " in line]


def unseen_gpu_advice(cards: list[NvidiaCard]) -> str:
    """Says what to do about a GPU that is present, for when JAX sees none. It is "" if none is present."""
    if not cards and not _AMD_DRIVER.exists():
        return ""
    problem = f"This machine has a GPU ({cards[0].name if cards else 'AMD'}), but JAX does not see it."
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and not re.search("cuda|rocm|gpu", platforms):
        return f"{problem} JAX_PLATFORMS={platforms} leaves it out: unset that."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return f"{problem} CUDA_VISIBLE_DEVICES hides it: unset that."
    if not cards:
        return f"{problem} Install ROCm and JAX's build for it: https://docs.jax.dev/en/latest/installation.html"
    if platform.system() != "Linux":
        return f"{problem} JAX's CUDA build is only for Linux. On Windows, use WSL 2."
    is_new = int(cards[0].driver.partition(".")[0]) >= _FIRST_CUDA_13_DRIVER
    installed = [name for name in accelerator_packages() if "cuda" in name]
    # CUDA 12 takes more cards and drivers, so 13 is advised only where the user has chosen it.
    wanted = "cuda13" if is_new and any("cuda13" in name for name in installed) else "cuda12"
    command = f'pip install "jax[{wanted}]=={importlib.metadata.version("jax")}"'
    if not installed:
        return f"{problem} Install JAX's CUDA build: {command}"
    return (
        f"{problem} {installed[0]} is installed, but does not start. It must suit JAX's version and the driver's "
        f"({cards[0].driver}), and LD_LIBRARY_PATH may hide its libraries. Try: {command}"
    )
