"""Recall with tokens between the pairs that a model should ignore, after MAD's (Poli et al. 2024)."""

from random import Random
from typing import Annotated

from pydantic import Field

from xorjax.tasks.generated.basic import recall


def noisy_recall(
    rng: Random,
    length: int = 6,
    symbols: Annotated[int, Field(ge=2, le=65_536)] = 16,
    queries: Annotated[int, Field(ge=1)] = 4,
    noise: Annotated[int, Field(ge=0, le=4096)] = 4,
) -> tuple[list[str], list[str | None]]:
    """`recall` with a run of noise after each of its `length` pairs: k3 v1 n2 n2 k0 v7 k3 -> - - - - - - v1.

    The runs are of random lengths that average `noise`, from `symbols` tokens of their own. Chance is 1 / `symbols`.
    """
    clean, answers = recall(rng, length, symbols, queries)
    pairs = [clean[start : start + 2] for start in range(0, 2 * length, 2)]
    for pair in rng.choices(pairs, k=noise * length):
        pair.append(f"n{rng.randrange(symbols)}")
    tokens = [token for pair in pairs for token in pair]
    return tokens + clean[2 * length :], [*[None] * len(tokens), *answers[2 * length :]]
