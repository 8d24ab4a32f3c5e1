"""The `[model]` of a Transformer study."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from xorjax.core.config import TRACED, Config, Rate, names_from
from xorjax.core.errors import suggestion
from xorjax.plugins.finding import PartName, is_plug_in, name_of

PART_KINDS = {
    "logit_bias": "xorjax.parts.biases:LOGIT_BIASES",
    "attention": "xorjax.parts.attention:ATTENTIONS",
    "positions": "xorjax.parts.positions:POSITIONS",
    "norm_type": "xorjax.parts.norms:NORMS",
    "activation": "xorjax.parts.activations:ACTIVATIONS",
}
"""The keys that hold a part, each with where its kind lies."""
KINDS = ("encoder", "decoder", "encoder_decoder")
FREEZABLE = ("q", "k", "v", "o", "feed_forward", "embedding")
PRESETS: dict[str, dict[str, Any]] = {
    "base": {"layers": 6, "d_model": 512, "d_ff": 2048, "heads": 8, "dropout": 0.1},
    "big": {"layers": 6, "d_model": 1024, "d_ff": 4096, "heads": 16, "dropout": 0.3},
}

# The traced fields that decide which tensors a model has, and how they start.
_SHAPING = (
    *("feed_forward", "bias", "tie_embeddings", "norm", "norm_type", "positions", "frozen"),
    *("qk_norm", "output_gate", "sink", "init_scale"),
)

USUAL_ROPE_BASE = 10_000.0

Size = Annotated[int, Field(ge=1, le=65_536)]


@dataclass(frozen=True)
class Dimensions:
    """All that is static in a Transformer, with the config's defaults worked out."""

    kind: str
    encoder_layers: int
    decoder_layers: int
    d_model: int
    heads: int
    d_k: int
    d_v: int
    d_ff: int
    scale_embeddings: bool
    vocabulary: int
    output_ids: range
    max_length: int
    frozen: tuple[str, ...] = ()
    kv_heads: int = 0
    short_conv: int = 0
    parts: Any = None
    """The `Parts`, once the module has bound them."""

    @property
    def stacks(self) -> dict[str, int]:
        """The number of layers in each stack that this kind has."""
        layers = {"encoder": self.encoder_layers, "decoder": self.decoder_layers}
        return {stack: count for stack, count in layers.items() if stack in self.kind}


