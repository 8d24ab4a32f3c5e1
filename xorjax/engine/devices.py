"""Finds the devices to train on."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import jax

from xorjax.core.errors import InputError
from xorjax.core.platforms import use_every_core
from xorjax.engine.cluster import from_leader, is_joined
from xorjax.engine.cost import Lanes
from xorjax.engine.simd.graph import UnsupportedError
from xorjax.engine.simd.kernel import this_cpu

PLATFORMS = ("cpu", "gpu", "tpu")
_DEFAULT_CPU_MEMORY = 4 * 2**30
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def widest_lanes() -> Lanes:
    """Gives the most lanes that generated code can have on this machine."""
    switch = os.environ.get("XORJAX_SIMD") or "1"
    if switch not in ("0", "1"):
        raise InputError(f"XORJAX_SIMD={switch}: should be 0 to turn generated code off, or 1")
    if switch == "0":
        return Lanes(0, "XORJAX_SIMD is 0")
    try:
        return Lanes(this_cpu().lanes)
    except UnsupportedError as error:
        return Lanes(0, str(error), is_fault=isinstance(error.__context__, ImportError | OSError))


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Any, ...]
    memory: int
    """The budget in bytes: for the process on a CPU, and for all the accelerators together."""
    cpu_lanes: Lanes = field(default_factory=widest_lanes)

    @property
    def platform(self) -> str:
        return str(self.devices[0].platform)

    @property
    def lanes(self) -> Lanes:
        """The most lanes that generated code can have here."""
        return self.cpu_lanes if self.platform == "cpu" else Lanes(0, "code is generated only for CPUs")

    @property
    def description(self) -> str:
        return f"{len(self.devices)} x {self.devices[0].device_kind}"

    @property
    def record(self) -> dict[str, Any]:
        """What a manifest and a store note of it."""
        return {"platform": self.platform, "count": len(self.devices), "description": self.description}


def find_hardware(platform: str | None = None, memory: int | None = None) -> Hardware:
    """Finds the devices of that platform, or of the best one present. An absent platform is an error."""
    if platform not in (None, *PLATFORMS):
        raise InputError(f"device {platform!r}: choose from {', '.join(PLATFORMS)}")
    use_every_core()
    try:
        best = jax.default_backend()
    except (RuntimeError, AssertionError) as error:
        # It only asserts if it has passed over every platform that it was given, for want of such a device.
        cause = str(error) or f"it finds no device for JAX_PLATFORMS={jax.config.values['jax_platforms']}"
        raise InputError(f"JAX does not start: {cause}") from None
    try:
        devices = tuple(jax.devices(platform) if is_joined() else jax.local_devices(backend=platform))
    except RuntimeError:
        found = f"JAX finds no {str(platform).upper()} here, only {best}"
        raise InputError(f"device {platform!r}: {found}. `xorjax doctor` may say why") from None
    limit = (jax.local_devices(backend=platform)[0].memory_stats() or {}).get("bytes_limit", 0)
    budget = memory or len(devices) * limit // 2 or _cpu_memory()
    return Hardware(devices, *from_leader((budget, widest_lanes())))


def host_device() -> Any:
    """Gives the first CPU device, or None where `JAX_PLATFORMS` leaves the CPU out."""
    platforms = jax.config.values["jax_platforms"]
    return jax.local_devices(backend="cpu")[0] if not platforms or "cpu" in platforms.split(",") else None


def _cpu_memory() -> int:
    """Gives half of the memory that this process may use, rounded down to four binary digits so that plans repeat."""
    limits = list(_cgroup_limits())
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if not limits:
        return _DEFAULT_CPU_MEMORY
    half = min(limits) // 2
    spare_digits = max(half.bit_length() - 4, 0)
    return half >> spare_digits << spare_digits


def _cgroup_limits() -> Iterator[int]:
    """Gives the limits that a container or a job has set: on this process's cgroup, or on any above it."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        # Version 2 names no controllers. In version 1 each has a tree of its own, and only memory's has this file.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                yield int((_CGROUPS / controllers / folder / name).read_text())
