"""Proves that no real parameters make a block classify every row of a table strictly.

Each argument relaxes the block to a class of functions that holds all that it can compute, and z3 looks in that class
for one that fits the table. `unsat` is a proof; `sat` and `unknown` say nothing. docs/reference/proofs.md derives each.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import z3

from xorjax.core.interrupts import interruptibly
from xorjax.models.block.config import NEUTRAL, OFFSETS, BlockConfig
from xorjax.stats.verdicts import Proof
from xorjax.tasks.truth_table import Bits, TruthTable, row_text

Formula = Any

RESOURCE_LIMITS = {"QF_LRA": 20_000_000, "QF_NRA": 50_000}
"""z3 stops after so many steps, by logic. A limit in seconds would make a slow machine reach other verdicts."""
_MAX_ROWS_NAMED = 8
_TOLERANCE = Fraction(1, 10**6)
_SUMMARIES = {
    "sum": "softmax weighs every token alike, so the block sees only the sum of its inputs",
    "cube": "with no bias or softmax the block sees only the number x1 (x1^2 + ... + xn^2)",
    "mean": "softmax over tokens leaves only a weighted mean of the tokens, which lies between their extremes",
}


class Relaxation(NamedTuple):
    """A class of functions that holds all that a block can compute."""

    claim: str
    fits: Callable[..., Formula]
    """Takes the unknowns, a row, its label and the `options`. Its formula holds whenever the block gets that right."""
    options: tuple[Hashable, ...] = ()
    logic: str = "QF_LRA"


class Unknowns:
    """The variables of one question to z3, and the facts about them. Equal keys give the same variable."""

    def __init__(self) -> None:
        # A context of its own makes the answer independent of what was asked before.
        self.context = z3.Context()
        self.facts: list[Formula] = []

    def real(self, *key: Hashable) -> Formula:
        return z3.Real(repr(key), self.context)

    def choice(self, *key: Hashable) -> Formula:
        return z3.Bool(repr(key), self.context)

    def number(self, value: Fraction | int) -> Formula:
        return z3.RealVal(str(value), self.context)

    def near(self, value: float, *key: Hashable) -> Formula:
        """Stands for an irrational number, with an unknown between rationals that are far outside float64's error."""
        unknown, middle = self.real(*key), round(Fraction(value), 7)
        self.facts += [unknown > self.number(middle - _TOLERANCE), unknown < self.number(middle + _TOLERANCE)]
        return unknown


def prove(model: BlockConfig, table: TruthTable) -> Proof | None:
    """Tries the structural arguments, and then, for a small cell, the block's own equations."""
    # Past this size z3 hardly ever answers, and may take long.
    is_small = model.num_params <= 3 and len(table.rows) <= 8 and table.num_inputs <= 3
    algebra = Relaxation("the block's equations give one polynomial inequality a row", _equations, (model,), "QF_NRA")
    return prove_by_structure(model, table) or (refute(algebra, table) if is_small else None)


def prove_by_structure(model: BlockConfig, table: TruthTable) -> Proof | None:
    """Tries the linear arguments. Many cells share each one, so they cost almost nothing."""
    proofs = (refute(relaxation, table) for relaxation in structural_relaxations(model))
    return next(filter(None, proofs), None)


def structural_relaxations(model: BlockConfig) -> Iterator[Relaxation]:
    """Yields what the block's missing parts imply about its logit, the simplest first."""
    trained, positions = set(model.trained), model.positional_encoding
    is_dot = model.scoring == "dot"
    has_bias = bool(trained & set(OFFSETS))
    scores_alike = model.d_k == 1 or not trained & {"w_q", "b_q", "w_k", "b_k"}

    # Where the block squeezes a row to one number t, its output is y = u t + w for fixed vectors u and w.
    summary = None
    if model.softmax and (is_dot or scores_alike):
        summary = "mean" if is_dot else "sum"
    elif not model.softmax and not has_bias:
        summary = "cube"

    if model.layer_norm:
        features_alike = (is_dot or scores_alike) and not trained & {"w_v", "b_v"}
        if model.d_k == 1:
            yield _constant("LayerNorm of a single feature is always zero")
        elif features_alike or (summary in ("sum", "mean") and "w_v" not in trained):
            yield _constant("the input moves all features alike, and LayerNorm subtracts their mean")
        elif not trained & {"gain", "head_w"}:
            yield _constant("the frozen head adds up LayerNorm's features, whose sum is zero")

    # LayerNorm of two features is an increasing function of their difference, which a head can take itself.
    is_linear = not model.layer_norm or model.d_k == 2
    if not positions:
        yield Relaxation("with no position the block ignores the order of the inputs after the first", _order_blind)
        if not has_bias:
            yield Relaxation("with no bias or position the logit is a constant plus an odd function of x", _odd)
    if summary:
        is_monotone = is_linear or "b_v" not in trained
        shape = "is monotone in it" if is_monotone else "changes sign at most twice along it"
        claim = f"{_SUMMARIES[summary]}, and the logit {shape}"
        yield Relaxation(claim, _one_number, (summary, positions, is_monotone))
    if is_linear and summary != "mean":
        claim = "once the first input is fixed, the label is a threshold on a sum of one term for each other input"
        yield Relaxation(claim, _additive, (positions,))
    if not positions:
        claim = "with no position and the first input fixed, the logit changes sign at most twice as the ones increase"
        yield Relaxation(claim, _counting)


