"""Reads a file that has a row for each run."""

import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from xorjax.core.errors import InputError
from xorjax.core.formatting import visible
from xorjax.stats.paired import Floats
from xorjax.store.tables import unguarded
from xorjax.tasks.files.numbers import Mark, are_mostly_numbers, is_missing, is_number, read_numbers, shown_mark
from xorjax.tasks.files.table import Row, cell_at, check_widths, folded, named_column, read_rows
from xorjax.tasks.files.text import FileFormat, Source, read_text

SEED = "seed"
MAX_RUNS = 1_000_000
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity|\N{INFINITY})", re.IGNORECASE)
_ASIDE = re.compile(r"(:?---+:?|```\w*)?")
"""A cell of the rule under a Markdown header, or of a code fence."""
_SUMMARIES = re.compile(r"mean|avg|average|median|std\w*|sd|sem?|min|max|best|sum|total|all|overall", re.IGNORECASE)
_SWITCHES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass(frozen=True, eq=False)
class RunTable:
    source: Source
    lines: list[int]
    """Each run's line in the file."""
    columns: dict[str, list[str]]
    decimal: Mark | None
    """The decimal mark, if the user has said."""
    usual_mark: Mark | None
    seed_name: str
    """What the user calls the column that pairs the runs."""

    @cached_property
    def seed(self) -> str:
        return self.named(self.seed_name)

    def place(self, run: int) -> str:
        return self.source.at(self.lines[run])

    def named(self, name: str) -> str:
        """The column of that name, as the file spells it."""
        names = list(self.columns)
        return names[named_column(names, visible(name), self.source.name)]

    def find(self, *names: str) -> str | None:
        """The first of these columns that the file has, in any case."""
        own = {folded(name): name for name in reversed(self.columns)}
        return next((own[folded(name)] for name in names if folded(name) in own), None)

    def is_numeric(self, name: str) -> bool:
        return are_mostly_numbers(list({cell for cell in self.columns[name] if not is_not_finite(cell)}))

    def is_switch(self, name: str) -> bool:
        words = {cell.lower() for cell in self.columns[name] if not is_missing(cell)}
        return bool(words) and words <= _SWITCHES.keys()

    def is_percent(self, name: str) -> bool:
        return any(cell.endswith("%") for cell in self.columns[name])

    def numbers(self, name: str) -> Floats:
        """Reads a column, with NaN where it has no finite value. True is 1, and 50% is 0.5."""
        cells = ["" if is_not_finite(cell) else cell for cell in self.columns[name]]
        if self.is_switch(name):
            return np.array([_SWITCHES.get(cell.lower(), np.nan) for cell in cells])
        mark = self.decimal or shown_mark(cells) or self._shared_mark
        values = read_numbers({name: cells}, self.place, mark, self.usual_mark)[:, 0]
        return values / 100 if self.is_percent(name) else values

    @cached_property
    def _shared_mark(self) -> Mark | None:
        marks = {shown_mark(cells) for name, cells in self.columns.items() if self.is_numeric(name)} - {None}
        return marks.pop() if len(marks) == 1 else None

    def labels(self, name: str) -> list[str]:
        """Reads a column as levels, which are text as it was typed: the versions 1.1 and 1.10 are two.

        But a version has no exponent, and a level has every seed. So 1e-3, or 0.250 in a few rows, joins an equal one.
        """
        cells = self.columns[name]
        has_decimal_comma = (self.decimal or shown_mark(cells) or self._shared_mark) == ","
        seeds_of: dict[str, set[str]] = defaultdict(set)
        for cell, seed in zip(cells, cells if name == self.seed else self._seeds, strict=True):
            seeds_of[cell].add(seed)
        seed_count = len(set().union(*seeds_of.values()))
        first_spelling: dict[str | float, str] = {}
        label_of = {}
        may_join = {cell: len(seeds) < seed_count or "e" in cell.lower() for cell, seeds in seeds_of.items()}
        for cell in sorted(may_join, key=may_join.__getitem__):
            label = cell.replace(",", ".") if has_decimal_comma and is_number(cell) and "." not in cell else cell
            label = (
                label.lower() if label.lower() in ("true", "false") else visible(unicodedata.normalize("NFC", label))
            )
            first = first_spelling.setdefault(level_key(label), label)
            label_of[cell] = first if may_join[cell] else label
        return [label_of[cell] for cell in cells]

    @cached_property
    def _seeds(self) -> list[str]:
        return self.labels(self.seed)


