"""Reads a file that has a row for each run."""

import re
import shlex
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np

from xorjax.core.errors import InputError
from xorjax.core.formatting import visible
from xorjax.stats.paired import Floats
from xorjax.store.tables import unguarded
from xorjax.tasks.files.numbers import (
    Mark,
    are_mostly_numbers,
    is_missing,
    is_number,
    read_numbers,
    shared_mark,
    shown_mark,
)
from xorjax.tasks.files.table import Row, column_index, folded, read_table
from xorjax.tasks.files.text import FileFormat, Source, read_text

MAX_RUNS = 1_000_000
NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity|\N{INFINITY})", re.IGNORECASE)
_SUMMARIES = re.compile(r"mean|avg|average|median|std\w*|sd|sem?|min|max|best|sum|total|all|overall", re.IGNORECASE)
_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass(frozen=True, eq=False)
class RunTable:
    """The cells of a file of runs, by the name of their column."""

    source: Source
    lines: list[int]
    columns: dict[str, list[str]]
    seed: str
    """This column pairs the runs."""
    decimal: Mark | None
    """This is the decimal mark, if the user has given one."""
    usual_mark: Mark | None

    def place(self, run: int) -> str:
        return self.source.at(self.lines[run])

    def named(self, name: str) -> str:
        """Gives the column of that name, as the file spells it."""
        names = list(self.columns)
        return names[column_index(names, visible(name), self.source.name)]

    def find(self, *names: str) -> str | None:
        """Gives the first of these columns that the file has, in any case."""
        return next((column for name in names for column in self.columns if folded(column) == folded(name)), None)

    def is_numeric(self, name: str) -> bool:
        return are_mostly_numbers([cell for cell in set(self.columns[name]) if not NOT_FINITE.fullmatch(cell)])

    def is_boolean(self, name: str) -> bool:
        words = {cell.lower() for cell in set(self.columns[name]) if not is_missing(cell)}
        return bool(words) and words <= _BOOLEANS.keys()

    def is_percent(self, name: str) -> bool:
        return any(cell.endswith("%") for cell in self.columns[name])

    def numbers(self, name: str) -> Floats:
        """Reads a column, with NaN where it has no finite value. True is 1, and 50% is 0.5."""
        cells = ["" if NOT_FINITE.fullmatch(cell) else cell for cell in self.columns[name]]
        if self.is_boolean(name):
            return np.array([_BOOLEANS.get(cell.lower(), np.nan) for cell in cells])
        values = read_numbers({name: cells}, self.place, self._mark(name), self.usual_mark)[:, 0]
        return values / 100 if self.is_percent(name) else values

    def labels(self, name: str) -> list[str]:
        """Reads a column as levels, which are text as it was typed: the versions 1.1 and 1.10 are two.

        But a version has no exponent, and a level has every seed. So 1e-3, or 0.250 in a few rows, joins an equal one.
        """
        cells, has_decimal_comma = self.columns[name], self._mark(name) == ","
        seeds_of: dict[str, set[str]] = defaultdict(set)
        for cell, seed in zip(cells, cells if name == self.seed else self._seeds, strict=True):
            seeds_of[cell].add(seed)
        seed_count = len(set().union(*seeds_of.values()))
        may_join = {cell: len(seeds) < seed_count or "e" in cell.lower() for cell, seeds in seeds_of.items()}
        first_spelling: dict[str | float, str] = {}
        label_of = {}
        for cell in sorted(may_join, key=may_join.__getitem__):
            text = cell.replace(",", ".") if has_decimal_comma and is_number(cell) and "." not in cell else cell
            label = text.lower() if text.lower() in ("true", "false") else visible(unicodedata.normalize("NFC", text))
            first = first_spelling.setdefault(level_key(label), label)
            label_of[cell] = first if may_join[cell] else label
        return [label_of[cell] for cell in cells]

    def _mark(self, name: str) -> Mark | None:
        return self.decimal or shown_mark(self.columns[name]) or self._shared_mark

    @cached_property
    def _shared_mark(self) -> Mark | None:
        return shared_mark(shown_mark(cells) for name, cells in self.columns.items() if self.is_numeric(name))

    @cached_property
    def _seeds(self) -> list[str]:
        return self.labels(self.seed)


def level_key(label: str) -> str | float:
    """Gives what two spellings of one level have in common. Long whole numbers, such as seeds, keep every digit."""
    if re.fullmatch(r"[+-]?(0|[1-9]\d{0,30})", label):
        return int(label)
    return float(label) if re.fullmatch(r"[+-]?(\d*\.\d+|\d+\.?(?=[eE]))([eE][+-]?\d+)?", label) else label


def read_run_table(path: Path, keys: FileFormat, decimal: Mark | None, seed: str) -> RunTable:
    """Reads the rows below the header, which is the first row that names the column of the `seed`."""
    source = Source(str(path), keys, is_data=True)

    def score(cells: list[str]) -> int:
        return 2 if len(cells) > 1 and folded(seed) in map(folded, cells) else 0

    def refuse(rows: list[Row], start: int) -> NoReturn:
        if not rows:
            raise InputError(f"{path} is empty")
        header = list(filter(None, rows[start][1]))
        likely = next((name for name in header if re.search("seed|random.?state", name, re.IGNORECASE)), "COLUMN")
        raise InputError(
            f"{path} has no column {seed!r} beside others; its header seems to be: {', '.join(header)[:300]}. "
            f"Runs are paired by their seed, so name its column with --seed {shlex.quote(likely[:60])}"
        )

    table = read_table(read_text(path, source), source, score, refuse, title_rows=20)
    rows = [(line, cells) for line, cells in table.rows if not cells[0].startswith("# ") or any(cells[1:])]
    if not rows:
        raise InputError(f"{path} has no runs below its header")
    if len(rows) > MAX_RUNS:
        raise InputError(f"{path} has {len(rows):,} runs, and the limit is {MAX_RUNS:,}")
    table = replace(table, rows=rows)
    table.check_short_rows()
    # A column without a name is a margin, or the index that pandas writes.
    names = [visible(name) if not re.fullmatch(r"Unnamed: [\d.]+", name) else "" for name in table.names]
    indices = {name: column_index(names, name, table.place) for name in names if name}
    columns = {name: [unguarded(cell).strip() for cell in table.column(i)] for name, i in indices.items()}
    seed = list(columns)[column_index(list(columns), visible(seed), source.name)]
    for (line, _), cell in zip(rows, columns[seed], strict=True):
        if is_missing(cell):
            raise InputError(f"{source.at(line)} has no seed. If it is no run, delete it")
        if _SUMMARIES.fullmatch(cell):
            raise InputError(f"{source.at(line)} has the seed {cell!r}, so it sums up other runs. Delete such rows")
    return RunTable(source, [line for line, _ in rows], columns, seed, decimal, table.usual_mark)
