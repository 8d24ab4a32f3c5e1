"""What the rest of xorjax needs of a model on sequences, be it a Transformer or the user's own module.

An `Architecture` is one cell's model without weights. A `SharedModel` trains a group of such cells. A `Network` is a
model with one run's weights, for scoring, decoding and predicting.
"""

import abc
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.core.tensors import Tensor
from xorjax.models.taps import Taps
from xorjax.plugins.binding import Numbers, PartSpec
from xorjax.tasks.encoding import PAD
from xorjax.tasks.kind import DataSpec

# Picking rows has its own cost, so a few are not worth leaving out.
_LARGEST_SHARE = 0.75
# With this many numbers a run, a kernel takes longer than its launch even when there is only one run.
_ACCELERATOR_BATCH = 2**22


class TargetPositions(NamedTuple):
    """The positions of each example, out of `length`, at which a batch has targets."""

    chosen: range | Array
    """One range for all the examples, or a row of distinct positions for each, in their order."""
    length: int

    @property
    def positions(self) -> Array:
        """Lists the positions, in a row for each example or in one for all."""
        return jnp.asarray(self.chosen)[None] if isinstance(self.chosen, range) else self.chosen

    @property
    def size(self) -> int:
        return len(self.chosen) if isinstance(self.chosen, range) else self.chosen.shape[1]

    def of(self, x: Array, axis: int = -2) -> Array:
        """Keeps these positions along an axis of a batch. An array that has only them is left as it is."""
        if x.shape[axis] != self.length:
            return x
        if isinstance(self.chosen, range):
            return jax.lax.slice_in_dim(x, self.chosen.start, self.chosen.stop, axis=axis)
        return jax.vmap(partial(jnp.take, axis=axis, mode="clip", unique_indices=True))(x, self.chosen)

    def put_back(self, values: Array) -> Array:
        """Undoes `of` for an array of (batch, positions), with zeros at the other positions."""
        is_there = self.positions[:, None] == jnp.arange(self.length)[None, :, None]
        return jnp.where(is_there, values[:, None], 0).sum(2)


def target_positions(targets: Array, span: range, count: int) -> TargetPositions | None:
    """Gives positions that cover all that a batch asks for, or None if those are nearly all.

    Each of its examples asks for at most `count` answers, within the `span`.
    """
    length = targets.shape[1]
    if count > _LARGEST_SHARE * length:
        return None
    if len(span) == count:
        return TargetPositions(span, length)
    # An example that asks for fewer has its first other positions too.
    asked = (targets != PAD).cumsum(1)
    chosen = asked + jnp.minimum(jnp.arange(1, length + 1)[None] - asked, count - asked[:, -1:])
    return TargetPositions((chosen[:, None] <= jnp.arange(count)[None, :, None]).sum(2), length)


def batch_elements(for_a_cache: int, platform: str) -> int:
    """Says how many numbers one batch of evaluation holds, given how many suit a CPU's cache."""
    return for_a_cache if platform == "cpu" else max(for_a_cache, _ACCELERATOR_BATCH)


@dataclasses.dataclass(frozen=True)
class Network(abc.ABC):
    """One run's model with its weights, ready to be called. Only an encoder-decoder reads `source`."""

    module: Any
    params: Any
    platform: str = dataclasses.field(default="cpu", kw_only=True)
    in_lanes: bool = dataclasses.field(default=False, kw_only=True)
    """Whether it is traced for generated code, which takes a recurrence token by token."""
    taps: Taps = dataclasses.field(default=Taps(), kw_only=True)
    """The user's taps, which see one example at a time, with all its positions."""

    @property
    @abc.abstractmethod
    def output_ids(self) -> range:
        """The token ids that get a logit."""

    @property
    def ignores_padding(self) -> bool:
        """Whether padding after an example leaves its logits as they are."""
        return True

    @property
    def uses_half_precision(self) -> bool:
        """Whether it rounds to fewer bits than float32 has, even in evaluation."""
        return False

    @abc.abstractmethod
    def logits(self, source: Array, tokens: Array) -> Array:
        """Takes one example or a batch, and gives (*batch, tokens, outputs)."""

    def arguments(self, source: Any, tokens: Any) -> dict[str, Any]:
        """Names these arrays as the module's call does."""
        return {"tokens": tokens}

    def logits_at(self, source: Array, tokens: Array, positions: TargetPositions) -> Array:
        """Gives a batch's logits at these positions only."""
        return positions.of(self.logits(source, tokens))

    def attentions(
        self, source: Array, tokens: Array, queries: int | None = None
    ) -> tuple[Array, dict[str, dict[str, Any]]]:
        """Gives one example's logits, and the arrays of each attention in the order in which they run.

        Those of a long example may stop after so many `queries`.
        """
        return self.logits(source, tokens), {}

    def start_decoding(self, source: Array, length: int) -> tuple[Any, Any]:
        """Gives the memory of one example's source, and an empty cache for that many positions."""
        return (), jnp.zeros(length, jnp.int32)

    def step(
        self, source: Array, memory: Any, length: int, cache: Any, token: Array, index: Array
    ) -> tuple[Array, Any]:
        """Gives the logits after one more token, and the cache with that token in it.

        The plainest cache is the tokens themselves, which are all read again.
        """
        tokens = cache.at[index].set(token)
        return self.logits(source, tokens)[index], tokens

    @abc.abstractmethod
    def examples_at_once(self, length: int, shows_attention: bool = False) -> int:
        """Says how many examples to evaluate side by side."""


