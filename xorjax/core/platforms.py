"""Keeps JAX to the devices and the memory that the user has chosen. Importing this does not load JAX."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

_MAX_CPU_DEVICES = 64


def computing_on(device: str | None) -> AbstractContextManager[Any]:
    """With "cpu", keeps all that JAX computes inside on the CPU. An accelerator is JAX's default anyway."""
    if device != "cpu":
        return nullcontext()
    import jax

    return jax.default_device("cpu")


def chosen_device() -> str | None:
    """Gives "cpu" inside `computing_on("cpu")`, so that a model made there can go on using the CPU."""
    import jax

    return "cpu" if jax.config.values["jax_default_device"] == "cpu" else None


def start_only(device: str | None) -> None:
    """With "cpu", keeps JAX from claiming any accelerator in this process. It must come before JAX is imported."""
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"


def allocate_as_needed() -> None:
    """Keeps JAX from taking 75% of a GPU's memory at once. It must come before JAX's first operation."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_every_core() -> None:
    """Asks JAX for a CPU device for each core, unless the caller has chosen a count or has started JAX already."""
    import jax

    is_chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if is_chosen or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(core_count(), _MAX_CPU_DEVICES))
