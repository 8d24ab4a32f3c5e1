"""One cell's module of the user's own, without its weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from xorjax.core.tensors import Tensor
from xorjax.models.architecture import Architecture
from xorjax.models.custom.module import FlatModule, ModuleSizes
from xorjax.models.custom.network import CustomNetwork
from xorjax.tasks.lengths import token_lengths, training_lengths


class CustomArchitecture(Architecture):
    @cached_property
    def module(self) -> FlatModule:
        (part,) = self.parts
        return FlatModule(part.bound, part.sizes, part.numbers)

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
