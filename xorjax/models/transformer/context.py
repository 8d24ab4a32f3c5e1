"""What a call of the Transformer knows beside its tokens. All of it may be traced."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xorjax.models.transformer.config import USUAL_ROPE_BASE, TransformerConfig
from xorjax.plugins.finding import is_plug_in


class Masks(NamedTuple):
    """The traced fields of a `TransformerConfig`. Where one is a Python value, what it turns off is not built."""

    feed_forward: Any
    residual: Any
    bias: Any
    softmax: Any
    tie_embeddings: Any
    norm: Mapping[str, Any]
    norm_type: Mapping[str, Any]
    score_scale: Mapping[str, Any]
    positions: Mapping[str, Any]
    dropout: Any
    attention_dropout: Any
    qk_norm: Any
    output_gate: Any
    sink: Any
    window: Any
    rope_base: Any
    """0 stands for the usual base."""

    @classmethod
    def of(cls, config: TransformerConfig) -> "Masks":
        return cls(**{name: {v: True} if isinstance(v, str) else v for name, v in mask_values(config).items()})


def mask_values(config: TransformerConfig) -> dict[str, Any]:
    values = {name: getattr(config, name) for name in Masks._fields}
    if config.attention_dropout is None:
        values["attention_dropout"] = config.dropout
    if config.rope_base == USUAL_ROPE_BASE:
        values["rope_base"] = 0.0
    # A plug-in is no mask. The module calls it in the place of these.
    stand_ins = {"positions": "none", "norm_type": "layer"}
    return values | {key: name for key, name in stand_ins.items() if is_plug_in(values[key])}


class Context(NamedTuple):
    masks: Masks
    numbers: Mapping[str, Any] = {}
    """The parts' traced options."""
    stream: Any = None
    """Dropout's random stream, or None for no dropout."""
    part: Any = 0
    """Which part of a batch this is, where devices share one."""
    is_padded: bool = True
    """False promises that no token is padding, which saves the masks."""
    asked: Any = None
    """An `Asked`: the only positions whose logits are wanted. The last layer computes no others."""
    position: Any = None
    """In decoding, the position of the one token. The keys and values before it are in the collection "cache"."""
    length: int = 0
    """In decoding, how many positions the cache holds."""
    depth: int = 0
    """How many modules lie above the Transformer. Their names must not change its dropout."""
    may_fuse: bool = False
    """Whether attention to a long input may be cuDNN's. It promises that no real token comes after padding."""
    shown: int | None = None
    """How many queries of a long input "intermediates" must cover, if not all."""
    values: Any = None
    """The numbers that come with the input's tokens, of shape (batch, values)."""
    taps: Mapping[str, Callable[[Any], Any]] = {}
    """By an activation's name, a function that gets the batch's array and gives the one to go on with."""

    @property
    def is_decoding(self) -> bool:
        return self.position is not None

    def only_asked(self, x: Any) -> Any:
        """Keeps the asked positions of an array that has them on its last axis but one."""
        return self.asked.of(x) if self.asked else x
