"""SCAN (Lake and Baroni 2018), from its grammar."""

import itertools
from collections.abc import Iterator

Command = tuple[list[str], list[str]]


def scan() -> Iterator[Command]:
    """All 20,910 commands: jump left after walk twice -> I_WALK I_WALK I_TURN_LEFT I_JUMP."""
    repeats: tuple[tuple[list[str], int], ...] = (([], 1), (["twice"], 2), (["thrice"], 3))
    clauses = [(words + adverb, actions * times) for words, actions in _phrases() for adverb, times in repeats]
    yield from clauses
    for (left, left_actions), (right, right_actions) in itertools.product(clauses, repeat=2):
        yield [*left, "and", *right], left_actions + right_actions
        yield [*left, "after", *right], right_actions + left_actions


def _phrases() -> Iterator[Command]:
    for verb in ("walk", "look", "run", "jump", "turn"):
        act = [] if verb == "turn" else [f"I_{verb.upper()}"]
        if act:
            yield [verb], act
        for side in ("left", "right"):
            turn = [f"I_TURN_{side.upper()}"]
            yield [verb, side], turn + act
            yield [verb, "opposite", side], turn * 2 + act
            yield [verb, "around", side], (turn + act) * 4
