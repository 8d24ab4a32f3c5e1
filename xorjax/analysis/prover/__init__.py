"""Proves that no real parameters make a block classify every row of a table strictly.

Each argument describes a class of functions that holds all that the block can compute, and z3 looks in
that class for one that fits the table. `unsat` is a proof; `sat` and `unknown` say nothing.
"""

from xorjax.analysis.prover.algebra import Algebra
from xorjax.analysis.prover.solving import Proof, refute
from xorjax.analysis.prover.structure import structural_arguments
from xorjax.models.block_config import BlockConfig
from xorjax.tasks.truth_table import TruthTable

__all__ = ["Proof", "prove", "prove_by_structure"]


def prove_by_structure(model: BlockConfig, table: TruthTable) -> Proof | None:
    """Linear arguments, simplest first. Many cells share each one, so they cost almost nothing."""
    proofs = (refute(argument, table) for argument in structural_arguments(model))
    return next(filter(None, proofs), None)


def prove(model: BlockConfig, table: TruthTable) -> Proof | None:
    """The structural arguments, and then, for a small cell, the block's own equations."""
    algebra = Algebra(model)
    return prove_by_structure(model, table) or (refute(algebra, table) if algebra.suits(table) else None)
