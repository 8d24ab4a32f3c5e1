"""The `[task]` of a study on sequences: how its examples are made, and what counts as solving it."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from xorjax.core.config import Config
from xorjax.metrics import METRICS
from xorjax.metrics.metric import Metric

MAX_LISTED = 1_000_000
MAX_LENGTH = 4096
SCORING = {"metric", "threshold", "bleu_tokeniser"}
"""The keys of a task that do not change its examples."""

Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Count = Annotated[int, Field(ge=1, le=MAX_LISTED)]
BucketCount = Annotated[int, Field(ge=1, le=16)]


class Scored(Config):
    """What every task on sequences has: its measure of success."""

    name: str = "copy"
    """A built-in task, `file.py:function` or a truth table."""
    metric: str = "exact_match"
    """The test metric by which a run is judged. It may be one at a test length, such as `accuracy_at_100`,
    or one of `[train]`'s `metrics`."""
    threshold: float | None = 0.99
    """A run has solved the task when `metric` is at least this on the test data, or at most for a loss."""

    @property
    def metrics(self) -> list[Metric]:
        """The built-in metrics of its test data."""
        return METRICS["generated"]

    @property
    def further_tests(self) -> list[str]:
        """The names of its test splits beside "test"."""
        return []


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
    train_fraction: Annotated[float | None, Field(gt=0, lt=1)] = None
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
    def further_tests(self) -> list[str]:
        return [f"at_{length}" for length in self.test_lengths]
