"""Lays examples out as padded arrays of token ids, in buckets of similar length."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property
from itertools import chain, compress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, listed
from xorjax.metrics.metric import Units
from xorjax.tasks.buckets import bucket_of_each
from xorjax.tasks.examples import Corpus, Input, Origin, Output, Token, length_of
from xorjax.tasks.scaling import Numbers, Scaling
from xorjax.tasks.tokeniser import RARE

PAD, UNKNOWN, MARK, END = range(4)
"""MARK is where a label is read, and where a generated output starts."""
FIRST_TOKEN = 4

Form = Literal["label", "tags", "sequence"]
Prompt = tuple[Any, list[int]]
"""The source as in `Arrays`, and the tokens up to where the model first answers."""

# The share of the padded tokens that a further bucket must save. Evaluation happens seldom, so it asks more.
_TRAINING_SAVING, _EVALUATION_SAVING = 0.04, 0.45
_ALMOST_ZERO = 1e-15


class Arrays(NamedTuple):
    """`targets[i, t]` is what the model should say at position t of `tokens[i]`, or PAD where nothing counts.

    A target that the vocabulary lacks is negative, so no answer equals it: -n if it takes n bytes to spell.
    A regression's targets are floats: its standardised outputs.
    """

    source: NDArray[Any]
    """What the encoder of an encoder-decoder reads. Otherwise it has no columns.

    With numeric columns, which every example has in one order, it holds their standardised values instead.
    """
    tokens: NDArray[np.int32]
    targets: NDArray[Any]


Buckets = dict[str, tuple[Arrays, ...]]
"""Each split, in buckets of similar length."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """How tokens become ids. The tokens that occur in outputs come first, so they are one slice of the ids."""

    kind: str
    form: Form
    mark_first: bool
    outputs: tuple[Token, ...]
    other_inputs: tuple[Token, ...]

    @property
    def is_decoded(self) -> bool:
        """Whether a model writes its answer a token at a time."""
        return self.form == "sequence"

    @property
    def vocabulary_size(self) -> int:
        return FIRST_TOKEN + len(self.outputs) + len(self.other_inputs)

    @property
    def output_ids(self) -> range:
        return range(END if self.is_decoded else FIRST_TOKEN, FIRST_TOKEN + len(self.outputs))

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token. The keys are text, so that a typed "7" is the task's 7."""
        return {str(token): i for i, token in enumerate(self.outputs + self.other_inputs, FIRST_TOKEN)}

    def value_positions(self, scaling: Scaling | None) -> range:
        """The places in the input of the tokens that come with a number."""
        start = int(self.mark_first)
        return range(start, start + scaling.value_count) if scaling else range(0)

    def names(self, ids: Iterable[int]) -> list[str]:
        known = ["<pad>", "<unknown>", "<mark>", "<end>", *self.ids]
        return [known[i] for i in ids]

    def within(self, trained: "Layout") -> "Layout":
        """Gives this layout with the ids of a trained model, which must have all its tokens."""
        sayable = set(map(str, trained.outputs))
        unknown = [token for token in self.ids if token not in trained.ids]
        unsayable = [str(token) for token in self.outputs if str(token) not in sayable]
        for lacking, verb in ((unknown, "does not know"), (unsayable, "reads but cannot give")):
            if lacking:
                tokens = f"{counted(len(lacking), 'token')} that the model {verb}"
                raise InputError(f"its vocabulary has {tokens}: {listed(list(map(repr, lacking)), 10)}")
        return dataclasses.replace(self, outputs=trained.outputs, other_inputs=trained.other_inputs)

    @cached_property
    def _id_of(self) -> Callable[[Token], int]:
        return cache(lambda token: self.ids.get(str(token), UNKNOWN))

    @cached_property
    def _target_of(self) -> Callable[[Token], int]:
        sayable = {str(token): i for i, token in enumerate(self.outputs, FIRST_TOKEN)}
        return cache(lambda token: sayable.get(str(token)) or _unknown(token))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is cached, since a function cannot be pickled."""
        return dataclasses.asdict(self)

    def prompt(self, tokens: Input) -> Prompt:
        ids = list(map(self._id_of, tokens))
        if self.kind == "encoder_decoder":
            return [*ids, END], [MARK]
        if self.form == "tags":
            return [], ids
        return [], [MARK, *ids] if self.mark_first else [*ids, MARK]

    def targets(self, output: Output) -> list[int]:
        """Gives the id of each token of an output: PAD for None, and a negative one for what the model cannot say."""
        tokens, target_of = output if isinstance(output, tuple) else [output], self._target_of
        return [PAD if token is None else target_of(token) for token in tokens]


Row = tuple[list[int], list[int], list[int]]
"""One example's source, tokens and targets."""
Encoder = Callable[[Layout, Input, Output], Row]


