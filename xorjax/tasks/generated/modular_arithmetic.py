"""Arithmetic modulo a number, without brackets (Delétang et al. 2023; Grazzi et al. 2025)."""

from random import Random
from typing import Annotated

from pydantic import Field


def modular_arithmetic(
    rng: Random, length: int = 15, modulus: Annotated[int, Field(ge=2, le=65_536)] = 5
) -> tuple[list[int | str], int]:
    """The value of an expression in which * comes before + and -: modulo 5, 1 - 2 * 4 -> 3.

    An even length is rounded up. Chance is about 1 / `modulus`, and more in short ones, where a product is often 0.
    """
    total, term = 0, rng.randrange(modulus)
    tokens: list[int | str] = [term]
    for operator in rng.choices("+-*", k=length // 2):
        number = rng.randrange(modulus)
        tokens += [operator, number]
        if operator == "*":
            term = term * number % modulus
        else:
            total, term = total + term, number if operator == "+" else -number
    return tokens, (total + term) % modulus