def _constant(cause: str) -> Relaxation:
    return Relaxation(f"{cause}, so the logit is constant", _same_logit)


def _same_logit(unknowns: Unknowns, row: Bits, label: int) -> Formula:
    return _has_sign(unknowns.real("logit"), label)


def _order_blind(unknowns: Unknowns, row: Bits, label: int) -> Formula:
    return _has_sign(unknowns.real((row[0], sum(row))), label)


def _odd(unknowns: Unknowns, row: Bits, label: int) -> Formula:
    ones = sum(row) if row[0] else len(row) - sum(row)
    odd_part = unknowns.real("odd", ones)
    return _has_sign(unknowns.real("constant") + (odd_part if row[0] else -odd_part), label)


def _one_number(unknowns: Unknowns, row: Bits, label: int, summary: str, positions: bool, is_monotone: bool) -> Formula:
    t = _summarised(unknowns, row, summary, positions)
    if not is_monotone:
        return _fills_interval(unknowns, t, label)
    beyond = t - unknowns.real("threshold")
    return z3.If(unknowns.choice("rising"), _has_sign(beyond, label), _has_sign(-beyond, label))


def _summarised(unknowns: Unknowns, row: Bits, summary: str, positions: bool) -> Formula:
    """Gives the number t of a row. Only the order of the rows' numbers matters."""
    x = [2 * bit - 1 + (math.sin(j) if positions else 0) for j, bit in enumerate(row)]
    if summary == "sum":
        return unknowns.number(sum(row))
    if summary == "cube":
        cube = x[0] * sum(token**2 for token in x)
        return unknowns.near(cube, row) if positions else unknowns.number(int(cube))

    # Different tokens are over 0.01 apart, so float64 keeps their order.
    mean = unknowns.real("mean", row if positions else (row[0], sum(row)))
    unknowns.facts += [mean >= unknowns.number(Fraction(min(x))), mean <= unknowns.number(Fraction(max(x)))]
    if not positions:
        # The first input fixes the weight of a +1 and of a -1, so more ones give a greater mean.
        unknowns.facts += [unknowns.real("mean", (row[0], ones)) < mean for ones in range(row[0], sum(row))]
    return mean


def _additive(unknowns: Unknowns, row: Bits, label: int, positions: bool) -> Formula:
    terms = (unknowns.real("term", row[0], j if positions else 0) for j in range(1, len(row)) if row[j])
    return _has_sign(sum(terms, unknowns.real("base", row[0])), label)


def _counting(unknowns: Unknowns, row: Bits, label: int) -> Formula:
    return _fills_interval(unknowns, unknowns.number(sum(row)), label, line=row[0])


def _fills_interval(unknowns: Unknowns, t: Formula, label: int, line: int = 0) -> Formula:
    """States that one label fills an interval of t, and the other label lies outside it.

    Along a line in y, the logit times LayerNorm's deviation is linear plus a multiple of a convex function. Which label
    is inside depends on the head alone, not on the line.
    """
    is_inside = z3.And(unknowns.real("from", line) <= t, t <= unknowns.real("to", line))
    ones_inside = unknowns.choice("ones inside")
    return is_inside == (ones_inside if label else z3.Not(ones_inside))


