"""Recall in which a key and its value may each take several tokens, after MAD's (Poli et al. 2024)."""

from random import Random
from typing import Annotated

from pydantic import Field

MARK = "?"


def fuzzy_recall(
    rng: Random,
    length: int = 6,
    symbols: Annotated[int, Field(ge=2, le=65_536)] = 8,
    queries: Annotated[int, Field(ge=1)] = 4,
    span: Annotated[int, Field(ge=1, le=16)] = 3,
) -> tuple[list[str], list[str | None]]:
    """After `length` pairs, some keys come again, each with a mark for every token of its value.

    k1 k0 v2 k0 v1 v3 k0 ? ? -> - - - - - - - v1 v3. Keys and values have 1 to `span` tokens. Chance is 1 / `symbols`.
    """
    if length > (most := sum(symbols**size for size in range(1, span + 1))):
        raise ValueError(f"{symbols} symbols and a span of {span} make only {most} keys, too few for {length} pairs")

    def phrase(letter: str) -> tuple[str, ...]:
        return tuple(f"{letter}{symbol}" for symbol in rng.choices(range(symbols), k=rng.randint(1, span)))

    values: dict[tuple[str, ...], tuple[str, ...]] = {}
    while len(values) < length:
        values.setdefault(phrase("k"), phrase("v"))
    tokens = [token for key, value in values.items() for token in (*key, *value)]
    targets: list[str | None] = [None] * len(tokens)
    for key in rng.sample(list(values), min(queries, length)):
        tokens += [*key, *[MARK] * len(values[key])]
        targets += [*[None] * len(key), *values[key]]
    return tokens, targets
