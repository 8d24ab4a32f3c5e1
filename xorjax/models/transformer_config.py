"""Which parts a Transformer has, and the tensors that follow from that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from xorjax.fields import TRACED, Config, known_names

FREEZABLE = ("q", "k", "v", "o", "feed_forward", "embedding")
PRESETS: dict[str, dict[str, Any]] = {
    "base": {"layers": 6, "d_model": 512, "d_ff": 2048, "heads": 8, "dropout": 0.1},
    "big": {"layers": 6, "d_model": 1024, "d_ff": 4096, "heads": 16, "dropout": 0.3},
}

Size = Annotated[int, Field(ge=1, le=65_536)]
Rate = Annotated[float, Field(ge=0, lt=1)]


class Flags(NamedTuple):
    """A Transformer's switches and rates as values that `jit` and `vmap` can trace.

    Where a flag is a Python value, the part that it turns off is not built at all.
    """

    feed_forward: Any
    residual: Any
    softmax: Any
    pre_norm: Any
    post_norm: Any
    centre_norm: Any
    scale_by_width: Any
    scale_by_length: Any
    sinusoidal: Any
    learned: Any
    rope: Any
    alibi: Any
    start: Any
    tied: Any
    dropout: Any
    attention_dropout: Any


@dataclass(frozen=True)
class Architecture:
    """What decides the shapes of a Transformer's arrays."""

    kind: str
    encoder_layers: int
    decoder_layers: int
    d_model: int
    heads: int
    d_k: int
    d_v: int
    d_ff: int
    activation: str
    scale_embeddings: bool
    vocabulary: int
    output_ids: range
    """The ids that get a logit."""
    max_length: int
    """The rows of the learned positions."""
    logit_bias: Any = None
    """A `biases.plug_in.Bias` for every self-attention."""

    @property
    def self_attentions(self) -> list[str]:
        stacks = (("encoder", self.encoder_layers), ("decoder", self.decoder_layers))
        return [f"{stack}.{index}.self" for stack, layers in stacks for index in range(layers)]


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    centre: float
    spread: float
    """It starts uniform in centre ± spread."""
    trains: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class TransformerConfig(Config):
    """The Transformer of Vaswani et al. 2017, small by default. docs/transformer.md explains each field."""

    kind: Literal["encoder", "decoder", "encoder_decoder"] = "encoder_decoder"
    preset: Annotated[Literal["base", "big"] | None, TRACED] = None
    layers: Annotated[int, Field(ge=0, le=128)] = 2
    decoder_layers: Annotated[int, Field(ge=1, le=128)] | None = None
    d_model: Size = 32
    heads: Size = 4
    d_k: Size | None = None
    d_v: Size | None = None
    d_ff: Size | None = None
    activation: Literal["relu", "gelu"] = "relu"
    scale_embeddings: bool = True
    readout: Literal["first", "last"] = "first"
    feed_forward: Annotated[bool, TRACED] = True
    residual: Annotated[bool, TRACED] = True
    norm: Annotated[Literal["none", "pre", "post"], TRACED] = "post"
    norm_type: Annotated[Literal["layer", "rms"], TRACED] = "layer"
    bias: Annotated[bool, TRACED] = True
    softmax: Annotated[bool, TRACED] = True
    score_scale: Annotated[Literal["none", "sqrt_d", "log_n"], TRACED] = "sqrt_d"
    positions: Annotated[Literal["none", "sinusoidal", "learned", "rope", "alibi", "start"], TRACED] = "sinusoidal"
    tie_embeddings: Annotated[bool, TRACED] = True
    dropout: Annotated[Rate, TRACED] = 0.0
    attention_dropout: Annotated[Rate | None, TRACED] = None
    frozen: Annotated[tuple[str, ...], TRACED] = ()

    @model_validator(mode="before")
    @classmethod
    def _preset_fills_what_is_not_given(cls, values: dict[str, Any]) -> dict[str, Any]:
        return PRESETS.get(str(values.get("preset")), {}) | values

    @field_validator("frozen", mode="before")
    @classmethod
    def _known_parts_in_order(cls, names: Any) -> tuple[str, ...]:
        return known_names(names, FREEZABLE, "part")

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.d_model % self.heads and not self.d_k:
            raise ValueError(f"heads = {self.heads} does not divide d_model = {self.d_model}; change one, or set d_k")
        if self.positions == "rope" and (self.d_k or self.d_model // self.heads) < 2:
            raise ValueError("positions = 'rope' turns pairs of features, so it needs a d_k of at least 2")
        return self

    @property
    def flags(self) -> Flags:
        return Flags(
            feed_forward=self.feed_forward,
            residual=self.residual,
            softmax=self.softmax,
            pre_norm=self.norm == "pre",
            post_norm=self.norm == "post",
            centre_norm=self.norm_type == "layer",
            scale_by_width=self.score_scale != "none",
            scale_by_length=self.score_scale == "log_n",
            sinusoidal=self.positions == "sinusoidal",
            learned=self.positions == "learned",
            rope=self.positions == "rope",
            alibi=self.positions == "alibi",
            start=self.positions == "start",
            tied=self.tie_embeddings,
            dropout=self.dropout,
            attention_dropout=self.dropout if self.attention_dropout is None else self.attention_dropout,
        )

    def architecture(self, vocabulary: int, max_length: int, output_ids: range | None = None) -> Architecture:
        d_k = self.d_k or self.d_model // self.heads
        return Architecture(
            kind=self.kind,
            encoder_layers=0 if self.kind == "decoder" else self.layers,
            decoder_layers=0 if self.kind == "encoder" else self.decoder_layers or self.layers,
            d_model=self.d_model,
            heads=self.heads,
            d_k=d_k,
            d_v=self.d_v or (d_k if self.d_model % self.heads else self.d_model // self.heads),
            d_ff=self.d_ff or 4 * self.d_model,
            activation=self.activation,
            scale_embeddings=self.scale_embeddings,
            vocabulary=vocabulary,
            output_ids=output_ids or range(vocabulary),
            max_length=max_length,
        )

    def tensors(self, sizes: Architecture) -> dict[str, Tensor]:
        """Every tensor of this model, by name. A frozen one keeps its random start."""
        return dict(self._tensors(sizes))

    def _tensors(self, sizes: Architecture) -> Iterator[tuple[str, Tensor]]:
        width, keys, values = sizes.d_model, sizes.heads * sizes.d_k, sizes.heads * sizes.d_v
        # Embeddings have variance 1 / d_model, so that scaled they match the positions, and tied they give unit logits.
        spread = math.sqrt(3 / width)
        yield "embedding", Tensor((sizes.vocabulary, width), 0, spread, "embedding" not in self.frozen)
        if not self.tie_embeddings:
            yield "output", Tensor((len(sizes.output_ids), width), 0, spread, True)

        for stack, layers in (("encoder", sizes.encoder_layers), ("decoder", sizes.decoder_layers)):
            if stack not in self.kind:
                continue
            if self.positions == "learned":
                yield f"{stack}.positions", Tensor((sizes.max_length, width), 0, math.sqrt(1.5), True)
            attentions = ("self", "cross") if (stack, self.kind) == ("decoder", "encoder_decoder") else ("self",)
            for layer in (f"{stack}.{index}" for index in range(layers)):
                for name in (f"{layer}.{attention}" for attention in attentions):
                    shapes = {"q": (width, keys), "k": (width, keys), "v": (width, values), "o": (values, width)}
                    for part, shape in shapes.items():
                        yield from self._dense(f"{name}.{part}", shape, part)
                    yield from self._norm(f"{name}.norm")
                if self.feed_forward:
                    yield from self._dense(f"{layer}.ff.in", (width, sizes.d_ff), "feed_forward")
                    yield from self._dense(f"{layer}.ff.out", (sizes.d_ff, width), "feed_forward")
                    yield from self._norm(f"{layer}.ff.norm")
            if self.norm == "pre":
                yield from self._norm(f"{stack}.norm")

    def _dense(self, name: str, shape: tuple[int, int], part: str) -> Iterator[tuple[str, Tensor]]:
        yield f"{name}.w", Tensor(shape, 0, math.sqrt(6 / sum(shape)), part not in self.frozen)
        if self.bias:
            yield f"{name}.b", Tensor(shape[1:], 0, 0, part not in self.frozen)

    def _norm(self, name: str) -> Iterator[tuple[str, Tensor]]:
        if self.norm != "none":
            yield f"{name}.gain", Tensor((self.d_model,), 1, 0, True)
            if self.norm_type == "layer":
                yield f"{name}.offset", Tensor((self.d_model,), 0, 0, True)


def count_params(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.size for tensor in tensors.values() if tensor.trains)
