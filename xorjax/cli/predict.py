"""`xorjax predict`."""

import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from xorjax.errors import InputError
from xorjax.minimal import load
from xorjax.minimal.block_model import BlockModel
from xorjax.report.words import printable
from xorjax.store.checkpoint import INDEX
from xorjax.study.own_data.records import MAX_DATA_BYTES, read_inputs
from xorjax.study.table_file import parse_bit_rows
from xorjax.study.text import MAX_BYTES, decode, is_file, read_text
from xorjax.tasks.truth_table import Row, all_rows


def predict(
    model: Annotated[str, Argument(help="The folder of a saved model.")],
    inputs: Annotated[
        list[str] | None,
        Argument(help="Rows such as 01 or -1,1, or text in quotes; a file of them; or - for standard input."),
    ] = None,
    logit_bias: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="The model's plug-in, if its file has moved or changed.")
    ] = None,
) -> None:
    """Print a saved model's predictions: CSV for a block, and a line an input for a Transformer."""
    for given in inputs or ():
        if given and is_file(Path(given, INDEX)):
            raise InputError(
                f"{model} and {given} are both models; name one. The column saved_as of cells.csv has the latest"
            )
    loaded = load(model, logit_bias=logit_bias)
    if isinstance(loaded, BlockModel):
        _predict_rows(loaded, inputs)
    else:
        _predict_lines(loaded, inputs)


def _predict_lines(loaded: Any, inputs: list[str] | None) -> None:
    if not inputs:
        raise InputError('give the inputs: text in quotes, such as "3 1 2", a file with one input a line, or -')
    notes: list[str] = []
    lines, column = [], loaded._task["input_column"]
    for given in inputs:
        source, text = _text(given, MAX_DATA_BYTES, notes)
        if text == given and re.fullmatch(r"\S+\.(txt|csv|tsv|jsonl)", given):
            raise InputError(f"cannot read {given}: there is no such file")
        lines += [given] if text == given else read_inputs(text, source, column, notes) if text else []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        outputs = loaded.predict(lines)
    for note in (*notes, *(warning.message for warning in caught)):
        print(printable(f"warning: {note}"), file=sys.stderr)
    for output in outputs:
        line = (" ".join(map(str, output)) if isinstance(output, list) else str(output)).replace("\n", "\\n")
        print(printable(line) if sys.stdout.isatty() else line)


def _predict_rows(loaded: BlockModel, inputs: list[str] | None) -> None:
    width = loaded.num_inputs
    # `predict MODEL 0 1` is one row, written with spaces.
    if inputs and len(inputs) == width and all(bit in ("0", "1", "-1", "+1") for bit in inputs):
        inputs = [",".join(inputs)]
    rows = [row for given in inputs for row in _rows(given, width)] if inputs else list(all_rows(width))
    print(",".join([*(f"x{j + 1}" for j in range(width)), "probability", "prediction"]))
    for row, probability, label in zip(rows, loaded.predict_proba(rows), loaded.predict(rows), strict=True):
        print(",".join([*map(str, row), f"{probability:.6f}", str(label)]))


def _text(given: str, limit: int = MAX_BYTES, notes: list[str] | None = None) -> tuple[str, str]:
    """What to call an input in messages, and its text."""
    if given == "-":
        return "standard input", decode(sys.stdin.buffer.read(limit + 1), "standard input", limit, notes)
    if is_file(Path(given)):
        return given, read_text(Path(given), limit, notes)
    return f"{given!r}, which is no file,", given


def _rows(given: str, width: int) -> tuple[Row, ...]:
    source, text = _text(given)
    if set(text) <= set("01\n"):
        text = "\n".join(",".join(line) for line in text.split("\n"))
    rows = parse_bit_rows(text, source).rows
    if len(rows[0]) != width:
        raise InputError(f"{source} has {len(rows[0])} columns, but the model takes {width} inputs and no label")
    return rows
