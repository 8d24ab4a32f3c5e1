"""Reads pairs of an input and an output from a user's files, whatever their format."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import Reading, Record, input_column
from xorjax.tasks.files.delimited import delimited_inputs, delimited_rows
from xorjax.tasks.files.table import Row
from xorjax.tasks.files.text import Source, read_text
from xorjax.tasks.settings import MAX_LISTED

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_IN_AND_OUT = re.compile(r"\s*IN:(.*?)\sOUT:(.*)")
_JSON_START = re.compile(r"[^\s,]")


def read_data(path: Path, reading: Reading) -> str:
    text = read_text(path, Source(str(path), reading.task, reading.notes, is_data=True))
    if not text.strip():
        raise InputError(f"{path} is empty" + " below skip_rows" * bool(reading.task.skip_rows))
    return text


def read_records(paths: Sequence[Path], reading: Reading) -> list[Record]:
    if len(paths) == 2 and any(path.suffix.lower() in _TABLES + JSON_SUFFIXES for path in paths):
        hint = f"To try each in turn, make a list of lists: {[[path.name] for path in paths]}"
        raise InputError(f"two files are read as parallel lines of inputs and outputs, but these are tables. {hint}")
    texts = [read_data(path, reading) for path in paths]
    source, text = Source(str(paths[0]), reading.task, reading.notes, is_data=True), texts[0]
    if max(text.count("\n") for text in texts) > 2 * MAX_LISTED + 100:
        raise InputError(f"{source.name} is past the limit of {MAX_LISTED:,} rows")
    if len(paths) == 2:
        rows = _parallel_rows(paths, texts, source)
    elif paths[0].suffix.lower() in JSON_SUFFIXES or re.match(r'\s*+\[?\s*\{\s*"', text):
        rows = json_rows(text, source, reading.choose, reading.sampled_rows, reading.task.name == "regression")
    elif _IN_AND_OUT.match(text):
        rows = _marked_rows(text, source)
    else:
        rows = delimited_rows(text, source, reading)
    if not 0 < len(rows) <= MAX_LISTED:
        raise InputError(f"{source.name} has {len(rows) or 'no'} rows of data, and needs from 1 to {MAX_LISTED:,}")
    return [
        Record(source.name, line, tuple(inputs) if inputs[1:] else inputs[0], output)
        for line, (*inputs, output) in rows
    ]


def read_inputs(text: str, source: Source, trained_on: str | int | None) -> list[str]:
    """Reads the inputs to predict from: one a line, unless the name, the text or a delimiter shows another format."""
    suffix = Path(source.name).suffix.lower()
    if suffix in JSON_SUFFIXES:
        rows = json_rows(text, source, lambda keys, place, _: [input_column(keys, trained_on, place)])
    elif suffix in _TABLES or source.keys.delimiter:
        rows = delimited_inputs(text, source, trained_on) if text.strip(' \t\n,;|"') else []
    elif _IN_AND_OUT.match(text):
        rows = _marked_rows(text, source)
    else:
        return text.removesuffix("\n").split("\n")
    return [sides[0] for _, sides in rows]


def _parallel_rows(paths: Sequence[Path], texts: Sequence[str], source: Source) -> list[Row]:
    sides = [text.removesuffix("\n").split("\n") for text in texts]
    if len(sides[0]) != len(sides[1]):
        sides = [text.rstrip().split("\n") for text in texts]
    (count, short), (total, long) = sorted(zip(map(len, sides), paths, strict=True))
    if count != total:
        line = source.first_line + count
        raise InputError(f"{short} ends at line {line - 1}, so line {line} of {long} has no partner")
    pairs = enumerate(zip(*sides, strict=True), source.first_line)
    return [(line, [left, right]) for line, (left, right) in pairs if left.strip() or right.strip()]


def _marked_rows(text: str, source: Source) -> list[Row]:
    # Not `splitlines`, which also breaks at characters that may stand inside a sentence.
    lines = enumerate(text.split("\n"), source.first_line)
    matches = {line: _IN_AND_OUT.fullmatch(content) for line, content in lines if content.strip()}
    if faulty := [line for line, match in matches.items() if not match]:
        raise InputError(f"{source.at(faulty[0])}: expected 'IN: ... OUT: ...', like the first line")
    return [(line, list(match.groups())) for line, match in matches.items() if match]


def json_rows(
    text: str,
    source: Source,
    choose: Callable[[list[str], str, list[Row]], list[int]],
    sampled: int | None = 1,
    has_gaps: bool = False,
) -> list[Row]:
    """The values of the keys that `choose` picks from the first object, once it has seen so many rows.

    With `has_gaps`, null and NaN are values, which the caller will find to be missing.
    """
    if not (items := list(_json_items(text, source))):
        return []
    if items[0][0] == items[-1][0]:
        # A row is known by its line, so an array on one line counts as a line for each object.
        items = list(enumerate((item for _, item in items), items[0][0]))
    if has_gaps:
        items = [(line, {key: _gap_as_text(value) for key, value in item.items()}) for line, item in items]
    names = list(items[0][1])
    sample = [(line, [str(item.get(name, "")) for name in names]) for line, item in items[:sampled]]
    keys = [names[i] for i in choose(names, source.at(items[0][0]), sample)]
    return [(line, [_json_text(item, key, line, source) for key in keys]) for line, item in items]


def _json_items(text: str, source: Source) -> Iterator[tuple[int, Any]]:
    """The objects of JSON Lines or of one array, each with the line on which it starts."""
    # Numbers stay as they were written, so that the labels 1.0 and 1.10 are what the file says.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    is_array = re.match(r"\s*\[\s*\{", text) and text.rstrip().endswith("]")
    at, end = (text.index("[") + 1, text.rindex("]")) if is_array else (0, len(text))
    line, counted = source.first_line, 0
    while start := _JSON_START.search(text, at, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            item, at = decoder.raw_decode(text, counted)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{source.at(line)} is not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(item, dict):
            raise InputError(f'{source.at(line)}: expected an object, such as {{"text": ..., "label": ...}}')
        yield line, item


def _gap_as_text(value: Any) -> Any:
    # All finite numbers are text already.
    return "" if value is None else json.dumps(value) if isinstance(value, float) else value


def _json_text(item: dict[str, Any], key: str, line: int, source: Source) -> str:
    if key not in item:
        raise InputError(f"{source.at(line)} has no {key!r}")
    value = json.dumps(item[key]) if isinstance(item[key], bool) else item[key]
    if isinstance(value, list) and all(isinstance(token, str) for token in value):
        value = " ".join(value)
    if not isinstance(value, str):
        raise InputError(f"{source.at(line)}: {key!r} is {json.dumps(value)[:40]}, not text, a number or their list")
    # JSON can spell half of a surrogate pair, which no library or file can hold.
    value, halves = re.subn("[\ud800-\udfff]", "\ufffd", value)
    if halves:
        source.warn("has escapes for half a character, which are read as U+FFFD")
    return value
