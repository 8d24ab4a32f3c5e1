"""Reads the results of a table of runs: how each run ended, its metrics, and which way is better."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from xorjax.analyses.compare.cells import RunGrid
from xorjax.analyses.compare.table import NOT_FINITE, RunTable
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, listed, visible
from xorjax.metrics import SOLVED, SOLVED_STEP, direction, plain_name, value_range
from xorjax.stats.design import Measurements
from xorjax.stats.paired import Floats
from xorjax.tasks.files.numbers import is_missing, is_number

_FINISHED = {"ok", "finished", "complete", "completed", "done", "success", "succeeded", "successful", "0"}
_UNFINISHED = {"crashed", "failed", "fail", "failure", "error", "killed", "pruned", "preempted", "interrupted"}
_UNFINISHED |= {"aborted", "cancelled", "canceled", "stopped", "timeout", "oom", "running", "pending", "waiting"}
_STATES = {*_FINISHED, *_UNFINISHED, "diverged"} - {"0"}
_STATE_COLUMN = re.compile(r"(\w+_)?(status|(exit|return)_?code)")
_ERROR_COLUMN = re.compile(r"(err|error|exception|traceback|failure)s?(_(message|msg|reason|type))?")
_BOOLEAN_COLUMNS = ("finished", "completed", "diverged", "failed", "crashed", "killed")
_QUALIFIERS = re.compile(
    r"((train(ing)?|val(id(ation)?)?|dev|test|eval(uation)?|cv|split\d+|metrics?|summary|values|user_attrs"
    r"|best|final|last|max|min(?!_probability)|mean|avg|average|median|total|macro|micro|weighted|balanced"
    r"|binary|(sparse_)?categorical|top_?\d+|token|noisy|log)_)*"
)
"""These words may stand before a metric's name, and are sure to leave its direction as it is."""
_MINUS = re.compile(r"(?<!\w)[-\N{MINUS SIGN}]\w")
_ID_COLUMN = re.compile(r"(\w+_)?(id|index|idx|date|timestamp)|run|row|no|number|")
_RESERVED = ("diverged", "description", "file", "allow_pickle")  # a folder cannot store a metric under these names


def run_states(table: RunTable, column: str) -> list[str]:
    """Reads how each run ended. Gives nothing if the column holds something else, as `d_state` does."""
    name, cells = plain_name(column), table.columns[column]
    last_word, words = name.rpartition("_")[2], {_state(cell) for cell in set(cells)}
    if last_word in _BOOLEAN_COLUMNS and words <= {"true", "false", "yes", "no", "1", "0", ""}:
        otherwise = "unfinished" if last_word in _FINISHED else "finished"
        return [last_word if _state(cell) in ("true", "yes", "1") else otherwise for cell in cells]
    if _ERROR_COLUMN.fullmatch(name) and not table.is_numeric(column) and any(map(is_missing, cells)):
        return ["finished" if is_missing(cell) else "failed" for cell in cells]
    name_says_so = _STATE_COLUMN.fullmatch(name) or (name == "state" and not table.is_numeric(column))
    values_say_so = words & _STATES if last_word == "state" else words <= _STATES and words & _FINISHED
    return list(map(_state, cells)) if words != {""} and (name_says_so or values_say_so) else []


def _state(text: str) -> str:
    """Spells a state one way. Python writes a member of an enumeration as `TrialState.COMPLETE`."""
    return re.sub(r"^[a-z]+\.(?=[a-z])|\.0$", "", visible(text).lower())


