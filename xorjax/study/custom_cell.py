"""A cell of a study of the user's own Flax module."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from xorjax.core.tensors import Tensor
from xorjax.study.sequence_cell import SequenceCell
from xorjax.tasks.encoding import Dataset
from xorjax.tasks.lengths import token_lengths

if TYPE_CHECKING:
    from xorjax.models.custom.module import FlatModule
    from xorjax.parts.optimisers.contract import Trained


class Sizes(NamedTuple):
    """What a module is told of its task, and what it will meet there."""

    vocabulary: int
    max_length: int
    layout: str
    meets_padding: bool
    lengths: tuple[int, ...] = ()
    """Every number of tokens that the study calls it on, shortest first."""
    trained_lengths: tuple[int, ...] = ()
    """Those that training has."""


def sizes_for(data: Dataset) -> Sizes:
    # Decoding pads, and so does the sample for the curves where it spans several shapes.
    sampled = (bucket for split in ("train", "validation") for bucket in data.splits[split])
    is_padded = any(not bucket.tokens.all() for split in data.splits.values() for bucket in split)
    meets_padding = data.layout.kind == "decoder" or is_padded or len({own.tokens.shape[1] for own in sampled}) > 1
    trained = tuple(sorted({data.window or bucket.tokens.shape[1] for bucket in data.splits["train"]}))
    vocabulary, layout = data.layout.vocabulary_size, data.layout.kind
    return Sizes(vocabulary, data.longest, layout, meets_padding, token_lengths(data), trained)


@dataclasses.dataclass(frozen=True)
class CustomCell(SequenceCell):
    revision_key = "custom"

    @cached_property
    def module(self) -> "FlatModule":
        from xorjax.models.custom.module import FlatModule

        return FlatModule(self.model_parts[0].bound, self.model_parts[0].sizes, self.numbers)

    @property
    def numbers(self) -> dict[str, float]:
        return dict(self.model_parts[0].numbers)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.module.tensors

    def kind_of(self, name: str, shape: tuple[int, ...]) -> str:
        return self.module.roles[name].kind if name in self.module.roles else "other"

    def trained(self, shapes: Mapping[str, tuple[int, ...]]) -> "Trained":
        roles = self.module.roles
        trained = super().trained({name: shape for name, shape in shapes.items() if name in roles})
        return trained._replace(
            stacks=tuple((name, role.stack_axes) for name, role in roles.items() if role.stack_axes),
            input_axes=tuple((name, role.input_axes) for name, role in roles.items()),
            constants=tuple(name for name in shapes if name not in roles),
        )

    @property
    def description(self) -> dict[str, Any]:
        description = super().description
        # NumPy's files have no type for bfloat16, whose values float32 holds as they are.
        dtypes = {name: array.dtype for name, array in self.module.stand_ins.items()}
        types = {name: dtype.name for name, dtype in dtypes.items() if dtype.isbuiltin == 1 and dtype != "float32"}
        own = {"meets_padding": self.module.sizes.meets_padding, "types": types}
        return description | {"task": description["task"] | own}
