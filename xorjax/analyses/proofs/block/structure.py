"""What a block's missing parts imply about its logit, as linear arithmetic. docs/reference/proofs.md derives each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Literal

import z3

from xorjax.analyses.proofs.block.solving import Argument, Formula, Unknowns, has_sign
from xorjax.models.block.config import OFFSETS, BlockConfig
from xorjax.tasks.truth_table import Bits

Reduction = Literal["sum", "cube", "mean"]

_SUMMARIES = {
    "sum": "softmax weighs every token alike, so the block sees only the sum of its inputs",
    "cube": "with no bias or softmax the block sees only the number x1 (x1^2 + ... + xn^2)",
    "mean": "softmax over tokens leaves only a weighted mean of the tokens, which lies between their extremes",
}


def structural_arguments(model: BlockConfig) -> Iterator[Argument]:
    """The arguments that hold for this block, simplest first."""
    trained, positions = set(model.trained), model.positional_encoding
    is_dot = model.scoring == "dot"
    has_bias = bool(trained & set(OFFSETS))
    scores_alike = model.d_k == 1 or not trained & {"w_q", "b_q", "w_k", "b_k"}

    # Where the block squeezes a row to one number t, its output is y = u t + w for fixed vectors u and w.
    summary: Reduction | None = None
    if model.softmax and (is_dot or scores_alike):
        summary = "mean" if is_dot else "sum"
    elif not model.softmax and not has_bias:
        summary = "cube"

    if model.layer_norm:
        features_alike = (is_dot or scores_alike) and not trained & {"w_v", "b_v"}
        if model.d_k == 1:
            yield Constant("LayerNorm of a single feature is always zero")
        elif features_alike or (summary in ("sum", "mean") and "w_v" not in trained):
            yield Constant("the input moves all features alike, and LayerNorm subtracts their mean")
        elif not trained & {"gain", "head_w"}:
            yield Constant("the frozen head adds up LayerNorm's features, whose sum is zero")

    # LayerNorm of two features is an increasing function of their difference, which a head can take itself.
    is_linear = not model.layer_norm or model.d_k == 2
    if not positions:
        yield OrderBlind()
        if not has_bias:
            yield Odd()
    if summary:
        yield OneNumber(summary, positions, is_monotone=is_linear or "b_v" not in trained)
    if is_linear and summary != "mean":
        yield Additive(positions)
    if not positions:
        yield Counting()


def row_key(row: Bits, positions: bool) -> tuple[int, ...]:
    """Gives a key that is equal for the rows that the block cannot tell apart."""
    return row if positions else (row[0], sum(row))


class _Linear:
    logic: ClassVar[str] = "QF_LRA"
    resource_limit: ClassVar[int] = 20_000_000


@dataclass(frozen=True)
class Constant(_Linear):
    cause: str

    @property
    def claim(self) -> str:
        return f"{self.cause}, so the logit is constant"

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        return has_sign(unknowns.real("logit"), label)


@dataclass(frozen=True)
class OrderBlind(_Linear):
    claim = "with no position the block ignores the order of the inputs after the first"

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        return has_sign(unknowns.real(row_key(row, positions=False)), label)


@dataclass(frozen=True)
class Odd(_Linear):
    claim = "with no bias or position the logit is a constant plus an odd function of x"

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        ones = sum(row) if row[0] else len(row) - sum(row)
        odd_part = unknowns.real("odd", ones)
        return has_sign(unknowns.real("constant") + (odd_part if row[0] else -odd_part), label)


@dataclass(frozen=True)
class OneNumber(_Linear):
    summary: Reduction
    positions: bool
    is_monotone: bool

    @property
    def claim(self) -> str:
        shape = "is monotone in it" if self.is_monotone else "changes sign at most twice along it"
        return f"{_SUMMARIES[self.summary]}, and the logit {shape}"

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        t = self._number(unknowns, row)
        if not self.is_monotone:
            return _in_or_out(unknowns, t, label)
        beyond = t - unknowns.real("threshold")
        return z3.If(unknowns.choice("rising"), has_sign(beyond, label), has_sign(-beyond, label))

    def _number(self, unknowns: Unknowns, row: Bits) -> Formula:
        """Gives the number t of a row. Only the order of the rows' numbers matters."""
        x = [2 * bit - 1 + (math.sin(j) if self.positions else 0) for j, bit in enumerate(row)]
        if self.summary == "sum":
            return unknowns.number(sum(row))
        if self.summary == "cube":
            cube = x[0] * sum(token**2 for token in x)
            return unknowns.near(cube, row) if self.positions else unknowns.number(int(cube))

        # Different tokens are over 0.01 apart, so float64 keeps their order.
        mean = unknowns.real("mean", row_key(row, self.positions))
        unknowns.facts += [mean >= unknowns.number(Fraction(min(x))), mean <= unknowns.number(Fraction(max(x)))]
        if not self.positions:
            # The first input fixes the weight of a +1 and of a -1, so more ones give a greater mean.
            unknowns.facts += [unknowns.real("mean", (row[0], ones)) < mean for ones in range(row[0], sum(row))]
        return mean


@dataclass(frozen=True)
class Additive(_Linear):
    positions: bool

    claim = "once the first input is fixed, the label is a threshold on a sum of one term for each other input"

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        ones = [j for j in range(1, len(row)) if row[j]]
        terms = (unknowns.real("term", row[0], j if self.positions else 0) for j in ones)
        return has_sign(sum(terms, unknowns.real("base", row[0])), label)


@dataclass(frozen=True)
class Counting(_Linear):
    claim = "with no position and the first input fixed, the logit changes sign at most twice as the ones increase"

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        return _in_or_out(unknowns, unknowns.number(sum(row)), label, row[0])


def _in_or_out(unknowns: Unknowns, t: Formula, label: int, line: int = 0) -> Formula:
    """States that one label fills an interval of t, and the other label lies outside it.

    Along a line in y, the logit times LayerNorm's deviation is linear plus a multiple of a convex function. Which label
    is inside depends on the head alone, not on the line.
    """
    is_inside = z3.And(unknowns.real("from", line) <= t, t <= unknowns.real("to", line))
    ones_inside = unknowns.choice("ones inside")
    return is_inside == (ones_inside if label else z3.Not(ones_inside))
