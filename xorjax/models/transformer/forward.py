"""FORWARD: this whole file goes once nothing reads `Transformer.sizes` or `config.dimensions`."""

from types import SimpleNamespace
from typing import Any


class _Parts(list[Any]):
    pass


def dimensions(config: Any, vocabulary: int, max_length: int, output_ids: Any) -> Any:
    parts: Any = _Parts(config.parts.values())
    parts.logit_bias = config.parts.get("logit_bias")
    parts.are_plain = len(parts) == 1 and parts[0].part.is_built_in
    sizes = {"d_k": config.key_size, "d_v": config.value_size, "d_ff": config.ff_size, "kv_heads": config.key_heads}
    sizes |= {f"{stack}_layers": config.stacks.get(stack, 0) for stack in ("encoder", "decoder")}
    sizes |= {"vocabulary": vocabulary, "max_length": max_length, "output_ids": output_ids or range(vocabulary)}
    return SimpleNamespace(**dict(config) | sizes, stacks=config.stacks, parts=parts, config=config)