def level_key(label: str) -> str | float:
    """What two spellings of one level have in common. Long whole numbers, such as seeds, keep every digit."""
    if re.fullmatch(r"[+-]?(0|[1-9]\d{0,30})", label):
        return int(label)
    return float(label) if re.fullmatch(r"[+-]?(\d*\.\d+|\d+\.?(?=[eE]))([eE][+-]?\d+)?", label) else label


def is_not_finite(cell: str) -> bool:
    return bool(_NOT_FINITE.fullmatch(cell))


def read_run_table(path: Path, keys: FileFormat, decimal: Mark | None, seed: str = SEED) -> RunTable:
    """Reads the rows below the header, which is the first row that names the column of the `seed`."""
    source = Source(str(path), keys, is_data=True)
    text = read_text(path, source)
    rows = read_rows(text, source, _DELIMITERS, partial(_fitness, seed))
    rows = [(line, cells) for line, cells in rows if not all(map(_ASIDE.fullmatch, cells))]
    start = _header_index(rows, seed)
    if start is None:
        raise InputError(_no_seed_column(rows, source, seed))
    header_line, header = rows[start]
    # Two appended exports repeat their header.
    body = [(line, cells) for line, cells in rows[start + 1 :] if cells != header and not _is_comment(cells)]
    _check_rows(body, header, source)
    names = _names(header, source.at(header_line))
    columns = {name: [unguarded(cell_at(cells, index)).strip() for _, cells in body] for index, name in names.items()}
    # Those who write semicolons mostly write decimal commas too, so there 1.200 is in doubt.
    usual: Mark | None = None if ";" in text.split("\n", header_line)[header_line - source.first_line] else "."
    table = RunTable(source, [line for line, _ in body], columns, decimal, usual, seed)
    _check_seeds(table)
    return table


def _check_seeds(table: RunTable) -> None:
    for run, seed in enumerate(table.columns[table.seed]):
        if is_missing(seed):
            raise InputError(f"{table.place(run)} has no seed. If it is no run, delete it")
        if _SUMMARIES.fullmatch(seed):
            raise InputError(f"{table.place(run)} has the seed {seed!r}, so it sums up other runs. Delete such rows")


def _header_index(rows: list[Row], seed: str) -> int | None:
    is_header = (len(cells) > 1 and folded(seed) in map(folded, cells) for _, cells in rows[:_TITLE_ROWS])
    return next((index for index, found in enumerate(is_header) if found), None)


def _fitness(seed: str, rows: list[Row]) -> float:
    """Ranks delimiters by whether they show a header, and then by how many cells they give."""
    return (_header_index(rows, seed) is not None) * 2**20 + sum(len(cells) - 1 for _, cells in rows[:_TITLE_ROWS])


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(cells[1:])


def _no_seed_column(rows: list[Row], source: Source, seed: str) -> str:
    if not rows:
        return f"{source.name} is empty"
    filled = [list(filter(None, cells)) for _, cells in rows[:_TITLE_ROWS]]
    # A title has few cells, and a header may lack one, such as the name of an index.
    header = next(cells for cells in filled if 2 * len(cells) > max(map(len, filled)))
    likely = next((name for name in header if re.search("seed|random.?state", name, re.IGNORECASE)), "COLUMN")
    return (
        f"{source.name} has no column {seed!r} beside others; its header seems to be: {', '.join(header)[:300]}. "
        f"Runs are paired by their seed, so name its column with --seed {shlex.quote(likely[:60])}"
    )


def _check_rows(body: list[Row], header: list[str], source: Source) -> None:
    if not body:
        raise InputError(f"{source.name} has no runs below its header")
    if len(body) > MAX_RUNS:
        raise InputError(f"{source.name} has {len(body):,} runs, and the limit is {MAX_RUNS:,}")
    check_widths(body, len(header), source)
    # A row may leave out the empty cells at its end. But if most rows fill those, its values may have shifted.
    filled = Counter(index for _, cells in body for index, cell in enumerate(cells) if cell)
    last = max((index for index, count in filled.items() if 2 * count > len(body)), default=0)
    if short := [line for line, cells in body if len(cells) <= last]:
        raise InputError(f"{source.at(short[0])} ends before its column {header[last]!r}")


def _names(header: list[str], place: str) -> dict[int, str]:
    """The columns' names by their index. One without a name is a margin, or the index that pandas writes."""
    names = {i: visible(name) for i, name in enumerate(header) if name and not re.fullmatch(r"Unnamed: [\d.]+", name)}
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise InputError(f"{place} has {count} columns named {name!r}")
    return names
