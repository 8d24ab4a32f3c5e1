"""The models, as Flax Linen modules with their configs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xorjax.models.biases.module import LogitBias
    from xorjax.models.block import AttentionBlock, ComponentMasks
    from xorjax.models.block_config import BlockConfig
    from xorjax.models.transformer_config import TransformerConfig
    from xorjax.models.transformer_module import Transformer

__all__ = ["AttentionBlock", "BlockConfig", "ComponentMasks", "LogitBias", "Transformer", "TransformerConfig"]
_HOMES = {
    "AttentionBlock": "block",
    "ComponentMasks": "block",
    "BlockConfig": "block_config",
    "LogitBias": "biases.module",
    "Transformer": "transformer_module",
    "TransformerConfig": "transformer_config",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that a study can be validated against the configs without loading JAX.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
