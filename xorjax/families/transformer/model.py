"""A trained Transformer."""

import dataclasses
import functools
from typing import Any

import numpy as np

from xorjax.core.formatting import counted
from xorjax.core.platforms import computing_on
from xorjax.data.encoding import Prompt
from xorjax.families.model import saved_parts
from xorjax.families.sequences import inference
from xorjax.families.sequences.model import SequenceModel
from xorjax.families.transformer.config import TransformerConfig
from xorjax.families.transformer.module import Transformer
from xorjax.families.transformer.names import tensors_of
from xorjax.families.transformer.network import TransformerNetwork
from xorjax.families.transformer.parts import KINDS, probe_sizes
from xorjax.report.model_view import MAX_SHOWN_TOKENS, Attention


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TransformerModel(SequenceModel):
    @functools.cached_property
    def _network(self) -> TransformerNetwork:
        layout, longest, saved = self._layout, self._task["longest"], saved_parts(self._description)
        options = {name for part in saved.values() for name in part["options"] | part["numbers"]}
        settings = {key: value for key, value in self.config.items() if key not in {*options, *saved}}
        # The sizes do not depend on the parts, which the keys that are left may need in order to be valid.
        plain = TransformerConfig.model_construct(**settings)
        parts: dict[str, Any] = {}
        for key in (key for key in KINDS if key in saved):
            parts[key] = self._restored(KINDS[key], probe_sizes(key, plain.model_copy(update=parts), longest))
        config = TransformerConfig(**settings, **parts)
        ids, places = layout.output_ids, layout.value_positions(self._scaling)
        module = Transformer(config, layout.vocabulary_size, longest, None, ids, places, parent=None)
        if any(not bound.part.is_built_in for bound in parts.values()):
            self._check_fit(tensors_of(module), parts.values())
        return TransformerNetwork(module, self.params)

    @property
    def _has_max_length(self) -> bool:
        return self.config["positions"] == "learned" or self._network.module.sizes.parts.take_max_length

    def attention(self, x: Any = None) -> dict[str, Attention]:
        """Each attention, by a name such as "decoder.0.cross", on one input and the model's own answer to it.

        With no input, on the first test example and its true answer.
        """
        return self._attention(x)

    def _shown_attention(self) -> dict[str, Attention]:
        return self._attention(None, queries=MAX_SHOWN_TOKENS)

    def _attention(self, x: Any, queries: int | None = None) -> dict[str, Attention]:
        (source, tokens), sides = self._shown_example(x)
        attentions = {}
        with computing_on(self._device):
            found = inference.attentions(self._network, source, tokens, queries)
        for name, arrays in found.items():
            stack, _, kind = name.split(".")
            arrays.pop("x", None)
            is_visible, terms = arrays.pop("visible"), arrays["terms"]
            arrays["terms"] = {own: np.where(is_visible, term, np.float32("nan")) for own, term in terms.items()}
            attentions[name] = Attention(sides[stack], sides["encoder" if kind == "cross" else stack], **arrays)
        return attentions

    def _shown_example(self, x: Any) -> tuple[Prompt, dict[str, list[str]]]:
        """Gives an input's prompt with the answer, and the names of the tokens that each stack reads."""
        layout, scaling = self._layout, self._scaling
        if scaling and scaling.inputs:
            row = self._task["example_row"] if x is None else x
            source, tokens = self._number_prompts(scaling, row if hasattr(row, "columns") else [row])[0]
            encoded = list(scaling.names) if layout.kind == "encoder_decoder" else layout.names(tokens)
            return (source, tokens), {"encoder": encoded, "decoder": layout.names(tokens)}
        source, tokens = self._task["example"] if x is None else self._prompts([x])[0]
        if x is not None and layout.form == "sequence":
            (said,) = self._continuations([(source, tokens)])
            tokens = tokens + said[: self._room(source, tokens) - 1]
        return (source, tokens), {"encoder": layout.names(source or tokens), "decoder": layout.names(tokens)}

    def _summary(self) -> tuple[str, str]:
        config = self.config
        layers, heads = counted(config["layers"], "layer"), counted(config["heads"], "head")
        attention = f", {config['attention']} attention" if "attention" in saved_parts(self._description) else ""
        return ("Transformer", f"{config['kind']}, {layers}, d_model {config['d_model']}, {heads}{attention}")
