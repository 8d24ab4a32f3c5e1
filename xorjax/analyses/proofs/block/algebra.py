"""The block's own equations as polynomials, with softmax and LayerNorm's scale replaced by weaker facts."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import z3

from xorjax.analyses.proofs.block.solving import Formula, Unknowns, has_sign
from xorjax.models.block.config import NEUTRAL, BlockConfig
from xorjax.tasks.truth_table import Bits, TruthTable


@dataclass(frozen=True)
class Algebra:
    model: BlockConfig

    logic: ClassVar[str] = "QF_NRA"
    resource_limit: ClassVar[int] = 50_000
    claim = "the block's equations give one polynomial inequality a row"

    def suits(self, table: TruthTable) -> bool:
        """Whether the question is small enough to ask. Past this size z3 hardly ever answers, and may take long."""
        return self.model.num_params <= 3 and len(table.rows) <= 8 and table.num_inputs <= 3

    def fits(self, unknowns: Unknowns, row: Bits, label: int) -> Formula:
        model, features = self.model, range(self.model.d_k)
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
        return has_sign(z3.Sum([y[d] * entry("head_w", d) for d in features]) + entry("head_b", 0), label)


def _inverse_root(unknowns: Unknowns, d_k: int) -> Formula:
    root = math.isqrt(d_k)
    return unknowns.number(Fraction(1, root)) if root**2 == d_k else unknowns.near(d_k**-0.5, "scale")


def _softmax(unknowns: Unknowns, scores: Sequence[Formula], key: Hashable) -> list[Formula]:
    """Positive weights that sum to one, in the order of their scores. Equal keys must mean equal scores."""
    weights = [unknowns.real("softmax", key, i) for i in range(len(scores) - 1)]
    weights.append(unknowns.number(1) - sum(weights))
    unknowns.facts += [weight > 0 for weight in weights]
    for (s, a), (t, b) in itertools.permutations(zip(scores, weights, strict=True), 2):
        unknowns.facts.append((s < t) == (a < b))
    return weights
