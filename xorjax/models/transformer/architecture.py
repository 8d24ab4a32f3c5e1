"""The Transformer as a `Network`, a `SharedModel` and an `Architecture`."""

from collections import ChainMap, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array

from xorjax.core.tensors import Tensor
from xorjax.models.architecture import (
    Architecture,
    ModelCost,
    Network,
    SharedModel,
    TargetPositions,
    TrainingStep,
    batch_elements,
)
from xorjax.models.transformer.config import TransformerConfig, shaping_part, static_part
from xorjax.models.transformer.context import Context, mask_values, masked_context, plain_context
from xorjax.models.transformer.cost import mixer_workload, transformer_cost
from xorjax.models.transformer.decoding import DecodingStep
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.parts import cached_elements, part_sizes, pattern_from, scores_held, takes_max_length
from xorjax.models.transformer.tensors import declared_tensors, stored_order, tensors_of
from xorjax.plugins.binding import Bound, PartSpec, numbers_of
from xorjax.plugins.matrices import matrices_of


@dataclass(frozen=True)
class TransformerNetwork(Network):
    """Every method is a call of the module's `apply`."""

    module: Transformer
    given_context: Context | None = None
    """By default the module's own config sets the masks."""

    @property
    def output_ids(self) -> range:
        return self.module.logit_ids

    def logits(self, source: Array, tokens: Array) -> Array:
        if self.taps and tokens.ndim == 2:
            return jax.vmap(self.logits)(source, tokens)
        return self._apply(source, tokens)

    def logits_at(self, source: Array, tokens: Array, positions: TargetPositions) -> Array:
        if self.taps:
            return super().logits_at(source, tokens, positions)
        return self._apply(source, tokens, target_positions=positions)

    def attentions(
        self, source: Array, tokens: Array, queries: int | None = None
    ) -> tuple[Array, dict[str, dict[str, Any]]]:
        logits, state = self._apply(source, tokens, mutable="intermediates", shown_queries=queries)
        sown = flatten_dict(jax.tree.map(lambda array: array[0], state.get("intermediates", {})))
        found = {".".join(path[:-1]): dict(ChainMap(*shown)) for path, shown in sown.items() if path[-1] == "shown"}
        for (*path, key), calls in sown.items():
            if key == "maps":
                _attach(dict(ChainMap(*calls)), path, found)
        return logits, OrderedDict((name, found[name]) for name in sorted(found, key=stored_order))

    def start_decoding(self, source: Array, length: int) -> tuple[Any, Any]:
        if self.taps:
            return super().start_decoding(source, length)
        step = DecodingStep(jnp.int32(0), length)
        _, state = self._apply(source, jnp.ones(1, int), mutable=["memory", "cache"], decoding=step)
        return state.get("memory", {}), jax.tree.map(jnp.zeros_like, state.get("cache", {}))

    def step(
        self, source: Array, memory: Any, length: int, cache: Any, token: Array, index: Array
    ) -> tuple[Array, Any]:
        if self.taps:
            return super().step(source, memory, length, cache, token, index)
        kept, step = {"memory": memory, "cache": cache}, DecodingStep(index, length)
        logits, state = self._apply(source, token[None], kept, mutable="cache", decoding=step)
        return logits[0], state.get("cache", {})

    def examples_at_once(self, length: int, shows_attention: bool = False) -> int:
        config, num_outputs = self.module.bound_config, len(self.output_ids)
        scores = length if shows_attention or self.taps else scores_held(config, length)
        width = config.heads * scores + config.ff_size + num_outputs + int(mixer_workload(self.module).residuals) // 4
        return batch_elements(cached_elements(config, num_outputs), self.platform) // (length * width)

    def arguments(self, source: Any, tokens: Any) -> dict[str, Any]:
        module, arguments = self.module, {"tokens": tokens}
        if count := len(module.value_positions):
            # The source holds the numbers. An encoder-decoder gives each the token of a column, and those come last.
            arguments["values"] = source
            source = np.broadcast_to(np.arange(-count, 0, dtype=np.int32) + module.vocabulary, source.shape)
        return arguments | ({"source": source} if module.config.kind == "encoder_decoder" else {})

    def _apply(self, source: Array, tokens: Array, state: Any = (), mutable: Any = False, **changes: Any) -> Any:
        """Calls the module, with these changes to the context."""
        context = (self.given_context or plain_context(self.module.config))._replace(**changes)
        if self.in_lanes:
            trains = context.stream is not None
            context = context._replace(scan_form="by_token" if trains else "forward_only")
        if self.taps:
            context = context._replace(taps=replace(self.taps, in_a_batch=True))
        variables = {"params": self.params, **dict(state)}
        return self.module.apply(variables, **self.arguments(source, tokens), context=context, mutable=mutable)


