"""The task of an induction head: to say what followed a token the last time (Gu and Dao 2023)."""

from random import Random
from typing import Annotated

from pydantic import Field

MARK = "?"


def induction(
    rng: Random, length: int = 32, symbols: Annotated[int, Field(ge=2, le=65_536)] = 16
) -> tuple[list[int | str], list[int | str | None]]:
    """A mark occurs among random symbols, and again at the end. The symbol after the first is asked: 4 ? 7 1 ? -> 7.

    Chance is 1 / `symbols`.
    """
    if length < 3:
        raise ValueError(f"two marks and a symbol need a length of at least 3, not {length}")
    tokens: list[int | str] = [*rng.choices(range(symbols), k=length - 1), MARK]
    place = rng.randrange(length - 2)
    tokens[place] = MARK
    return tokens, [*[None] * (length - 1), tokens[place + 1]]
