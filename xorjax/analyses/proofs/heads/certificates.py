"""Certifies that no linear combination of some features has the right sign on every row.

A certificate gives some rows positive whole weights, so that each feature has the same weighted sum over the rows of
label 0 as over those of label 1. Then so has every combination of the features, which therefore cannot be positive on
the one side and negative on the other. If there is no certificate, some combination fits (Gordan's theorem).

A linear programme in floats only proposes the rows. The weights are then worked out and checked in integers, so a
rounding can lose a proof, but never make one.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog

from xorjax.tasks.truth_table import Bits

Certificate = dict[int, int]
"""The weight of each row that takes part, by its index."""
Features = NDArray[np.int64]
"""A row for each row of the table."""

_LEAST_SHARE = 1e-10


def monomials(rows: Sequence[Bits], degree: int) -> Features:
    """Gives every product of at most `degree` bits. Their combinations are the polynomials of that degree."""
    bits = np.array(rows, np.int64)
    inputs = range(bits.shape[1])
    subsets = (
        subset for size in range(min(degree, len(inputs)) + 1) for subset in itertools.combinations(inputs, size)
    )
    return np.stack([bits[:, list(subset)].prod(1) for subset in subsets], 1)


def counts_of_ones(rows: Sequence[Bits]) -> Features:
    """Marks how many ones each row has. The combinations of the marks are all functions of that number."""
    return np.eye(len(rows[0]) + 1, dtype=np.int64)[np.sum(rows, 1)]


def is_valid(certificate: Certificate, features: Features, labels: Sequence[int]) -> bool:
    """Checks a certificate, in Python's exact integers."""
    signed = {row: weight if labels[row] else -weight for row, weight in certificate.items()}
    balances = (sum(weight * feature[row] for row, weight in signed.items()) for feature in features.T.tolist())
    return min(certificate.values(), default=0) > 0 and not any(balances)


def disjoint_certificates(features: Features, labels: Sequence[int], count: int) -> list[Certificate] | None:
    """Finds so many certificates that share no row, or None. Each of them costs a model one wrong row."""
    signed = features * np.where(labels, 1, -1)[:, None]
    left, found = list(range(len(labels))), []
    for _ in range(count):
        rows = _proposed_rows(signed, left)
        certificate = dict(zip(rows, _balancing_weights(signed[rows]), strict=False))
        if not is_valid(certificate, features, labels):
            return None
        found.append(certificate)
        left = [row for row in left if row not in certificate]
    return found


def _proposed_rows(signed: Features, rows: list[int]) -> list[int]:
    """Looks for shares of these rows under which every feature cancels. At a vertex, no row can be spared."""
    if not rows:
        return []
    equations = np.vstack([signed[rows].T, np.ones(len(rows))])
    totals = np.append(np.zeros(signed.shape[1]), 1)
    # Early rows share their first bits, so favouring them tends to give a short certificate.
    solution = linprog(rows, A_eq=equations, b_eq=totals, method="highs-ds")
    return [] if solution.x is None else list(itertools.compress(rows, solution.x > _LEAST_SHARE))


def _balancing_weights(signed: Features) -> list[int]:
    """Finds whole multiples of these rows that add up to zero, by elimination without fractions (Bareiss 1968)."""
    width = signed.shape[1]
    # Beside each row stands which multiples of the given rows it is the sum of.
    rows = np.hstack([signed, np.eye(len(signed), dtype=np.int64)]).astype(object)
    divisor = 1
    while len(rows):
        first, rest = rows[0], rows[1:]
        if not first[:width].any():
            common = math.gcd(*first[width:]) * (1 if sum(first[width:]) > 0 else -1)
            return [weight // common for weight in first[width:]]
        column = np.flatnonzero(first)[0]
        rows = (rest * first[column] - np.outer(rest[:, column], first)) // divisor
        divisor = first[column]
    return []
