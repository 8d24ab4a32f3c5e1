"""Puts what a search over sizes has found into words, and into a table."""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from xorjax.analyses.search.strategy import SearchCell, SearchState, SearchStep, SearchTrial
from xorjax.core.formatting import aligned, counted, duration, flat_text, label_text, number, wrapped
from xorjax.stats.minimality import RuledOut, minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.study.describing import task_name
from xorjax.study.sequences import goal_on_validation
from xorjax.study.study import Study
from xorjax.trained.model import Model

_SHOWN_SIZES = ("d_model", "layers", "heads", "d_k", "d_ff")
_BUDGET_ENDED = (
    "The budget ended before the search did. Raise it, or go on by running again with the same output folder."
)


class Fate(enum.StrEnum):
    """What became of a candidate. Its name is its `outcome` in the table."""

    solved = "solved"
    impossible = "proved impossible"
    not_found = "not found with all the seeds and steps"
    not_found_briefly = "not found in a brief trial"
    skipped = "not trained, since a larger size with the same parts showed no promise"
    not_reached = "not trained, since the budget ended first"


def _fate_of(candidate: SearchCell, state: SearchState) -> Fate:
    if trial := state.standing.get(candidate):
        return Fate.solved if trial.solves else Fate.not_found_briefly if trial.is_brief else Fate.not_found
    if candidate.proof:
        return Fate.impossible
    return Fate.skipped if state.is_given_up(candidate) else Fate.not_reached


def step_line(step: SearchStep) -> str:
    config = step.candidates[0].cell.model
    has_feed_forward = any(candidate.cell.model.feed_forward for candidate in step.candidates)
    sizes = [f"{name} {getattr(config, name)}" for name in _SHOWN_SIZES if name != "d_ff" or has_feed_forward]
    return f"Trying {', '.join(sizes)}{', briefly' if step.is_brief else ''}"


def progress_line(trials: Sequence[SearchTrial], state: SearchState, spent: float) -> str:
    solved = f"{sum(trial.solves for trial in trials)} of {counted(len(trials), 'cell')} solved"
    smallest = counted(state.smallest.candidate.cell.num_params, "parameter") if state.smallest else "none"
    return f"{solved}. Smallest so far: {smallest}. Budget used: {duration(spent) if spent else '0 s'}"


def note(model: Model, judged: JudgedCell, state: SearchState) -> str:
    """Says how the model was chosen, which cells lie on the front, and what became of the smaller ones."""
    choice = wrapped(_choice(model, judged, len(state.standing)))
    below = _fate_lines(state, f"of the search with fewer than {counted(model.num_params, 'parameter')}")
    paragraphs = [choice, _front_lines(state), below, wrapped(_BUDGET_ENDED) if state.next_step else []]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def failure(state: SearchState, study: Study) -> str:
    """Says what became of every cell of a search that has found no model."""
    lines = [f"no model solved {task_name(study.cells[0])}.", *_fate_lines(state, "of the search")]
    if state.trials:
        lines += wrapped(_nearest(min(state.trials, key=lambda trial: trial.least_loss)))
        lines += wrapped(_BUDGET_ENDED if state.next_step else "More steps or seeds, or larger sizes, may find one.")
    return "\n".join(lines)


def table(state: SearchState) -> pd.DataFrame:
    """Gives a row for each cell that was trained, or is smaller than the model found.

    With no model yet, the untrained cells are left out: counting the parameters of them all would take long.
    """
    front = [trial.candidate for trial in _front(state)]
    untrained = state.smaller if state.smallest else set()
    shown = [candidate for candidate in state.candidates if candidate in state.standing or candidate in untrained]
    rows = [_row(candidate, state) | {"on_front": candidate in front} for candidate in shown]
    return pd.DataFrame(rows).sort_values("num_params", kind="stable", ignore_index=True)


def _row(candidate: SearchCell, state: SearchState) -> dict[str, Any]:
    row = {name: flat_text(value) if isinstance(value, tuple) else value for name, value in _labels(candidate).items()}
    row |= {"num_params": candidate.cell.num_params, "outcome": _fate_of(candidate, state).name}
    trial = state.standing.get(candidate)
    if trial is None:
        reason = candidate.proof.reason if candidate.proof else _fate_of(candidate, state).value
        return row | {"steps_trained": 0, "seeds": 0, "solved_seeds": 0, "least_loss": float("nan"), "reason": reason}
    trained = trial.judged.trained
    row |= {"steps_trained": trained.cell.train.steps, "seeds": len(trained.runs), "solved_seeds": trained.solved_seeds}
    return row | {"least_loss": -float(trained.best["score"][0]), "reason": trial.judged.reason}


def _labels(candidate: SearchCell) -> dict[str, Any]:
    labels = dict(candidate.labels)
    return labels if candidate.cell.model.feed_forward else labels | {"d_ff": 0}


def _choice(model: Model, judged: JudgedCell, trained_cells: int) -> str:
    smallest = f"It is the smallest model found in {counted(trained_cells, 'trained cell')}."
    if not judged.trained.holds_out:
        return f"{smallest} {judged.reason}."
    solved = f"{judged.trained.solved_seeds} of {counted(len(judged.trained.runs), 'seed')}"
    goal = judged.cell.goal
    tested = f"{goal.metric.column} is {number(model.metrics[goal.metric.column])}"
    return (
        f"{smallest} On validation data, {solved} reached {goal.text}, of which seed {model.seed} is the best. "
        f"On the test data, which chose nothing, its {tested}{'' if model.solved else ', which misses the threshold'}."
    )


def _front(state: SearchState) -> list[SearchTrial]:
    trials = {trial.judged.cell.id: trial for trial in state.standing.values()}
    return [trials[judged.cell.id] for judged in minimality([trial.judged for trial in trials.values()]).front]


def _front_lines(state: SearchState) -> list[str]:
    if not (front := _front(state)):
        return []
    lines = ["The front: each trained cell that succeeds more often than all the smaller ones"]
    rows = [["params", "solved", "95%", "steps_trained", *front[0].candidate.labels]]
    for trial in front:
        trained, labels = trial.judged.trained, map(label_text, _labels(trial.candidate).values())
        rows.append([f"{trained.cell.num_params:,}", *trained.rate_texts, f"{trained.cell.train.steps:,}", *labels])
    return lines + aligned(rows, ">" * len(rows[0]))


def _fate_lines(state: SearchState, which: str) -> list[str]:
    """Counts the smaller cells by what became of them. `which` names them, as in "with fewer than 5 parameters"."""
    smaller = [candidate for candidate in state.candidates if candidate in state.smaller]
    proved = RuledOut.of(candidate.proof for candidate in smaller)
    if not proved.not_found:
        return [*wrapped(proved.sentence(which)), *proved.claim_lines]
    counts = Counter(_fate_of(candidate, state) for candidate in smaller)
    lines = [f"Of the {counted(len(smaller), 'cell')} {which}:"]
    lines += [f"{counts[fate]:>6,}  {fate.value}" for fate in Fate if counts[fate]]
    lines += ["Weights may exist for any cell that is not proved impossible."]
    return lines + (["The proofs:", *proved.claim_lines] if proved.impossible else [])


def _nearest(trial: SearchTrial) -> str:
    cell, goal = trial.judged.cell, trial.judged.cell.goal
    reached = number(float(goal_on_validation(cell, trial.judged.trained.best["metrics"])[0])) or "NaN"
    settings = ", ".join(f"{name} {label_text(value)}" for name, value in _labels(trial.candidate).items())
    return f"The run with the lowest loss has {goal.metric.column} {reached}, against {goal.text}: {settings}."