def _equations(unknowns: Unknowns, row: Bits, label: int, model: BlockConfig) -> Formula:
    """States the block's own equations as polynomials, with weaker facts for softmax and LayerNorm's scale."""
    features = range(model.d_k)
    if not model.positional_encoding:
        # Reordered rows are then the same row, and share their unknowns.
        row = (row[0], *sorted(row[1:]))

    def entry(name: str, d: int) -> Formula:
        return unknowns.real(name, d) if name in model.trained else unknowns.number(int(NEUTRAL[name]))

    x = [unknowns.number(2 * bit - 1) for bit in row]
    if model.positional_encoding:
        x[1:] = [token + unknowns.near(math.sin(j), "sin", j) for j, token in enumerate(x[1:], 1)]
    q, k, v = ([[entry(f"w_{t}", d) * x_j + entry(f"b_{t}", d) for d in features] for x_j in x] for t in "qkv")

    # Softmax is described by the order of its scores alone, which a positive factor does not change.
    scale = unknowns.number(1) if model.softmax else _inverse_root(unknowns, model.d_k)
    a = [[scale * q[0][d] * k_j[d] for d in features] for k_j in k]
    if model.scoring == "dot":
        scores = [z3.Sum(a_j) for a_j in a]
        a = [[a_j] * model.d_k for a_j in (_softmax(unknowns, scores, row) if model.softmax else scores)]
    elif model.softmax:
        places = range(len(row)) if model.positional_encoding else [0] * len(row)
        a = [_softmax(unknowns, a_j, (row[0], j, bit)) for a_j, j, bit in zip(a, places, row, strict=True)]
    y = [z3.Sum([a_j[d] * v_j[d] for a_j, v_j in zip(a, v, strict=True)]) for d in features]

    if model.layer_norm:
        inverse_deviation, mean = unknowns.real("inverse deviation", row), z3.Sum(y) / model.d_k
        unknowns.facts.append(inverse_deviation > 0)
        y = [(y[d] - mean) * inverse_deviation * entry("gain", d) + entry("offset", d) for d in features]
    return _has_sign(z3.Sum([y[d] * entry("head_w", d) for d in features]) + entry("head_b", 0), label)


def _inverse_root(unknowns: Unknowns, d_k: int) -> Formula:
    root = math.isqrt(d_k)
    return unknowns.number(Fraction(1, root)) if root**2 == d_k else unknowns.near(d_k**-0.5, "scale")


def _softmax(unknowns: Unknowns, scores: Sequence[Formula], key: Hashable) -> list[Formula]:
    """Gives positive weights that sum to one, in the order of their scores. Equal keys must mean equal scores."""
    weights = [unknowns.real("softmax", key, i) for i in range(len(scores) - 1)]
    weights.append(unknowns.number(1) - sum(weights))
    unknowns.facts += [weight > 0 for weight in weights]
    for (s, a), (t, b) in itertools.permutations(zip(scores, weights, strict=True), 2):
        unknowns.facts.append((s < t) == (a < b))
    return weights


def _has_sign(value: Formula, label: int) -> Formula:
    return value > 0 if label else value < 0


@functools.lru_cache(maxsize=4096)
def refute(relaxation: Relaxation, table: TruthTable) -> Proof | None:
    """Proves that no function of the class fits the table, if z3 can. Ctrl-C raises, and gives no answer."""
    unknowns = Unknowns()
    try:
        conflict = interruptibly(functools.partial(_find_conflict, relaxation, table, unknowns))
    except KeyboardInterrupt:
        unknowns.context.interrupt()
        raise
    return Proof(relaxation.claim, conflict) if conflict else None


def _find_conflict(relaxation: Relaxation, table: TruthTable, unknowns: Unknowns) -> str | None:
    examples = zip(table.rows, table.labels, strict=True)
    demands = [relaxation.fits(unknowns, row, label, *relaxation.options) for row, label in examples]
    solver = z3.SolverFor(relaxation.logic, ctx=unknowns.context)
    solver.set("rlimit", RESOURCE_LIMITS[relaxation.logic])
    # z3 would take Ctrl-C for itself and answer `unknown`, which reads as "no proof".
    solver.set("ctrl_c", False)
    solver.add(*unknowns.facts)
    if relaxation.logic == "QF_NRA":
        # Tracking rows would switch z3 to a weaker solver for polynomials.
        solver.add(*demands)
        return "z3 shows that they have no solution" if solver.check() == z3.unsat else None

    marks = [unknowns.choice("row", i) for i in range(len(demands))]
    solver.add(*map(z3.Implies, marks, demands))
    if solver.check(*marks) != z3.unsat:
        return None
    core = {mark.get_id() for mark in solver.unsat_core()}
    needed = [i for i, mark in enumerate(marks) if mark.get_id() in core]
    for dropped in needed[::-1]:
        rest = [i for i in needed if i != dropped]
        if solver.check(*(marks[i] for i in rest)) == z3.unsat:
            needed = rest

    if len(needed) > _MAX_ROWS_NAMED:
        return f"no such function fits {len(needed)} of the table's rows at once"
    rows = [[row_text(table.rows[i]) for i in needed if table.labels[i] == label] for label in (0, 1)]
    sides = [f"{label} on {' and '.join(named)}" for label, named in enumerate(rows) if named]
    return f"no such function gives {' but '.join(sides)}"
