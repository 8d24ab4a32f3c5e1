"""The flip-flop language, which asks a model to hold one bit through a long distraction (Liu et al. 2023)."""

from random import Random
from typing import Annotated

from pydantic import Field

WRITE, READ, IGNORE = "w", "r", "i"


def flip_flop(
    rng: Random, length: int = 64, ignore: Annotated[float, Field(ge=0, le=1)] = 0.8
) -> tuple[list[int | str], list[int | None]]:
    """Pairs of an instruction and a bit. A read is followed by the bit last written: w 1 i 0 r 1 -> - - - - 1 -.

    The first instruction writes, and the last reads. Of the others, the share `ignore` do nothing, and the rest write
    or read equally often. An odd length is rounded up. Chance is 1/2.
    """
    if length < 3:
        raise ValueError(f"a write and a read need a length of at least 3, not {length}")
    chances = [(1 - ignore) / 2, (1 - ignore) / 2, ignore]
    between = rng.choices([WRITE, READ, IGNORE], chances, k=(length + 1) // 2 - 2)
    tokens: list[int | str] = []
    targets: list[int | None] = []
    memory = 0
    for instruction in [WRITE, *between, READ]:
        bit = memory if instruction == READ else rng.getrandbits(1)
        memory = bit if instruction == WRITE else memory
        tokens += [instruction, bit]
        targets += [bit if instruction == READ else None, None]
    return tokens, targets
