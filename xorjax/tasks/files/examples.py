"""Makes a corpus of the user's records or running text: its splits, its tokens and its vocabulary."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.tasks.examples import Corpus, Example, Origin, Shown, Token, Truths, check_token_count, hashed_place
from xorjax.tasks.files import checks
from xorjax.tasks.files.columns import Reading, Record, Records
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.records import read_data, read_records
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.settings import MAX_LENGTH
from xorjax.tasks.tokeniser import RARE, Tokeniser

HELD_OUT = ("validation", "test")
SPLITS = ("train", *HELD_OUT)


def split_paths(task: OwnTask, folder: Path, given: InMemory | None) -> dict[str, list[Path]]:
    """Gives the paths of each split that has any."""
    if bool(given) == bool(task.train_file):
        raise InputError("it has its examples already, so it takes no train_file" if given else "it needs a train_file")
    files = zip(SPLITS, (task.train_file, task.validation_file, task.test_file), strict=True)
    return {split: [folder / Path(name).expanduser() for name in names] for split, names in files if names}


def own_corpus(task: OwnTask, folder: Path, given: InMemory | None) -> Corpus:
    """Makes the corpus of a classification, of pairs or of running text."""
    paths, reading = split_paths(task, folder, given), Reading(task)
    if task.name == "text":
        return _text_corpus({name: read_data(files[0], reading) for name, files in paths.items()}, reading)
    records = {"train": list(given.records)} if given else {}
    records |= {name: read_records(files, reading).records for name, files in paths.items()}
    corpus = record_corpus(records, reading)
    if not reading.columns:
        return corpus
    text, output = reading.names
    read_as = f"In the training data the input is {text!r} and the {reading.output_role} {output!r}."
    return replace(corpus, origin=replace(corpus.origin, input_column=reading.columns[0], read_as=read_as))


def record_corpus(records: Records, reading: Reading) -> Corpus:
    """Makes a corpus of records whose inputs are text or tokens."""
    task, has_labels = reading.task, reading.task.name != "pairs"
    is_raw_text = all(isinstance(record.input, str) for record in records["train"])
    tokeniser = Tokeniser(task.tokens, task.lowercase, peels_punctuation=has_labels and is_raw_text)
    records = _cleaned_splits(records, tokeniser, reading)
    _check_limits_early(records, tokeniser, task)
    if task.name == "classification":
        reading.notes += checks.label_warnings(records)
    if task.name != "regression":
        reading.notes += checks.contradiction_warnings(records)
    texts = [side for record in records["train"] for side in _sequences(record, task) if isinstance(side, str)]
    tokeniser = tokeniser.trained_on(texts, _vocabulary_size(task))

    def tokens(side: Any) -> Any:
        return tokeniser.split(side) if isinstance(side, str) else side

    def text(side: Any) -> str:
        return tokeniser.join(side) if isinstance(side, tuple) else str(side)

    splits: dict[str, list[Any]] = {}
    token_count = 0
    for name, split in records.items():
        examples = [(tokens(record.input), record.output if has_labels else tokens(record.output)) for record in split]
        records[name], splits[name] = _within_max_length(name, split, examples, reading)
        token_count += sum(map(len, _token_lists(splits[name])))
        check_token_count(token_count)
    # Inputs that differ as text may be the same once they are cut into tokens, and truncated.
    masks = checks.leak_free_masks(records, {name: [x for x, _ in split] for name, split in splits.items()}, reading)
    records, splits = checks.masked(records, masks), checks.masked(splits, masks)
    known = _vocabulary(_token_lists(splits["train"]), _token_lists(splits["test"]), reading)
    seen = {name: [_or_rare(x, known) for x, _ in split] for name, split in splits.items()}
    reading.notes += checks.lookalike_warnings(records, seen)

    def truths(name: str) -> Truths:
        lines, outputs = [record.line for record in records[name]], [text(y) for _, y in splits[name]]
        # An output's end counts as a character, as a line break would.
        return Truths(digest([lines, outputs]), sum(len(output) + 1 for output in outputs))

    shown = [Shown(record.line, text(record.input), text(record.output)) for record in records["test"]]
    origin = Origin(tokeniser, shown, {name: truths(name) for name in HELD_OUT}, reading.notes)
    known_outputs = None if has_labels else known & {token for _, y in splits["train"] for token in y}
    return Corpus(splits, known=known, known_outputs=known_outputs, origin=origin)


def _cleaned_splits(records: Records, tokeniser: Tokeniser, reading: Reading) -> dict[str, list[Record]]:
    """Normalises the records' text, and gives all three splits, with no input in two of them."""
    task = reading.task
    output_tokeniser = tokeniser if task.name == "pairs" else Tokeniser("words")  # labels keep their case

    def normalised(record: Record) -> Record:
        source, line, x, y = record
        x = tokeniser.normalised(x) if isinstance(x, str) else x
        return Record(source, line, x, output_tokeniser.normalised(y) if isinstance(y, str) else y)

    def uncased(record: Record) -> Hashable:
        """Keeps equal inputs together in any case, so that `lowercase` does not change the splits."""
        return record.input.lower() if isinstance(record.input, str) else record.input

    records = {name: list(map(normalised, split)) for name, split in records.items()}
    records = {name: checks.without_empty_outputs(split, reading) for name, split in records.items()}
    if task.name == "classification":
        records = checks.with_one_spelling(records, task.similar_labels)
    keys = {name: list(map(uncased, split)) for name, split in records.items()}
    return hold_out(checks.masked(records, checks.leak_free_masks(records, keys, reading)), reading, uncased)


