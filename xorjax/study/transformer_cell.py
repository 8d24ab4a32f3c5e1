"""A cell of a Transformer study, and its `[task]` and `[train]`."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from xorjax.fields import TRACED, Config, digest
from xorjax.models.transformer_config import Architecture, Rate, Tensor, TransformerConfig, count_params
from xorjax.revisions import revised
from xorjax.runs import CURVE_INTERVALS, MAX_STEPS
from xorjax.tasks.bleu import bleu_warning
from xorjax.tasks.encoding import Dataset
from xorjax.tasks.examples import MAX_LENGTH, MAX_LISTED

METRICS = ("accuracy", "exact_match", "token_f1", "nll", "perplexity")
BITS = "bits_per_character"
LOWER_IS_BETTER = ("nll", "perplexity", BITS)

Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Count = Annotated[int, Field(ge=1, le=MAX_LISTED)]
Buckets = Annotated[int, Field(ge=1, le=16)]
SCORING = {"metric", "threshold", "bleu_tokeniser"}
"""The keys of a task that do not change its examples."""


class Scored(Config):
    """What every Transformer task has: its measure of success."""

    name: str = "copy"
    metric: str = "exact_match"
    threshold: float | None = 0.99
    """A run has solved the task when `metric` is at least this on the test data, or at most for a loss."""

    @model_validator(mode="after")
    def _metric_is_measured(self) -> Self:
        if self.metric not in self.metrics:
            raise ValueError(f"metric = {self.metric!r}: choose from {', '.join(self.metrics)}")
        if self.threshold is None:
            return self
        if self.lower_is_better and "threshold" not in self.model_fields_set:
            raise ValueError(f"metric = {self.metric!r} needs a threshold: the highest value that counts as solved")
        top, scale = (100, "a score") if self.metric == "bleu" else (1, "a share")
        if not self.lower_is_better and not 0 < self.threshold <= top:
            raise ValueError(f"threshold = {self.threshold}: {self.metric} is {scale}, from 0 to {top}")
        return self

    @property
    def metrics(self) -> list[str]:
        return list(METRICS)

    @property
    def lower_is_better(self) -> bool:
        return self.metric.startswith(LOWER_IS_BETTER)

    def is_met_by(self, values: NDArray[np.float32]) -> NDArray[np.bool_]:
        if self.threshold is None:
            return np.zeros(len(values), bool)
        # The metrics are float32 shares such as 495/500, which must not miss 0.99 by a rounding.
        return (values - self.threshold) * (-1 if self.lower_is_better else 1) >= -2e-7


class SequenceTask(Scored):
    """A task function's own options are further fields, in a subclass that is made from its signature."""

    label: str | None = None
    length: Length | None = None
    min_length: Length | None = None
    test_lengths: tuple[Length, ...] = ()
    train_size: Count | None = None
    test_size: Count = 500
    held_out: Annotated[float, Field(ge=0.01, le=0.99)] = 0.2
    data_seed: int = 0
    buckets: Buckets = 1

    @field_validator("test_lengths", mode="before")
    @classmethod
    def _as_tuple(cls, lengths: Any) -> Any:
        is_listed = isinstance(lengths, list) and all(type(length) is int for length in lengths)
        return tuple(sorted(set(lengths))) if is_listed else (lengths,) if type(lengths) is int else lengths

    @property
    def metrics(self) -> list[str]:
        return [*METRICS, *(f"{name}_at_{length}" for length in self.test_lengths for name in METRICS)]


class StudyModel(TransformerConfig):
    """A logit bias's own options are further fields, in a subclass that is made from its signature."""

    logit_bias: str = "none"


@dataclass(frozen=True)
class CellBias:
    bias: Any
    """A `biases.plug_in.Bias`."""
    numbers: tuple[tuple[str, float], ...]
    """The options that are traced."""
    tensors: tuple[tuple[str, Tensor], ...]
    """The parameters that it has in each layer."""
    report: str = field(compare=False)
    """What the checks found."""
    origin: dict[str, Any] = field(compare=False)
    """What a checkpoint remembers in order to find the function again."""
    former_digest: str = field(compare=False)
    """`bias.digest` up to 0.1.1, which left the gradient out."""


class TransformerTrain(Config):
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 1000
    batch_size: Count = 32
    optimiser: Literal["adam", "sgd", "lion"] = "adam"
    learning_rate: Annotated[float, TRACED, Field(gt=0)] = 0.003
    schedule: Annotated[Literal["constant", "linear", "cosine", "inverse_sqrt"], TRACED] = "cosine"
    warmup: Annotated[int, TRACED, Field(ge=0, le=MAX_STEPS)] = 100
    beta1: Annotated[Rate, TRACED] = 0.9
    beta2: Annotated[Rate, TRACED] = 0.98
    epsilon: Annotated[float, TRACED, Field(gt=0)] = 1e-9
    weight_decay: Annotated[float, TRACED, Field(ge=0)] = 0.0
    clip_norm: Annotated[float, TRACED, Field(ge=0)] = 0.0
    label_smoothing: Annotated[Rate, TRACED] = 0.0
    average_last: Annotated[int, Field(ge=1, le=CURVE_INTERVALS)] = 1
    checkpoint: Literal["last", "best"] = "last"
    beam: Annotated[int, Field(ge=1, le=1024)] = 1
    length_penalty: Annotated[float, TRACED, Field(ge=0)] = 0.6
    diagnostics: bool = False

    @model_validator(mode="after")
    def _one_way_to_choose_weights(self) -> Self:
        if self.checkpoint == "best" and self.average_last > 1:
            raise ValueError("checkpoint = 'best' takes one checkpoint, so it needs average_last = 1")
        return self


