"""Reads the metrics of a table of runs: their values, which way is better, and which runs diverged."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from xorjax.analyses.compare.cells import Layout
from xorjax.analyses.compare.table import RunTable, is_not_finite
from xorjax.core.errors import InputError
from xorjax.metrics.names import SOLVED, SOLVED_STEP, direction, plain_name, value_range
from xorjax.stats.design import Measurements
from xorjax.stats.paired import Floats
from xorjax.tasks.files.numbers import is_missing, is_number

_QUALIFIERS = re.compile(
    r"((train(ing)?|val(id(ation)?)?|dev|test|eval(uation)?|cv|split\d+|metrics?|summary|values|user_attrs"
    r"|best|final|last|max|min(?!_probability)|mean|avg|average|median|total|macro|micro|weighted|balanced"
    r"|binary|(sparse_)?categorical|top_?\d+|token|noisy|log)_)*"
)
"""The words that may stand before a metric's name, and are sure to leave its direction as it is."""
_MINUS = re.compile(r"(?<!\w)[-\N{MINUS SIGN}]\w")
_IDENTIFIER = re.compile(r"(\w+_)?(id|index|idx|date|timestamp)|run|row|no|number|")
_STEPS = ("steps", "max_steps", "total_steps", "train_steps")
_TAKEN = ("diverged", "description", "file", "allow_pickle")
"""Names under which a folder cannot store a metric."""


def metric_name(column: str) -> str:
    """What the results call a column: its own name, but for those with a meaning of their own in xorjax."""
    if plain_name(column) in (SOLVED, SOLVED_STEP):
        return plain_name(column)
    return f"{column} (metric)" if column in _TAKEN or column.startswith("rivals.") else column


def named_direction(table: RunTable, column: str) -> int:
    """Gives 1 where a column's name says that higher is better, -1 where lower is, and 0 where that would be a guess.

    An unknown word may turn a metric round, as in `neg_log_loss` or `steps_to_accuracy`. So may a minus sign, be it in
    the name or before every value.
    """
    name, _, length = _QUALIFIERS.sub("", plain_name(column), count=1).partition("_at_")
    has_other_words = direction(name.partition("_")[2]) or (length and not length.isdecimal())
    if not direction(name) or has_other_words or _MINUS.search(column):
        return 0
    are_negative = {cell.startswith(("-", "\N{MINUS SIGN}")) for cell in set(table.columns[column]) if is_number(cell)}
    return 0 if are_negative == {True} and value_range(name)[0] >= 0 else direction(name)


def is_result(table: RunTable, column: str) -> bool:
    """Whether a column has a metric's name and values. A column `loss` that names loss functions does not."""
    is_blank = all(is_missing(cell) or is_not_finite(cell) for cell in table.columns[column])
    return bool(named_direction(table, column)) and (is_blank or table.is_numeric(column) or table.is_switch(column))


def other_metrics(table: RunTable, layout: Layout, taken: Collection[str]) -> list[str]:
    """The columns of numbers that are named as metrics or vary from seed to seed, but do not just number the runs."""

    def is_measured(column: str) -> bool:
        if plain_name(column) == SOLVED and table.is_switch(column):
            # A sweep whose task has no threshold writes false for every run.
            return bool(np.nansum(table.numbers(column)))
        return is_result(table, column) or (table.is_numeric(column) and not _IDENTIFIER.fullmatch(plain_name(column)))

    used = (layout.seed, *layout.labels, *taken)
    return [column for column in table.columns if column not in used and is_measured(column)]


def measure(
    table: RunTable,
    layout: Layout,
    metric: str,
    others: Sequence[str],
    directions: Mapping[str, int],
    said_diverged: NDArray[np.bool_],
) -> Measurements:
    """Reads `metric`, and those of the `others` that have no fault. `directions` overrule the columns' names."""
    diverged = said_diverged | _is_undefined(table, metric)
    values, own_directions = {}, {}
    for column in (column for column in table.columns if column == metric or column in others):
        name, sign = metric_name(column), directions.get(column, named_direction(table, column))
        is_censored = name == SOLVED_STEP and column not in directions
        try:
            values[name] = read_steps(table, column) if is_censored else _values(table, layout, column, diverged, sign)
        except InputError as error:
            if column == metric:
                raise
            table.source.notes.append(f"{error}. The column is left out")
            continue
        if column in directions or sign != direction(name):
            own_directions[name] = sign
    arranged = {name: own[layout.runs] for name, own in values.items()}
    return Measurements(diverged[layout.runs], arranged, directions=own_directions)


