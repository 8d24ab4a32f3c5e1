"""The `[model]` of a Transformer study. The marks on a field's declaration say all that other code must know of it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from xorjax.core.config import TRACED, Config, Rate, names_from, shown
from xorjax.core.errors import suggestion
from xorjax.models.transformer.presets import PRESETS
from xorjax.plugins.binding import Bound, PartSpec
from xorjax.plugins.finding import PartName, checked_name, is_plug_in, name_for, name_of
from xorjax.plugins.patterns import joined, pattern_of

NO_MASK = "no mask"
"""Marks a traced field that a forward pass does not get as a mask. Every other traced field is one of the `Masks`."""
NO_TENSORS = "no tensors"
"""Marks a traced field that changes neither which tensors a model has nor how they start."""
OF_SELF_ATTENTION = "of self-attention"
"""Marks a field that acts only on the layers whose mixer is attention."""
OF_ATTENTION = "of attention"
"""Marks a field that acts on those, and on cross-attention."""

PART_KINDS = {
    "mixer": "xorjax.parts.mixers:MIXERS",
    "logit_bias": "xorjax.parts.biases:LOGIT_BIASES",
    "attention": "xorjax.parts.attention:ATTENTIONS",
    "positions": "xorjax.parts.positions:POSITIONS",
    "norm_type": "xorjax.parts.token_wise:NORMS",
    "activation": "xorjax.parts.token_wise:ACTIVATIONS",
}
"""The keys that hold a part, each with where its kind lies."""
_SCORE_SCALES = "xorjax.parts.attention.scores:SCORE_SCALES"
KINDS = ("encoder", "decoder", "encoder_decoder")
FREEZABLE = ("q", "k", "v", "o", "feed_forward", "embedding")
HEAD_SIZES = ("heads", "d_k", "d_v")
USUAL_ROPE_BASE = 10_000.0

Size = Annotated[int, Field(ge=1, le=65_536)]


def _checked_pattern(place: str, mixer: Any) -> Any:
    return joined(checked_name(place, name) for name in pattern_of(mixer))


class TransformerConfig(Config):
    """The Transformer of Vaswani et al. 2017, small by default. A part's options are further keys."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["encoder", "decoder", "encoder_decoder"] = "encoder_decoder"
    """A study without it is of the block, except on own data or with a preset."""
    preset: Annotated[Literal["base", "big", "gpt2", "qwen3", "mamba2"] | None, TRACED, NO_MASK] = None
    """A published architecture, which fills in the keys that the study leaves out."""
    layers: Annotated[int, Field(ge=0, le=128)] = 2
    """Layers in each stack."""
    decoder_layers: Annotated[int, Field(ge=1, le=128)] | None = None
    """Unset: `layers`."""
    d_model: Size = 32
    """The width of a token's state."""
    mixer: Annotated[
        Any, BeforeValidator(partial(_checked_pattern, PART_KINDS["mixer"])), PlainSerializer(name_for)
    ] = "attention"
    """The sublayer in which each layer's tokens exchange information. A pattern such as `mamba2+attention` repeats
    over the layers."""
    heads: Size = 4
    """Heads in each attention or recurrent mixer."""
    d_k: Size | None = None
    """The width of one head's queries and keys. Unset: `d_model / heads`."""
    d_v: Size | None = None
    """The same for its values."""
    d_ff: Size | None = None
    """The feed-forward layer's hidden width. Unset: `4 d_model`."""
    activation: Annotated[PartName, name_of(PART_KINDS["activation"])] = "relu"
    """The feed-forward layer's nonlinearity. `swiglu` and `geglu` add a second projection to `d_ff`."""
    scale_embeddings: bool = True
    """Multiplies embeddings by sqrt(`d_model`)."""
    readout: Literal["first", "last"] = "first"
    """Where an encoder's extra token stands, at which it gives a label."""
    feed_forward: Annotated[bool, TRACED] = True
    """Without the feed-forward layer, its norm goes too."""
    residual: Annotated[bool, TRACED, NO_TENSORS] = True
    """Adds each sublayer's input to its output."""
    norm: Annotated[Literal["none", "pre", "post"], TRACED] = "post"
    """Where each sublayer normalises. Only `pre` ends each stack with a norm."""
    norm_type: Annotated[PartName, TRACED, name_of(PART_KINDS["norm_type"])] = "layer"
    """`rms` has no centring and no offset."""
    bias: Annotated[bool, TRACED] = True
    """Offsets of the attention and feed-forward projections."""
    softmax: Annotated[bool, TRACED, NO_TENSORS, OF_ATTENTION] = True
    """Off: the visible scores themselves are the weights."""
    score_scale: Annotated[str, TRACED, NO_TENSORS, OF_ATTENTION, name_of(_SCORE_SCALES)] = "sqrt_d"
    """`sqrt_d` is 1/sqrt(`d_k`), and `log_n` is ln(n)/sqrt(`d_k`) for a query that sees n keys."""
    positions: Annotated[PartName, TRACED, name_of(PART_KINDS["positions"])] = "sinusoidal"
    """`start` is one-hot for the first two positions only."""
    tie_embeddings: Annotated[bool, TRACED] = True
    """One table for input and output. Encoder and decoder always share theirs."""
    dropout: Annotated[Rate, TRACED, NO_TENSORS] = 0.0
    """On the outputs of sublayers, and unless they are set apart, on embeddings and attention weights."""
    embedding_dropout: Annotated[Rate | None, TRACED, NO_TENSORS] = None
    """On embeddings with their positions. Unset: `dropout`."""
    attention_dropout: Annotated[Rate | None, TRACED, NO_TENSORS, OF_ATTENTION] = None
    """On attention weights. Unset: `dropout`."""
    frozen: Annotated[tuple[str, ...], TRACED, NO_MASK, names_from(FREEZABLE, "part")] = ()
    """Any of `q`, `k`, `v`, `o`, `feed_forward` and `embedding`. They keep their random start."""
    logit_bias: Annotated[PartName, OF_SELF_ATTENTION] = "none"
    """`ascender` or a plug-in, which adds to the logits of every self-attention."""
    attention: Annotated[PartName, OF_SELF_ATTENTION, name_of(PART_KINDS["attention"])] = "softmax"
    """How self-attention mixes the values. Cross-attention keeps the softmax."""
    qk_norm: Annotated[bool, TRACED, OF_ATTENTION] = False
    """RMSNorm with a gain on each head's queries and keys, before any rotation."""
    output_gate: Annotated[bool, TRACED, OF_ATTENTION] = False
    """Multiplies each head's output by sigmoid(x W), before the output projection."""
    sink: Annotated[bool, TRACED, OF_ATTENTION] = False
    """One learnt logit a head, which joins the softmax and has no value."""
    kv_heads: Annotated[Size | None, OF_ATTENTION] = None
    """Heads of keys and values, each shared by adjacent query heads. Unset: `heads`."""
    window: Annotated[int, TRACED, NO_TENSORS, OF_SELF_ATTENTION, Field(ge=0, le=1_000_000)] = 0
    """In self-attention a query sees only keys fewer than this many positions away. 0 is no limit."""
    short_conv: Annotated[int, OF_SELF_ATTENTION, Field(ge=0, le=64)] = 0
    """The taps of a causal depthwise convolution that is added to self-attention's input. 0 is none."""
    rope_base: Annotated[float, TRACED, NO_TENSORS, Field(gt=0)] = USUAL_ROPE_BASE
    """The base of RoPE's frequencies."""
    init_scale: Annotated[float, TRACED, NO_MASK, Field(gt=0)] = 1.0
    """Multiplies every random initial weight."""
    weight_init: Annotated[Literal["xavier", "normal", "gpt2"], TRACED, NO_MASK] = "xavier"
    """How embeddings and the matrices of attention and feed-forward layers start. `normal` has a standard deviation of
    0.02, which `gpt2` divides by sqrt(2 `layers`) in the output projections. Other mixers have their own start."""

    @property
    def key_size(self) -> int:
        """Gives `d_k`, or its default."""
        return self.d_k or max(1, self.d_model // self.heads)

    @property
    def value_size(self) -> int:
        """Gives `d_v`, or its default."""
        return self.d_v or (self.key_size if self.d_model % self.heads else self.d_model // self.heads)

    @property
    def ff_size(self) -> int:
        """Gives `d_ff`, or its default."""
        return self.d_ff or 4 * self.d_model

    @property
    def key_heads(self) -> int:
        """Gives `kv_heads`, or its default."""
        return self.kv_heads or self.heads

    @property
    def stacks(self) -> dict[str, int]:
        """Gives the number of layers in each stack that this kind of model has."""
        layers = {"encoder": self.layers, "decoder": self.decoder_layers or self.layers}
        return {stack: count for stack, count in layers.items() if stack in self.kind}

    @property
    def mixers(self) -> tuple[Any, ...]:
        """Lists the mixers that repeat over the layers: "attention", names, or after `bind_parts` their `Bound`s."""
        return pattern_of(self.mixer)

    def mixer_of(self, layer: int) -> Any:
        return self.mixers[layer % len(self.mixers)]

    @property
    def has_attention(self) -> bool:
        """Whether any layer has self-attention or cross-attention."""
        return "attention" in self.mixers or self.kind == "encoder_decoder"

    @property
    def parts(self) -> dict[str, Bound]:
        """Gives its functions other than the mixers, by key, once `bind_parts` has put them in their names' place."""
        return {key: value for key, value in self if isinstance(value, Bound)}

    @model_validator(mode="before")
    @classmethod
    def _preset_fills_what_is_not_given(cls, values: dict[str, Any]) -> dict[str, Any]:
        preset = PRESETS.get(str(values.get("preset")), {})
        # What the preset says of a part that the study has replaced goes with that part.
        in_use = without_idle_attention(preset | values)
        if in_use.get("positions") != "rope":
            in_use.pop("rope_base", None)
        return in_use | values

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        has_plug_in = any(is_plug_in(getattr(self, key)) for key in PART_KINDS)
        has_options = has_plug_in or self.logit_bias != "none" or self.mixer != "attention"
        if not has_options and (key := next(iter(self.model_extra or ()), None)):
            raise ValueError(f"unknown key {key!r}. {suggestion(key, TransformerConfig.model_fields)}")
        stated, pattern = dict(self), name_for(self.mixer)
        for key, value in without_idle_attention(stated, keep_keys=True).items():
            if value != stated[key]:
                setting = list(stated[key]) if key == "frozen" else name_for(stated[key])
                raise ValueError(
                    f"{key} = {shown(setting)} acts on attention, which mixer = {pattern!r} replaces. "
                    f"Leave it out, or give some layers attention, as in mixer = '{pattern}+attention'"
                )
        if len(self.mixers) > max(1, min(self.stacks.values())):
            raise ValueError(
                f"mixer = {pattern!r} needs at least {len(self.mixers)} layers, one for each of its mixers"
            )
        if self.has_attention and self.d_model % self.heads and not self.d_k:
            raise ValueError(f"heads = {self.heads} does not divide d_model = {self.d_model}; change one, or set d_k")
        if self.positions == "rope" and self.key_size < 2:
            raise ValueError("positions = 'rope' turns pairs of features, so it needs a d_k of at least 2")
        if self.positions != "rope" and self.rope_base != USUAL_ROPE_BASE:
            raise ValueError("rope_base needs positions = 'rope'")
        if self.heads % self.key_heads:
            raise ValueError(f"kv_heads = {self.kv_heads} does not divide heads = {self.heads}")
        if self.sink and not self.softmax:
            raise ValueError("a sink takes its share of a softmax, so it needs softmax = true")
        return self


def fields_marked(mark: str, unless: str | None = None) -> list[str]:
    """Names the fields whose declaration has one mark, and lacks another."""
    fields = TransformerConfig.model_fields
    return [name for name, field in fields.items() if mark in field.metadata and unless not in field.metadata]


def static_part(config: TransformerConfig) -> TransformerConfig:
    """Gives one config for all the models that differ from this one only in their traced fields."""
    traced = fields_marked(TRACED)
    # The built-in positions and norms are masks, but a plug-in in their place selects code.
    static = {name: value for name, value in config if name not in traced or is_plug_in(value)}
    # A size that is left unset must not keep a model apart from one that states the same.
    static |= {"d_k": config.key_size, "d_v": config.value_size, "d_ff": config.ff_size, "kv_heads": config.key_heads}
    static |= {"layers": next(iter(config.stacks.values())), "decoder_layers": config.stacks.get("decoder") or None}
    # The readout only arranges the data.
    del static["readout"]
    return TransformerConfig.model_construct(**static)


def shaping_part(config: TransformerConfig) -> TransformerConfig:
    """Gives one config for all the models that have this one's tensors."""
    shaping = {name: getattr(config, name) for name in fields_marked(TRACED, unless=NO_TENSORS)}
    return static_part(config).model_copy(update=shaping)


def idle_model_keys(config: TransformerConfig, parts: Sequence[PartSpec], gives_label: bool) -> Iterator[str]:
    """Yields the keys whose values make no difference to this model."""
    yield from unused_keys(config, parts)
    if not config.feed_forward:
        yield from ("d_ff", "activation")
    if config.norm == "none":
        yield "norm_type"
    if config.kind != "encoder" or not gives_label:
        yield "readout"
    if config.kind == "encoder":
        yield "decoder_layers"
    if config.kind == "decoder" and config.decoder_layers:
        yield "layers"
    if config.logit_bias == "none":
        yield "logit_bias"


def unused_keys(config: TransformerConfig, parts: Sequence[PartSpec]) -> list[str]:
    """Names the keys that describe a part which this model lacks. A mixer whose code is not at hand may have heads."""
    keys = _keys_of_absent_attention(config.mixer, config.kind) + ([] if config.positions == "rope" else ["rope_base"])
    mixers = [part.bound for part in parts if part.key == "mixer"]
    has_heads = any(bound is None or any(map(bound.part.is_given, HEAD_SIZES)) for bound in mixers)
    return keys if config.has_attention or has_heads else [*keys, *HEAD_SIZES]


def without_idle_attention(values: Mapping[str, Any], keep_keys: bool = False) -> dict[str, Any]:
    """Takes out of a model's values all that acts on an attention which it lacks, or with `keep_keys` resets that."""
    fields, kept = TransformerConfig.model_fields, dict(values)
    idle = _keys_of_absent_attention(kept.get("mixer", "attention"), kept.get("kind", "encoder_decoder"))
    if "window" in idle and kept.get("positions") in ("rope", "alibi"):
        kept["positions"] = "none"
    if "sink" in idle and isinstance(kept.get("frozen"), list | tuple):
        kept["frozen"] = tuple(name for name in kept["frozen"] if name not in ("q", "k", "v", "o"))
    others = {key: value for key, value in kept.items() if key not in idle}
    return others | {key: fields[key].default for key in idle} if keep_keys else others


def _keys_of_absent_attention(mixer: Any, kind: Any) -> list[str]:
    if "attention" in pattern_of(mixer):
        return []
    return fields_marked(OF_SELF_ATTENTION) + ([] if kind == "encoder_decoder" else fields_marked(OF_ATTENTION))