def _unknown(token: Token) -> int:
    """The target for a token that the model cannot say: minus its bytes, and one more that says where it ends."""
    return -(len(str(token).encode(errors="replace")) + 1)


def padded(rows: Sequence[Sequence[Any]], width: int = 0) -> NDArray[Any]:
    """Stacks lists of ids, or arrays of any one type."""
    lengths = np.fromiter(map(len, rows), np.int64)
    values = np.concatenate(rows) if hasattr(rows[0], "dtype") else np.fromiter(chain.from_iterable(rows), np.int32)
    array = np.full((len(rows), max(width, lengths.max())), PAD, getattr(rows[0], "dtype", np.int32))
    array[np.arange(array.shape[1]) < lengths[:, None]] = values
    return array


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A corpus as arrays of ids. Its first three fields identify it."""

    digest: str
    table_inputs: int | None
    """The number of inputs, if the task is a truth table."""
    window: int | None
    layout: Layout = dataclasses.field(compare=False, repr=False)
    splits: Buckets = dataclasses.field(compare=False, repr=False)
    test_order: NDArray[np.int64] = dataclasses.field(compare=False, repr=False)
    """For each test example, its place among the rows of the buckets."""
    origin: Origin = dataclasses.field(compare=False, repr=False)
    train_lengths: tuple[NDArray[np.int64], ...] = dataclasses.field(compare=False, repr=False)
    """For each bucket, the lengths of its training examples, counted as the task's `length` counts."""
    is_drawn_by_length: bool = dataclasses.field(compare=False, repr=False)
    numbers: Numbers | None = dataclasses.field(compare=False, repr=False)

    @property
    def value_positions(self) -> range:
        return self.layout.value_positions(self.numbers.scaling if self.numbers else None)

    @cached_property
    def rare_id(self) -> int | None:
        """The id that stands for the unknown targets, or None if there are none."""
        return self.layout.ids[RARE] if _has_unknown_targets(self.splits) else None

    @cached_property
    def held_out_targets(self) -> int:
        """How many answers the validation data asks for. A truth table holds nothing out."""
        return 0 if self.table_inputs else self.count_targets("validation")

    @cached_property
    def trained_answers(self) -> NDArray[np.int32]:
        """The ids that are a target anywhere in the training data."""
        return np.unique(self.answers("train"))

    def answers(self, split: str) -> NDArray[np.int32]:
        """Lists all the targets of a split."""
        return np.concatenate([bucket.targets[bucket.targets != PAD] for bucket in self.splits[split]])

    def units(self, split: str) -> Units:
        """Gives what turns a score on this split into the user's units."""
        truths = self.origin.truths.get(split)
        per_character = self.count_targets(split) / truths.characters if truths and truths.characters else 1.0
        return Units(self.numbers.scaling.output.spread if self.numbers else 1.0, per_character)

    def count_targets(self, split: str) -> int:
        return sum(int(np.count_nonzero(bucket.targets)) for bucket in self.splits[split])

    @property
    def longest(self) -> int:
        return self.window or max(x.shape[1] for split in self.splits.values() for bucket in split for x in bucket)

    @cached_property
    def is_padded(self) -> bool:
        arrays = (array for bucket in self.splits["train"] for array in bucket[:2])
        return not (self.value_positions or all(array.all() for array in arrays))

    def asked_within(self, width: int, with_tests: bool) -> tuple[range, int]:
        """Gives the span in which the examples of up to this width ask for answers, and the most that one asks for.

        The tests count only `with_tests`, so that they have no say in how training rounds.
        """
        if self.window:
            return range(width), width
        names = self.splits if with_tests else self.splits.keys() & {"train", "validation"}
        fitting = [asked for name in names for columns, *asked in self._asked[name] if columns <= width]
        firsts, stops, counts = zip(*fitting, strict=True)
        return range(min(firsts), max(stops)), max(counts)

    def asked_in_training(self, bucket: int) -> tuple[range, int]:
        """Gives the same for one bucket of the training data."""
        _, first, stop, count = self._asked["train"][bucket]
        return (range(self.window), self.window) if self.window else (range(first, stop), count)

    @cached_property
    def _asked(self) -> dict[str, list[tuple[int, int, int, int]]]:
        """Gives for each bucket its width, where it starts and stops asking, and the most that an example asks for."""

        def of_bucket(is_asked: NDArray[np.bool_]) -> tuple[int, int, int, int]:
            columns = np.flatnonzero(is_asked.any(0)).tolist() or [0]
            return is_asked.shape[1], columns[0], columns[-1] + 1, max(int(is_asked.sum(1).max()), 1)

        return {name: [of_bucket(bucket.targets != PAD) for bucket in split] for name, split in self.splits.items()}

    def count(self, split: str) -> int:
        if self.window and split == "train":
            return self.splits[split][0].tokens.shape[1] // self.window
        return sum(len(bucket.tokens) for bucket in self.splits[split])


