"""The `[task]` of a study on sequences: how its examples are made, and what counts as solving it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from xorjax.core.config import Config, with_tuples
from xorjax.core.formatting import label_text
from xorjax.metrics import METRICS
from xorjax.metrics.metric import Metric

MAX_LISTED = 1_000_000
MAX_LENGTH = 4096
MAX_SETS = 16
_SET_KEY_RANKS = {"min_length": -2, "length": -1, "size": 1}
SCORING = {"metric", "threshold", "bleu_tokeniser"}
"""The keys of a task that do not change its examples."""

Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Count = Annotated[int, Field(ge=1, le=MAX_LISTED)]
BucketCount = Annotated[int, Field(ge=1, le=MAX_SETS)]


def _as_sets(tables: Any) -> tuple[Any, ...]:
    """Puts the keys of each set in one order, so that equal sets are equal cells."""
    if not (isinstance(tables, list | tuple) and all(isinstance(table, dict) for table in tables)):
        raise ValueError("should be a list of tables, such as [{ length = 64, size = 1000 }]")
    if len(tables) > MAX_SETS:
        raise ValueError(f"{len(tables)} sets are past the limit of {MAX_SETS}")
    if not all(type(table.get("size")) is int and 1 <= table["size"] <= MAX_LISTED for table in tables):
        raise ValueError(f"each set needs a size, from 1 to {MAX_LISTED:,} examples")
    in_order = (sorted(table.items(), key=lambda item: (_SET_KEY_RANKS.get(item[0], 0), item[0])) for table in tables)
    return tuple(with_tuples(dict(items)) for items in in_order)


Sets = Annotated[tuple[Any, ...], BeforeValidator(_as_sets)]


def set_name(table: Mapping[str, Any]) -> str:
    """Names a set by its keys, as in "at_length_64_pairs_4", or where it sets only a length as in "at_64"."""
    keys = {key: value for key, value in table.items() if key != "size"}
    if keys.keys() == {"length"}:
        return f"at_{keys['length']}"
    return "_".join(["at", *(f"{key}_{label_text(value)}" for key, value in keys.items())])


class Scored(Config):
    """What every task on sequences has: its measure of success."""

    name: str = "copy"
    """A built-in task, `file.py:function` or a truth table."""
    metric: str = "exact_match"
    """The test metric by which a run is judged. It may be one on a further test, such as `accuracy_at_100`,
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
    train_sets: Sets = ()
    """Tables of lengths and options, each with a `size`: `[{ length = 64, pairs = 4, size = 9000 }]`. One model trains
    on all these sets, in place of `train_size` examples."""
    test_sets: Sets = ()
    """Such tables for further tests, each of which gets its own columns."""
    train_size: Count | None = None
    """Distinct training examples. Unset: 20,000, or all for a task that lists them, such as `scan`."""
    test_size: Count = 500
    """Examples for validation and for the test, from each of any `train_sets`, and at each of the `test_lengths`."""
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

    @model_validator(mode="after")
    def _sets_are_clear(self) -> Self:
        if self.train_sets and (self.train_size or self.train_fraction or self.buckets > 1):
            raise ValueError(
                "train_size, train_fraction and buckets do not go with train_sets. Drop them, or set train_sets = []"
            )
        if any(len(table) == 1 for table in self.test_sets):
            raise ValueError("a test set is named after its keys, so it needs one beside its size, such as a length")
        if len(set(map(set_name, self.train_sets))) < len(self.train_sets):
            raise ValueError("two training sets have the same keys; give them as one")
        if twice := [name for name in self.further_tests if self.further_tests.count(name) > 1]:
            raise ValueError(f"two test sets are the same, {twice[0]}; give it once")
        return self

    @property
    def further_tests(self) -> list[str]:
        return [*(f"at_{length}" for length in self.test_lengths), *map(set_name, self.test_sets)]
