"""What a study needs to know of a model on sequences, whether it is a Transformer or the user's own."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

from xorjax.core.tensors import Tensor
from xorjax.models.network import Network
from xorjax.plugins.binding import PartSpec
from xorjax.tasks.kind import DataSpec


@dataclasses.dataclass(frozen=True)
class Architecture(abc.ABC):
    """One cell's model without its weights. `CellSpec.architecture` makes it."""

    config: Any
    parts: tuple[PartSpec, ...]
    """The parts that `[model]` names, with their code."""
    data: DataSpec

    @property
    @abc.abstractmethod
    def module(self) -> Any:
        """What trains this cell, and all that differ from it only in their masks and traced options."""

    @property
    @abc.abstractmethod
    def masks(self) -> dict[str, Any]:
        """The traced settings that can turn code off."""

    @property
    @abc.abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Its tensors, in the order in which a run stores them."""

    @property
    @abc.abstractmethod
    def dtypes(self) -> dict[str, str]:
        """The type of each tensor that is not float32."""

    @property
    @abc.abstractmethod
    def has_max_length(self) -> bool:
        """Whether it has only as many positions as its longest example had."""

    @abc.abstractmethod
    def part_sizes(self, key: str) -> Any:
        """Gives the sizes at which it calls the part under this key, which need not be among `parts` yet."""

    @abc.abstractmethod
    def tensor_roles(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """Describes these tensors to an optimiser, as fields of `Trained`."""

    @abc.abstractmethod
    def network(self, params: Mapping[str, Any]) -> Network:
        """Puts weights into this very model, with nothing masked."""

    @abc.abstractmethod
    def to_flax(self, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """Gives the Flax module, and the variables to apply it with."""
