"""The models, as Flax Linen modules with their configs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xorjax.models.block.config import BlockConfig
    from xorjax.models.block.module import AttentionBlock, ComponentMasks
    from xorjax.models.transformer.config import TransformerConfig
    from xorjax.models.transformer.module import Transformer
    from xorjax.parts.biases import LogitBias
    from xorjax.plugins.patterns import Hybrid

__all__ = ["AttentionBlock", "BlockConfig", "ComponentMasks", "Hybrid", "LogitBias", "Transformer", "TransformerConfig"]

_HOMES = {
    "AttentionBlock": "xorjax.models.block.module",
    "BlockConfig": "xorjax.models.block.config",
    "ComponentMasks": "xorjax.models.block.module",
    "Hybrid": "xorjax.plugins.patterns",
    "LogitBias": "xorjax.parts.biases",
    "Transformer": "xorjax.models.transformer.module",
    "TransformerConfig": "xorjax.models.transformer.config",
}


def __getattr__(name: str) -> Any:
    # A study's checks import the configs, and must not wait for JAX.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
