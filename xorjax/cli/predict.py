"""`xorjax predict`."""

import re
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from xorjax.core.config import Config, validated
from xorjax.core.errors import InputError
from xorjax.core.formatting import printable
from xorjax.core.paths import is_file
from xorjax.minimal import load
from xorjax.store.checkpoint import INDEX
from xorjax.tasks.files.in_memory import given_table
from xorjax.tasks.files.numbers import Mark, is_number
from xorjax.tasks.files.records import read_inputs, read_number_inputs
from xorjax.tasks.files.settings import DecimalMark
from xorjax.tasks.files.text import MAX_DATA_BYTES, FileFormat, Source, decode, read_text
from xorjax.tasks.truth_table import Bits, all_rows, bit_rows, read_columns, without_remarks

_PlugIn = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="The model's plug-in under this key, if its file moved or changed.")
]


class _NumberFormat(Config):
    decimal: DecimalMark = None


def predict(
    model: Annotated[str, Argument(help="The folder of a saved model.")],
    inputs: Annotated[
        list[str] | None,
        Argument(help="Rows such as 01 or -1,2.5, or text in quotes; a file of them; or - for standard input."),
    ] = None,
    logit_bias: _PlugIn = None,
    attention: _PlugIn = None,
    positions: _PlugIn = None,
    norm_type: _PlugIn = None,
    activation: _PlugIn = None,
    kind: _PlugIn = None,
    encoding: Annotated[str | None, Option(help="The files' encoding, such as cp1252.")] = None,
    delimiter: Annotated[str | None, Option(help="What parts the files' columns: a character, tab or space.")] = None,
    quoting: Annotated[str | None, Option(metavar="true|false", help="Whether quotes follow CSV's rules.")] = None,
    skip_rows: Annotated[int | None, Option(help="How many lines stand above each file's table.")] = None,
    decimal: Annotated[str | None, Option(metavar="point|comma", help="The decimal mark of numeric inputs.")] = None,
) -> None:
    """Print a saved model's predictions: CSV for a block, and a line an input for any other."""
    for given in inputs or ():
        if given and is_file(Path(given, INDEX)):
            raise InputError(
                f"{model} and {given} are both models; name one. The column saved_as of cells.csv has the latest"
            )
    given_keys = {"encoding": encoding, "delimiter": delimiter, "quoting": quoting, "skip_rows": skip_rows}
    loaded = load(
        model,
        logit_bias=logit_bias,
        attention=attention,
        positions=positions,
        norm_type=norm_type,
        activation=activation,
        kind=kind,
    )
    data, is_block = loaded._spec.data, loaded._spec.family == "block"
    table_inputs = data.num_inputs if is_block else data.table_inputs
    reading = Source("", validated(FileFormat, given_keys, "predict"), is_data=not is_block)
    mark = validated(_NumberFormat, {"decimal": decimal}, "predict").decimal
    if not is_block and data.regression and data.regression.number_columns:
        lines = _number_outputs(loaded, inputs, reading, mark)
    elif table_inputs:
        rows = _table_rows(inputs, table_inputs, reading)
        lines = _table_lines(loaded, rows) if is_block or not inputs else list(map(str, loaded.predict(rows)))
    else:
        lines = _text_outputs(loaded, inputs, reading)
    for note in dict.fromkeys(reading.notes):
        print(printable(f"warning: {note}"), file=sys.stderr)
    for line in lines:
        print(printable(line) if sys.stdout.isatty() else line)


def _text_outputs(loaded: Any, inputs: list[str] | None, reading: Source) -> list[str]:
    if not inputs:
        raise InputError('give the inputs: text in quotes, such as "3 1 2", a file with one input a line, or -')
    lines = []
    for given in inputs:
        text, source = _text(given, reading)
        if text == given:
            _check_is_no_file_name(given)
            lines.append(given)
        elif text:
            lines += read_inputs(text, source, loaded._spec.data.input_column)
    outputs = _predicted(loaded, lines, reading)
    if regression := loaded._spec.data.regression:
        return list(regression.scaling.output.written(outputs))
    return [(" ".join(map(str, out)) if isinstance(out, list) else str(out)).replace("\n", "\\n") for out in outputs]