def failed_runs(
    table: RunTable, states: Mapping[str, list[str]], finished: Sequence[str], diverged: Sequence[str]
) -> NDArray[np.bool_]:
    """Marks the runs whose state means that they diverged. `finished` and `diverged` are states that the user names.

    A run in any other state is refused. The file cannot say whether the model was at fault, or the machine.
    """
    finished, diverged = list(map(_state, finished)), list(map(_state, diverged))
    if both := set(finished) & set(diverged):
        raise InputError(f"--finished and --diverged both name {min(both)!r}; choose one")
    is_failure = {"diverged": True} | dict.fromkeys([*_FINISHED, *finished], False) | dict.fromkeys(diverged, True)
    failed = np.zeros(len(table.lines), bool)
    for column, words in states.items():
        if unknown := [run for run, state in enumerate(words) if state not in is_failure]:
            name, state = table.find("name", "run name"), shlex.quote(words[unknown[0]])
            names = {run: f" ({visible(table.columns[name][run])})" if name else "" for run in unknown}
            found = listed([f"line {table.lines[run]}{names[run]} is {words[run]!r}" for run in unknown], 8)
            raise InputError(
                f"{table.source.name}: by the column {column!r}, {counted(len(unknown), 'run')} did not finish: "
                f"{found}. Run them again, or delete those seeds from every cell. To count them as failures, add "
                f"--diverged {state}; if their results are final, add --finished {state}. If the column is a setting, "
                "name it and the other factors with --factor"
            )
        failed |= [is_failure[state] for state in words]
    return failed


def metric_name(column: str) -> str:
    """Says what the results call a column. That is its name, unless the name has another meaning in xorjax."""
    if plain_name(column) in (SOLVED, SOLVED_STEP):
        return plain_name(column)
    return f"{column} (metric)" if column in _RESERVED or column.startswith("rivals.") else column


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
    is_blank = all(is_missing(cell) or NOT_FINITE.fullmatch(cell) for cell in table.columns[column])
    return bool(named_direction(table, column)) and (is_blank or table.is_numeric(column) or table.is_boolean(column))


def read_metrics(
    table: RunTable,
    grid: RunGrid,
    metric: str,
    state_columns: Collection[str],
    directions: Mapping[str, int],
    failed: NDArray[np.bool_],
) -> Measurements:
    """Reads `metric`, and every other column of results that has no fault. `directions` overrule the columns' names."""
    # A run whose metric is nan, or an infinity that it cannot be, diverged whatever its state.
    diverged = failed if metric_name(metric) == SOLVED_STEP else failed | np.isnan(_non_finite_values(table, metric))
    taken = (table.seed, *grid.labels, *state_columns)
    values, odd_directions = {}, {}
    for column in table.columns:
        if column != metric and (column in taken or not _is_measured(table, column)):
            continue
        name, sign = metric_name(column), directions.get(column, named_direction(table, column))
        is_censored = name == SOLVED_STEP and column not in directions
        try:
            numbers = _solved_steps(table, column) if is_censored else _values(table, grid, column, diverged, sign)
        except InputError as error:
            if column == metric:
                raise
            table.source.notes.append(f"{error}. The column is left out")
            continue
        values[name] = numbers[grid.runs]
        if column in directions or sign != direction(name):
            odd_directions[name] = sign
    return Measurements(diverged[grid.runs], values, directions=odd_directions)


def _is_measured(table: RunTable, column: str) -> bool:
    """Whether a column that varies from seed to seed holds results, and does not just number the runs."""
    if plain_name(column) == SOLVED and table.is_boolean(column):
        return bool(np.nansum(table.numbers(column)))  # a sweep with no threshold writes false for every run
    return is_result(table, column) or (table.is_numeric(column) and not _ID_COLUMN.fullmatch(plain_name(column)))


def _non_finite_values(table: RunTable, column: str) -> Floats:
    """Gives the infinities that the metric can have, such as a perplexity's; NaN for other such words; and else 0."""
    words = (cell if NOT_FINITE.fullmatch(cell) else "0" for cell in table.columns[column])
    values = np.array([float(word.replace("\N{INFINITY}", "inf")) for word in words])
    return np.where(np.isin(values, (0, *value_range(column))), values, np.nan)


