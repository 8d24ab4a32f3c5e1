"""A task's examples as tokens, and what is known of where they came from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xorjax.tasks.examples import Splits, Token
from xorjax.tasks.files.numbers import Mark
from xorjax.tasks.scaling import Numbers
from xorjax.tasks.tokeniser import Tokeniser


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
    numbers: Numbers | None = None
    """A regression's. Its examples all have the label `VALUE`, which marks where the number is asked for."""
