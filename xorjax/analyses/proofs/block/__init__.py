"""Proves that no real parameters make a block classify every row of a table strictly.

Each argument describes a class of functions that holds all that the block can compute, and z3 looks in
that class for one that fits the table. `unsat` is a proof; `sat` and `unknown` say nothing.
"""

from xorjax.analyses.proofs.block.algebra import Algebra
from xorjax.analyses.proofs.block.solving import refute
from xorjax.analyses.proofs.block.structure import structural_arguments
from xorjax.models.block.config import BlockConfig
from xorjax.stats.verdicts import Proof
from xorjax.tasks.truth_table import TruthTable


def prove_by_structure(model: BlockConfig, table: TruthTable) -> Proof | None:
    """Tries the linear arguments, simplest first. Many cells share each one, so they cost almost nothing."""
    proofs = (refute(argument, table) for argument in structural_arguments(model))
    return next(filter(None, proofs), None)


def prove(model: BlockConfig, table: TruthTable) -> Proof | None:
    """Tries the structural arguments, and then, for a small cell, the block's own equations."""
    algebra = Algebra(model)
    return prove_by_structure(model, table) or (refute(algebra, table) if algebra.suits(table) else None)
