"""Finds what a benchmark runs on. Only child processes ask, since a process that starts JAX holds its accelerator.

As a command, `python -m benchmarks.machine [PLATFORM]` prints the devices that xorjax would use, as JSON.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import re
import sys
from pathlib import Path
from platform import machine, python_version
from typing import NamedTuple

from benchmarks.processes import module, timed
from xorjax import InputError, __version__

LIBRARIES = ("jax", "jaxlib", "libtpu", "flax", "optax", "llvmlite", "torch")
X86_VECTORS = {"avx512f": "512-bit AVX-512", "avx2": "256-bit AVX2", "avx": "256-bit AVX", "sse2": "128-bit SSE2"}


class Devices(NamedTuple):
    platform: str
    count: int
    """On a CPU, each core is a device."""
    name: str

    @property
    def unit(self):
        return "core" if self.platform == "cpu" else "device"

    def __str__(self):
        return f"{self.name}, {self.count} {self.unit}{'s' * (self.count > 1)}"


def find_devices(platform):
    """The devices of that platform, or with None of the best that JAX finds."""
    output, *_ = timed(*module("machine"), platform or "", platform=platform)
    return Devices(*json.loads(output))


def why_no_torch(devices):
    """Why PyTorch cannot run on these devices, or "" if it can."""
    if not importlib.util.find_spec("torch"):
        return "not installed"
    if devices.platform == "tpu":
        return "has no TPU device"
    if devices.platform == "gpu" and (found := int(timed(*module("torch_peer"))[0])) < devices.count:
        return f"finds {found} GPUs, and JAX {devices.count}"
    return ""


def versions():
    """The versions of Python, xorjax and those of the libraries that are installed."""
    found = [f"Python {python_version()}", f"xorjax {__version__}"]
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def cpu_name():
    with contextlib.suppress(OSError):
        if line := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return line[1]
    return f"{machine()} CPU"


def cpu_vectors():
    """Names the CPU's widest vectors, with their width."""
    if machine().lower() in ("arm64", "aarch64"):
        return "128-bit NEON"
    with contextlib.suppress(OSError):
        flags = Path("/proc/cpuinfo").read_text().split()
        for flag, name in X86_VECTORS.items():
            if flag in flags:
                return name
    return "vectors of unknown width"


def print_devices(platform):
    # Not at the top, where the parent process would import JAX too.
    from xorjax.engine.devices import find_hardware

    try:
        hardware = find_hardware(platform)
    except InputError as error:
        raise SystemExit(str(error)) from None
    name = f"{cpu_name()} with {cpu_vectors()}" if hardware.platform == "cpu" else hardware.devices[0].device_kind
    print(json.dumps(Devices(hardware.platform, len(hardware.devices), name)))


if __name__ == "__main__":
    print_devices("".join(sys.argv[1:]) or None)