def _is_undefined(table: RunTable, metric: str) -> NDArray[np.bool_]:
    """Marks the runs whose metric is nan, or an infinity that it cannot be. They diverged, whatever their state."""
    is_not_a_number = np.array(list(map(is_not_finite, table.columns[metric])))
    return is_not_a_number & (_infinities(table, metric) == 0) & (metric_name(metric) != SOLVED_STEP)


def _infinities(table: RunTable, column: str) -> Floats:
    """Gives the infinite values that the metric can have, such as a perplexity's, and 0 for every other run."""
    low, high = value_range(column)
    values = np.array(
        [float(cell.replace("\N{INFINITY}", "inf")) if is_not_finite(cell) else 0 for cell in table.columns[column]]
    )
    return np.where((values == low) | (values == high), values, 0)


def _values(table: RunTable, layout: Layout, column: str, diverged: NDArray[np.bool_], sign: int) -> Floats:
    values, cells = table.numbers(column), table.columns[column]
    is_blank = np.isnan(values) & ~diverged & ~np.array(list(map(is_not_finite, cells)))
    infinities = _infinities(table, column)
    values = np.where(infinities == 0, values, infinities)
    # A cell may lack a metric altogether. But a gap among its runs would be scored as a failure, which it may not be.
    has_values = ~np.isnan(values[layout.runs]).all(1, keepdims=True)
    gaps = layout.runs[is_blank[layout.runs] & has_values]
    if len(gaps) and sign:
        raise InputError(
            f"{table.place(gaps.min())}: {column!r} has no value. Write nan if the run diverged, "
            "and it counts as a failure"
        )
    if not has_values.any():
        raise InputError(f"{table.source.name}: {column!r} holds no number")
    if metric_name(column) != SOLVED:
        return np.where(diverged, np.nan, values)
    _check(table, column, np.isin(values, (0, 1)), values, "true or false. Rename a column that holds a share")
    return np.where(diverged, 0, values)


def read_steps(table: RunTable, column: str) -> Floats:
    """Reads the step at which each run solved, with infinity for one that never did."""
    values = table.numbers(column)
    _check(table, column, _is_count(values), values, "a whole number of steps, or nothing if the run never got there")
    return np.where(np.isnan(values), np.inf, values)


def _is_count(values: Floats) -> NDArray[np.bool_]:
    return (values >= 0) & (values == values.round())


def _check(table: RunTable, column: str, is_valid: NDArray[np.bool_], values: Floats, expected: str) -> None:
    if len(faults := np.flatnonzero(~is_valid & ~np.isnan(values))):
        raise InputError(
            f"{table.place(faults[0])}: {column!r} is {table.columns[column][faults[0]]!r}; expected {expected}"
        )


def last_steps(table: RunTable, layout: Layout, solved_steps: Floats, given: int | None) -> tuple[list[int], str]:
    """Finds how long each cell's runs were watched, and says how. `solved_steps` are as (cells, seeds).

    It gives no steps if some run never reached the threshold, and nothing says how long that run had.
    """
    column = table.find(*_STEPS)
    if given:
        steps, origin = np.full(len(solved_steps), given), f"in {given:,} steps"
    elif column and column in layout.labels and _is_count(counts := table.numbers(column)[layout.runs[:, 0]]).all():
        steps, origin = counts.astype(np.int64), f"in the steps that the column {column} gives"
    elif np.isinf(solved_steps).any():
        return [], ""
    else:
        return [int(solved_steps.max())] * len(solved_steps), ""
    if len(late := layout.runs[np.isfinite(solved_steps) & (solved_steps > steps[:, None])]):
        advice = f"--steps {given} is too low" if given else "Give the runs' --steps"
        raise InputError(f"{table.place(late.min())}: the run's {SOLVED_STEP} is after its last step. {advice}")
    return steps.tolist(), origin
