"""The classic small tasks: on bits, brackets, copies and sums, with ListOps and SCAN."""

import itertools
from collections.abc import Callable, Iterator
from random import Random
from statistics import median

_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_BRACKETS = tuple(_CLOSERS.items())
_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MAX": max,
    "[MIN": min,
    "[MED": lambda values: int(median(values)),
    "[SM": lambda values: sum(values) % 10,
}
_SHORTEST_EXPRESSION = 4


def _below(rng: Random, limit: int) -> int:
    """Draws what `rng.randrange(limit)` would, in less time. It leaves a limit below 1 for Python to refuse."""
    while limit > 0:
        if (number := rng.getrandbits(limit.bit_length())) < limit:
            return number
    return rng.randrange(limit)


def _bits(rng: Random, length: int) -> list[int]:
    return list(map(rng.getrandbits, [1] * length))


def parity(rng: Random, length: int = 12) -> tuple[list[int], int]:
    """Whether the number of ones is odd: 1 0 1 1 -> 1."""
    bits = _bits(rng, length)
    return bits, sum(bits) % 2


def first(rng: Random, length: int = 12) -> tuple[list[int], int]:
    """The first bit: 1 0 0 -> 1."""
    bits = _bits(rng, length)
    return bits, bits[0]


def majority(rng: Random, length: int = 13) -> tuple[list[int], int]:
    """Whether more than half of the bits are ones: 1 0 1 -> 1, and 1 0 -> 0."""
    bits = _bits(rng, length)
    return bits, int(2 * sum(bits) > length)


def dyck(rng: Random, length: int = 16, brackets: int = 2) -> tuple[list[str], int]:
    """Whether the brackets are balanced: ( [ ] ) -> 1, and ( [ ) ] -> 0. An odd length is rounded up.

    A negative is a balanced string with two symbols swapped, so counting the symbols tells nothing.
    """
    if not 1 <= brackets <= len(_BRACKETS):
        raise ValueError(f"brackets must be from 1 to {len(_BRACKETS)}")
    length += length % 2
    word: list[str] = []
    closers: list[str] = []
    for room in range(length, 0, -1):
        if closers and (len(closers) == room or rng.random() < 0.5):
            word.append(closers.pop())
        else:
            opener, closer = _BRACKETS[_below(rng, brackets)]
            word.append(opener)
            closers.append(closer)
    if rng.random() < 0.5:
        return word, 1
    while True:
        i, j = rng.sample(range(length), 2)
        swapped = word.copy()
        swapped[i], swapped[j] = word[j], word[i]
        if not _is_balanced(swapped):
            return swapped, 0


def _is_balanced(word: list[str]) -> bool:
    closers: list[str] = []
    for symbol in word:
        if symbol in _CLOSERS:
            closers.append(_CLOSERS[symbol])
        elif not closers or closers.pop() != symbol:
            return False
    return not closers


def copy(rng: Random, length: int = 8, symbols: int = 10) -> tuple[list[int], list[int]]:
    """3 1 2 -> 3 1 2."""
    word = [_below(rng, symbols) for _ in range(length)]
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
    values = {f"k{key}": f"v{_below(rng, symbols)}" for key in rng.sample(range(symbols), length)}
    asked = rng.sample(list(values), min(queries, length))
    pairs = list(itertools.chain(*values.items()))
    return pairs + asked, [None] * len(pairs) + list(map(values.get, asked))


def modular_addition(modulus: int = 31) -> Iterator[tuple[list[int], int]]:
    """Every pair of residues: with modulus 7, 5 4 -> 2."""
    return (([a, b], (a + b) % modulus) for a in range(modulus) for b in range(modulus))


def addition(rng: Random, length: int = 3, least_first: bool = True) -> tuple[list[str], list[str]]:
    """Two numbers of `length` digits. 19 + 83 is 9 1 + 3 8 -> 2 0 1, or 1 9 + 8 3 -> 1 0 2 without `least_first`."""
    a, b = _below(rng, 10**length), _below(rng, 10**length)

    def digits(number: int, count: int) -> list[str]:
        return list(str(number).zfill(count)[:: -1 if least_first else 1])

    return [*digits(a, length), "+", *digits(b, length)], digits(a + b, length + 1)


def listops(rng: Random, length: int = 16, depth: int = 3) -> tuple[list[str], int]:
    """ListOps (Nangia and Bowman 2018): exactly `length` tokens, at most `depth` deep: [MAX 2 [MIN 7 4 ] 0 ] -> 4."""
    if length < _SHORTEST_EXPRESSION or depth < 1:
        raise ValueError(f"an expression needs a length of at least {_SHORTEST_EXPRESSION} and a depth of at least 1")
    operator = rng.choice(list(_OPERATORS))
    tokens = [operator]
    values: list[int] = []
    while (room := length - len(tokens) - 1) > 0:
        # The first argument leaves room for a second.
        longest = room - (not values)
        if depth > 1 and longest >= _SHORTEST_EXPRESSION and rng.random() < 0.4:
            argument, value = listops(rng, rng.randint(_SHORTEST_EXPRESSION, longest), depth - 1)
            tokens += argument
        else:
            value = _below(rng, 10)
            tokens.append(f"{value}")
        values.append(value)
    return [*tokens, "]"], _OPERATORS[operator](values)


def scan() -> Iterator[tuple[list[str], list[str]]]:
    """SCAN (Lake and Baroni 2018), 20,910 commands: jump left after walk twice -> I_WALK I_WALK I_TURN_LEFT I_JUMP."""
    repeats: tuple[tuple[list[str], int], ...] = (([], 1), (["twice"], 2), (["thrice"], 3))
    clauses = [(words + adverb, actions * times) for words, actions in _scan_phrases() for adverb, times in repeats]
    yield from clauses
    for (left, left_actions), (right, right_actions) in itertools.product(clauses, repeat=2):
        yield [*left, "and", *right], left_actions + right_actions
        yield [*left, "after", *right], right_actions + left_actions


def _scan_phrases() -> Iterator[tuple[list[str], list[str]]]:
    for verb in ("walk", "look", "run", "jump", "turn"):
        act = [] if verb == "turn" else [f"I_{verb.upper()}"]
        if act:
            yield [verb], act
        for side in ("left", "right"):
            turn = [f"I_TURN_{side.upper()}"]
            yield [verb, side], turn + act
            yield [verb, "opposite", side], turn * 2 + act
            yield [verb, "around", side], (turn + act) * 4


FUNCTIONS = (parity, first, majority, dyck, copy, reverse, sort, recall, modular_addition, addition, listops, scan)