def paper_training(model: TransformerConfig, given: dict[str, Any]) -> dict[str, Any]:
    """A preset's `[train]`: the paper's recipe, under the settings that the study gives."""
    warmup = given.get("warmup", 4000)
    peak = (model.d_model * (max(warmup, 1) if isinstance(warmup, int) else 1)) ** -0.5
    recipe = {"schedule": "inverse_sqrt", "warmup": warmup, "learning_rate": peak, "label_smoothing": 0.1}
    return recipe | {"beam": 4, "average_last": 5} | given


@dataclass(frozen=True)
class TransformerCell:
    task: Scored
    model: StudyModel
    train: TransformerTrain
    data: Dataset
    bias: CellBias | None = None

    @cached_property
    def sizes(self) -> Architecture:
        layout = self.data.layout
        sizes = self.model.architecture(layout.vocabulary_size, self.data.longest, layout.output_ids)
        return replace(sizes, logit_bias=self.bias and self.bias.bias)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        own = self.bias.tensors if self.bias else ()
        added = {f"{layer}.bias.{name}": tensor for layer in self.sizes.self_attentions for name, tensor in own}
        return self.model.tensors(self.sizes) | added

    @cached_property
    def id(self) -> str:
        bias_digest = self.bias.bias.digest if self.bias else None
        return self._id(self.data.digest, bias_digest, revised("transformer", self.model.logit_bias))

    @cached_property
    def former_id(self) -> str:
        """The id up to 0.1.1. Where it is not `id`, the runs that it names cannot be trusted."""
        return self._id(self.data.former_digest, self.bias.former_digest if self.bias else None, {})

    def _id(self, data_digest: str, bias_digest: str | None, revisions: dict[str, int]) -> str:
        # Defaults are left out, so a field added later does not change the ids in existing stores.
        model, train = (config.model_dump(exclude_defaults=True) for config in (self.model, self.train))
        if self.bias and bias_digest != self.model.logit_bias:
            # A plug-in's defaults are its author's to change, and its file may move.
            model |= dict(self.bias.bias.options + self.bias.numbers) | {"logit_bias": bias_digest}
        return digest({"data": data_digest, "solved": self.goal[1:], "model": model, "train": train} | revisions)

    def derived_metrics(self, nll: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        """The metrics that follow from each run's test NLL."""
        if BITS not in self.task.metrics:
            return {}
        return {BITS: nll * np.float32(self.data.tokens_per_character / math.log(2))}

    @property
    def goal(self) -> tuple[Any, ...]:
        """Equal for the cells that compete at the same thing."""
        bleu = [getattr(self.task, "bleu_tokeniser", None)] if self.task.metric == "bleu" else []
        return repr(self.task.model_dump(exclude=SCORING)), self.task.metric, self.task.threshold, *bleu

    @property
    def notes(self) -> list[str]:
        """What the user must be warned of."""
        notes, task, train = list(self.data.notes), self.task.model_dump(), self.train
        if self.task.metric == "bleu":
            references = tuple(example.output for example in self.data.shown)
            notes += filter(None, [bleu_warning(references, task["bleu_tokeniser"])])
        if train.warmup > train.steps:
            notes.append(
                f"warmup = {train.warmup:,} is longer than steps = {train.steps:,}, so the learning rate only reaches "
                f"{train.steps / train.warmup:.0%} of learning_rate and never follows its schedule. Lower warmup"
            )
        return notes

    @property
    def read_as(self) -> str:
        """Which columns of a file became the inputs and the output. Empty for a task without a file."""
        return self.data.read_as

    @property
    def task_name(self) -> str:
        return self.task.name

    @property
    def data_digest(self) -> str:
        return self.data.digest

    @property
    def num_params(self) -> int:
        return count_params(self.tensors)

    def unflatten(self, flat: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        parts = np.split(flat, np.cumsum([tensor.size for tensor in self.tensors.values()])[:-1])
        return {
            name: part.reshape(tensor.shape) for (name, tensor), part in zip(self.tensors.items(), parts, strict=True)
        }

    @property
    def static_key(self) -> tuple[Any, ...]:
        """Equal for the cells that can share compiled code."""
        return self.data, self.sizes, self.train.static_values()
