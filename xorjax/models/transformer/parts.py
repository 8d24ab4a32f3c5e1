"""Binds the parts that a Transformer's config names, refuses those that do not combine, and says what they cost."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from xorjax.core.errors import InputError, suggestion
from xorjax.models.transformer.config import PART_KINDS, TransformerConfig
from xorjax.parts.attention import SCORES, TAKE_ONE_QUERY
from xorjax.parts.attention.blockwise import BLOCK, is_long
from xorjax.parts.positions import acts_on_embeddings
from xorjax.plugins.binding import Bound, with_options
from xorjax.plugins.checking import blaming
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_probes import LayerSizes
from xorjax.plugins.patterns import Hybrid
from xorjax.tasks.kind import DataSpec
from xorjax.tasks.lengths import fewest_tokens, longest_trained, source_lengths, token_lengths

KINDS = {key: pkgutil.resolve_name(place) for key, place in PART_KINDS.items()}
# The chunks of a linear attention cost about as much as so many scores for each token.
_LINEAR_SCORES = 64


def bind_parts(config: TransformerConfig, logit_bias: Any = None) -> TransformerConfig:
    """Puts a `Bound` in the place of each name or function that the model must call.

    The parts' options are the config's further keys. `logit_bias` stands in for the config's.
    """
    options, unused = config.model_extra or {}, set(config.model_extra or ())

    def bound(key: str, name: Any) -> Any:
        given = logit_bias if key == "logit_bias" and logit_bias is not None else _function_named(key, name)
        if given is None or isinstance(given, Bound):
            return name
        part = KINDS[key].find(given)
        with blaming(part):
            part.kind.check_signature(part)
        for option in part.options.keys() & TransformerConfig.model_fields.keys() & config.model_fields_set:
            if f"{key}.{option}" not in options:
                raise InputError(f"{option!r} is a key of the model and an option of {part}; set '{key}.{option}' too")
        spellings = {spelling: option for option in part.options for spelling in (option, f"{key}.{option}")}
        unused.difference_update(spellings)
        return with_options(part, {option: options[text] for text, option in spellings.items() if text in options})

    parts = {key: bound(key, getattr(config, key)) for key in KINDS if key != "mixer"}
    parts["mixer"] = pattern_from([bound("mixer", name) for name in config.mixers])
    if name := min(unused, default=None):
        raise InputError(f"unknown key {name!r}. {suggestion(name, TransformerConfig.model_fields)}")

    config = config.model_copy(update=parts)
    if attention := config.parts.get("attention"):
        check_attention(attention.part, config, has_bias="logit_bias" in config.parts)
    for mixer in bound_mixers(config):
        check_mixer(mixer.part, config)
    return config


def pattern_from(mixers: Sequence[Any]) -> Any:
    """Gives the `mixer` of a bound config. Even a single `Bound` lies in a `Hybrid`, apart from the other parts."""
    return "attention" if set(mixers) == {"attention"} else Hybrid(*mixers)


def bound_mixers(config: TransformerConfig) -> list[Bound]:
    return [mixer for mixer in dict.fromkeys(config.mixers) if isinstance(mixer, Bound)]


def _function_named(key: str, name: Any) -> Any:
    """Gives the function that a key holds, or its name. None stands for the model's own code, or for a mask."""
    kind = KINDS[key]
    if callable(name):
        return name
    # A config may come from a stranger's checkpoint, so a file that it names is never run.
    if kind.takes_plug_ins and name not in (*kind.built_in, *kind.other_names):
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
    d_k = config.key_size
    if attention.takes("half_scores") and (d_k % 2 or (config.positions == "rope" and d_k < 4)):
        raise InputError(f"{attention} cuts q and k in halves, so d_k = {d_k} must be even, and with 'rope' at least 4")


def check_mixer(mixer: Part, config: TransformerConfig) -> None:
    """Refuses what only the code shows to mean nothing. The config itself refuses the keys of attention."""
    if "encoder" in config.stacks and mixer.takes("scan") and not mixer.takes("causal"):
        advice = "" if mixer.is_built_in else ", or let it take `causal` and scan with reverse=True too"
        raise InputError(
            f"{mixer} reads the tokens in one direction, and an encoder reads both ways; set kind = 'decoder'{advice}"
        )
    if mixer.is_given("d_k") and config.d_model % config.heads and not config.d_k:
        raise InputError(f"heads = {config.heads} does not divide d_model = {config.d_model}; change one, or set d_k")
    positions = config.parts.get("positions")
    if positions and not acts_on_embeddings(positions.part) and "attention" not in config.mixers:
        raise InputError(f"{mixer} does not combine with {positions.part}: it has no queries and keys to change")


def head_pieces(config: TransformerConfig) -> int:
    """Says into how many pieces each head's queries and keys are cut. Each is normalised and rotated on its own."""
    attention = config.parts.get("attention")
    return 2 if attention and attention.part.takes("half_scores") else 1


def treats_queries_alone(config: TransformerConfig) -> bool:
    """Whether self-attention can be given only some queries: a block of them, or in decoding the newest."""
    attention = config.parts.get("attention")
    return "logit_bias" not in config.parts and (not attention or attention.part.function in TAKE_ONE_QUERY)


def takes_max_length(config: TransformerConfig) -> bool:
    """Whether a part is told the greatest length, and so may not work beyond it."""
    parts = (bound.part for bound in config.parts.values())
    return any("max_length" in part.kind.given and part.takes("max_length") for part in parts)


def layer_sizes(key: str, config: TransformerConfig, max_length: int) -> LayerSizes:
    """Gives the sizes at which the model calls the part under this key."""
    return LayerSizes(
        d_model=config.ff_size if key == "activation" else config.d_model,
        heads=config.heads,
        d_k=config.key_size // (head_pieces(config) if key == "positions" else 1),
        d_v=config.value_size,
        max_length=max_length,
        causal=tuple(stack == "decoder" for stack in config.stacks),
        layers=max(config.stacks.values()),
        has_window=bool(config.window) and key == "attention",
    )


def part_sizes(key: str, config: TransformerConfig, data: DataSpec) -> LayerSizes:
    """Gives the `layer_sizes`, with the data's lengths if they are at hand."""
    sizes = layer_sizes(key, config, data.longest)
    if (dataset := data.dataset) is None:
        return sizes
    sources = [source_lengths(dataset)] if config.kind == "encoder_decoder" else []
    return sizes._replace(
        lengths=(*sources, token_lengths(dataset)),
        longest_trained=longest_trained(dataset),
        fewest_tokens=fewest_tokens(dataset),
    )


def cached_elements(config: TransformerConfig, num_outputs: int) -> int:
    """Sizes a CPU's batch of evaluation: few enough activations for its cache, but enough to repay reading weights."""
    return max(2**18, 16 * config.d_model * (config.ff_size + num_outputs))


def scores_held(config: TransformerConfig, length: int) -> int:
    """Says how many scores a head holds at once, for each token. A plug-in that takes them gets all, however many."""
    computed = scores_computed(config, length)
    return min(BLOCK, computed) if treats_queries_alone(config) and is_long(length) else computed


def scores_computed(config: TransformerConfig, length: int) -> int:
    """Says for how many keys a query gets a number. A part that reads no square array is taken to work in chunks."""
    attention = config.parts.get("attention")
    is_linear = attention and config.kind != "encoder_decoder" and not attention.part.takes("visible", *SCORES)
    return min(length, _LINEAR_SCORES) if is_linear else length if config.has_attention else 0
