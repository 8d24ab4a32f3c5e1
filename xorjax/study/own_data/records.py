"""Reads pairs of an input and an output from a user's files, whatever their format."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xorjax.errors import InputError
from xorjax.study.own_data.columns import Reading, Record, input_column
from xorjax.study.own_data.delimited import delimited_inputs, delimited_records
from xorjax.study.own_data.settings import OwnTask
from xorjax.study.text import read_text
from xorjax.tasks.examples import MAX_LISTED

MAX_DATA_BYTES = 128 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_IN_AND_OUT = re.compile(r"\s*IN:(.*?)\sOUT:(.*)")


def read_data(path: Path, task: OwnTask, notes: list[str]) -> str:
    text = read_text(path, MAX_DATA_BYTES, notes)
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def read_records(paths: Sequence[Path], task: OwnTask, reading: Reading) -> list[Record]:
    if len(paths) == 2 and any(path.suffix.lower() in (".csv", ".tsv", *_JSON_SUFFIXES) for path in paths):
        raise InputError(
            f"two files are read as parallel lines of inputs and outputs, but {paths[0].name} and {paths[1].name} "
            f"are tables. To try each in turn, make a list of lists: [['{paths[0].name}'], ['{paths[1].name}']]"
        )
    texts = [read_data(path, task, reading.notes) for path in paths]
    for path, text in zip(paths, texts, strict=True):
        if text.count("\n") > 2 * MAX_LISTED + 100:
            raise InputError(f"{path} is past the limit of {MAX_LISTED:,} rows")
    path, text = paths[0], texts[0]
    start = text.lstrip()[:10_000]
    if len(paths) == 2:
        found = _parallel_records(paths, texts)
    elif path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\[?\s*\{\s*"', start):
        found = _json_records(text, str(path), partial(_chosen_keys, task, reading))
    elif _IN_AND_OUT.match(start):
        found = _marked_records(text, str(path))
    else:
        found = delimited_records(text, str(path), task, reading)
    records = list(found)
    if not records:
        raise InputError(f"{path} has no rows of data")
    if len(records) > MAX_LISTED:
        raise InputError(f"{path} has {len(records):,} rows, past the limit of {MAX_LISTED:,}")
    return records


def read_inputs(text: str, source: str, trained_on: str | int | None, notes: list[str]) -> list[str]:
    """What to predict from: a line an input, unless the name or the text shows one of the formats of training."""
    suffix = Path(source).suffix.lower()
    if suffix in (".csv", ".tsv"):
        return delimited_inputs(text, source, trained_on, notes)
    if suffix in _JSON_SUFFIXES:
        return [record.input for record in _json_records(text, source, partial(_input_key, trained_on))]
    if _IN_AND_OUT.match(text):
        return [record.input for record in _marked_records(text, source)]
    return text.removesuffix("\n").split("\n")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also breaks at characters that may stand inside a sentence.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _parallel_records(paths: Sequence[Path], texts: Sequence[str]) -> Iterator[Record]:
    inputs, outputs = sides = [text.removesuffix("\n").split("\n") for text in texts]
    if len(inputs) != len(outputs):
        inputs, outputs = sides = [text.rstrip().split("\n") for text in texts]
    if len(inputs) != len(outputs):
        short, long = sorted((0, 1), key=lambda side: len(sides[side]))
        raise InputError(
            f"parallel files must have a line for each line: {paths[short]} ends at line {len(sides[short])}, "
            f"so line {len(sides[short]) + 1} of {paths[long]}, which has {len(sides[long])}, has no partner"
        )
    source, pairs = str(paths[0]), enumerate(zip(inputs, outputs, strict=True), 1)
    return (Record(source, number, left, right) for number, (left, right) in pairs if left.strip() or right.strip())


def _marked_records(text: str, source: str) -> Iterator[Record]:
    for number, line in _lines(text):
        if not (match := _IN_AND_OUT.fullmatch(line)):
            raise InputError(f"{source}, line {number}: expected 'IN: ... OUT: ...', like the first line")
        yield Record(source, number, match[1], match[2])


def _chosen_keys(task: OwnTask, reading: Reading, keys: list[str], place: str) -> tuple[int, int]:
    return reading.choose(keys, True, reading.guided(task, [keys]), place)


def _input_key(trained_on: str | int | None, keys: list[str], place: str) -> tuple[int, int]:
    column = 0 if len(keys) == 1 else input_column(keys, trained_on)
    if column is None:
        raise InputError(f"{place} has no {trained_on if isinstance(trained_on, str) else 'text'!r}")
    return column, column


def _json_records(text: str, source: str, choose: Callable[[list[str], str], tuple[int, int]]) -> Iterator[Record]:
    keys: list[str] = []
    for number, item in _json_items(text, source):
        if not isinstance(item, dict):
            raise InputError(f'{source}, line {number}: expected an object, such as {{"text": ..., "label": ...}}')
        if not keys:
            keys = [list(item)[i] for i in choose(list(item), f"{source}, line {number}")]
        values = []
        for key in keys:
            if key not in item:
                raise InputError(f"{source}, line {number} has no {key!r}")
            values.append(_json_text(item[key], f"{source}, line {number}: {key!r}"))
        yield Record(source, number, *values)


def _json_items(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """The objects of JSON Lines or of one array, each with the line on which it starts."""
    # Numbers stay as they were written, so that the labels 1.0 and 1.10 are what the file says.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    between = re.compile(r"[\s,]*")
    is_array = text.lstrip().startswith("[") and re.match(r"\s*\[\s*\{", text) and text.rstrip().endswith("]")
    at, end = (text.index("[") + 1, text.rindex("]")) if is_array else (0, len(text))
    line, counted = 1, 0
    while (at := between.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            item, at = decoder.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{source}, line {line} is not valid JSON: {getattr(error, 'msg', error)}") from None
        yield line, item


def _json_text(value: Any, place: str) -> str:
    if isinstance(value, list) and all(isinstance(token, str) for token in value):
        value = " ".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise InputError(f"{place} is {json.dumps(value)[:40]}; expected text, a number or a list of tokens")
    # JSON can spell half of a surrogate pair, which no library or file can hold.
    return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
