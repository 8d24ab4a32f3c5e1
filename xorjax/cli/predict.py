"""`xorjax predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from xorjax.errors import InputError
from xorjax.minimal import load
from xorjax.minimal.block_model import BlockModel
from xorjax.report.words import printable
from xorjax.study.table_file import parse_bit_rows
from xorjax.study.text import MAX_BYTES, decode, is_file, read_text
from xorjax.tasks.truth_table import Row, all_rows


def predict(
    model: Annotated[str, Argument(help="The folder of a saved model.")],
    inputs: Annotated[
        list[str] | None,
        Argument(help="Rows such as 01 or -1,1, or tokens in quotes; a file of them; or - for standard input."),
    ] = None,
) -> None:
    """Print a saved model's predictions: CSV for a block, and a line an input for a Transformer."""
    loaded = load(model)
    if isinstance(loaded, BlockModel):
        _predict_rows(loaded, inputs)
        return
    if not inputs:
        raise InputError('give the inputs: tokens in quotes, such as "3 1 2", a file with one input a line, or -')
    lines = [line for given in inputs for line in _text(given)[1].removesuffix("\n").split("\n")]
    for output in loaded.predict(lines):
        print(printable(" ".join(map(str, output)) if isinstance(output, list) else str(output)))


def _predict_rows(loaded: BlockModel, inputs: list[str] | None) -> None:
    width = loaded.num_inputs
    # `predict MODEL 0 1` is one row, written with spaces.
    if inputs and len(inputs) == width and all(bit in ("0", "1", "-1", "+1") for bit in inputs):
        inputs = [",".join(inputs)]
    rows = [row for given in inputs for row in _rows(given, width)] if inputs else list(all_rows(width))
    print(",".join([*(f"x{j + 1}" for j in range(width)), "probability", "prediction"]))
    for row, probability, label in zip(rows, loaded.predict_proba(rows), loaded.predict(rows), strict=True):
        print(",".join([*map(str, row), f"{probability:.6f}", str(label)]))


def _text(given: str) -> tuple[str, str]:
    """What to call an input in messages, and its text."""
    if given == "-":
        return "standard input", decode(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input")
    return (given, read_text(Path(given))) if is_file(Path(given)) else (f"{given!r}, which is no file,", given)


def _rows(given: str, width: int) -> tuple[Row, ...]:
    source, text = _text(given)
    if set(text) <= set("01\n"):
        text = "\n".join(",".join(line) for line in text.split("\n"))
    rows = parse_bit_rows(text, source).rows
    if len(rows[0]) != width:
        raise InputError(f"{source} has {len(rows[0])} columns, but the model takes {width} inputs and no label")
    return rows