def inputs_key(dataset: Dataset) -> Hashable:
    """Gives a key that is equal for truth tables with the same rows and set of labels, which share compiled code."""
    if dataset.table_inputs is None:
        return dataset
    ((source, tokens, _),) = dataset.splits["train"]
    return dataset.layout, dataset.table_inputs, source.tobytes(), tokens.tobytes()


def training_rows(dataset: Dataset) -> list[int]:
    """Counts the examples in each bucket of the training data. Those of running text are its whole windows."""
    return [dataset.count("train")] if dataset.window else [len(bucket.tokens) for bucket in dataset.splits["train"]]


def batches_in_an_epoch(dataset: Dataset, batch_size: int) -> list[int]:
    return [math.ceil(rows / batch_size) for rows in training_rows(dataset)]


def spread_sample(dataset: Dataset, split: str, count: int) -> Arrays:
    """Takes examples from all through a split, since a file may be sorted."""
    buckets, rows = dataset.splits[split], np.arange(count) * dataset.count(split) // count
    if dataset.window and split == "train":
        at = rows[:, None] * dataset.window + np.arange(dataset.window)[None]
        return Arrays(np.zeros((count, 0), np.int32), buckets[0].tokens[0][at], buckets[0].targets[0][at])
    starts = np.cumsum([0, *(len(bucket.tokens) for bucket in buckets)])
    homes = np.searchsorted(starts, rows, side="right") - 1
    chosen = ([array[row - starts[home]] for array in buckets[home]] for row, home in zip(rows, homes, strict=True))
    return Arrays(*map(padded, zip(*chosen, strict=True)))


def encode_corpus(corpus: Corpus, layout: Layout, encode: Encoder, buckets: int) -> Dataset:
    """Encodes every example. Each training set is a bucket, or else a split has at most so many, by length."""
    splits, orders = {}, {}
    for name, examples in corpus.splits.items():
        # The garbage collector would search lists again and again, but soon stops looking at tuples of numbers.
        parts = [tuple(ids) for tokens, output in examples for ids in encode(layout, tokens, output)]
        columns = parts[0::3], parts[1::3], parts[2::3]
        lengths = np.transpose([list(map(len, column)) for column in columns[:2]])
        saving = _TRAINING_SAVING if name == "train" else _EVALUATION_SAVING
        if sizes := corpus.set_sizes.get(name):
            homes = np.repeat(np.arange(len(sizes)), sizes)
        else:
            homes = bucket_of_each(lengths.max(1), lengths, buckets, saving)
        members = ((homes == home).tolist() for home in range(homes.max() + 1))
        splits[name] = tuple(Arrays(*(padded(list(compress(column, own))) for column in columns)) for own in members)
        if corpus.numbers:
            splits[name] = _with_numbers(splits[name], homes, corpus.numbers, name)
        orders[name] = np.argsort(np.argsort(homes, kind="stable"))
    if _has_unknown_targets({"train": splits["train"]}):
        splits = _with_written_unknowns(splits, layout)
    train_lengths = np.array(corpus.drawn_at or list(map(length_of, corpus.splits["train"])))
    bucket_ends = np.cumsum([len(bucket.tokens) for bucket in splits["train"]])
    return Dataset(
        digest=digest_of(corpus, layout, splits),
        table_inputs=len(corpus.splits["train"][0][0]) if corpus.is_table else None,
        window=corpus.window,
        layout=layout,
        splits=splits,
        test_order=orders.get("test", orders["train"]),
        origin=corpus.origin,
        numbers=corpus.numbers,
        train_lengths=tuple(np.split(train_lengths[np.argsort(orders["train"])], bucket_ends[:-1])),
        is_drawn_by_length=bool(corpus.drawn_at),
    )


