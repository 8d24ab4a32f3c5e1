"""An ablation laboratory for attention. Start from `xorjax.minimal.fit` or `xorjax.sweep.run`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from xorjax.core.errors import CheckpointError, InputError, NoModelFound

if TYPE_CHECKING:
    from xorjax import minimal, models, recurrence, sweep

__version__ = "0.1.9"
__all__ = ["CheckpointError", "InputError", "NoModelFound", "minimal", "models", "recurrence", "sweep"]


def __getattr__(name: str) -> ModuleType:
    # Lazy, so that `--help` and bad input answer before JAX loads.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
