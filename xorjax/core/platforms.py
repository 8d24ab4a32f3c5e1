"""Keeps JAX to the kind of device, and to the memory, that the user has chosen."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any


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
