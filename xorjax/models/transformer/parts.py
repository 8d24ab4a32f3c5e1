"""Binds the parts that a Transformer's config names, and refuses the combinations that mean nothing."""

import pkgutil
from typing import Any, NamedTuple

from xorjax.core.errors import InputError, suggestion
from xorjax.models.transformer.config import PART_KINDS, TransformerConfig
from xorjax.parts.attention.contract import SCORES
from xorjax.plugins.binding import Bound, with_options
from xorjax.plugins.checking import blaming
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_probes import LayerSizes
from xorjax.tasks.kind import DataSpec
from xorjax.tasks.lengths import fewest_tokens, longest_trained, source_lengths, token_lengths

KINDS = {key: pkgutil.resolve_name(place) for key, place in PART_KINDS.items()}


class Parts(NamedTuple):
    """The functions that a model calls. None stands for no bias, the softmax, or the built-in one of the masks."""

    activation: Bound
    logit_bias: Bound | None = None
    attention: Bound | None = None
    positions: Bound | None = None
    norm_type: Bound | None = None

    @property
    def are_plain(self) -> bool:
        return self.activation.part.is_built_in and not any(self[1:])

    @property
    def take_max_length(self) -> bool:
        return any(bound and "max_length" in bound.part.kind.given and bound.part.takes("max_length") for bound in self)

    @property
    def halves(self) -> int:
        """Into how many pieces each head's queries and keys are cut. Each is normalised and rotated on its own."""
        return _halves(self.attention)


def _halves(attention: Any) -> int:
    return 2 if isinstance(attention, Bound) and attention.part.takes("half_scores") else 1


def bound_parts(config: TransformerConfig, logit_bias: Any = None) -> Parts:
    """Gives each part its options, which are the config's further keys. `logit_bias` stands in for the config's."""
    options = config.model_extra or {}
    unused = set(options)
    parts: dict[str, Any] = {}
    for key, kind in KINDS.items():
        given = logit_bias if key == "logit_bias" and logit_bias is not None else _named_by(config, key)
        if given is None or isinstance(given, Bound):
            parts[key] = given
            continue
        part = kind.find(given)
        with blaming(part):
            kind.check_signature(part)
        for name in part.options.keys() & TransformerConfig.model_fields.keys() & config.model_fields_set:
            if f"{key}.{name}" not in options:
                raise InputError(f"{name!r} is a key of the model and an option of {part}; set '{key}.{name}' too")
        spellings = {spelling: name for name in part.options for spelling in (name, f"{key}.{name}")}
        values = {name: options[spelling] for spelling, name in spellings.items() if spelling in options}
        parts[key], unused = with_options(part, values), unused - spellings.keys()
    if name := min(unused, default=None):
        raise InputError(f"unknown key {name!r}. {suggestion(name, TransformerConfig.model_fields)}")
    if parts["attention"]:
        check_attention(parts["attention"].part, config, has_bias=parts["logit_bias"] is not None)
    return Parts(**parts)


def _named_by(config: TransformerConfig, key: str) -> Any:
    name, kind = getattr(config, key), KINDS[key]
    if callable(name):
        return name
    # A config may come from a stranger's checkpoint, so a file that it names is never run.
    if name not in (*kind.built_in, *kind.other_names):
        place = "Transformer(logit_bias=...)" if key == "logit_bias" else f"TransformerConfig({key}=function)"
        raise InputError(f"the config names the plug-in {name!r}; give it as {place}")
    return None if key in ("positions", "norm_type") or name in kind.other_names else name


def check_attention(attention: Part, config: TransformerConfig, has_bias: bool) -> None:
    """Refuses a setting that this attention would ignore."""
    needs = [
        (config.window, "window", ["visible"], "it reads no mask of the keys that a query may see"),
        (config.sink, "sink", ["sink"], "it has no softmax for a sink to join"),
        (has_bias, "a logit_bias", SCORES, "it has no logits to add to"),
        (config.positions == "alibi", "positions = 'alibi'", SCORES, "it has no logits to add to"),
        (config.score_scale != "sqrt_d", f"score_scale = {config.score_scale!r}", SCORES, "it has no logits to scale"),
        (config.attention_dropout, "attention_dropout", ["dropout"], "it has no weights to drop"),
    ]
    for is_set, setting, arguments, reason in needs:
        if is_set and not attention.takes(*arguments):
            cause = reason if attention.is_built_in else f"it does not take `{arguments[0]}`"
            raise InputError(f"{attention} does not combine with {setting}: {cause}")
    if not config.softmax:
        raise InputError(f"{attention} does not combine with softmax = false: it has replaced the softmax already")
    d_k = config.dimensions(vocabulary=1, max_length=1).d_k
    if attention.takes("half_scores") and (d_k % 2 or (config.positions == "rope" and d_k < 4)):
        raise InputError(f"{attention} cuts q and k in halves, so d_k = {d_k} must be even, and with 'rope' at least 4")


def part_sizes(key: str, config: TransformerConfig, data: DataSpec) -> LayerSizes:
    """Gives the sizes at which the model calls the part under this key, with the data's lengths if they are at hand."""
    dimensions, dataset = config.dimensions(vocabulary=1, max_length=data.longest), data.dataset
    sizes = LayerSizes(
        d_model=dimensions.d_ff if key == "activation" else dimensions.d_model,
        heads=dimensions.heads,
        d_k=dimensions.d_k // (_halves(config.attention) if key == "positions" else 1),
        d_v=dimensions.d_v,
        max_length=data.longest,
        causal=tuple(stack == "decoder" for stack in dimensions.stacks),
        layers=max(dimensions.stacks.values()),
        has_window=bool(config.window) and key == "attention",
    )
    if dataset is None:
        return sizes
    sources = [source_lengths(dataset)] if config.kind == "encoder_decoder" else []
    return sizes._replace(
        lengths=(*sources, token_lengths(dataset)),
        longest_trained=longest_trained(dataset),
        fewest_tokens=fewest_tokens(dataset),
    )