def _number_outputs(loaded: Any, inputs: list[str] | None, reading: Source, decimal: Mark | None) -> list[str]:
    regression = loaded._spec.data.regression
    names, columns, trained = regression.scaling.names, regression.number_columns, regression.decimal
    if not inputs:
        raise InputError(f"give the inputs: a row of numbers for {', '.join(names)[:300]}, a file of such rows, or -")
    # `predict MODEL 3 1.5` is one row, written with spaces.
    if len(inputs) == len(names) and all(map(is_number, inputs)):
        inputs = [";".join(inputs)]
    rows: list[Any] = []
    for given in inputs:
        text, source = _text(given, reading)
        if text == given:
            _check_is_no_file_name(given)
            rows += list(given_table([given], names, decimal, trained, first=len(rows) + 1))
        else:
            rows += list(read_number_inputs(text, source, names, columns, decimal, trained))
    return list(regression.scaling.output.written(_predicted(loaded, rows, reading)))


def _predicted(loaded: Any, inputs: list[Any], reading: Source) -> Any:
    """Predicts, and adds any warnings to the reading's notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        outputs = loaded.predict(inputs)
    reading.notes.extend(str(warning.message) for warning in caught)
    return outputs


def _check_is_no_file_name(given: str) -> None:
    if re.fullmatch(r"\S+\.(txt|csv|tsv|jsonl)", given):
        raise InputError(f"cannot read {given}: there is no such file")


def _table_rows(inputs: list[str] | None, width: int, reading: Source) -> list[Bits]:
    # `predict MODEL 0 1` is one row, written with spaces.
    if inputs and len(inputs) == width and all(bit in ("0", "1", "-1", "+1") for bit in inputs):
        inputs = [",".join(inputs)]
    return [row for given in inputs for row in _rows(given, width, reading)] if inputs else list(all_rows(width))


def _table_lines(loaded: Any, rows: list[Bits]) -> list[str]:
    header = [*(f"x{j + 1}" for j in range(len(rows[0]))), "probability", "prediction"]
    results = zip(rows, loaded.predict_proba(rows), loaded.predict(rows), strict=True)
    body = [(*row, f"{probability:.6f}", label) for row, probability, label in results]
    return [",".join(map(str, row)) for row in (header, *body)]


def _text(given: str, reading: Source) -> tuple[str, Source]:
    """An argument's text, and what it came from."""
    if given == "-":
        source = replace(reading, name="standard input")
        return decode(sys.stdin.buffer.read(MAX_DATA_BYTES + 1), source), source
    if is_file(Path(given)):
        source = replace(reading, name=given)
        return read_text(Path(given), source), source
    return given, Source(f"{given!r}, which is no file,")


def _rows(given: str, width: int, reading: Source) -> list[Bits]:
    text, source = _text(given, reading)
    if source.is_data:
        text, source = _spaced_rows(text, source, width) or text, replace(source, is_data=False)
    if set(text) <= set("01\n"):
        text = "\n".join((source.keys.delimiter or ",").join(line) for line in text.split("\n"))
    columns = without_remarks(read_columns(text, source), source)
    if len(columns) != width:
        raise InputError(f"{source.name} has {len(columns)} columns, but the model takes {width} inputs and no label")
    return bit_rows(columns, list(columns[0].cells), source)


def _spaced_rows(text: str, source: Source, width: int) -> str | None:
    """Gives the rows of a file that holds each as one text, such as "0 1", as a Transformer's other inputs are."""
    with suppress(InputError):
        lines = read_inputs(text, source, None)
        if all(len(line.split()) == width for line in lines):
            return "\n".join(lines)
    return None
