"""The word problem of a finite group, which asks a model to track a state (Merrill et al. 2024)."""

import functools
import itertools
import re
from random import Random

from xorjax.tasks.examples import PerToken

_MOST_ELEMENTS, _MOST_PERMUTED = 720, 6

Table = list[list[int]]


def word_problem(rng: Random, length: int = 16, group: str = "S3") -> tuple[list[int], PerToken]:
    """Elements of a group, and at each position the product so far: in Z3, 1 1 2 -> 1 2 1.

    Chance is one over the number of elements.
    """
    table = _products(group)
    word = rng.choices(range(len(table)), k=length)
    products = itertools.accumulate(word, lambda product, element: table[product][element])
    return word, PerToken(products)


@functools.cache
def _products(group: str) -> Table:
    """Gives a group's multiplication table. Element 0 is the identity."""
    match = re.fullmatch(r"([ZSA])([0-9]{1,4})", group)
    family, n = (match[1], int(match[2])) if match else ("", 0)
    if family == "Z" and 2 <= n <= _MOST_ELEMENTS:
        return [[(a + b) % n for b in range(n)] for a in range(n)]
    if (family == "S" and 2 <= n <= _MOST_PERMUTED) or (family == "A" and 3 <= n <= _MOST_PERMUTED):
        return _products_of_permutations(n, only_even=family == "A")
    raise ValueError(
        f"group = {group!r}: should be cyclic, from Z2 to Z{_MOST_ELEMENTS}; symmetric, from S2 to S{_MOST_PERMUTED}; "
        f"or alternating, from A3 to A{_MOST_PERMUTED}"
    )


def _products_of_permutations(n: int, only_even: bool) -> Table:
    """Numbers the permutations in lexicographic order. The product of a and b takes i to a[b[i]]."""
    elements = [each for each in itertools.permutations(range(n)) if not only_even or _is_even(each)]
    numbers = {element: number for number, element in enumerate(elements)}
    return [[numbers[tuple(a[i] for i in b)] for b in elements] for a in elements]


def _is_even(permutation: tuple[int, ...]) -> bool:
    return sum(earlier > later for earlier, later in itertools.combinations(permutation, 2)) % 2 == 0
