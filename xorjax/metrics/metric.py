"""What a metric is, and what it is computed from."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self


class Prediction(NamedTuple):
    """What a model made of one example. Each array has an entry for every position.

    On tokens, `predicted` and `expected` are ids. In a regression they are standardised numbers. Both are 0, as are
    the `losses`, wherever nothing is asked.
    """

    predicted: Any
    expected: Any
    is_asked: Any
    losses: Any = None
    """The NLL or the squared error. A decoded output has none."""
    word_ids: range | None = None
    """The ids of the task's own output tokens, without padding and the end token. None if the answers are no tokens."""
    plug_in_arguments: Any = None
    """The same example, in the form that a metric of the user's own takes."""


class Units(NamedTuple):
    """What turns a score on one split into the user's units."""

    spread: float = 1.0
    """The standard deviation of a regression's output."""
    tokens_per_character: float = 1.0


def per_token(values: Any, prediction: Prediction) -> tuple[Any, Any]:
    """Gives the total and the weight of values that are averaged over the asked positions."""
    return (values * prediction.is_asked).sum(), prediction.is_asked.sum()


def per_example(value: Any) -> tuple[Any, Any]:
    """Gives the total and the weight of a value that is averaged over the examples."""
    return value, 1


def weighted_mean(totals: Any, weights: Any) -> Any:
    return totals.sum() / weights.sum()


@dataclasses.dataclass(frozen=True)
class Metric:
    """One score of a run, on one split of its data."""

    name: str
    direction: int
    """It is 1 where higher is better, -1 where lower is, and 0 for a score that only describes, as an entropy does."""
    unit: Literal["token", "example"] | None = None
    """What it is averaged over. Scores per token cannot be compared between cells whose tokens differ."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    measure: Callable[[Prediction], tuple[Any, Any]] | None = None
    """Gives one example's total and weight. JAX traces it."""
    reduce: Callable[[Any, Any], Any] = weighted_mean
    """Makes one value of the totals and the weights of a split's examples."""
    convert: Callable[[Any, Units], Any] | None = None
    """Puts that value into its final form, as the exponential makes an NLL a perplexity."""
    of_text: Callable[[Sequence[str], Sequence[str], Any], float] | None = None
    """Scores the answers against the user's own text, given the `[task]`. Where there is such text, this counts."""
    is_decoded: bool = False
    """Whether a test measures it on the decoded output, and not with the right tokens fed back."""
    is_optional: bool = False
    """Whether it is measured only where it is the task's own metric."""
    on_validation: str | None = None
    """The metric that stands for it on validation data, if it cannot be measured there."""
    split: str = "test"

    @property
    def column(self) -> str:
        """Its name in the tables, such as `accuracy`, `validation_accuracy` or `accuracy_at_100`."""
        if self.split == "test" or self.name == "loss":
            return self.name
        return f"{self.split}_{self.name}" if self.split in ("train", "validation") else f"{self.name}_{self.split}"

    def on(self, split: str) -> Self:
        """Gives this metric on another split."""
        return dataclasses.replace(self, split=split)
