"""Proves that an attention-only Transformer cannot fit a truth table.

Call p the logit of label 1 minus that of label 0. The label is read at an extra token, whose query is the same in every
row, and each key and value depends on one bit. So a head adds N / D to p, where N and D are linear in the bits, and D,
the softmax's sum, is positive. Times the D of all H heads, p keeps its sign and becomes a polynomial of degree H.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xorjax.analyses.proofs.heads.certificates import Certificate, counts_of_ones, disjoint_certificates, monomials
from xorjax.analyses.proofs.heads.scope import allowed_mistakes, is_covered, layers_of, table_of
from xorjax.core.formatting import counted
from xorjax.stats.verdicts import Proof
from xorjax.study.sequences import SequenceSpec
from xorjax.tasks.truth_table import TruthTable, row_text

_MAX_ROWS_NAMED = 32


class Argument(NamedTuple):
    """A class of functions, of which one has the sign of the cell's logit on every row."""

    claim: str
    degree: int | None
    """The class is the polynomials of this degree, or with None the functions of the number of ones."""


def prove(cell: SequenceSpec) -> Proof | None:
    """Gives a proof that no weights make this cell meet its threshold, if one of the arguments has one."""
    if not is_covered(cell):
        return None
    table, mistakes = table_of(cell), allowed_mistakes(cell)
    return next(filter(None, (refute(argument, table, mistakes) for argument in arguments(cell))), None)


def arguments(cell: SequenceSpec) -> Iterator[Argument]:
    """Yields what is true of a covered cell, the simplest first."""
    config = cell.model
    if not layers_of(cell):
        yield Argument("without a layer, the logit is a constant p", 0)
        return
    # A window tells near from far, and so is a kind of position.
    if config.positions == "none" and not config.window:
        yield Argument("without positions, the logit is a function p of the number of ones", None)
    if not config.softmax:
        yield Argument("without softmax, each bit adds a term of its own, so the logit is a linear function p", 1)
        return
    yield Argument(
        "a head adds a ratio of two linear functions of the bits, with a positive denominator, so with "
        f"{counted(config.heads, 'head')} the logit has the sign of a polynomial p of degree {config.heads}",
        config.heads,
    )


@functools.lru_cache(maxsize=4096)
def refute(argument: Argument, table: TruthTable, mistakes: int) -> Proof | None:
    """Proves that every function of the argument's class is wrong on more rows than `mistakes`."""
    features = counts_of_ones(table.rows) if argument.degree is None else monomials(table.rows, argument.degree)
    certificates = disjoint_certificates(features, table.labels, mistakes + 1)
    return Proof(argument.claim, _conflict(table, certificates)) if certificates else None


def _conflict(table: TruthTable, certificates: Sequence[Certificate]) -> str:
    first, *others = certificates
    if len(first) <= _MAX_ROWS_NAMED:
        zeros, ones = (_weighted_sum(table, first, label) for label in (0, 1))
        conflict = f"every such p has {zeros} = {ones}, but the table wants 0 on the left and 1 on the right"
    else:
        zeros, ones = (counted(sum(table.labels[row] == label for row in first), "row") for label in (0, 1))
        conflict = f"every such p has the same weighted sum over {zeros} of label 0 as over {ones} of label 1"
    if others:
        conflict += (
            f". {len(certificates)} such equations share no row, and each costs a mistake, "
            f"where the threshold allows {len(others)}"
        )
    return conflict


def _weighted_sum(table: TruthTable, certificate: Certificate, label: int) -> str:
    terms = [(weight, row_text(table.rows[row])) for row, weight in certificate.items() if table.labels[row] == label]
    return " + ".join(f"{weight} p({row})" if weight > 1 else f"p({row})" for weight, row in terms)
