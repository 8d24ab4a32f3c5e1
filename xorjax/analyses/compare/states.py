"""Reads the columns that say how each run ended, as experiment trackers and schedulers export them."""

import re
import shlex
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from xorjax.analyses.compare.table import RunTable
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, listed, visible
from xorjax.metrics.names import plain_name
from xorjax.tasks.files.numbers import is_missing

_FINISHED = {"ok", "finished", "complete", "completed", "done", "success", "succeeded", "successful", "0"}
_UNFINISHED = {"crashed", "failed", "fail", "failure", "error", "killed", "pruned", "preempted", "interrupted"}
_UNFINISHED |= {"aborted", "cancelled", "canceled", "stopped", "timeout", "oom", "running", "pending", "waiting"}
_KNOWN = {*_FINISHED, *_UNFINISHED, "diverged"} - {"0"}
_ALWAYS_A_STATE = re.compile(r"(\w+_)?(status|(exit|return)_?code)")
_ERROR_MESSAGE = re.compile(r"(err|error|exception|traceback|failure)s?(_(message|msg|reason|type))?")
_SWITCHES = ("finished", "completed", "diverged", "failed", "crashed", "killed")
"""The states that may be the name of a true-or-false column."""


def run_states(table: RunTable, taken: Collection[str]) -> dict[str, list[str]]:
    """Gives each run's state, by every column that holds one. The `taken` columns are the metric and the factors."""
    states = {column: _states_in(table, column) for column in table.columns if column not in taken}
    return {column: own for column, own in states.items() if own}


def _states_in(table: RunTable, column: str) -> list[str]:
    """Reads a column as states. Gives nothing if it holds something else, as `d_state` or `initial_state` do."""
    name, cells = plain_name(column), table.columns[column]
    last_word, words = name.rpartition("_")[2], {_state(cell) for cell in set(cells)}
    if last_word in _SWITCHES and words <= {"true", "false", "yes", "no", "1", "0", ""}:
        otherwise = "unfinished" if last_word in _FINISHED else "finished"
        return [last_word if _state(cell) in ("true", "yes", "1") else otherwise for cell in cells]
    if _ERROR_MESSAGE.fullmatch(name) and not table.is_numeric(column) and any(map(is_missing, cells)):
        return ["finished" if is_missing(cell) else "failed" for cell in cells]
    is_named = _ALWAYS_A_STATE.fullmatch(name) or (name == "state" and not table.is_numeric(column))
    is_shown = words & _KNOWN if last_word == "state" else words <= _KNOWN and words & _FINISHED
    return list(map(_state, cells)) if words != {""} and (is_named or is_shown) else []


def _state(text: str) -> str:
    """Spells a state one way. Python writes a member of an enumeration as `TrialState.COMPLETE`."""
    return re.sub(r"^[a-z]+\.(?=[a-z])|\.0$", "", visible(text).lower())


def said_diverged(
    table: RunTable, states: dict[str, list[str]], finished: Sequence[str], diverged: Sequence[str]
) -> NDArray[np.bool_]:
    """Marks the runs whose state means that they diverged. `finished` and `diverged` are states that the user names.

    A run in any other state is refused. The file cannot say whether the model was at fault, or the machine.
    """
    finished, diverged = list(map(_state, finished)), list(map(_state, diverged))
    if both := set(finished) & set(diverged):
        raise InputError(f"--finished and --diverged both name {min(both)!r}; choose one")
    is_failure = dict.fromkeys([*_FINISHED, *finished], False) | dict.fromkeys(diverged, True)
    is_failure.setdefault("diverged", True)
    marks = np.zeros(len(table.lines), bool)
    for column, own in states.items():
        if unknown := [run for run, state in enumerate(own) if state not in is_failure]:
            raise InputError(_refusal(table, column, own, unknown))
        marks |= [is_failure[state] for state in own]
    return marks


def _refusal(table: RunTable, column: str, states: Sequence[str], runs: Sequence[int]) -> str:
    name = table.find("name", "run name")
    named = [
        f"line {table.lines[run]}{f' ({visible(table.columns[name][run])})' if name else ''} is {states[run]!r}"
        for run in runs
    ]
    state = shlex.quote(states[runs[0]])
    return (
        f"{table.source.name}: by the column {column!r}, {counted(len(runs), 'run')} did not finish: "
        f"{listed(named, 8)}. Run them again, or delete those seeds from every cell. To count them as failures, add "
        f"--diverged {state}; if their results are final, add --finished {state}. If the column is a setting, name "
        "it and the other factors with --factor"
    )