def _attach(maps: dict[str, Array], path: list[str], attentions: dict[str, dict[str, Any]]) -> None:
    """Puts the maps that a part shows beside its layer's self-attention, or the first one if it lies in no layer."""
    stack, layer = path[0], path[1] if path[1].isdigit() else "0"
    if attention := attentions.get(f"{stack}.{layer}.self"):
        place = "" if path[-1] in ("bias", "attention") else f" ({'.'.join(path)})"
        heads, queries, keys = attention["weights"].shape
        shown = {name + place: jnp.broadcast_to(x, (heads, keys, keys))[:, :queries] for name, x in maps.items()}
        attention.setdefault("maps", {}).update(shown)


@dataclass(frozen=True)
class SharedTransformer(SharedModel):
    module: Transformer
    taps: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict, compare=False)
    """These go into each call's `Context`. Knock-outs set them."""
    has_parts: bool = False
    has_plug_ins: bool = False

    def tensors(self, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        return declared_tensors(self.module, masked_context(settings))

    def network(self, params: Any, settings: Mapping[str, Any], platform: str, step: TrainingStep | None) -> Network:
        context = masked_context(settings)._replace(taps=self.taps)
        if step:
            context = context._replace(stream=step.stream, part=step.part)
            context = context._replace(is_padded=step.is_padded, may_fuse=step.may_fuse)
        return TransformerNetwork(self.module, params, context, platform=platform)

    def cost(self, length: int, platform: str, beam: int, shows_attention: bool) -> ModelCost:
        return transformer_cost(self.module, length, platform, beam, shows_attention)


class TransformerArchitecture(Architecture):
    @cached_property
    def module(self) -> Transformer:
        return self._module(static_part(self._config_with(lambda part: part.bound.with_traced_switches())))

    @property
    def shared_model(self) -> SharedTransformer:
        has_plug_ins = not all(part.is_built_in for part in self.parts)
        return SharedTransformer(self.module, has_parts=bool(self.parts), has_plug_ins=has_plug_ins)

    @property
    def masks(self) -> dict[str, Any]:
        switches = {
            part.bound.traced_name(name): value if isinstance(value, bool) else str(value)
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
        return bool(self.config.positions == "learned" or takes_max_length(self._bound_config))

    def part_sizes(self, key: str) -> Any:
        return part_sizes(key, self._bound_config, self.data)

    def tensor_roles(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        kinds = tuple((name, self._kind_of(name, shape)) for name, shape in shapes.items())
        return {"kinds": kinds, "shapes": tuple(shapes.values())}

    def network(self, params: Mapping[str, Any]) -> TransformerNetwork:
        return TransformerNetwork(self._module(self._config_with(lambda part: part.fixed)), params)

    def to_flax(self, params: Mapping[str, Any]) -> tuple[Transformer, Any]:
        return self.network(params).module, {"params": jax.tree.map(jnp.array, params)}

    @cached_property
    def _bound_config(self) -> TransformerConfig:
        return self._config_with(lambda part: part.bound)

    def _config_with(self, bound_of: Callable[[PartSpec], Bound]) -> TransformerConfig:
        """Gives the config with a `Bound` of each part in the place of its name."""
        config: TransformerConfig = self.config
        parts: dict[str, Any] = {part.key: bound_of(part) for part in self.parts if part.key != "mixer"}
        if mixers := {part.name: bound_of(part) for part in self.parts if part.key == "mixer"}:
            parts["mixer"] = pattern_from([mixers.get(name, name) for name in config.mixers])
        return config.model_copy(update=parts) if parts else config

    def _module(self, config: TransformerConfig) -> Transformer:
        data, layout = self.data, self.data.layout
        ids, places = layout.output_ids, data.value_positions
        return Transformer(config, layout.vocabulary_size, data.longest, None, ids, places, parent=None)

    def _kind_of(self, name: str, shape: tuple[int, ...]) -> str:
        """Says which of the `TENSOR_KINDS` a tensor is."""
        *places, last = name.split(".")
        if "mixer" in places:
            return self._kind_in_a_mixer(name, shape)
        if name in ("embedding", "output", "slopes") or "positions" in (*places, last):
            return "embedding"
        if any(place.endswith("norm") for place in places) or last == "gain":
            return "norm"
        if last == "b":
            return "bias"
        if len(shape) != 2 or "conv" in places:
            return "other"
        owner = "logit_bias" if places[-1] == "bias" else places[-1]
        plug_ins = (part for part in self.parts if part.key == owner and not part.is_built_in)
        return "matrix" if all(last in _matrices_of(part) for part in plug_ins) else "other"

    def _kind_in_a_mixer(self, name: str, shape: tuple[int, ...]) -> str:
        _, layer, _, _, own_name = name.split(".", 4)
        mixer = self.config.mixer_of(int(layer))
        part = next(part for part in self.parts if (part.key, part.name) == ("mixer", mixer))
        # The tensor may be of another cell of the group, so a built-in mixer's goes by its name.
        if len(shape) > 1 and ("conv" not in own_name if part.is_built_in else own_name in _matrices_of(part)):
            return "matrix"
        if own_name.endswith(("gain", "scale")) or "norm" in own_name.lower():
            return "norm"
        return "bias" if own_name == "b" or own_name.endswith("bias") else "other"


def _matrices_of(part: PartSpec) -> set[str]:
    return matrices_of(part.bound, tuple(part.numbers.items()), part.sizes)
