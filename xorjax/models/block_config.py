"""Which parts a block has, and which of its tensors train."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from xorjax.fields import TRACED, Config, known_names

MAX_WIDTH = 64
NORM_EPSILON = 1e-5

SWITCHES = ("weights", "bias", "positional_encoding", "softmax", "layer_norm")
WEIGHTS = ("w_q", "w_k", "w_v")
BIASES = ("b_q", "b_k", "b_v")
NORM = ("gain", "offset")
HEAD = ("head_w", "head_b")
TENSORS = (*WEIGHTS, *BIASES, *NORM, *HEAD)

NEUTRAL = {name: float(name in (*WEIGHTS, "gain", "head_w")) for name in TENSORS}
"""What fills a tensor that does not train: ones where it multiplies, zeros where it adds."""

Scoring = Literal["dot", "featurewise"]


class BlockConfig(Config):
    """The smallest self-attention classifier. docs/block.md has its equations."""

    kind: Literal["block"] = "block"
    scoring: Scoring = "dot"
    d_k: Annotated[int, TRACED, Field(ge=1, le=MAX_WIDTH)] = 4
    weights: Annotated[bool, TRACED] = True
    bias: Annotated[bool, TRACED] = True
    positional_encoding: Annotated[bool, TRACED] = True
    softmax: Annotated[bool, TRACED] = True
    layer_norm: Annotated[bool, TRACED] = True
    frozen: Annotated[tuple[str, ...], TRACED] = ()
    """Single tensors held at their neutral value, though their switch is on."""

    @field_validator("frozen", mode="before")
    @classmethod
    def _known_tensors_in_order(cls, names: Any) -> tuple[str, ...]:
        return known_names(names, TENSORS, "tensor")

    @property
    def tensors(self) -> tuple[str, ...]:
        """Every tensor in this block's equations, trained or not."""
        return tuple(name for name in TENSORS if self.layer_norm or name not in NORM)

    @property
    def trained(self) -> tuple[str, ...]:
        switched_off = (() if self.weights else WEIGHTS) + (() if self.bias else BIASES)
        return tuple(name for name in self.tensors if name not in switched_off + self.frozen)

    @property
    def switches_on(self) -> tuple[str, ...]:
        return tuple(name for name in SWITCHES if getattr(self, name))

    @property
    def num_params(self) -> int:
        return sum(1 if name == "head_b" else self.d_k for name in self.trained)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return () if tensor == "head_b" else (self.d_k,)

    def initial_range(self, tensor: str) -> tuple[float, float]:
        """The centre and half-width of the uniform distribution that a trained tensor starts from."""
        if tensor in WEIGHTS:
            return 0.0, (6 / (1 + self.d_k)) ** 0.5
        if tensor in HEAD:
            return 0.0, self.d_k**-0.5
        return NEUTRAL[tensor], 0.0

    def unflatten(self, flat: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        """Names the tensors that lie end to end along the last axis."""
        parts = np.split(flat, self.d_k * np.arange(1, len(self.tensors)), axis=-1)
        named = zip(self.tensors, parts, strict=True)
        return {name: part.reshape(flat.shape[:-1] + self.shape(name)) for name, part in named}

    def training_only(self, tensors: tuple[str, ...]) -> Self:
        """This architecture with exactly these tensors trained, in as few `frozen` names as possible."""
        switches = {"weights": bool({*WEIGHTS} & {*tensors}), "bias": bool({*BIASES} & {*tensors})}
        switched = self.model_copy(update={**switches, "frozen": ()})
        return switched.model_copy(update={"frozen": tuple(n for n in switched.trained if n not in tensors)})
