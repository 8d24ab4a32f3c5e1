"""A task's examples as tokens, and what is known of where they came from."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.scaling import Mark, Numbers
from xorjax.tasks.settings import MAX_LENGTH
from xorjax.tasks.tokeniser import Tokeniser

MAX_TOKENS = 50_000_000

Token = str | int
Input = tuple[Token, ...]
Output = Token | tuple[Token | None, ...]
"""An output is a label or a sequence. One that holds None has an entry for each input token, and None asks nothing."""
Example = tuple[Input, Output]
Splits = dict[str, list[Example]]
"""The splits are `train`, `validation`, `test`, and one such as `at_100` for each further test."""


class PerToken(tuple[Token | None, ...]):
    """An output with an entry for each input token. A decoder gives each at that token, and generates none."""


def length_of(example: Example) -> int:
    """Gives the length of an example that was not drawn at one: its output's, or for a label its input's."""
    return len(example[1] if isinstance(example[1], tuple) else example[0])


def hashed_place(tokens: Input | str, seed: int) -> float:
    return int.from_bytes(hashlib.blake2b(repr((seed, tokens)).encode(), digest_size=6).digest()) / 2**48


def check_token_count(count: int) -> None:
    if count > MAX_TOKENS:
        raise InputError(f"its examples are past the limit of {MAX_TOKENS:,} tokens")


def checked_example(item: Any) -> Example:
    if not (isinstance(item, (tuple, list)) and len(item) == 2):
        raise InputError(f"an example must be a pair (input, output), not {repr(item)[:80]}")
    tokens, output = as_tokens(item[0]), _plain(item[1])
    if not isinstance(output, (list, tuple)):
        return tokens, _token(output)
    outputs, types = tuple(output), set(map(type, output))
    if not types <= {int, str, NoneType}:
        outputs = tuple(None if token is None else _token(token) for token in output)
    is_per_token = isinstance(output, PerToken)
    if is_per_token and len(outputs) != len(tokens):
        raise InputError(f"PerToken needs an entry for each of the {len(tokens)} input tokens, and has {len(outputs)}")
    if NoneType in types and (len(outputs) != len(tokens) or types == {NoneType}):
        raise InputError(f"an output with None needs an entry for each input token, not all None: {repr(item)[:200]}")
    _check_length(outputs)
    return tokens, PerToken(outputs) if is_per_token else outputs


def as_rows(values: Iterable[Any]) -> list[Any]:
    """Gives the rows of a list, an array or a pandas object. A frame with one column of text is that column."""
    rows = [_as_numpy(row) for row in _as_numpy(values)]
    is_column = getattr(values, "shape", ())[1:] == (1,) and all(isinstance(row[0], str) for row in rows)
    return [row[0] for row in rows] if is_column else rows


def _as_numpy(value: Any) -> Any:
    """Converts any library's array to NumPy's, and one without axes to its number. Anything else stays as it is."""
    return np.asarray(value)[()] if hasattr(value, "__array__") else value


def as_tokens(value: Any) -> Input:
    """Reads a list of tokens, or text with spaces between them."""
    value = value.split() if isinstance(value, str) else _plain(value)
    if not isinstance(value, (list, tuple)):
        raise InputError(f"an input must be a list of tokens, not {repr(value)[:80]}")
    _check_length(value)
    return tuple(value if {int, str}.issuperset(map(type, value)) else map(_token, value))


def _check_length(tokens: Sequence[Any]) -> None:
    if len(tokens) > MAX_LENGTH:
        raise InputError(f"a sequence of {len(tokens):,} tokens is past the limit of {MAX_LENGTH:,}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _token(value: Any) -> Token:
    if type(value) in (int, str):
        return value
    if isinstance(value := _plain(value), int | str):
        return value if isinstance(value, str) else int(value)
    raise InputError(f"a token must be text or a whole number, not {repr(value)[:80]}")


class Shown(NamedTuple):
    """A test example as the user wrote it."""

    line: int
    input: str
    output: str


class Truths(NamedTuple):
    """What a split of the user's own data asks for, apart from how that is cut into tokens."""

    digest: str
    characters: int
    """In all the outputs, if they are text."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of examples that come from the user's own files."""

    tokeniser: Tokeniser | None = None
    shown: Sequence[Shown] = ()
    truths: Mapping[str, Truths] = dataclasses.field(default_factory=dict)
    """By split."""
    notes: Sequence[str] = ()
    """What the user must be warned of."""
    input_column: str | int | None = None
    read_as: str = ""
    """A sentence for the screen, on which columns of a file became the inputs and the output."""
    number_columns: tuple[str | int, ...] = ()
    """A regression's numeric inputs in the training file, by name or by number."""
    decimal: Mark | None = None
    """The decimal mark that they or its outputs had."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A task's examples, before a kind of model lays them out."""

    splits: Splits
    is_table: bool = False
    known: frozenset[Token] | None = None
    """The input tokens that get an id of their own, if not all do."""
    known_outputs: frozenset[Token] | None = None
    """The same for the output tokens."""
    window: int | None = None
    """For running text: the one training example is all of it, and a batch holds windows of this length."""
    origin: Origin = Origin()
    drawn_at: Sequence[int] = ()
    """The task's `length` for each training example, if they were drawn at one."""
    set_sizes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    """For each split that is made of `train_sets`, how many examples each set has. They follow one another."""
    numbers: Numbers | None = None
    """A regression's. Its examples all have the label `VALUE`, which marks where the number is asked for."""
