"""Reads the inputs of `xorjax predict` in the form that a model's task calls for, and writes the answers."""

import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from xorjax.core.config import validated
from xorjax.core.errors import InputError, is_file
from xorjax.tasks.files.in_memory import given_table
from xorjax.tasks.files.numbers import is_number
from xorjax.tasks.files.records import read_inputs, read_number_inputs
from xorjax.tasks.files.settings import DecimalMark
from xorjax.tasks.files.text import MAX_DATA_BYTES, FileFormat, Source, decode, read_text
from xorjax.tasks.kind import DataSpec, Regression
from xorjax.tasks.scaling import Mark
from xorjax.tasks.truth_table import Bits, TruthTable, all_rows, bit_rows, read_columns, without_remarks


class _InputFormat(FileFormat):
    decimal: DecimalMark = None


def prediction_lines(model: Any, arguments: Sequence[str], flags: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Gives the lines to print, and the warnings. An argument is an input, a file of them, or - for standard input."""
    data: DataSpec | TruthTable = model._spec.data
    keys = validated(_InputFormat, flags, "predict")
    reading = Source("", keys, is_data=isinstance(data, DataSpec))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if isinstance(data, TruthTable):
            lines = _csv_lines(model, _bit_rows(arguments, data.num_inputs, reading))
        elif data.table_inputs and not arguments:
            lines = _csv_lines(model, all_rows(data.table_inputs))
        else:
            lines = _answer_lines(model.predict(_inputs(arguments, data, reading, keys.decimal)), data)
    return lines, [*reading.notes, *(str(warning.message) for warning in caught)]


def _csv_lines(model: Any, rows: Sequence[Bits]) -> list[str]:
    header = [*(f"x{j + 1}" for j in range(len(rows[0]))), "probability", "prediction"]
    results = zip(rows, model.predict_proba(rows), model.predict(rows), strict=True)
    body = [(*row, f"{probability:.6f}", label) for row, probability, label in results]
    return [",".join(map(str, row)) for row in (header, *body)]


def _answer_lines(answers: Any, data: DataSpec) -> list[str]:
    if data.regression:
        return list(data.regression.scaling.output.written(answers))
    texts = (" ".join(map(str, answer)) if isinstance(answer, list) else str(answer) for answer in answers)
    return [text.replace("\n", "\\n") for text in texts]


def _inputs(arguments: Sequence[str], data: DataSpec, reading: Source, decimal: Mark | None) -> Sequence[Any]:
    if data.regression and data.regression.number_columns:
        return _number_rows(arguments, data.regression, reading, decimal)
    if data.table_inputs:
        return _bit_rows(arguments, data.table_inputs, reading)
    if not arguments:
        raise InputError('give the inputs: text in quotes, such as "3 1 2", a file with one input a line, or -')
    texts = []
    for argument in arguments:
        text, source = _read(argument, reading)
        if text == argument:
            texts.append(_typed_input(argument))
        elif text:
            texts += read_inputs(text, source, data.input_column)
    return texts


def _number_rows(arguments: Sequence[str], regression: Regression, reading: Source, decimal: Mark | None) -> list[Any]:
    names, trained_mark = regression.scaling.names, regression.decimal
    if not arguments:
        raise InputError(f"give the inputs: a row of numbers for {', '.join(names)[:300]}, a file of such rows, or -")
    # `predict MODEL 3 1.5` is one row, written with spaces.
    if len(arguments) == len(names) and all(map(is_number, arguments)):
        arguments = [";".join(arguments)]
    rows: list[Any] = []
    for argument in arguments:
        text, source = _read(argument, reading)
        if text == argument:
            rows.extend(given_table([_typed_input(argument)], names, decimal, trained_mark, first=len(rows) + 1))
        else:
            rows.extend(read_number_inputs(text, source, names, regression.number_columns, decimal, trained_mark))
    return rows


def _bit_rows(arguments: Sequence[str], width: int, reading: Source) -> list[Bits]:
    """Reads rows of a truth table. With no argument, it gives them all."""
    if not arguments:
        return list(all_rows(width))
    # `predict MODEL 0 1` is one row, written with spaces.
    if len(arguments) == width and all(bit in ("0", "1", "-1", "+1") for bit in arguments):
        arguments = [",".join(arguments)]
    rows = []
    for argument in arguments:
        text, source = _read(argument, reading)
        if source.is_data:
            text, source = _spaced_rows(text, source, width) or text, replace(source, is_data=False)
        if set(text) <= set("01\n"):
            text = "\n".join((source.keys.delimiter or ",").join(line) for line in text.split("\n"))
        columns = without_remarks(read_columns(text, source), source)
        if len(columns) != width:
            problem = f"has {len(columns)} columns, but the model takes {width} inputs and no label"
            raise InputError(f"{source.name} {problem}")
        rows += bit_rows(columns, list(columns[0].cells), source)
    return rows


def _spaced_rows(text: str, source: Source, width: int) -> str | None:
    """Gives the rows of a file that holds each as one text, such as "0 1", as a Transformer's other inputs are."""
    with suppress(InputError):
        lines = read_inputs(text, source, None)
        if all(len(line.split()) == width for line in lines):
            return "\n".join(lines)
    return None


def _read(argument: str, reading: Source) -> tuple[str, Source]:
    """Gives an argument's text, and what it came from. One that names no file is its own text."""
    if argument == "-":
        source = replace(reading, name="standard input")
        return decode(sys.stdin.buffer.read(MAX_DATA_BYTES + 1), source), source
    if is_file(Path(argument)):
        source = replace(reading, name=argument)
        return read_text(Path(argument), source), source
    return argument, Source(f"{argument!r}, which is no file,")


def _typed_input(argument: str) -> str:
    """Refuses the name of a missing file, which would otherwise be taken for an input."""
    if re.fullmatch(r"\S+\.(txt|csv|tsv|jsonl)", argument):
        raise InputError(f"cannot read {argument}: there is no such file")
    return argument
