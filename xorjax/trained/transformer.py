"""A trained Transformer."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.core.formatting import counted
from xorjax.core.platforms import computing_on
from xorjax.models.transformer.config import FREEZABLE, TransformerConfig
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.names import tensors_of
from xorjax.models.transformer.network import TransformerNetwork
from xorjax.models.transformer.parts import KINDS, probe_sizes
from xorjax.plugins.binding import Bound
from xorjax.report.model_view import MAX_SHOWN_TOKENS, Attention
from xorjax.tasks.encoding import Prompt
from xorjax.trained import inference
from xorjax.trained.model import saved_parts
from xorjax.trained.sequences import SequenceModel


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TransformerModel(SequenceModel):
    _freezable = FREEZABLE

    @functools.cached_property
    def _own_settings(self) -> dict[str, Any]:
        """Its config without the `_parts` and their options."""
        saved = saved_parts(self._description)
        options = {name for part in saved.values() for name in part["options"] | part["numbers"]}
        return {key: value for key, value in self.config.items() if key not in {*options, *saved}}

    @functools.cached_property
    def _parts(self) -> dict[str, Bound]:
        # The sizes do not depend on the parts, which the keys that are left may need in order to be valid.
        plain, longest = TransformerConfig.model_construct(**self._own_settings), self._task["longest"]
        parts: dict[str, Bound] = {}
        for key in (key for key in KINDS if key in saved_parts(self._description)):
            parts[key] = self._restored(KINDS[key], probe_sizes(key, plain.model_copy(update=parts), longest))
        return parts

    @functools.cached_property
    def _module(self) -> Transformer:
        settings: dict[str, Any] = self._own_settings | self._parts
        layout, config = self._layout, TransformerConfig(**settings)
        ids, places = layout.output_ids, layout.value_positions(self._scaling)
        return Transformer(config, layout.vocabulary_size, self._task["longest"], None, ids, places, parent=None)

    def _plain_network(self) -> TransformerNetwork:
        if any(not bound.part.is_built_in for bound in self._parts.values()):
            self._check_fit(tensors_of(self._module), self._parts.values())
        return TransformerNetwork(self._module, self.params)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in tensors_of(self._module).items()}

    def _as_flax(self) -> tuple[Transformer, Any]:
        return self._network.module, {"params": jax.tree.map(jnp.array, self.params)}

    def activations(self, x: Any = None, y: Any = None) -> dict[str, NDArray[Any]]:
        prompt = self._prompt(x, y)
        with computing_on(self._device):
            found = inference.activations(self._network, prompt)
            attentions = inference.attentions(self._network, *prompt, None) if "attention" in self._parts else {}
        # An attention function hands its weights through no tap. They are worked out apart, and come after its `v`.
        in_order = {}
        for name, array in found.items():
            in_order[name] = array
            if name.endswith(".v") and (place := name.removesuffix(".v")) in attentions:
                in_order[f"{place}.weights"] = attentions[place]["weights"]
        return in_order

    def _check_replaceable(self, name: Any) -> None:
        if "attention" in self._parts and str(name).endswith(".self.weights"):
            cause = f"{self._parts['attention'].part} computes its result in one piece"
            raise InputError(f"{name!r} can be read but not replaced, since {cause}. Replace q, k, v or heads")
        super()._check_replaceable(name)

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
        source, tokens = self._prompt(x, None)
        if scaling and scaling.inputs:
            encoded = list(scaling.names) if layout.kind == "encoder_decoder" else layout.names(tokens)
            return (source, tokens), {"encoder": encoded, "decoder": layout.names(tokens)}
        if x is not None and layout.form == "sequence":
            (said,) = self._continuations([(source, tokens)])
            tokens = tokens + said[: self._room(source, tokens) - 1]
        return (source, tokens), {
            "encoder": layout.names(source if len(source) else tokens),
            "decoder": layout.names(tokens),
        }

    def _summary(self) -> tuple[str, str]:
        config = self.config
        layers, heads = counted(config["layers"], "layer"), counted(config["heads"], "head")
        attention = f", {config['attention']} attention" if "attention" in saved_parts(self._description) else ""
        return ("Transformer", f"{config['kind']}, {layers}, d_model {config['d_model']}, {heads}{attention}")
