"""Tasks that move symbols about or do arithmetic."""

from collections.abc import Iterator
from random import Random


def copy(rng: Random, length: int = 8, symbols: int = 10) -> tuple[list[int], list[int]]:
    """3 1 2 -> 3 1 2."""
    word = [rng.randrange(symbols) for _ in range(length)]
    return word, word


def reverse(rng: Random, length: int = 8, symbols: int = 10) -> tuple[list[int], list[int]]:
    """3 1 2 -> 2 1 3."""
    word, _ = copy(rng, length, symbols)
    return word, word[::-1]


def sort(rng: Random, length: int = 8, symbols: int = 10) -> tuple[list[int], list[int]]:
    """3 1 2 -> 1 2 3."""
    word, _ = copy(rng, length, symbols)
    return word, sorted(word)


def recall(rng: Random, length: int = 6, symbols: int = 16, queries: int = 4) -> tuple[list[str], list[str | None]]:
    """Multi-query associative recall. After `length` pairs of a key and a value, each query wants its value.

    k3 v1 k0 v7 k0 k3 -> - - - - v7 v1, where nothing is asked at the dashes.
    """
    if length > symbols or queries < 1:
        raise ValueError(f"{length} pairs need at least as many symbols, not {symbols}, and at least one query")
    values = {f"k{key}": f"v{rng.randrange(symbols)}" for key in rng.sample(range(symbols), length)}
    asked = rng.sample(list(values), min(queries, length))
    pairs = [token for pair in values.items() for token in pair]
    return pairs + asked, [*(None for _ in pairs), *(values[key] for key in asked)]


def modular_addition(modulus: int = 31) -> Iterator[tuple[list[int], int]]:
    """Every pair of residues: with modulus 7, 5 4 -> 2."""
    return (([a, b], (a + b) % modulus) for a in range(modulus) for b in range(modulus))


def addition(rng: Random, length: int = 3, least_first: bool = True) -> tuple[list[str], list[str]]:
    """Two numbers of `length` digits. 19 + 83 is 9 1 + 3 8 -> 2 0 1, or 1 9 + 8 3 -> 1 0 2 without `least_first`."""
    a, b = rng.randrange(10**length), rng.randrange(10**length)

    def digits(number: int, count: int) -> list[str]:
        return list(f"{number:0{count}}"[:: -1 if least_first else 1])

    return [*digits(a, length), "+", *digits(b, length)], digits(a + b, length + 1)
