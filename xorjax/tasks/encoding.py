"""Lays examples out as padded arrays of token ids, in the way that each kind of model reads them."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xorjax.errors import InputError
from xorjax.tasks.examples import Example, Input, Output, Splits, Token

PAD, UNKNOWN, MARK, END = range(4)
"""MARK is where a label is read, and where a generated output starts."""
FIRST_TOKEN = 4

Form = Literal["label", "tags", "sequence"]


class Arrays(NamedTuple):
    """`targets[i, t]` is what the model should say at position t of `tokens[i]`, or PAD where nothing counts."""

    source: NDArray[np.int32]
    """What the encoder of an encoder-decoder reads. Otherwise it has no columns."""
    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How tokens become ids. The tokens that occur in outputs come first, so they are one slice of the ids."""

    kind: str
    form: Form
    mark_first: bool
    outputs: tuple[Token, ...]
    other_inputs: tuple[Token, ...]

    @property
    def vocabulary_size(self) -> int:
        return FIRST_TOKEN + len(self.outputs) + len(self.other_inputs)

    @property
    def output_ids(self) -> range:
        return range(END if self.form == "sequence" else FIRST_TOKEN, FIRST_TOKEN + len(self.outputs))

    @cached_property
    def ids(self) -> dict[str, int]:
        """Keyed by text, so that a typed "7" is the task's 7."""
        return {str(token): i for i, token in enumerate(self.outputs + self.other_inputs, FIRST_TOKEN)}

    def names(self, ids: Iterable[int]) -> list[str]:
        known = ["<pad>", "<unknown>", "<mark>", "<end>", *self.ids]
        return [known[i] for i in ids]

    def prompt(self, tokens: Input) -> tuple[list[int], list[int]]:
        """The source, and the tokens up to where the model first answers."""
        ids = [self.ids.get(str(token), UNKNOWN) for token in tokens]
        if self.kind == "encoder_decoder":
            return [*ids, END], [MARK]
        if self.form == "tags":
            return [], ids
        return [], [MARK, *ids] if self.mark_first else [*ids, MARK]

    def arrays(self, examples: Iterable[Example]) -> Arrays:
        return Arrays(*map(padded, zip(*(self._row(*example) for example in examples), strict=True)))

    def _row(self, tokens: Input, output: Output) -> tuple[list[int], list[int], list[int]]:
        source, prompt = self.prompt(tokens)
        answer = [PAD if t is None else self.ids[str(t)] for t in (output if isinstance(output, tuple) else [output])]
        unasked = [PAD] * (len(prompt) - 1)
        if self.form == "tags":
            return source, prompt, answer
        if self.form == "label":
            return source, prompt, answer + unasked if self.mark_first else unasked + answer
        answer = [token_id for token_id in answer if token_id != PAD]
        return source, prompt + answer, [*unasked, *answer, END]


def padded(rows: Sequence[Sequence[int]], width: int = 0) -> NDArray[np.int32]:
    array = np.full((len(rows), max(width, *map(len, rows))), PAD, np.int32)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


@dataclasses.dataclass(frozen=True)
class Dataset:
    digest: str
    table_inputs: int | None
    """The number of inputs, if the task is a truth table."""
    layout: Layout = dataclasses.field(compare=False, repr=False)
    splits: dict[str, Arrays] = dataclasses.field(compare=False, repr=False)

    @property
    def longest(self) -> int:
        return max(array.shape[1] for split in self.splits.values() for array in split)


def encode(splits: Splits, kind: str, mark_first: bool, is_table: bool) -> Dataset:
    examples = [example for split in splits.values() for example in split]
    form = _form(examples, kind)
    answers = (token for _, output in examples for token in (output if isinstance(output, tuple) else [output]))
    outputs = _vocabulary(token for token in answers if token is not None)
    inputs = _vocabulary(token for tokens, _ in examples for token in tokens)
    others = tuple(token for text, token in inputs.items() if text not in outputs)
    layout = Layout(kind, form, mark_first and kind == "encoder" and form == "label", tuple(outputs.values()), others)

    arrays = {name: layout.arrays(split) for name, split in splits.items()}
    shapes = {name: [array.shape for array in split] for name, split in arrays.items()}
    digest = hashlib.sha256(repr((dataclasses.astuple(layout), shapes)).encode())
    for split in arrays.values():
        for array in split:
            digest.update(array.astype("<i4").tobytes())
    return Dataset(digest.hexdigest()[:24], len(examples[0][0]) if is_table else None, layout, arrays)


def _vocabulary(tokens: Iterable[Token]) -> dict[str, Token]:
    return {str(token): token for token in sorted(set(tokens), key=lambda token: (isinstance(token, str), token))}


def _form(examples: Sequence[Example], kind: str) -> Form:
    pairs = [(tokens, output) for tokens, output in examples if isinstance(output, tuple)]
    if not pairs:
        return "label"
    if len(pairs) < len(examples):
        raise InputError("some of its outputs are labels and others are lists; give one or the other")
    if kind == "encoder_decoder" or (kind == "decoder" and not any(None in output for _, output in pairs)):
        return "sequence"
    if any(len(tokens) != len(output) or not tokens for tokens, output in pairs):
        raise InputError(
            "an encoder, or an output with None, gives one entry for each input token, but its inputs and outputs "
            "differ in length; use kind = 'encoder_decoder'"
        )
    return "tags"