class ModelCost(NamedTuple):
    """Rough sizes of a model's work on examples of one length. They shape the plan, and are never measured."""

    activations: float
    """How many numbers training holds for each token."""
    work: float
    """How many numbers training computes for each token, whether it holds them or not."""
    evaluation_elements: int
    """How many numbers evaluation holds at once."""
    depth: float
    """How many layers there are to compile."""
    code_factor: int = 1
    """How many times as much code a layer is as a plain one."""
    lane_gain: float = 1.0
    """How many times as much it gains from generated code as a plain model of its size does."""
    microbatch_size: int | None = None
    """The most examples that a CPU should take a gradient on at once, if its cache sets a limit."""
    cudnn_head_size: int | None = None
    """The size of a head, if the examples are long enough for cuDNN's attention."""
    costly_settings: tuple[str, ...] = ()
    """The traced settings that make the code faster when they are fixed, best first."""
    table_size: int = 0
    """How many of its parameters are rows to look up, and so no part of every token's products."""
    logits: int = 0
    """How many logits it computes at the asked positions only. They are no part of the numbers above."""
    width: int = 0
    """The number of terms in each of those."""


class TrainingStep(NamedTuple):
    """What a model knows of a training step beside its examples."""

    stream: Any
    """Dropout's random stream."""
    part: Any
    """Which of the equal parts of the whole batch this is."""
    examples: int
    """How many examples the part has."""
    is_padded: bool
    may_fuse: bool
    """Whether attention may be cuDNN's."""


class SharedModel(abc.ABC):
    """A model that builds every part that any cell of a group has. Equal ones share compiled code.

    A run's `settings` are its `Architecture.masks`, which turn off what its cell lacks, and its traced "options".
    """

    has_parts: bool = True
    """Whether any of its code is a plug-in, or a built-in part that is written as one."""
    has_plug_ins: bool = True

    @abc.abstractmethod
    def tensors(self, settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """Gives every tensor that it asks for."""

    def initial_params(self, seed: int, options: Numbers) -> Mapping[str, Any]:
        """Runs its own initialisers. Tensors that it leaves out start as their `Tensor` says."""
        return {}

    @property
    def half_precision_dtypes(self) -> dict[str, Any]:
        """The type of each parameter that is to be rounded after every step."""
        return {}

    @abc.abstractmethod
    def network(self, params: Any, settings: Mapping[str, Any], platform: str, step: TrainingStep | None) -> Network:
        """Gives one run's network: for a training step, or else for evaluation."""

    @abc.abstractmethod
    def cost(self, length: int, platform: str, beam: int, shows_attention: bool) -> ModelCost:
        """Estimates its work on examples of this length."""


@dataclasses.dataclass(frozen=True)
class Architecture(abc.ABC):
    """One cell's model without its weights. `CellSpec.architecture` makes it."""

    config: Any
    parts: tuple[PartSpec, ...]
    """The parts that `[model]` names, with their code."""
    data: DataSpec

    @property
    @abc.abstractmethod
    def module(self) -> Any:
        """The module that trains this cell, and all that differ from it only in their masks and traced options."""

    @property
    @abc.abstractmethod
    def shared_model(self) -> SharedModel:
        """That module, in the form in which training uses it."""

    @property
    @abc.abstractmethod
    def masks(self) -> dict[str, Any]:
        """The traced settings that can turn code off. A part's switch goes by its full name, which has a dot."""

    @property
    @abc.abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Its tensors, in the order in which a run stores them."""

    @property
    @abc.abstractmethod
    def dtypes(self) -> dict[str, str]:
        """The type of each tensor that is not float32."""

    @property
    @abc.abstractmethod
    def has_max_length(self) -> bool:
        """Whether it has only as many positions as its longest example had."""

    @abc.abstractmethod
    def part_sizes(self, key: str) -> Any:
        """Gives the sizes at which it calls the part under this key, which need not be among `parts` yet."""

    @abc.abstractmethod
    def tensor_roles(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """Describes these tensors to an optimiser, as fields of `Trained`."""

    @abc.abstractmethod
    def network(self, params: Mapping[str, Any]) -> Network:
        """Puts weights into this very model, with nothing masked."""

    @abc.abstractmethod
    def to_flax(self, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """Gives the Flax module, and the variables to apply it with."""
