"""Divides a generated task's examples into splits that share no input: by drawing them, or from a list of them all."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.examples import (
    MAX_TOKENS,
    Corpus,
    Example,
    Input,
    Output,
    Splits,
    check_token_count,
    checked_example,
    hashed_place,
    length_of,
)
from xorjax.tasks.settings import MAX_LISTED, SequenceTask

# A sampler that gives this many known inputs in a row has next to nothing new left.
_PATIENCE = 2000
_FORECASTS_AT = {400 * 2**doublings for doublings in range(12)}


class ExampleSet(NamedTuple):
    """So many different examples are to be drawn at these lengths. `sample` takes `rng` and `length`."""

    name: str
    sample: Callable[..., Any]
    lengths: Sequence[int]
    size: int

    def probe_tokens(self) -> int:
        """Counts the tokens of one of its shortest examples. So bad settings fail before any set is drawn."""
        return len(checked_example(self.sample(rng=random.Random(0), length=self.lengths[0]))[0])


def sampled_corpus(train_sets: Sequence[ExampleSet], test_sets: Sequence[ExampleSet], task: SequenceTask) -> Corpus:
    """Draws each training set with its own validation and test examples, and then the further tests.

    An input's split follows from its hash, so none can be in two.
    """
    later_tokens = sum(later.size * later.probe_tokens() for later in (*train_sets[1:], *test_sets))
    seen, of_sets = _Seen(), list[tuple[Splits, list[int]]]()

    def split_of(tokens: Input) -> str:
        return _split_at(hashed_place(tokens, task.data_seed), task.held_out)

    for each in train_sets:
        wanted = {"train": each.size, "validation": task.test_size, "test": task.test_size}
        rng = random.Random(f"{task.data_seed} {list(wanted)}{each.name}")
        of_sets.append(_drawn(each, wanted, split_of, rng, seen, None if of_sets else later_tokens))
    splits = {name: [example for drawn, _ in of_sets for example in drawn[name]] for name in of_sets[0][0]}
    return Corpus(
        splits | sampled_tests(test_sets, splits, task),
        drawn_at=[length for _, lengths in of_sets for length in lengths],
        set_sizes={name: [len(drawn[name]) for drawn, _ in of_sets] for name in splits} if task.train_sets else {},
    )


def sampled_tests(test_sets: Sequence[ExampleSet], splits: Splits, task: SequenceTask) -> Splits:
    """Draws test sets that have none of the training or validation inputs of these splits."""
    seen, tests = _Seen(sum(len(tokens) for split in splits.values() for tokens, _ in split)), Splits()
    for each in test_sets:
        seen.outputs = dict(splits["train"] + splits["validation"])
        rng = random.Random(f"{task.data_seed} {[each.name]}")
        tests |= _drawn(each, {each.name: each.size}, lambda _, name=each.name: name, rng, seen, None)[0]  # type: ignore[misc]
    return tests


def _drawn(
    source: ExampleSet,
    wanted: Mapping[str, int],
    split_of: Callable[[Input], str],
    rng: random.Random,
    seen: "_Seen",
    later_tokens: int | None,
) -> tuple[Splits, list[int]]:
    """Samples until each split is full, and gives the splits and the length that each training example was drawn at.

    For the first set, `later_tokens` says how many the others will have, so that too many are refused early.
    """
    splits: Splits = {name: [] for name in wanted}
    drawn_at, stale, repeats, missing = [], 0, 0, sum(wanted.values())
    while missing and stale < _PATIENCE:
        length = rng.choice(source.lengths)
        example = checked_example(source.sample(rng=rng, length=length))
        name = split_of(example[0])
        has_room = len(splits[name]) < wanted[name]
        if not (has_room and seen.add(example, source.name)):
            stale, repeats = stale + 1, repeats + has_room
            continue
        stale, missing = 0, missing - 1
        splits[name].append(example)
        if name == "train":
            drawn_at.append(length)
        # With next to no repeats, the sampler is sure to fill its splits, so their size can be foreseen.
        count = len(seen.outputs)
        if later_tokens is not None and count in _FORECASTS_AT and 100 * repeats <= count:
            _check_forecast(list(map(len, seen.outputs)), sum(wanted.values()), later_tokens)
    return splits, drawn_at


def distinct_examples(listed: Iterable[Any]) -> list[Example]:
    """Checks the examples that a task lists, and keeps each once."""
    seen = _Seen()
    for count, item in enumerate(listed, 1):
        if count > MAX_LISTED:
            raise InputError(f"it lists more than the limit of {MAX_LISTED:,} examples")
        seen.add(checked_example(item))
    return list(seen.outputs.items())


def listed_splits(listed: Iterable[Any], lengths: range, task: SequenceTask, fraction: float | None) -> Splits:
    """Splits a task that lists all its examples. It trains on that `fraction` of them, or else on all not held out."""
    examples = distinct_examples(listed)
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


def _split_at(place: float, held_out: float) -> str:
    return "test" if place < held_out / 2 else "validation" if place < held_out else "train"


def _check_forecast(lengths: Sequence[int], wanted: int, further_tokens: int) -> None:
    """Refuses a sampled task whose first inputs, of these lengths, show that all would pass the limit on tokens."""
    mean, standard_error = np.mean(lengths), np.std(lengths) / len(lengths) ** 0.5
    if (mean - 5 * standard_error) * wanted + further_tokens > MAX_TOKENS:
        raise InputError(
            f"its examples would have about {mean * wanted + further_tokens:,.0f} tokens, past the "
            f"limit of {MAX_TOKENS:,}. Lower train_size, test_size, the sizes of any sets, or the lengths"
        )


class _Seen:
    """Remembers the output of each input so far, and counts their tokens."""

    def __init__(self, token_count: int = 0) -> None:
        self.outputs: dict[Input, Output] = {}
        self._token_count = token_count

    def add(self, example: Example, set_name: str = "") -> bool:
        """Says whether the input is new."""
        tokens, output = example
        is_new = tokens not in self.outputs
        if self.outputs.setdefault(tokens, output) != output:
            second = f"{output!r} in the set {set_name}" if set_name else repr(output)
            raise InputError(f"the input {list(tokens)} has two outputs: {self.outputs[tokens]!r} and {second}")
        self._token_count += len(tokens) if is_new else 0
        check_token_count(self._token_count)
        return is_new