def hold_out(records: Records, reading: Reading, key: Callable[[Record], Any]) -> dict[str, list[Record]]:
    """Cuts the splits that have no file out of the training data. Records with one `key` stay together."""
    task, missing = reading.task, [name for name in ("test", "validation") if name not in records]
    inputs = sorted(dict.fromkeys(map(key, records["train"])), key=lambda x: hashed_place(x, task.data_seed))
    size = _held_out_size(len(inputs), task)
    if not any(inputs):
        raise InputError(f"every input is empty, from {records['train'][0].place} on; check task.input")
    if len(inputs) <= size * len(missing):
        raise InputError(
            f"the training data has {len(inputs):,} different inputs, too few to hold out {size:,} for each of "
            f"{' and '.join(missing)}. Check task.input, lower test_size, or give validation_file and test_file"
        )
    names = [name for name in missing for _ in range(size)] + ["train"] * (task.train_size or len(inputs))
    split_of = dict(zip(inputs, names, strict=False))
    if unused := len(inputs) - len(split_of):
        reading.notes.append(f"train_size = {task.train_size:,} leaves {unused:,} training inputs unused")
    cut = {name: [r for r in records["train"] if split_of.get(key(r)) == name] for name in ("train", *missing)}
    return {name: cut[name] if name in cut else records[name] for name in SPLITS}


def _held_out_size(count: int, task: OwnTask) -> int:
    return task.test_size or max(1, round(count * task.held_out / 2))


def _sequences(record: Record, task: OwnTask) -> Sequence[Any]:
    """Gives the sides of a record that are cut into tokens."""
    return (record.input, record.output) if task.name == "pairs" else (record.input,)


def _token_lists(examples: Sequence[Example]) -> list[tuple[Any, ...]]:
    return [side for example in examples for side in example if isinstance(side, tuple)]


def _check_limits_early(records: Records, tokeniser: Tokeniser, task: OwnTask) -> None:
    """Refuses what is sure to be too long, before the slow work of learning subwords and cutting every text."""
    token_count = 0
    for record in itertools.chain(*records.values()):
        lengths = [tokeniser.fewest_tokens(s) if isinstance(s, str) else len(s) for s in _sequences(record, task)]
        if max(lengths) <= task.max_length or task.too_long == "truncate":
            token_count += sum(min(length, task.max_length) for length in lengths)
            check_token_count(token_count)
        elif task.too_long == "error":
            raise _too_long(f"{record.place} has at least {max(lengths):,} tokens", max(lengths), task)


def _too_long(found: str, length: int, task: OwnTask) -> InputError:
    remedy = f"No sequence may pass the limit of {MAX_LENGTH:,}, so" if length > MAX_LENGTH else "Raise that, or"
    remedy += " set task.too_long to 'truncate' or 'drop'"
    return InputError(f"{found}, and task.max_length is {task.max_length:,}. {remedy}")


