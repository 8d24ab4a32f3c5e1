"""Finds the devices to train on."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import jax

from xorjax.errors import InputError

PLATFORMS = ("cpu", "gpu", "tpu")
_DEFAULT_CPU_MEMORY = 4 * 2**30
_MAX_CPU_DEVICES = 64


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Any, ...]
    memory: int
    """Bytes that the arrays of one call may take, over all the devices."""

    @property
    def platform(self) -> str:
        return str(self.devices[0].platform)

    @property
    def description(self) -> str:
        return f"{len(self.devices)} x {self.devices[0].device_kind}"


def find_hardware(platform: str | None = None, memory: int | None = None) -> Hardware:
    """The local devices of that platform, or of the best one present. An absent platform is an error."""
    if platform not in (None, *PLATFORMS):
        raise InputError(f"device {platform!r}: choose from {', '.join(PLATFORMS)}")
    _use_every_core()
    try:
        devices = tuple(jax.local_devices(backend=platform))
    except RuntimeError:
        if platform is None:
            raise
        raise InputError(
            f"device {platform!r}: JAX finds no {platform.upper()} here, only {jax.default_backend()}"
        ) from None
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    return Hardware(devices, memory or sum(limits) // 2 or _DEFAULT_CPU_MEMORY)


def _use_every_core() -> None:
    """One CPU device a core, unless the caller has chosen a count or has started JAX already."""
    is_chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if is_chosen or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(cores, _MAX_CPU_DEVICES))
