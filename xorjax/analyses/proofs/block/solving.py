"""Asks z3 whether an argument's class of functions can fit a table, and words the answer."""

import functools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, ClassVar, Protocol

import z3

from xorjax.core.interrupts import interruptibly
from xorjax.stats.verdicts import Proof
from xorjax.tasks.truth_table import Bits, TruthTable, row_text

Formula = Any
_MAX_ROWS_NAMED = 8
_TOLERANCE = Fraction(1, 10**6)


class Unknowns:
    """The variables of one question, and the facts about them. Equal keys give the same variable."""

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
        """An irrational number, as an unknown between rationals that are far outside float64's error."""
        unknown, middle = self.real(*key), round(Fraction(value), 7)
        self.facts += [unknown > self.number(middle - _TOLERANCE), unknown < self.number(middle + _TOLERANCE)]
        return unknown


class Argument(Hashable, Protocol):
    logic: ClassVar[str]
    resource_limit: ClassVar[int]
    """In z3's own count of steps, not in seconds, so that a slow machine reaches the same verdict."""

    @property
    def claim(self) -> str: ...

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        """A formula that holds whenever the block gives this row its label strictly."""


def has_sign(value: Formula, label: int) -> Formula:
    return value > 0 if label else value < 0


@functools.lru_cache(maxsize=4096)
def refute(argument: Argument, table: TruthTable) -> Proof | None:
    """Proves that no function of the argument's class fits the table, if z3 can. Ctrl-C raises, and gives no answer."""
    unknowns = Unknowns()
    try:
        return interruptibly(functools.partial(_refute, argument, table, unknowns))
    except KeyboardInterrupt:
        unknowns.context.interrupt()
        raise


def _refute(argument: Argument, table: TruthTable, unknowns: Unknowns) -> Proof | None:
    demands = [argument.fits(unknowns, row, label) for row, label in zip(table.rows, table.labels, strict=True)]
    solver = z3.SolverFor(argument.logic, ctx=unknowns.context)
    solver.set("rlimit", argument.resource_limit)
    # z3 would take Ctrl-C for itself and answer `unknown`, which reads as "no proof".
    solver.set("ctrl_c", False)
    solver.add(*unknowns.facts)
    if argument.logic == "QF_NRA":
        # Tracking rows would switch z3 to a weaker solver for polynomials.
        solver.add(*demands)
        return Proof(argument.claim, "z3 shows that they have no solution") if solver.check() == z3.unsat else None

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
    return Proof(argument.claim, _conflict(table, needed))


def _conflict(table: TruthTable, indices: Sequence[int]) -> str:
    if len(indices) > _MAX_ROWS_NAMED:
        return f"no such function fits {len(indices)} of the table's rows at once"
    rows = [[row_text(table.rows[i]) for i in indices if table.labels[i] == label] for label in (0, 1)]
    parts = [f"{label} on {' and '.join(named)}" for label, named in enumerate(rows) if named]
    return f"no such function gives {' but '.join(parts)}"
