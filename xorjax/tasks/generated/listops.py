"""ListOps (Nangia and Bowman 2018): nested operations on digits."""

from collections.abc import Callable
from random import Random
from statistics import median

_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MAX": max,
    "[MIN": min,
    "[MED": lambda values: int(median(values)),
    "[SM": lambda values: sum(values) % 10,
}
_SHORTEST = 4


def listops(rng: Random, length: int = 16, depth: int = 3) -> tuple[list[str], int]:
    """An expression of exactly `length` tokens, nested at most `depth` deep: [MAX 2 [MIN 7 4 ] 0 ] -> 4."""
    if length < _SHORTEST or depth < 1:
        raise ValueError(f"an expression needs a length of at least {_SHORTEST} and a depth of at least 1")
    operator = rng.choice(list(_OPERATORS))
    tokens = [operator]
    values: list[int] = []
    while (room := length - len(tokens) - 1) > 0:
        # The first argument leaves room for a second.
        longest = room - (not values)
        if depth > 1 and longest >= _SHORTEST and rng.random() < 0.4:
            argument, value = listops(rng, rng.randint(_SHORTEST, longest), depth - 1)
        else:
            value = rng.randrange(10)
            argument = [str(value)]
        tokens += argument
        values.append(value)
    return [*tokens, "]"], _OPERATORS[operator](values)
