"""How the numbers of a regression become what a model reads and predicts. Only the training data decide it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

VALUE = "<value>"
"""The one output token of a regression. Its logit is the standardised prediction."""
BINS = 16
# Inputs further out than this many standard deviations would overflow float32 in the first layer.
_FURTHEST = 1e6
_FAR = 10

Mark = Literal[".", ","]
"""A decimal mark. The other of the two may group thousands."""
Table = NDArray[np.float64]
"""Numbers in the user's units: a row for each example, and a column for each numeric input."""


class Scale(NamedTuple):
    """A column's mean and standard deviation in the training data."""

    name: str
    mean: float
    spread: float

    @classmethod
    def of(cls, name: str, values: NDArray[np.float64]) -> "Scale":
        return cls(name, float(values.mean()), float(values.std()) if np.ptp(values) else 0.0)

    def standardised(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """A column that was constant in training is always 0, since nothing was learnt of its other values."""
        return (values - self.mean) / self.spread if self.spread else np.zeros_like(values)

    def restored(self, standardised: Any) -> NDArray[np.float64]:
        return self.mean + self.spread * np.asarray(standardised, np.float64)

    def written(self, values: NDArray[np.float64]) -> list[str]:
        """Writes predictions to a millionth of the spread, which is about all that float32 holds."""
        decimals = 6 - math.floor(math.log10(self.spread))
        return [np.format_float_positional(round(value, decimals), trim="0") for value in values.tolist()]


@dataclasses.dataclass(frozen=True)
class Scaling:
    output: Scale
    inputs: tuple[Scale, ...] = ()
    """The numeric columns. There are none where the input is text."""
    edges: tuple[tuple[float, ...], ...] = ()
    """For a model that reads only token ids: where each input's bins end."""

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        inputs = tuple(map(Scale._make, saved["inputs"]))
        return cls(Scale(*saved["output"]), inputs, tuple(map(tuple, saved["edges"])))

    @property
    def saved(self) -> dict[str, Any]:
        """Itself in values that JSON holds."""
        inputs, edges = (list(map(list, rows)) for rows in (self.inputs, self.edges))
        return {"output": list(self.output), "inputs": inputs, "edges": edges}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(scale.name for scale in self.inputs)

    @property
    def value_count(self) -> int:
        """How many numbers a model reads beside the tokens of an example."""
        return 0 if self.edges else len(self.inputs)

    def binned(self, train: Table) -> Self:
        """Cuts each input at its quantiles in the training data. Every bin holds some of those."""
        cuts = np.quantile(train, np.arange(1, BINS) / BINS, axis=0, method="lower").T
        edges = (np.unique(ends[ends < largest]).tolist() for ends, largest in zip(cuts, train.max(0), strict=True))
        return dataclasses.replace(self, edges=tuple(map(tuple, edges)))

    def tokens(self, table: Table) -> list[tuple[str, ...]]:
        """Gives each row's tokens: the names of the columns, or else those of the bins that its values are in."""
        if not self.edges:
            return [self.names] * len(table)
        columns = []
        for name, edges, values in zip(self.names, self.edges, table.T, strict=True):
            bins = [f"{name} #{number + 1}" for number in range(len(edges) + 1)]
            columns.append([bins[number] for number in np.searchsorted(edges, values)])
        return list(zip(*columns, strict=True))

    def far_input(self, table: Table) -> str:
        """Names the first value that lies far from all the training data, as a swapped column would. It may be ""."""
        for scale, values in zip(self.inputs, table.T, strict=True):
            for row in np.flatnonzero(np.abs(scale.standardised(values)) > _FAR)[:1]:
                return (
                    f"input {row + 1}: {scale.name} = {values[row]:g} is far from the training data, where its mean "
                    f"is {scale.mean:g} and its standard deviation {scale.spread:g}"
                )
        return ""

    def values(self, table: Table) -> NDArray[np.float32]:
        """Gives the numbers that a model reads beside each row's tokens."""
        values = np.zeros((len(table), self.value_count), np.float32)
        for column, scale in enumerate(self.inputs[: self.value_count]):
            values[:, column] = scale.standardised(table[:, column]).clip(-_FURTHEST, _FURTHEST)
        return values


@dataclasses.dataclass(frozen=True, eq=False)
class Numbers:
    """The numbers of a regression's examples, by split and in the user's units."""

    scaling: Scaling
    inputs: Mapping[str, Table]
    outputs: Mapping[str, NDArray[np.float64]]

    @property
    def scores_of_the_mean(self) -> dict[str, float]:
        """The test scores of always guessing the training data's mean."""
        truths = self.outputs["test"]
        errors = self.scaling.output.mean - truths
        squared = float(np.mean(errors**2))
        r2 = 1 - squared / float(truths.var()) if np.ptp(truths) else 0.0
        return {"rmse": squared**0.5, "mae": float(np.abs(errors).mean()), "r2": r2}
