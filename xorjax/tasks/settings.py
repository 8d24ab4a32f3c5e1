"""The `[task]` of a study on sequences: how its examples are made, and what counts as solving it."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator, model_validator

from xorjax.core.config import YIELDS, WithNewKeys
from xorjax.core.solving import meets
from xorjax.metrics.names import direction, is_share

MAX_LISTED = 1_000_000
MAX_LENGTH = 4096
METRICS = ("accuracy", "exact_match", "token_f1", "nll", "perplexity")
SCORING = {"metric", "threshold", "bleu_tokeniser"}
"""The keys of a task that do not change its examples."""

Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Count = Annotated[int, Field(ge=1, le=MAX_LISTED)]
BucketCount = Annotated[int, Field(ge=1, le=16)]


class Scored(WithNewKeys):
    """What every task on sequences has: its measure of success."""

    name: str = "copy"
    """A built-in task, `file.py:function` or a truth table."""
    metric: str = "exact_match"
    """The test metric by which a run is judged. It may be one at a test length, such as `accuracy_at_100`,
    or one of `[train]`'s `metrics`."""
    threshold: float | None = 0.99
    """A run has solved the task when `metric` is at least this on the test data, or at most for a loss."""

    _plug_in_metrics: ClassVar[Mapping[str, int]] = {}
    """The direction of each metric of the study's own. A study that has any makes a subclass."""

    @model_validator(mode="after")
    def _metric_is_measured(self) -> Self:
        known = [*self.metrics, *self._plug_in_metrics]
        if self.metric not in known:
            raise ValueError(f"metric = {self.metric!r}: choose from {', '.join(known)}")
        if self.threshold is None or self.metric in self._plug_in_metrics:
            return self
        if self.lower_is_better and "threshold" not in self.model_fields_set:
            raise ValueError(f"metric = {self.metric!r} needs a threshold: the highest value that counts as solved")
        top, scale = (100, "a score") if self.metric == "bleu" else (1, "a share")
        if is_share(self.metric) and not 0 < self.threshold <= top:
            raise ValueError(f"threshold = {self.threshold}: {self.metric} is {scale}, from 0 to {top}")
        return self

    @property
    def metrics(self) -> list[str]:
        return list(METRICS)

    @property
    def lower_is_better(self) -> bool:
        return self._plug_in_metrics.get(self.metric, direction(self.metric)) < 0

    def is_met_by(self, values: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Marks the values of the metric that meet the threshold. Without one, none does."""
        if self.threshold is None:
            return np.zeros(np.shape(values), bool)
        return meets(values, self.threshold, -1 if self.lower_is_better else 1)


class SequenceTask(Scored):
    """A generated task. Its function's own options are further keys."""

    label: str | None = None
    """For a truth table in a file, the column that holds the label."""
    length: Length | None = None
    """The longest training length. Unset: the task's own."""
    min_length: Length | None = None
    """Training lengths are drawn from this to `length`. Unset: `length`."""
    test_lengths: tuple[Length, ...] = ()
    """Further test sets, one at each length, which may be unseen."""
    train_size: Count | None = None
    """Distinct training examples. Unset: 20,000, or all for a task that lists them, such as `scan`."""
    test_size: Count = 500
    """Examples in the validation set, the test set and each further test set."""
    held_out: Annotated[float, Field(ge=0.01, le=0.99)] = 0.2
    """The share of all inputs kept out of training: half for validation, half for the test."""
    train_fraction: Annotated[float | None, YIELDS, Field(gt=0, lt=1)] = None
    """For a truth table, or a task that lists its inputs, such as `modular_addition`: the share of them to train on,
    in place of `held_out`."""
    data_seed: int = 0
    """Chooses the examples and the split. All runs of a cell share them."""
    buckets: BucketCount = 1
    """The most groups by length. More pad less and compile longer."""

    @field_validator("test_lengths", mode="before")
    @classmethod
    def _as_tuple(cls, lengths: Any) -> Any:
        is_listed = isinstance(lengths, list) and all(type(length) is int for length in lengths)
        return tuple(sorted(set(lengths))) if is_listed else (lengths,) if type(lengths) is int else lengths

    @property
    def metrics(self) -> list[str]:
        return [*METRICS, *(f"{name}_at_{length}" for length in self.test_lengths for name in METRICS)]
