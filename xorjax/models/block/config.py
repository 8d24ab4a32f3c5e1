"""The `[task]`, `[model]` and `[train]` of a study of the block. docs/reference/block.md has its equations."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from xorjax.core.config import TRACED, Config, Precision, Steps, names_from
from xorjax.core.runs import curve_steps
from xorjax.core.tensors import Tensor, unflatten
from xorjax.tasks.truth_table import TableFormat

MAX_WIDTH = 64
NORM_EPSILON = 1e-5

SWITCHES = ("weights", "bias", "positional_encoding", "softmax", "layer_norm")
WEIGHTS = ("w_q", "w_k", "w_v")
OFFSETS = ("b_q", "b_k", "b_v")
NORM = ("gain", "offset")
HEAD = ("head_w", "head_b")
TENSORS = (*WEIGHTS, *OFFSETS, *NORM, *HEAD)

NEUTRAL = {name: float(name in (*WEIGHTS, "gain", "head_w")) for name in TENSORS}
"""What fills a tensor that does not train: ones where it multiplies, zeros where it adds."""

Scoring = Literal["dot", "featurewise"]


class BlockConfig(Config):
    """The smallest self-attention classifier."""

    kind: Literal["block"] = "block"
    """A study that names no kind is of the block."""
    scoring: Scoring = "dot"
    """`dot` gives each token one score, and `featurewise` one for each feature."""
    d_k: Annotated[int, TRACED, Field(ge=1, le=MAX_WIDTH)] = 4
    """The width."""
    weights: Annotated[bool, TRACED] = True
    """`w_q`, `w_k` and `w_v` train, from uniform ±sqrt(6 / (1 + `d_k`)). Off: frozen at ones."""
    bias: Annotated[bool, TRACED] = True
    """`b_q`, `b_k` and `b_v` train, from zeros. Off: frozen at zeros."""
    positional_encoding: Annotated[bool, TRACED] = True
    """Adds sin(j) to the token at position j, counted from 0."""
    softmax: Annotated[bool, TRACED] = True
    """Off: the scores themselves are the weights."""
    layer_norm: Annotated[bool, TRACED] = True
    """`gain` and `offset` train, from ones and zeros. Off: absent."""
    frozen: Annotated[tuple[str, ...], TRACED, names_from(TENSORS, "tensor")] = ()
    """Single tensors that stay at ones (weights, `gain`, `head_w`) or zeros (the rest), though their switch is on."""

    @property
    def tensors(self) -> tuple[str, ...]:
        """Names every tensor in this block's equations, trained or not."""
        return tuple(name for name in TENSORS if self.layer_norm or name not in NORM)

    @property
    def trained(self) -> tuple[str, ...]:
        switched_off = (() if self.weights else WEIGHTS) + (() if self.bias else OFFSETS)
        return tuple(name for name in self.tensors if name not in switched_off + self.frozen)

    @property
    def switches_on(self) -> tuple[str, ...]:
        return tuple(name for name in SWITCHES if getattr(self, name))

    @property
    def summary(self) -> str:
        """Gives its scoring, its width and its parts, in words."""
        parts = " + ".join(self.switches_on) or "no switch on"
        trains = f", training only {' and '.join(self.trained) or 'nothing'}" if self.frozen else ""
        return f"{self.scoring}, d_k {self.d_k}, {parts}{trains}"

    @property
    def num_params(self) -> int:
        return sum(1 if name == "head_b" else self.d_k for name in self.trained)

    def flops(self, tokens: int) -> int:
        """Counts the operations on one row as a trace would. Tracing all its cells would take the XOR study seconds."""
        features, scores = tokens * self.d_k, tokens * (1 if self.scoring == "dot" else self.d_k)
        optional = {
            "positional_encoding": tokens,
            "softmax": 5 * scores + (1 if self.scoring == "dot" else tokens),
            "layer_norm": 7 * self.d_k + 4,
        }
        always = (8 if self.scoring == "dot" else 7) * features + 5 * self.d_k + 1
        return always + sum(count for switch, count in optional.items() if getattr(self, switch))

    def shape(self, tensor: str) -> tuple[int, ...]:
        return () if tensor == "head_b" else (self.d_k,)

    def initial_range(self, tensor: str) -> tuple[float, float]:
        """Gives the centre and half-width of the uniform distribution that a trained tensor starts from."""
        if tensor in WEIGHTS:
            return 0.0, (6 / (1 + self.d_k)) ** 0.5
        if tensor in HEAD:
            return 0.0, self.d_k**-0.5
        return NEUTRAL[tensor], 0.0

    def declared(self, name: str) -> Tensor:
        """Says how a tensor starts, and whether it trains."""
        if name in self.trained:
            return Tensor(self.shape(name), *self.initial_range(name))
        return Tensor(self.shape(name), NEUTRAL[name], trains=False)

    def unflatten(self, flat: Any) -> dict[str, Any]:
        """Names the tensors that lie end to end along the last axis."""
        return unflatten({name: Tensor(self.shape(name)) for name in self.tensors}, flat)

    def training_only(self, tensors: tuple[str, ...]) -> Self:
        """Gives this architecture with exactly these tensors trained, in as few `frozen` names as possible."""
        switches = {"weights": bool({*WEIGHTS} & {*tensors}), "bias": bool({*OFFSETS} & {*tensors})}
        switched = self.model_copy(update={**switches, "frozen": ()})
        return switched.model_copy(update={"frozen": tuple(n for n in switched.trained if n not in tensors)})


class TableTask(TableFormat):
    """The truth table that a block learns."""

    name: Annotated[str, TRACED] = "xor"
    """A truth table's name, its outputs as in `table:0110`, or a file."""
    label: Annotated[str | None, TRACED] = None
    """The column of the file that holds the label. Unset: one headed `label`, or else the last."""
    confidence: Annotated[float, TRACED, Field(gt=0.5, lt=1)] = 0.9
    """A run has solved the table when every row gives its true label at least this probability."""


class BlockTrain(Config):
    """A block trains with Adam, on all rows at once."""

    steps: Steps = 1000
    """Every run trains all of them."""
    learning_rate: Annotated[float, TRACED, Field(gt=0)] = 0.01
    """Adam's rate, which is constant."""
    weight_decay: Annotated[float, TRACED, Field(ge=0)] = 0.0
    """Decoupled, as in AdamW, on every tensor that trains."""
    init_scale: Annotated[float, TRACED, Field(ge=0)] = 1.0
    """Multiplies the range of the tensors that start at random."""
    init_noise: Annotated[float, TRACED, Field(ge=0)] = 0.0
    """The half-width of uniform noise on the trained tensors that start at zeros or ones."""
    precision: Precision = "highest"
    """`bfloat16` rounds the weights that a step sees. The block has no matrix products, so `high` changes nothing."""

    @property
    def curve_steps(self) -> NDArray[np.int64]:
        """Gives the step at each point of a run's curves."""
        return curve_steps(self.steps)
