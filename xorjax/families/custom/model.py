"""A trained Flax module of the user's own."""

import dataclasses
import functools
from typing import Any

from xorjax.core.formatting import label_text
from xorjax.families.custom.cell import Sizes
from xorjax.families.custom.contract import MODULES
from xorjax.families.custom.module import FlatModule
from xorjax.families.custom.network import CustomNetwork
from xorjax.families.sequences.model import SequenceModel
from xorjax.parts.plug_ins.binding import Bound


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CustomModel(SequenceModel):
    @functools.cached_property
    def _module(self) -> FlatModule:
        layout = self._layout
        sizes = Sizes(layout.vocabulary_size, self._task["longest"], layout.kind, self._task["meets_padding"])
        return FlatModule(self._restored(MODULES, sizes), sizes, {})

    @property
    def _parts(self) -> dict[str, Bound]:
        return {"kind": self._module.bound}

    def _plain_network(self) -> CustomNetwork:
        self._check_fit(self._module.tensors, self._parts.values())
        return CustomNetwork(self._module, self.params, self._layout.output_ids)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._module.tensors.items()}

    def _as_flax(self) -> tuple[Any, Any]:
        module: FlatModule = self._network.module
        return module.unwrapped(self.params)

    @property
    def _has_max_length(self) -> bool:
        return self._network.module.bound.part.takes("max_length")

    def _summary(self) -> tuple[str, str]:
        config = self.config
        name = config.pop("kind").rpartition(":")[2]
        return f"module {name}", ", ".join(f"{key} = {label_text(value)}" for key, value in config.items())
