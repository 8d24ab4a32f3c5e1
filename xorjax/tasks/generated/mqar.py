"""Multi-query associative recall, as Zoology lays it out (Arora et al. 2023)."""

import functools
from random import Random
from typing import Annotated, Literal

from pydantic import Field

# The chance that a key is asked in the nth place falls as this power of n.
_POWER = 0.99


def mqar(
    rng: Random,
    length: int = 64,
    pairs: Annotated[int, Field(ge=1)] = 4,
    symbols: Annotated[int, Field(ge=4, le=65_536)] = 8192,
    filler: Literal["zeros", "random"] = "zeros",
) -> tuple[list[int], list[int | None]]:
    """Pairs of a key and a value, and then each key again among filler: 3 9 1 8 1 0 3 0 -> - - - - 8 - 9 -.

    Keys come from the lower half of the symbols, and values from the upper half. Chance is 2 / `symbols`, or
    1 / `pairs` for a model that knows which values the example has.
    """
    if length < 4 * pairs:
        raise ValueError(f"{pairs} pairs and their queries need a length of at least {4 * pairs}, not {length}")
    if symbols < 2 * pairs + 2:
        raise ValueError(f"{pairs} pairs need at least {2 * pairs + 2} symbols, not {symbols}")
    keys, values = rng.sample(range(1, symbols // 2), pairs), rng.sample(range(symbols // 2, symbols), pairs)
    tokens = [token for pair in zip(keys, values, strict=True) for token in pair]
    room = length - len(tokens)
    tokens += [0] * room if filler == "zeros" else _random_filler(rng, room, symbols, set(keys))

    # Sorting by these numbers draws the places by their chances, without repeats (Efraimidis and Spirakis 2006).
    draws = [rng.random() ** exponent for exponent in _inverse_chances(room // 2)]
    gaps = sorted(range(len(draws)), key=draws.__getitem__, reverse=True)
    targets: list[int | None] = [None] * length
    for key, value, gap in zip(keys, values, gaps, strict=False):
        tokens[2 * (pairs + gap)], targets[2 * (pairs + gap)] = key, value
    return tokens, targets


def _random_filler(rng: Random, count: int, symbols: int, keys: set[int]) -> list[int]:
    """Draws any symbols but the example's keys, so that the input alone says where a value is asked."""
    filler: list[int] = []
    while len(filler) < count:
        filler += [token for token in rng.choices(_all(symbols), k=count - len(filler)) if token not in keys]
    return filler


@functools.cache
def _all(symbols: int) -> tuple[int, ...]:
    """Lists the symbols once, so that millions of tokens share these objects."""
    return tuple(range(symbols))


@functools.cache
def _inverse_chances(places: int) -> list[float]:
    return [n**_POWER for n in range(1, places + 1)]
