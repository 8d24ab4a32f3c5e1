"""A cell of a Transformer study."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any

from xorjax.core.tensors import Tensor
from xorjax.models.transformer.config import TransformerConfig, shaping_part, static_part
from xorjax.models.transformer.context import mask_values
from xorjax.report.idle import ascender_terms, idle_in_ascender, idle_in_model
from xorjax.study.sequence_cell import SequenceCell
from xorjax.study.spec import lazy

if TYPE_CHECKING:
    from xorjax.models.transformer.module import Transformer

# This loads JAX, which a study's checks do not wait for.
_transformer = lazy("xorjax.models.transformer.module:Transformer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerCell(SequenceCell):
    config: TransformerConfig
    """The model's own keys, with each of its `model_parts` in the place of that part's name."""
    lacks: frozenset[str] = frozenset()
    """The keys of the config that in this study are for other cells."""

    revision_key = "transformer"

    @cached_property
    def module(self) -> "Transformer":
        parts = {checked.key: checked.bound.with_traced_switches() for checked in self.model_parts}
        return self._module(static_part(self.config.model_copy(update=parts)))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        from xorjax.models.transformer.names import tensors_of
        from xorjax.plugins.checking import numbers_of

        return tensors_of(self._module(shaping_part(self.config)), numbers_of(self.model_parts))

    def _module(self, config: TransformerConfig) -> Any:
        data, layout = self.data, self.data.layout
        sizes = {"output_ids": layout.output_ids, "value_positions": data.value_positions}
        return _transformer(config, layout.vocabulary_size, data.longest, **sizes, parent=None)

    def kind_of(self, name: str, shape: tuple[int, ...]) -> str:
        *places, last = name.split(".")
        if name in ("embedding", "output", "slopes") or "positions" in (*places, last):
            return "embedding"
        if any(place.endswith("norm") for place in places) or last == "gain":
            return "norm"
        if last == "b":
            return "bias"
        if len(shape) != 2 or "conv" in places:
            return "other"
        owner = self.part("logit_bias" if places[-1] == "bias" else places[-1])
        if owner and not owner.part.is_built_in:
            from xorjax.parts.optimisers.plug_in_matrices import matrices_of

            return "matrix" if last in matrices_of(owner.bound, owner.numbers, owner.sizes) else "other"
        return "matrix"

    @property
    def masks(self) -> dict[str, Any]:
        switches = {name: checked.options[name] for checked in self.model_parts for name in checked.part.switches}
        return mask_values(self.config) | switches

    @property
    def small_tensors(self) -> list[str]:
        """A logit bias's few numbers a head, such as ASCender's betas."""
        return [name for name, t in self.tensors.items() if ".self.bias." in name and t.size <= self.config.heads]

    @property
    def _ascender_options(self) -> dict[str, Any]:
        bias = self.part("logit_bias")
        return dict(bias.options) if bias and bias.part.is_built_in else {}

    @property
    def added_part(self) -> str:
        is_off = self._ascender_options and not ascender_terms(self._ascender_options)
        return "a logit bias" if self.part("logit_bias") and not is_off else super().added_part

    @property
    def idle_keys(self) -> set[str]:
        options = {name for checked in self.model_parts for name in checked.options}
        idle = set(idle_in_model(self.config, self.data.layout.form == "label")) - options
        idle |= set(idle_in_ascender(self._ascender_options) if self._ascender_options else ())
        return {*super().idle_keys, *(f"model.{key}" for key in idle)}

    def takes(self, section: str, key: str) -> bool:
        return super().takes(section, key) and not (section == "model" and key in self.lacks)
