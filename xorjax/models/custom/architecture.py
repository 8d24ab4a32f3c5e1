"""The user's own module as a `Network`, a `SharedModel` and an `Architecture`, and what it costs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.core.tensors import Tensor, packed, unpacked
from xorjax.models.architecture import Architecture, ModelCost, Network, SharedModel, TrainingStep, batch_elements
from xorjax.models.custom.frameworks import submodule_tap
from xorjax.models.custom.module import FlatModule, ModuleSizes
from xorjax.models.taps import LOGITS
from xorjax.plugins.binding import Numbers
from xorjax.tasks.lengths import token_lengths, training_lengths

CACHED_ELEMENTS = 2**20
"""How many activations a batch of evaluation holds on a CPU."""
# A module does not say how many layers it has.
_ASSUMED_DEPTH = 2


@dataclass(frozen=True)
class CustomNetwork(Network):
    module: FlatModule
    outputs: range
    numbers: Any = ()
    keys: Any = None
    """In training, a key for each example's dropout."""

    @property
    def output_ids(self) -> range:
        return self.outputs

    @property
    def ignores_padding(self) -> bool:
        return self.module.sizes.meets_padding

    @property
    def uses_half_precision(self) -> bool:
        return self.module.uses_half_precision

    def logits(self, source: Array, tokens: Array) -> Array:
        length, longest = tokens.shape[-1], self.module.sizes.max_length
        # A module that works only at its study's lengths gets a new input padded as the study's were.
        is_padded = length < longest and self.ignores_padding and not self.module.accepts(length)

        def of_example(tokens: Array, key: Any) -> Array:
            tap = submodule_tap(self.taps) if self.taps else None
            tokens = jnp.pad(tokens, (0, longest - length)) if is_padded else tokens
            logits = self.module.call(self.params, dict(self.numbers), tokens, key, key is not None, tap)[0]
            return self.taps.through(LOGITS, logits[:length, self.outputs.start : self.outputs.stop])

        return (jax.vmap(of_example) if tokens.ndim == 2 else of_example)(jnp.asarray(tokens), self.keys)

    def examples_at_once(self, length: int, shows_attention: bool = False) -> int:
        return int(batch_elements(CACHED_ELEMENTS, self.platform) // (length * self.module.activations_of_a_token))


@dataclass(frozen=True)
class SharedModule(SharedModel):
    module: FlatModule
    output_ids: range

    def tensors(self, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        return self.module.tensors

    def initial_params(self, seed: int, options: Numbers) -> Mapping[str, Any]:
        initial = self.module.initial(seed, self.module.bound.select(options))
        return {name: packed(values) for name, values in initial.items()}

    @property
    def half_precision_dtypes(self) -> dict[str, Any]:
        dtypes = {name: self.module.stand_ins[name].dtype for name in self.module.roles}
        return {name: dtype for name, dtype in dtypes.items() if dtype.itemsize < 4}

    def network(self, params: Any, settings: Mapping[str, Any], platform: str, step: TrainingStep | None) -> Network:
        keys = None
        if step:
            # Each example's key follows from its row in the whole batch, however many devices share that.
            fold_in = partial(jax.random.fold_in, jax.random.key(step.stream))
            keys = jax.vmap(fold_in)(step.part * step.examples + jnp.arange(step.examples))
        tensors = {name: unpacked(params[name], array.dtype) for name, array in self.module.stand_ins.items()}
        numbers = self.module.bound.select(settings["options"])
        return CustomNetwork(self.module, tensors, self.output_ids, numbers, keys, platform=platform)

    def cost(self, length: int, platform: str, beam: int, shows_attention: bool) -> ModelCost:
        return custom_cost(self.module, length, platform, beam)


class CustomArchitecture(Architecture):
    @cached_property
    def module(self) -> FlatModule:
        (part,) = self.parts
        return FlatModule(part.bound, part.sizes, part.numbers)

    @property
    def shared_model(self) -> SharedModule:
        return SharedModule(self.module, self.data.layout.output_ids)

    @property
    def masks(self) -> dict[str, Any]:
        return {}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.module.tensors

    @property
    def dtypes(self) -> dict[str, str]:
        # NumPy's files have no type for bfloat16, whose values float32 holds as they are.
        dtypes = {name: array.dtype for name, array in self.module.stand_ins.items()}
        return {name: dtype.name for name, dtype in dtypes.items() if dtype.isbuiltin == 1 and dtype != "float32"}

    @cached_property
    def has_max_length(self) -> bool:
        return self.module.bound.part.takes("max_length") or not self.module.accepts(self.data.longest + 1)

    def part_sizes(self, key: str) -> ModuleSizes:
        data, dataset = self.data, self.data.dataset
        lengths = () if dataset is None else (token_lengths(dataset), training_lengths(dataset))
        return ModuleSizes(data.layout.vocabulary_size, data.longest, data.layout.kind, data.meets_padding, *lengths)

    def tensor_roles(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        roles = self.module.roles
        return {
            "kinds": tuple((name, roles[name].kind) for name in shapes if name in roles),
            "shapes": tuple(shape for name, shape in shapes.items() if name in roles),
            "stacks": tuple((name, role.stack_axes) for name, role in roles.items() if role.stack_axes),
            "input_axes": tuple((name, role.input_axes) for name, role in roles.items()),
            "constants": tuple(name for name in shapes if name not in roles),
        }

    def network(self, params: Mapping[str, Any]) -> CustomNetwork:
        (part,) = self.parts
        return CustomNetwork(FlatModule(part.fixed, part.sizes, {}), params, self.data.layout.output_ids)

    def to_flax(self, params: Mapping[str, Any]) -> tuple[Any, Any]:
        return self.network(params).module.unwrapped(params)


def custom_cost(module: FlatModule, length: int, platform: str, beam: int) -> ModelCost:
    per_token = module.activations_of_a_token
    evaluation_elements = int(max(batch_elements(CACHED_ELEMENTS, platform), beam * length * per_token))
    return ModelCost(per_token, per_token, evaluation_elements, _ASSUMED_DEPTH)
