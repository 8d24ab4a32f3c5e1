"""A task's examples as tokens, in splits that share no input, and what is known of where they came from."""

import dataclasses
import hashlib
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.scaling import Mark, Numbers
from xorjax.tasks.settings import MAX_LENGTH, MAX_LISTED, SequenceTask
from xorjax.tasks.tokeniser import Tokeniser

MAX_TOKENS = 50_000_000
# A sampler that gives this many known inputs in a row has next to nothing new left.
_PATIENCE = 2000
_FORECASTS_AT = {400 * 2**doublings for doublings in range(12)}

Token = str | int
Input = tuple[Token, ...]
Output = Token | tuple[Token | None, ...]
"""An output is a label or a sequence. One that holds None has an entry for each input token, and None asks nothing."""
Example = tuple[Input, Output]
Splits = dict[str, list[Example]]
"""The splits are `train`, `validation`, `test`, and `at_N` for each test length N."""


def sampled_splits(
    sample: Callable[..., Any], lengths: range, task: SequenceTask, train: int
) -> tuple[Splits, list[int]]:
    """Samples until each split is full, and gives the splits and the length that each training example was drawn at.

    `sample` takes `rng` and `length`. An input's split follows from its hash, so none can be in two.
    """
    wanted = {"train": train, "validation": task.test_size, "test": task.test_size}
    # The further test sets are drawn last, so one example of each shows now whether they are too long.
    probes = [checked_example(sample(rng=random.Random(0), length=length))[0] for length in task.test_lengths]
    further_tokens = task.test_size * sum(map(len, probes))
    seen, drawn_at = _Seen(), []

    def fill(wanted: Mapping[str, int], lengths: Sequence[int], split_of: Callable[[Input], str]) -> Splits:
        rng = random.Random(f"{task.data_seed} {list(wanted)}")
        splits: Splits = {name: [] for name in wanted}
        stale, repeats, missing = 0, 0, sum(wanted.values())
        while missing and stale < _PATIENCE:
            length = rng.choice(lengths)
            example = checked_example(sample(rng=rng, length=length))
            name = split_of(example[0])
            has_room = len(splits[name]) < wanted[name]
            if not (has_room and seen.add(example)):
                stale, repeats = stale + 1, repeats + has_room
                continue
            stale, missing = 0, missing - 1
            splits[name].append(example)
            if name == "train":
                drawn_at.append(length)
            # With next to no repeats, the sampler is sure to fill its splits, so their size can be foreseen.
            count = len(seen.outputs)
            if "train" in wanted and count in _FORECASTS_AT and 100 * repeats <= count:
                _check_forecast(list(map(len, seen.outputs)), sum(wanted.values()), further_tokens)
        return splits

    splits = fill(wanted, lengths, lambda tokens: _split_at(hashed_place(tokens, task.data_seed), task.held_out))
    for length in task.test_lengths:
        seen.outputs = dict(splits["train"] + splits["validation"])
        splits |= fill({f"at_{length}": task.test_size}, [length], lambda _, name=f"at_{length}": name)  # type: ignore[misc]
    return splits, drawn_at


def listed_splits(listed: Iterable[Any], lengths: range, task: SequenceTask, fraction: float | None) -> Splits:
    """Splits a task that lists all its examples. It trains on that `fraction` of them, or else on all not held out."""
    seen = _Seen()
    examples = []
    for count, item in enumerate(listed, 1):
        if count > MAX_LISTED:
            raise InputError(f"it lists more than the limit of {MAX_LISTED:,} examples")
        if seen.add(example := checked_example(item)):
            examples.append(example)
    shuffled = sorted(examples, key=lambda example: hashed_place(example[0], task.data_seed))
    within = [example for example in shuffled if length_of(example) in lengths]
    held_out = task.held_out if fraction is None else (len(within) - round(fraction * len(within))) / (len(within) or 1)
    splits: Splits = {"train": [], "validation": [], "test": []}
    for rank, example in enumerate(within):
        splits[_split_at(rank / len(within), held_out)].append(example)
    unused = splits["test"] + [example for example in shuffled if length_of(example) not in lengths]
    for size in task.test_lengths:
        splits[f"at_{size}"] = [example for example in unused if length_of(example) == size]
    return {name: split[: task.train_size if name == "train" else task.test_size] for name, split in splits.items()}


def length_of(example: Example) -> int:
    """Gives the length of an example that was not drawn at one: its output's, or for a label its input's."""
    return len(example[1] if isinstance(example[1], tuple) else example[0])


def hashed_place(tokens: Input | str, seed: int) -> float:
    return int.from_bytes(hashlib.blake2b(repr((seed, tokens)).encode(), digest_size=6).digest()) / 2**48


def _split_at(place: float, held_out: float) -> str:
    return "test" if place < held_out / 2 else "validation" if place < held_out else "train"


def check_token_count(count: int) -> None:
    if count > MAX_TOKENS:
        raise InputError(f"its examples are past the limit of {MAX_TOKENS:,} tokens")


def _check_forecast(lengths: Sequence[int], wanted: int, further_tokens: int) -> None:
    """Refuses a sampled task whose first inputs, of these lengths, show that all would pass the limit on tokens."""
    mean, standard_error = np.mean(lengths), np.std(lengths) / len(lengths) ** 0.5
    if (mean - 5 * standard_error) * wanted + further_tokens > MAX_TOKENS:
        raise InputError(
            f"its examples would have about {mean * wanted + further_tokens:,.0f} tokens, past the "
            f"limit of {MAX_TOKENS:,}. Lower train_size, test_size or the lengths"
        )


class _Seen:
    """Remembers the output of each input so far, and counts their tokens."""

    def __init__(self) -> None:
        self.outputs: dict[Input, Output] = {}
        self._token_count = 0

    def add(self, example: Example) -> bool:
        """Says whether the input is new."""
        tokens, output = example
        is_new = tokens not in self.outputs
        if self.outputs.setdefault(tokens, output) != output:
            raise InputError(f"the input {list(tokens)} has two outputs: {self.outputs[tokens]!r} and {output!r}")
        self._token_count += len(tokens) if is_new else 0
        check_token_count(self._token_count)
        return is_new


def checked_example(item: Any) -> Example:
    if not (isinstance(item, (tuple, list)) and len(item) == 2):
        raise InputError(f"an example must be a pair (input, output), not {repr(item)[:80]}")
    tokens, output = as_tokens(item[0]), _plain(item[1])
    if not isinstance(output, (list, tuple)):
        return tokens, _token(output)
    outputs, types = tuple(output), set(map(type, output))
    if not types <= {int, str, NoneType}:
        outputs = tuple(None if token is None else _token(token) for token in output)
    if NoneType in types and (len(outputs) != len(tokens) or types == {NoneType}):
        raise InputError(f"an output with None needs an entry for each input token, not all None: {repr(item)[:200]}")
    _check_length(outputs)
    return tokens, outputs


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
    numbers: Numbers | None = None
    """A regression's. Its examples all have the label `VALUE`, which marks where the number is asked for."""
