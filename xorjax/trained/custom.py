"""A trained Flax module of the user's own."""

import dataclasses
import functools
from typing import Any

import numpy as np

from xorjax.core.formatting import label_text
from xorjax.core.tensors import Tensor, packed_shape, unpacked
from xorjax.models.custom.contract import MODULES
from xorjax.models.custom.module import FlatModule
from xorjax.models.custom.network import CustomNetwork
from xorjax.plugins.binding import Bound
from xorjax.study.custom_cell import Sizes
from xorjax.trained.sequences import SequenceModel


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CustomModel(SequenceModel):
    def __post_init__(self) -> None:
        """Gives each variable its own type, if it comes from a run, which holds them all in float32."""
        types = self._task.get("types", {})
        names = [name for name, array in self.params.items() if name in types and array.dtype == np.float32]
        typed = {name: np.asarray(unpacked(self.params[name], types[name])) for name in names}
        object.__setattr__(self, "params", self.params | typed)

    @functools.cached_property
    def _module(self) -> FlatModule:
        layout = self._layout
        sizes = Sizes(layout.vocabulary_size, self._task["longest"], layout.kind, self._task["meets_padding"])
        return FlatModule(self._restored(MODULES, sizes), sizes, {})

    @property
    def _parts(self) -> dict[str, Bound]:
        return {"kind": self._module.bound}

    def _plain_network(self) -> CustomNetwork:
        tensors = {name: Tensor(array.shape) for name, array in self._module.stand_ins.items()}
        self._check_fit(tensors, self._parts.values())
        return CustomNetwork(self._module, self.params, self._layout.output_ids)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        # Up to 0.1.6 a run held one float32 for each entry, whatever its type.
        arrays, has_types = self._module.stand_ins, "types" in self._task
        return {name: packed_shape(array) if has_types else array.shape for name, array in arrays.items()}

    def _as_flax(self) -> tuple[Any, Any]:
        module: FlatModule = self._network.module
        return module.unwrapped(self.params)

    @functools.cached_property
    def _has_max_length(self) -> bool:
        module: FlatModule = self._network.module
        return module.bound.part.takes("max_length") or not module.accepts(module.sizes.max_length + 1)

    def _summary(self) -> tuple[str, str]:
        config = self.config
        name = config.pop("kind").rpartition(":")[2]
        return f"module {name}", ", ".join(f"{key} = {label_text(value)}" for key, value in config.items())