def _with_numbers(
    buckets: Sequence[Arrays], homes: NDArray[np.int64], numbers: Numbers, split: str
) -> tuple[Arrays, ...]:
    """Puts a split's standardised outputs in the place of its labels, and any numeric inputs in its source."""
    values = numbers.scaling.values(numbers.inputs[split])
    outputs = numbers.scaling.output.standardised(numbers.outputs[split]).astype(np.float32)
    # A target of exactly 0 would be PAD, and so not be asked for.
    outputs[np.abs(outputs) < _ALMOST_ZERO] = _ALMOST_ZERO

    def filled(home: int, bucket: Arrays) -> Arrays:
        targets = np.where(bucket.targets != PAD, outputs[homes == home, None], np.float32(PAD))
        return Arrays(values[homes == home] if values.size else bucket.source, bucket.tokens, targets)

    return tuple(map(filled, range(len(buckets)), buckets))


def digest_of(corpus: Corpus | Dataset, layout: Layout, splits: Buckets) -> str:
    """Identifies encoded data. It enters the id of every cell that trains on them."""
    digest = hashlib.sha256(repr((dataclasses.astuple(layout), corpus.window)).encode())
    digest.update(repr([example.output for example in corpus.origin.shown]).encode())
    digest.update(repr(corpus.numbers.scaling).encode() if corpus.numbers else b"")
    for name, split in splits.items():
        for array in (array for bucket in split for array in bucket):
            digest.update(repr((name, array.shape)).encode() + array.astype(f"<{array.dtype.kind}4").tobytes())
    return digest.hexdigest()[:24]


def _has_unknown_targets(splits: Buckets) -> bool:
    targets = (bucket.targets for split in splits.values() for bucket in split)
    return any(ids.dtype.kind == "i" and (ids < 0).any() for ids in targets)


def _with_written_unknowns(splits: Buckets, layout: Layout) -> Buckets:
    """Marks each "<unk>" in the data as unknown too. Or a model that says it for the tokens it lacks would score."""
    return with_targets(splits, lambda targets: np.where(targets == layout.ids[RARE], _unknown(RARE), targets))


def with_targets(splits: Buckets, change: Callable[[NDArray[np.int32]], NDArray[np.int32]]) -> Buckets:
    """Passes the targets of every bucket through a function."""
    return {name: tuple(b._replace(targets=change(b.targets)) for b in split) for name, split in splits.items()}


def layout_for(corpus: Corpus, form: Form, kind: str, mark_first: bool) -> Layout:
    """Numbers the tokens of a corpus, for a `kind` of model."""
    examples = [example for split in corpus.splits.values() for example in split]
    answers = {token for _, output in examples for token in (output if isinstance(output, tuple) else [output])}
    if corpus.known_outputs is not None:
        answers &= corpus.known_outputs
    # The unknown token is added even if the test data have none, so that they have no say in the model.
    answers |= {RARE} if corpus.origin.tokeniser and form != "label" else set()
    outputs = _vocabulary(token for token in answers if token is not None)
    inputs = chain.from_iterable(tokens for tokens, _ in examples) if corpus.known is None else corpus.known
    others = tuple(token for text, token in _vocabulary(inputs).items() if text not in outputs)
    return Layout(kind, form, mark_first and kind == "encoder" and form == "label", tuple(outputs.values()), others)


def _vocabulary(tokens: Iterable[Token]) -> dict[str, Token]:
    return {str(token): token for token in sorted(set(tokens), key=lambda token: (isinstance(token, str), token))}
