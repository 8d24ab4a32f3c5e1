"""Writes result tables as CSV that is safe to open in a spreadsheet."""

import io
from pathlib import Path
from typing import IO, Any

import pandas as pd

from xorjax.store.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as file:
        _write(file, table)


def csv_bytes(table: pd.DataFrame) -> bytes:
    file = io.BytesIO()
    _write(file, table)
    return file.getvalue()


def _write(file: IO[bytes], table: pd.DataFrame) -> None:
    written = table.copy(deep=False)
    for name, column in table.items():
        if pd.api.types.is_bool_dtype(column) or not pd.api.types.is_numeric_dtype(column):
            written[name] = column.map({value: _as_text(value) for value in column.dropna().unique().tolist()})
    header = [_as_text(name) for name in table.columns]
    written.to_csv(file, header=header, index=False, lineterminator="\n", encoding="utf-8", errors="backslashreplace")


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{value}"
    return str(value)
