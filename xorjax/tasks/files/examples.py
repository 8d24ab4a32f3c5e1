"""From the user's records or text to a data set: splits, tokens, limits, and warnings of what would mislead."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.tasks.corpus import Corpus, Origin, Shown, Truths
from xorjax.tasks.examples import MAX_TOKENS, Example, Splits, Token, hashed_place
from xorjax.tasks.files.checks import contradictions, with_outputs
from xorjax.tasks.files.columns import Reading, Record
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.labels import check_labels, with_one_spelling
from xorjax.tasks.files.overlap import check_copied_lines, kept, lookalikes, unshared, without_held_out_texts
from xorjax.tasks.files.records import read_data, read_records
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.settings import MAX_LENGTH
from xorjax.tasks.tokeniser import RARE, Tokeniser

HELD_OUT = ("validation", "test")
SPLITS = ("train", *HELD_OUT)
_DEFAULT_VOCABULARY = {"characters": 30_000, "words": 30_000, "subwords": 4_000}


def files_of(task: OwnTask, folder: Path, given: InMemory | None) -> dict[str, list[Path]]:
    """Gives the paths of each split that has any."""
    paths = {name: [folder / Path(file).expanduser() for file in getattr(task, f"{name}_file")] for name in SPLITS}
    if bool(given) == bool(paths["train"]):
        raise InputError("it has its examples already, so it takes no train_file" if given else "it needs a train_file")
    return {name: files for name, files in paths.items() if files}


def own_corpus(task: OwnTask, folder: Path, given: InMemory | None) -> Corpus:
    paths, reading = files_of(task, folder, given), Reading(task)
    notes = reading.notes
    if task.name == "text":
        texts = {name: read_data(files[0], reading) for name, files in paths.items()}
        return _text_corpus(without_held_out_texts(texts, task, notes), task, notes)
    records = {name: read_records(files, reading) for name, files in paths.items()}
    corpus = record_corpus({"train": list(given.records)} | records if given else records, task, notes)
    origin = dataclasses.replace(corpus.origin, input_column=next(iter(reading.columns), None), read_as=reading.read_as)
    return dataclasses.replace(corpus, origin=origin)


def record_corpus(records: dict[str, list[Record]], task: OwnTask, notes: list[str]) -> Corpus:
    is_labelled = task.name != "pairs"
    is_raw = all(isinstance(record.input, str) for record in records["train"])
    tokeniser = Tokeniser(task.tokens, task.lowercase, peels_punctuation=is_labelled and is_raw)

    def cleaned(record: Record) -> Record:
        left, right = (tokeniser.normalised(side) if isinstance(side, str) else side for side in record[2:])
        if is_labelled and isinstance(right, str):
            right = Tokeniser("words").normalised(record.output)
        return Record(record.source, record.line, left, right)

    records = {name: with_outputs(list(map(cleaned, split)), task, notes) for name, split in records.items()}
    if task.name == "classification":
        records = with_one_spelling(records, task.similar_labels)
    inputs = {name: list(map(_uncased, split)) for name, split in records.items()}
    records = held_out(kept(records, unshared(records, inputs, task, notes)), task, notes, _uncased)
    _check_limits_early(records, tokeniser, task)
    notes += check_labels(records) if task.name == "classification" else ()
    notes += contradictions(records) if task.name != "regression" else ()
    texts = [side for record in records["train"] for side in record[2 : 3 if is_labelled else 4]]
    tokeniser = tokeniser.trained_on([text for text in texts if isinstance(text, str)], _vocabulary_size(task))

    def tokens(side: Any) -> Any:
        return tokeniser.split(side) if isinstance(side, str) else side

    splits: dict[str, list[Any]] = {}
    total = 0
    for name, split in records.items():
        examples = [(tokens(record.input), record.output if is_labelled else tokens(record.output)) for record in split]
        records[name], splits[name] = _within_length(name, split, examples, task, notes)
        total += sum(len(side) for example in splits[name] for side in example if isinstance(side, tuple))
        check_size(total)
    # Inputs that differ as text may be the same once they are cut into tokens, and truncated.
    stay = unshared(records, {name: [x for x, _ in split] for name, split in splits.items()}, task, notes)
    records, splits = kept(records, stay), kept(splits, stay)

    def text(side: Any) -> str:
        return tokeniser.join(side) if isinstance(side, tuple) else str(side)

    shown = [Shown(record.line, text(record.input), text(record.output)) for record in records["test"]]
    known = _vocabulary(splits, task, notes)
    seen = {name: [_or_rare(x, known) for x, _ in split] for name, split in splits.items()}
    notes += lookalikes(records, seen)

    def truths(name: str) -> Truths:
        outputs = [text(output) for _, output in splits[name]]
        lines = [record.line for record in records[name]]
        # An output's end counts as a character, as a line break would.
        return Truths(digest([lines, outputs]), sum(len(output) + 1 for output in outputs))

    said = None if is_labelled else known & {token for _, output in splits["train"] for token in output}
    asked = {name: truths(name) for name in HELD_OUT}
    return Corpus(splits, known=known, known_outputs=said, origin=Origin(tokeniser, shown, asked, notes))


def held_out(
    records: dict[str, list[Record]], task: OwnTask, notes: list[str], key: Callable[[Record], Any]
) -> dict[str, list[Record]]:
    """Cuts the splits that have no file out of the training data. Records with one `key` stay together."""
    missing = [name for name in ("test", "validation") if name not in records]
    inputs = sorted(dict.fromkeys(map(key, records["train"])), key=lambda x: hashed_place(x, task.data_seed))
    size = task.test_size or max(1, round(len(inputs) * task.held_out / 2))
    if not any(inputs):
        raise InputError(f"every input is empty, from {records['train'][0].place} on; check task.input")
    if len(inputs) <= size * len(missing):
        raise InputError(
            f"the training data has {len(inputs):,} different inputs, too few to hold out {size:,} for each of "
            f"{' and '.join(missing)}. Check task.input, lower test_size, or give validation_file and test_file"
        )
    homes = [*(name for name in missing for _ in range(size)), *["train"] * (task.train_size or len(inputs))]
    home = dict(zip(inputs, homes, strict=False))
    if len(home) < len(inputs):
        notes.append(f"train_size = {task.train_size:,} leaves {len(inputs) - len(home):,} training inputs unused")
    cut = {name: [r for r in records["train"] if home.get(key(r)) == name] for name in ("train", *missing)}
    return {name: (records | cut)[name] for name in SPLITS}


def _uncased(record: Record) -> Any:
    """Keeps equal inputs together in any case, so that `lowercase` does not change the cut."""
    return record.input.lower() if isinstance(record.input, str) else record.input


def _check_limits_early(records: dict[str, list[Record]], tokeniser: Tokeniser, task: OwnTask) -> None:
    """Refuses what is sure to be too long, before the slow work of learning subwords and cutting every text."""
    total = 0
    for record in itertools.chain.from_iterable(records.values()):
        sides = record[2:] if task.name == "pairs" else [record.input]
        lengths = [tokeniser.fewest_tokens(side) if isinstance(side, str) else len(side) for side in sides]
        if max(lengths) <= task.max_length or task.too_long == "truncate":
            total += sum(min(length, task.max_length) for length in lengths)
            check_size(total)
        elif task.too_long == "error":
            raise _too_long(f"{record.place} has at least {max(lengths):,} tokens", max(lengths), task)


def _too_long(found: str, length: int, task: OwnTask) -> InputError:
    remedy = f"No sequence may pass the limit of {MAX_LENGTH:,}, so" if length > MAX_LENGTH else "Raise that, or"
    return InputError(
        f"{found}, and task.max_length is {task.max_length:,}. {remedy} set task.too_long to 'truncate' or 'drop'"
    )


def _within_length(
    name: str, records: list[Record], examples: list[Any], task: OwnTask, notes: list[str]
) -> tuple[list[Record], list[Example]]:
    lengths = [max(len(side) for side in example if isinstance(side, tuple)) for example in examples]
    if empty := [r for r, example in zip(records, examples, strict=True) if () in example]:
        notes.append(f"{len(empty):,} {name} example(s) have an empty side and are kept; the first is {empty[0].place}")
    long = [i for i, length in enumerate(lengths) if length > task.max_length]
    if not long:
        return records, examples
    if task.too_long == "error":
        raise _too_long(f"{records[long[0]].place} has {lengths[long[0]]:,} tokens", lengths[long[0]], task)
    found = (
        f"{len(long):,} {name} example(s) are longer than max_length = {task.max_length} tokens; "
        f"the first is {records[long[0]].place}, with {lengths[long[0]]:,}"
    )
    if task.too_long == "truncate":
        notes.append(f"{found}. They are truncated")
        return records, [
            (x[: task.max_length], y[: task.max_length] if isinstance(y, tuple) else y) for x, y in examples
        ]
    if len(long) == len(examples):
        raise InputError(f"{found}. Dropping them leaves none")
    notes.append(f"{found}. They are dropped")
    fits = [length <= task.max_length for length in lengths]
    return list(itertools.compress(records, fits)), list(itertools.compress(examples, fits))


def _text_corpus(texts: dict[str, str], task: OwnTask, notes: list[str]) -> Corpus:
    """Cuts running text into windows. A split with no file is the end of the training text, and is not trained on."""
    size = task.test_size or max(1, round(len(texts["train"]) * task.held_out / 2))
    for name in ("test", "validation"):
        if name not in texts:
            texts["train"], texts[name] = texts["train"][:-size], texts["train"][-size:]
    tokeniser = Tokeniser(task.tokens, task.lowercase, keeps_layout=True)
    if task.tokens == "characters" or not task.train_size:
        check_size(sum(map(tokeniser.fewest_tokens, texts.values())))
    tokeniser = tokeniser.trained_on([texts["train"]], _vocabulary_size(task))
    streams = {name: tokeniser.split(texts[name]) for name in SPLITS}
    streams["train"] = streams["train"][: task.train_size]
    check_size(sum(map(len, streams.values())))
    for name, stream in streams.items():
        if len(stream) < (least := task.length + 1 if name == "train" else 2):
            raise InputError(f"the {name} text has {len(stream):,} tokens, and needs at least {least}")
    known = _vocabulary({name: [(stream, "")] for name, stream in streams.items()}, task, notes)
    seen = {name: _or_rare(stream, known) for name, stream in streams.items()}
    check_copied_lines({name: tokeniser.join(stream) for name, stream in streams.items()}, task, notes)

    def windows(name: str) -> list[Example]:
        inputs, targets = seen[name][:-1], streams[name][1:]
        size = len(inputs) if name == "train" else task.length
        return [(inputs[start : start + size], targets[start : start + size]) for start in range(0, len(inputs), size)]

    def truths(name: str) -> Truths:
        text = tokeniser.normalised(texts[name])
        # Nothing comes before the first token, so it is not predicted.
        return Truths(digest(text), len(text) - len(streams[name][0]))

    splits = {name: windows(name) for name in SPLITS}
    asked = {name: truths(name) for name in HELD_OUT}
    return Corpus(splits, known_outputs=known, window=task.length, origin=Origin(tokeniser, (), asked, notes))


def check_size(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise InputError(f"its examples are past the limit of {MAX_TOKENS:,} tokens")


def _vocabulary_size(task: OwnTask) -> int:
    return task.vocabulary or _DEFAULT_VOCABULARY[task.tokens]


def _vocabulary(splits: Splits, task: OwnTask, notes: list[str]) -> frozenset[Token]:
    """The commonest tokens of the training data alone."""
    counts: Mapping[str, Counter[Any]] = {
        name: Counter(itertools.chain.from_iterable(s for example in split for s in example if isinstance(s, tuple)))
        for name, split in splits.items()
    }
    size = None if task.tokens == "subwords" else _vocabulary_size(task)
    known = frozenset(sorted(counts["train"], key=lambda token: (-counts["train"][token], str(token)))[:size])
    if len(known) < len(counts["train"]):
        notes.append(f"vocabulary = {size:,} leaves out the {len(counts['train']) - len(known):,} rarest tokens")
    unknown = sum(count for token, count in counts["test"].items() if token not in known)
    if unknown > 0.05 * counts["test"].total():
        hint = "; tokens = 'subwords' or 'characters' would cover more" if task.tokens == "words" else ""
        notes.append(f"{unknown / counts['test'].total():.0%} of the test tokens are not in the vocabulary{hint}")
    return known


def _or_rare(tokens: Sequence[Token], known: Iterable[Token]) -> tuple[Token, ...]:
    return tuple(token if token in known else RARE for token in tokens)
