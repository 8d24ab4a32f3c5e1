"""Truth tables, complete or partial. XOR is `named_table("xor")`: 00 -> 0, 01 -> 1, 10 -> 1, 11 -> 0."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.core.errors import InputError, suggestion

MAX_INPUTS = 8

Bits = tuple[int, ...]

_RULES: dict[str, Callable[[Bits], int]] = {
    "xor": lambda row: sum(row) % 2,
    "xnor": lambda row: 1 - sum(row) % 2,
    "and": all,
    "or": any,
    "nand": lambda row: not all(row),
    "nor": lambda row: not any(row),
    "parity": lambda row: sum(row) % 2,
    "majority": lambda row: 2 * sum(row) > len(row),
}


@dataclass(frozen=True)
class TruthTable:
    """Distinct rows of bits in counting order, with their labels. The other fields are for display only."""

    rows: tuple[Bits, ...]
    labels: tuple[int, ...]
    name: str = field(default="table", compare=False)
    read_as: str = field(default="", compare=False)
    """Which columns of its file became the inputs and the label."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What the user must be warned of."""

    @property
    def num_inputs(self) -> int:
        return len(self.rows[0])

    @property
    def tokens(self) -> NDArray[np.float64]:
        """The rows as the block reads them: -1 for 0, +1 for 1."""
        return 2.0 * np.array(self.rows) - 1

    @property
    def signs(self) -> NDArray[np.float64]:
        """The sign that each row's logit must have."""
        return 2.0 * np.array(self.labels) - 1

    @property
    def code(self) -> str:
        """The outputs in counting order, with `-` for a row that the table leaves open."""
        label_of = dict(zip(self.rows, self.labels, strict=True))
        return "".join(str(label_of.get(row, "-")) for row in all_rows(self.num_inputs))


def all_rows(num_inputs: int) -> tuple[Bits, ...]:
    return tuple(itertools.product((0, 1), repeat=num_inputs))


def row_text(row: Bits) -> str:
    return "".join(map(str, row))


def is_table_name(name: str) -> bool:
    return name.strip().lower().partition(":")[0] in (*_RULES, "table")


def named_table(name: str) -> TruthTable:
    """The table for `xor`, `parity:3`, `table:0110` and the like."""
    rule, colon, argument = (part.strip() for part in name.lower().partition(":"))
    if rule == "table":
        return _coded_table(argument, name)
    if rule not in _RULES:
        hint = suggestion(rule, [*_RULES, "table:0110"])
        raise InputError(f"unknown task {name!r}: it is neither a truth table's name nor a file. {hint}")
    if not colon:
        argument = "3" if rule in ("parity", "majority") else "2"
    if not (argument.isdecimal() and len(argument) < 9):
        raise InputError(f"task {name!r}: give the number of inputs after the colon, as in {rule}:3")
    check_num_inputs(int(argument), f"task {name!r}")
    rows = all_rows(int(argument))
    return TruthTable(rows, tuple(int(_RULES[rule](row)) for row in rows), name)


def _coded_table(code: str, name: str) -> TruthTable:
    num_inputs = len(code).bit_length() - 1
    if set(code) - set("01-") or len(code) != 2**num_inputs:
        raise InputError(
            f"task {name!r}: after 'table:' come 2, 4, 8, ... outputs in counting order, "
            "each 0, 1 or - (left open), as in table:0110"
        )
    check_num_inputs(num_inputs, "the table")
    entries = zip(all_rows(num_inputs), code, strict=True)
    return table_from_rows(((row_text(row), row, int(bit)) for row, bit in entries if bit != "-"), name)


def check_num_inputs(count: int, source: str) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InputError(f"{source} has {count} inputs; a truth table has from 1 to {MAX_INPUTS}")


def table_from_rows(entries: Iterable[tuple[str, Bits, int]], name: str) -> TruthTable:
    """A table from (place, inputs, label) in any order. Repeats are merged; `place` names a row in errors."""
    seen: dict[Bits, tuple[str, int]] = {}
    for place, row, label in entries:
        first_place, first_label = seen.setdefault(row, (place, label))
        if label != first_label:
            raise InputError(
                f"{name}: {first_place} and {place} contradict each other: "
                f"inputs {row_text(row)} are labelled {first_label} and {label}"
            )
    if not seen:
        raise InputError(f"{name}: the table has no rows")
    rows = tuple(sorted(seen))
    return TruthTable(rows, tuple(seen[row][1] for row in rows), name)


def table_from_arrays(inputs: ArrayLike, labels: ArrayLike) -> TruthTable:
    rows, outputs = as_bits(inputs, "X"), as_bits(labels, "y")
    if rows.ndim != 2 or outputs.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(
            f"expected X of shape (rows, inputs) and y of shape (rows,), got {rows.shape} and {outputs.shape}"
        )
    check_num_inputs(rows.shape[1], "X")
    pairs = enumerate(zip(rows.tolist(), outputs.ravel().tolist(), strict=True))
    return table_from_rows(((f"X[{i}]", tuple(row), label) for i, (row, label) in pairs), "(X, y)")


def as_bits(values: ArrayLike | Sequence[Bits], name: str) -> NDArray[np.int8]:
    """Converts 0/1, -1/+1 or booleans to 0/1."""
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of 0/1, -1/1 or booleans: {error}") from None
    is_bad = ~np.isin(numbers, (-1, 0, 1))
    if is_bad.any():
        place = np.argwhere(is_bad)[0].tolist()
        raise InputError(f"{name}{place} is {numbers[tuple(place)]:g}; expected 0/1, -1/1 or booleans")
    if numbers.ndim and ((numbers == -1).any(axis=0) & (numbers == 0).any(axis=0)).any():
        raise InputError(f"a column of {name} holds both -1 and 0; write its bits as 0/1 or as -1/1")
    return (numbers > 0).astype(np.int8)