def _values(table: RunTable, grid: RunGrid, column: str, diverged: NDArray[np.bool_], sign: int) -> Floats:
    non_finite = _non_finite_values(table, column)
    values = np.where(non_finite == 0, table.numbers(column), non_finite)
    is_blank = np.isnan(values) & (non_finite == 0) & ~diverged
    # A cell may lack a metric altogether. But a gap among its runs would be scored as a failure, which it may not be.
    has_values = ~np.isnan(values[grid.runs]).all(1, keepdims=True)
    if sign and len(gaps := grid.runs[is_blank[grid.runs] & has_values]):
        hint = "Write nan if the run diverged, and it counts as a failure"
        raise InputError(f"{table.place(gaps.min())}: {column!r} has no value. {hint}")
    if not has_values.any():
        raise InputError(f"{table.source.name}: {column!r} holds no number")
    if metric_name(column) != SOLVED:
        return np.where(diverged, np.nan, values)
    _check(table, column, np.isin(np.nan_to_num(values), (0, 1)), "true or false. Rename a column that holds a share")
    return np.where(diverged, 0, values)


def _solved_steps(table: RunTable, column: str) -> Floats:
    """Reads the step at which each run solved, with infinity for one that never did."""
    steps = np.nan_to_num(table.numbers(column), nan=np.inf)
    _check(table, column, _is_count(steps), "a whole number of steps, or nothing if the run never got there")
    return steps


def _is_count(values: Floats) -> NDArray[np.bool_]:
    return (values >= 0) & (values == values.round())


def _check(table: RunTable, column: str, is_valid: NDArray[np.bool_], expected: str) -> None:
    if not is_valid.all():
        run = int(is_valid.argmin())
        raise InputError(f"{table.place(run)}: {column!r} is {table.columns[column][run]!r}; expected {expected}")


def with_last_steps(
    table: RunTable, grid: RunGrid, runs: Measurements, metric: str, given: int | None, swept: Sequence[int]
) -> tuple[Measurements, str]:
    """Adds how long each cell was trained: as `given`, or as a sweep or a column says. The text tells the user so."""
    if SOLVED_STEP not in runs.values or SOLVED_STEP in runs.directions:
        if not given:
            return runs, ""
        if column := next((column for column in table.columns if metric_name(column) == SOLVED_STEP), None):
            _solved_steps(table, column)  # why it was left out would be the better message
        problem = f"{table.source.name} has no column {SOLVED_STEP} of steps"
        raise InputError(f"--steps says how long the runs were trained, but {problem}")
    solved_steps, column = runs.values[SOLVED_STEP], table.find("steps", "max_steps", "total_steps", "train_steps")
    is_solved = np.isfinite(solved_steps)
    if given:
        steps, origin = np.full(len(solved_steps), given), f"{given:,} steps"
    elif swept:
        steps, origin = np.array(swept), "the sweep's steps"
    elif column and column in grid.labels and _is_count(counts := table.numbers(column)[grid.runs[:, 0]]).all():
        steps, origin = counts.astype(np.int64), f"the steps that the column {column} gives"
    elif is_solved.all():
        steps, origin = np.full(len(solved_steps), int(solved_steps.max())), ""
    else:
        problem = f"some runs have no {SOLVED_STEP}, and nothing says how long they were trained. Add --steps N"
        if metric_name(metric) == SOLVED_STEP:
            raise InputError(f"{table.source.name}: {problem}")
        if is_solved.any():
            table.source.notes.append(f"{table.source.name}: {problem}; until then the column is left out")
        return replace(runs, values={name: values for name, values in runs.values.items() if name != SOLVED_STEP}), ""
    if len(late := grid.runs[is_solved & (solved_steps > steps[:, None])]):
        advice = f"--steps {given} is too low" if given else "Give the runs' --steps"
        raise InputError(f"{table.place(late.min())}: the run's {SOLVED_STEP} is after its last step. {advice}")
    censored = "" if is_solved.all() else f"a run without a {SOLVED_STEP} did not reach the threshold in {origin}"
    return replace(runs, last_steps=steps.tolist()), censored
