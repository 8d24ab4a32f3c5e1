"""Formal languages: strings in, a label out."""

from random import Random


def _bits(rng: Random, length: int) -> list[int]:
    return [rng.getrandbits(1) for _ in range(length)]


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


_BRACKETS = ("()", "[]", "{}", "<>")


def dyck(rng: Random, length: int = 16, brackets: int = 2) -> tuple[list[str], int]:
    """Whether the brackets are balanced: ( [ ] ) -> 1, and ( [ ) ] -> 0. An odd length is rounded up.

    A negative is a balanced string with two symbols swapped, so counting the symbols tells nothing.
    """
    if not 1 <= brackets <= len(_BRACKETS):
        raise ValueError(f"brackets must be from 1 to {len(_BRACKETS)}")
    length += length % 2
    word: list[str] = []
    closers: list[str] = []
    while len(word) < length:
        if closers and (len(word) + len(closers) == length or rng.random() < 0.5):
            word.append(closers.pop())
        else:
            pair = rng.choice(_BRACKETS[:brackets])
            word.append(pair[0])
            closers.append(pair[1])
    if rng.random() < 0.5:
        return word, 1
    while True:
        i, j = rng.sample(range(length), 2)
        swapped = word.copy()
        swapped[i], swapped[j] = word[j], word[i]
        if not _is_balanced(swapped):
            return swapped, 0


def _is_balanced(word: list[str]) -> bool:
    stack: list[str] = []
    for symbol in word:
        if stack and stack[-1] + symbol in _BRACKETS:
            stack.pop()
        else:
            stack.append(symbol)
    return not stack