def _within_max_length(
    name: str, records: list[Record], examples: list[Any], reading: Reading
) -> tuple[list[Record], list[Example]]:
    """Refuses, truncates or drops a split's examples that are too long. `examples` are the records' tokens."""
    task, notes, limit = reading.task, reading.notes, reading.task.max_length
    if empty := [record for record, example in zip(records, examples, strict=True) if () in example]:
        notes.append(f"{len(empty):,} {name} example(s) have an empty side and are kept; the first is {empty[0].place}")
    lengths = [max(len(side) for side in example if isinstance(side, tuple)) for example in examples]
    fits = [length <= limit for length in lengths]
    if all(fits):
        return records, examples
    place, length = records[fits.index(False)].place, lengths[fits.index(False)]
    if task.too_long == "error":
        raise _too_long(f"{place} has {length:,} tokens", length, task)
    found = f"{fits.count(False):,} {name} example(s) are longer than max_length = {limit} tokens"
    found += f"; the first is {place}, with {length:,}"
    if task.too_long == "truncate":
        notes.append(f"{found}. They are truncated")
        return records, [(x[:limit], y[:limit] if isinstance(y, tuple) else y) for x, y in examples]
    if not any(fits):
        raise InputError(f"{found}. Dropping them leaves none")
    notes.append(f"{found}. They are dropped")
    return list(itertools.compress(records, fits)), list(itertools.compress(examples, fits))


def _text_corpus(files: Mapping[str, str], reading: Reading) -> Corpus:
    """Cuts running text into windows. A split with no file is the end of the training text, and is not trained on."""
    task, texts = reading.task, checks.without_held_out_texts(files, reading)
    size = _held_out_size(len(texts["train"]), task)
    for name in ("test", "validation"):
        if name not in texts:
            texts["train"], texts[name] = texts["train"][:-size], texts["train"][-size:]
    tokeniser = Tokeniser(task.tokens, task.lowercase, keeps_layout=True)
    if task.tokens == "characters" or not task.train_size:
        check_token_count(sum(map(tokeniser.fewest_tokens, texts.values())))
    tokeniser = tokeniser.trained_on([texts["train"]], _vocabulary_size(task))
    streams = {name: tokeniser.split(texts[name]) for name in SPLITS}
    streams["train"] = streams["train"][: task.train_size]
    check_token_count(sum(map(len, streams.values())))
    for name, stream in streams.items():
        if len(stream) < (least := task.length + 1 if name == "train" else 2):
            raise InputError(f"the {name} text has {len(stream):,} tokens, and needs at least {least}")
    known = _vocabulary([streams["train"]], [streams["test"]], reading)
    checks.check_copied_lines({name: tokeniser.join(stream) for name, stream in streams.items()}, reading)

    def windows(name: str) -> list[Example]:
        inputs, targets = _or_rare(streams[name][:-1], known), streams[name][1:]
        size = len(inputs) if name == "train" else task.length
        return [(inputs[start : start + size], targets[start : start + size]) for start in range(0, len(inputs), size)]

    def truths(name: str) -> Truths:
        text = tokeniser.normalised(texts[name])
        # Nothing comes before the first token, so it is not predicted.
        return Truths(digest(text), len(text) - len(streams[name][0]))

    origin = Origin(tokeniser, (), {name: truths(name) for name in HELD_OUT}, reading.notes)
    return Corpus({name: windows(name) for name in SPLITS}, known_outputs=known, window=task.length, origin=origin)


def _vocabulary_size(task: OwnTask) -> int:
    return task.vocabulary or (4_000 if task.tokens == "subwords" else 30_000)


def _vocabulary(train: list[tuple[Any, ...]], test: list[tuple[Any, ...]], reading: Reading) -> frozenset[Token]:
    """Keeps the commonest tokens of the training data, and warns if they cover too little of the test data."""
    task, counts, test_counts = reading.task, Counter(itertools.chain(*train)), Counter(itertools.chain(*test))
    size = None if task.tokens == "subwords" else _vocabulary_size(task)
    known = frozenset(sorted(counts, key=lambda token: (-counts[token], str(token)))[:size])
    if len(known) < len(counts):
        reading.notes.append(f"vocabulary = {size:,} leaves out the {len(counts) - len(known):,} rarest tokens")
    unknown = sum(count for token, count in test_counts.items() if token not in known)
    if unknown > 0.05 * test_counts.total():
        hint = "; tokens = 'subwords' or 'characters' would cover more" if task.tokens == "words" else ""
        reading.notes.append(f"{unknown / test_counts.total():.0%} of the test tokens are not in the vocabulary{hint}")
    return known


def _or_rare(tokens: Sequence[Token], known: Container[Token]) -> tuple[Token, ...]:
    return tuple(token if token in known else RARE for token in tokens)
