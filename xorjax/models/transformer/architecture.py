"""One cell's Transformer, without its weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from xorjax.core.tensors import Tensor
from xorjax.models.architecture import Architecture
from xorjax.models.transformer.config import TransformerConfig, shaping_part, static_part
from xorjax.models.transformer.context import mask_values
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.names import tensors_of
from xorjax.models.transformer.network import TransformerNetwork
from xorjax.models.transformer.parts import part_sizes
from xorjax.plugins.binding import Bound, numbers_of
from xorjax.plugins.matrices import matrices_of


class TransformerArchitecture(Architecture):
    @cached_property
    def module(self) -> Transformer:
        parts = {part.key: part.bound.with_traced_switches() for part in self.parts}
        return self._module(static_part(self._config_with(parts)))

    @property
    def masks(self) -> dict[str, Any]:
        switches = {
            f"{part.key}.{name}": value
            for part in self.parts
            for name, value in part.options
            if name in part.bound.part.switches
        }
        return mask_values(self._bound_config) | switches

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self._module(shaping_part(self._bound_config)), numbers_of(self.parts))

    @property
    def dtypes(self) -> dict[str, str]:
        return {}

    @property
    def has_max_length(self) -> bool:
        return bool(self.config.positions == "learned" or self.module.sizes.parts.take_max_length)

    def part_sizes(self, key: str) -> Any:
        return part_sizes(key, self._bound_config, self.data)

    def tensor_roles(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        kinds = tuple((name, self._kind_of(name, shape)) for name, shape in shapes.items())
        return {"kinds": kinds, "shapes": tuple(shapes.values())}

    def network(self, params: Mapping[str, Any]) -> TransformerNetwork:
        return TransformerNetwork(
            self._module(self._config_with({part.key: part.fixed for part in self.parts})), params
        )

    def to_flax(self, params: Mapping[str, Any]) -> tuple[Transformer, Any]:
        return self.network(params).module, {"params": jax.tree.map(jnp.array, params)}

    @cached_property
    def _bound_config(self) -> TransformerConfig:
        return self._config_with({part.key: part.bound for part in self.parts})

    def _config_with(self, parts: Mapping[str, Bound]) -> TransformerConfig:
        """Gives the config with these parts in the place of their names."""
        config: TransformerConfig = self.config
        return config.model_copy(update=parts) if parts else config

    def _module(self, config: TransformerConfig) -> Transformer:
        data, layout = self.data, self.data.layout
        ids, places = layout.output_ids, data.value_positions
        return Transformer(config, layout.vocabulary_size, data.longest, None, ids, places, parent=None)

    def _kind_of(self, name: str, shape: tuple[int, ...]) -> str:
        """Says which of the `TENSOR_KINDS` a tensor is."""
        *places, last = name.split(".")
        if name in ("embedding", "output", "slopes") or "positions" in (*places, last):
            return "embedding"
        if any(place.endswith("norm") for place in places) or last == "gain":
            return "norm"
        if last == "b":
            return "bias"
        if len(shape) != 2 or "conv" in places:
            return "other"
        owner = "logit_bias" if places[-1] == "bias" else places[-1]
        for part in self.parts:
            if part.key == owner and not part.is_built_in:
                return "matrix" if last in matrices_of(part.bound, tuple(part.numbers.items()), part.sizes) else "other"
        return "matrix"
