"""Threads for the compilers, which let go of Python's lock, so that they work while the main thread traces or trains.

Tracing stays on the main thread: it runs users' code, under settings of JAX that each thread has for itself.
"""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from xorjax.core.cpus import core_count
from xorjax.core.platforms import chosen_device
from xorjax.engine.cache import turn_cache_on

HASTY_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
"""With these, XLA compiles for a CPU about four times faster, and its code runs four to six times slower.

They are only for the plain models, which the tests compare with references under them. Such code may round two copies
of one value differently. In a part, `x == x.max()` could then hold nowhere, and the gradient of a maximum be NaN.
"""
# Each compile in flight holds memory of its own.
_MAX_THREADS = 4

T = TypeVar("T")


def thread_count() -> int:
    return min(core_count(), _MAX_THREADS)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), "compiler")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts some work. Work starts in the order of asking, so it may wait for any that was asked for before it."""
    turn_cache_on()
    return _pool().submit(work)


def drop_waiting_work() -> None:
    """Cancels the work that has not started. Python would otherwise do it all before it exits."""
    _pool().shutdown(wait=False, cancel_futures=True)
    _pool.cache_clear()


def jitted(function: Callable[..., Any], static: int, is_brief: bool = False) -> Any:
    """Gives `jax.jit` of a function with so many static arguments first, for the device that is in use.

    On a CPU, brief work is done sooner if XLA does not optimise its code.
    """
    return _jitted(function, static, is_brief, chosen_device() or jax.default_backend())


@functools.cache
def _jitted(function: Callable[..., Any], static: int, is_brief: bool, platform: str) -> Any:
    is_hasty = is_brief and platform == "cpu"
    options = accepted(HASTY_OPTIONS, jax.local_devices(backend="cpu")[0]) if is_hasty else {}
    return jax.jit(function, static_argnums=range(static), compiler_options=options)


def accepted(options: Mapping[str, Any], device: Any) -> dict[str, Any]:
    """Keeps the options that this device's compiler knows. They come and go, and an unknown one is an error."""
    return {name: value for name, value in options.items() if _is_accepted(name, value, device)}


@functools.cache
def _is_accepted(name: str, value: Any, device: Any) -> bool:
    try:
        with jax.default_device(device):
            jax.jit(lambda x: x).lower(0.0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