class TransformerConfig(Config):
    """The Transformer of Vaswani et al. 2017, small by default. A part's options are further keys."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["encoder", "decoder", "encoder_decoder"] = "encoder_decoder"
    """A study without it is of the block, except on own data or with a preset."""
    preset: Annotated[Literal["base", "big"] | None, TRACED] = None
    """Fills in the paper's sizes and training, where the study leaves them out."""
    layers: Annotated[int, Field(ge=0, le=128)] = 2
    """Layers in each stack."""
    decoder_layers: Annotated[int, Field(ge=1, le=128)] | None = None
    """Unset: `layers`."""
    d_model: Size = 32
    """The width of a token's state."""
    heads: Size = 4
    """Heads in each attention."""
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
    residual: Annotated[bool, TRACED] = True
    """Adds each sublayer's input to its output."""
    norm: Annotated[Literal["none", "pre", "post"], TRACED] = "post"
    """Where each sublayer normalises. Only `pre` ends each stack with a norm."""
    norm_type: Annotated[PartName, TRACED, name_of(PART_KINDS["norm_type"])] = "layer"
    """`rms` has no centring and no offset."""
    bias: Annotated[bool, TRACED] = True
    """Offsets of the attention and feed-forward projections."""
    softmax: Annotated[bool, TRACED] = True
    """Off: the visible scores themselves are the weights."""
    score_scale: Annotated[str, TRACED, name_of("xorjax.parts.attention.scores:SCORE_SCALES")] = "sqrt_d"
    """`sqrt_d` is 1/sqrt(`d_k`), and `log_n` is ln(n)/sqrt(`d_k`) for a query that sees n keys."""
    positions: Annotated[PartName, TRACED, name_of(PART_KINDS["positions"])] = "sinusoidal"
    """`start` is one-hot for the first two positions only."""
    tie_embeddings: Annotated[bool, TRACED] = True
    """One table for input and output. Encoder and decoder always share theirs."""
    dropout: Annotated[Rate, TRACED] = 0.0
    """On embeddings and the outputs of sublayers."""
    attention_dropout: Annotated[Rate | None, TRACED] = None
    """On attention weights. Unset: `dropout`."""
    frozen: Annotated[tuple[str, ...], TRACED, names_from(FREEZABLE, "part")] = ()
    """Any of `q`, `k`, `v`, `o`, `feed_forward` and `embedding`. They keep their random start."""
    logit_bias: PartName = "none"
    """`ascender` or a plug-in, which adds to the logits of every self-attention."""
    attention: Annotated[PartName, name_of(PART_KINDS["attention"])] = "softmax"
    """How self-attention mixes the values. Cross-attention keeps the softmax."""
    qk_norm: Annotated[bool, TRACED] = False
    """RMSNorm with a gain on each head's queries and keys, before any rotation."""
    output_gate: Annotated[bool, TRACED] = False
    """Multiplies each head's output by sigmoid(x W), before the output projection."""
    sink: Annotated[bool, TRACED] = False
    """One learnt logit a head, which joins the softmax and has no value."""
    kv_heads: Size | None = None
    """Heads of keys and values, each shared by adjacent query heads. Unset: `heads`."""
    window: Annotated[int, TRACED, Field(ge=0, le=1_000_000)] = 0
    """In self-attention a query sees only keys fewer than this many positions away. 0 is no limit."""
    short_conv: Annotated[int, Field(ge=0, le=64)] = 0
    """The taps of a causal depthwise convolution that is added to self-attention's input. 0 is none."""
    rope_base: Annotated[float, TRACED, Field(gt=0)] = USUAL_ROPE_BASE
    """The base of RoPE's frequencies."""
    init_scale: Annotated[float, TRACED, Field(gt=0)] = 1.0
    """Multiplies every random initial weight."""

    @model_validator(mode="before")
    @classmethod
    def _preset_fills_what_is_not_given(cls, values: dict[str, Any]) -> dict[str, Any]:
        return PRESETS.get(str(values.get("preset")), {}) | values

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        has_options = self.logit_bias != "none" or any(is_plug_in(getattr(self, key)) for key in PART_KINDS)
        if not has_options and (key := next(iter(self.model_extra or ()), None)):
            raise ValueError(f"unknown key {key!r}. {suggestion(key, TransformerConfig.model_fields)}")
        if self.d_model % self.heads and not self.d_k:
            raise ValueError(f"heads = {self.heads} does not divide d_model = {self.d_model}; change one, or set d_k")
        if self.positions == "rope" and (self.d_k or self.d_model // self.heads) < 2:
            raise ValueError("positions = 'rope' turns pairs of features, so it needs a d_k of at least 2")
        if self.positions != "rope" and self.rope_base != USUAL_ROPE_BASE:
            raise ValueError("rope_base needs positions = 'rope'")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads = {self.kv_heads} does not divide heads = {self.heads}")
        if self.sink and not self.softmax:
            raise ValueError("a sink takes its share of a softmax, so it needs softmax = true")
        return self

    def dimensions(self, vocabulary: int, max_length: int, output_ids: range | None = None) -> Dimensions:
        d_k = self.d_k or self.d_model // self.heads
        return Dimensions(
            kind=self.kind,
            encoder_layers=0 if self.kind == "decoder" else self.layers,
            decoder_layers=0 if self.kind == "encoder" else self.decoder_layers or self.layers,
            d_model=self.d_model,
            heads=self.heads,
            d_k=d_k,
            d_v=self.d_v or (d_k if self.d_model % self.heads else self.d_model // self.heads),
            d_ff=self.d_ff or 4 * self.d_model,
            scale_embeddings=self.scale_embeddings,
            vocabulary=vocabulary,
            output_ids=output_ids or range(vocabulary),
            max_length=max_length,
            frozen=self.frozen,
            kv_heads=self.kv_heads or self.heads,
            short_conv=self.short_conv,
        )


def static_part(config: TransformerConfig) -> TransformerConfig:
    """Gives one config for all the models that differ from this one only in their masks."""
    sizes = config.dimensions(vocabulary=1, max_length=1)
    names = ("kind", "d_model", "heads", "kv_heads", "d_k", "d_v", "d_ff", "short_conv", "scale_embeddings")
    kept = {name: getattr(sizes, name) for name in names}
    kept |= {"layers": sizes.encoder_layers if "encoder" in sizes.kind else sizes.decoder_layers}
    kept |= {"decoder_layers": sizes.decoder_layers or None}
    # The built-in positions and norms are masks.
    parts = {key: getattr(config, key) for key in PART_KINDS}
    kept |= {key: part for key, part in parts.items() if key not in _SHAPING or is_plug_in(part)}
    return TransformerConfig.model_construct(**kept)


def shaping_part(config: TransformerConfig) -> TransformerConfig:
    """Gives one config for all the models that have this one's tensors."""
    return static_part(config).model_copy(update={name: getattr(config, name) for name in _SHAPING})


def paper_training(d_model: int, warmup: Any) -> dict[str, Any]:
    """Gives a preset's `[train]`, which is the paper's recipe."""
    peak = (d_model * (max(warmup, 1) if isinstance(warmup, int) else 1)) ** -0.5
    recipe = {"schedule": "inverse_sqrt", "warmup": warmup, "learning_rate": peak, "label_smoothing": 0.1}
    return recipe | {"beam": 4, "average_last": 5}


def idle_model_keys(config: TransformerConfig, gives_label: bool) -> Iterator[str]:
    """Yields the keys whose values make no difference to this model."""
    if not config.feed_forward:
        yield from ("d_ff", "activation")
    if config.norm == "none":
        yield "norm_type"
    if config.positions != "rope":
        yield "rope_base"
    if config.kind != "encoder" or not gives_label:
        yield "readout"
    if config.kind == "encoder":
        yield "decoder_layers"
    if config.kind == "decoder" and config.decoder_layers:
        yield "layers"
    if config.logit_bias == "none":
        yield "logit_bias"
