"""Describes this machine as JAX sees it, and says why it may not see a GPU."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from xorjax.core.errors import InputError
from xorjax.engine.devices import PLATFORMS, Hardware, find_hardware
from xorjax.training.trainer import library_versions

_PLUG_IN = re.compile(r"jax[-_](cuda|rocm)\d*[-_]plugin|libtpu")
_SETTINGS = ("JAX_", "XLA_", "XORJAX_", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
_AMD_DRIVER = Path("/dev/kfd")
_FIRST_CUDA_13_DRIVER = 580


class Card(NamedTuple):
    name: str
    driver: str


def all_hardware() -> list[Hardware]:
    """Finds each kind of device that JAX has, the CPU first."""
    found = [find_hardware()]
    for other in (name for name in PLATFORMS if name != found[0].platform):
        try:
            found.append(find_hardware(other))
        except InputError:
            continue
    return sorted(found, key=lambda hardware: PLATFORMS.index(hardware.platform))


def software_rows() -> list[tuple[str, str]]:
    """The system, the versions, and the variables that change what JAX does."""
    versions = library_versions() | accelerator_packages()
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    return [
        ("System", platform.platform()),
        ("Versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("Settings", ", ".join(settings) or "none"),
    ]


def accelerator_packages() -> dict[str, str]:
    """The versions of JAX's builds for GPUs and TPUs that are installed."""
    return {own.name: own.version for own in importlib.metadata.distributions() if _PLUG_IN.fullmatch(own.name or "")}


def nvidia_cards() -> list[Card]:
    """The cards that NVIDIA's driver reports, whether JAX sees them or not."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [Card(*line.strip().rsplit(", ", 1)) for line in listing.splitlines() if ", " in line]


def unseen_gpu_advice(cards: list[Card]) -> str:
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
