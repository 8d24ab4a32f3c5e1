"""Selective copying, which asks a model to choose what it keeps by content and not by place (Gu and Dao 2023)."""

from random import Random
from typing import Annotated

from pydantic import Field

BLANK, MARK = ".", "?"


def selective_copy(
    rng: Random,
    length: int = 32,
    count: Annotated[int, Field(ge=1)] = 4,
    symbols: Annotated[int, Field(ge=2, le=65_536)] = 8,
) -> tuple[list[int | str], list[int | None]]:
    """`count` symbols lie among blanks, and as many marks then ask for them in order: . 5 . 2 ? ? -> - - - - 5 2.

    Chance is 1 / `symbols`.
    """
    if length < 2 * count:
        raise ValueError(f"{count} symbols and their marks need a length of at least {2 * count}, not {length}")
    word = rng.choices(range(symbols), k=count)
    tokens: list[int | str] = [BLANK] * (length - count)
    for place, symbol in zip(sorted(rng.sample(range(len(tokens)), count)), word, strict=True):
        tokens[place] = symbol
    return [*tokens, *[MARK] * count], [*[None] * len(tokens), *word]
