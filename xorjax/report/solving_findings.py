"""Says how soon a task's runs reached the threshold, and which cells learn sooner.

That is checked on validation data, and only at the points of the curves. So it is never called solving, and a run
reaches the threshold "by" a step, not at it.
"""

from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import counted
from xorjax.metrics.names import SOLVED_STEP
from xorjax.report.task_view import TaskView, level_text
from xorjax.stats.censored import median_interval, median_step
from xorjax.stats.effects import common_horizons

NOT_REACHED = "not reached"


def solving_cells(task: TaskView) -> pd.DataFrame:
    """Sums up the steps of each cell that measures them, by its row. It is empty if no run has one."""
    runs = task.data.runs
    if SOLVED_STEP not in runs.values or not runs.is_censored(SOLVED_STEP):
        return pd.DataFrame()
    rows = np.array(task.rows)[~runs.lacks(SOLVED_STEP, task.rows)].tolist()
    steps = runs.values[SOLVED_STEP][rows]
    if not np.isfinite(steps).any():
        return pd.DataFrame()
    low, high = zip(*map(median_interval, steps), strict=True)
    columns = {
        "unsolved": (~np.isfinite(steps)).sum(1),
        "median": list(map(median_step, steps)),
        "low": low,
        "high": high,
        "mean": runs.means(SOLVED_STEP, rows),
        "last_step": np.asarray(runs.last_steps)[rows],
    }
    return pd.DataFrame(columns, index=rows)


def step_text(step: float) -> str:
    return level_text(SOLVED_STEP, step) if np.isfinite(step) else NOT_REACHED


def threshold_text(task: TaskView) -> str:
    return "the threshold on validation data" if task.data.is_sweep and task.notes.holds_out else "the threshold"


def solving_outcome(task: TaskView, cells: pd.DataFrame) -> list[str]:
    """Gives the medians, and how many runs never reached the threshold. `cells` are the task's `solving_cells`."""
    sentences = [_medians(task, cells["median"])] if task.has_one_unit(SOLVED_STEP) else []
    if unsolved := cells["unsolved"].sum():
        last_steps = cells["last_step"].unique()
        within = f" in {last_steps[0]:,} steps" if len(last_steps) == 1 else ""
        total = counted(len(cells) * task.data.seeds, "run")
        counting = "; a difference counts such a run as its last step" if len(cells) > 1 else ""
        threshold = "it" if sentences else threshold_text(task)
        sentences.append(f"{unsolved:,} of {total} did not reach {threshold}{within}{counting}.")
    rows = cells.index.tolist()
    if task.data.is_sweep and (task.cells["solved_seeds"][rows].eq(0) & np.isfinite(cells["median"])).any():
        test = "on test data " if task.notes.holds_out else ""
        sentences.append(f"Reaching the threshold is not solving, which is judged {test}after the last step.")
    if untrained := int((task.data.runs.values[SOLVED_STEP][rows] == 0).sum()):
        sentences.append(
            f"{counted(untrained, 'run')} met the threshold at step 0, before any training, so luck can meet it: "
            "raise it, or use more validation examples."
        )
    horizons = common_horizons(task.data.runs, rows, task.design.units_of(SOLVED_STEP, rows))
    if len(cut := horizons[horizons < cells["last_step"]]):
        sentences.append(
            f"Some cells ran longer than others, so they are compared up to step {step_text(cut.min())}, "
            "and a run that reached the threshold later counts as one that never did."
        )
    return [" ".join(sentences)] if sentences else []


def _medians(task: TaskView, medians: "pd.Series[float]") -> str:
    reached = medians[np.isfinite(medians)].sort_values(kind="stable")
    runs = "a cell's runs" if len(medians) > 1 else "the runs"
    if reached.empty:
        return f"Fewer than half of {runs} reached {threshold_text(task)}{', in every cell' * (len(medians) > 1)}."
    first, last = (f"step {step_text(reached.iloc[end])} ({task.design.name(reached.index[end])})" for end in (0, -1))
    if medians.nunique() == 1:
        when = f"by step {step_text(reached.iloc[0])}"
    else:
        when = f"by {first}" if len(reached) == 1 else f"by {first} at the soonest, and by {last} at the latest"
    missed = len(medians) - len(reached)
    others = f"; in {missed:,} of {len(medians):,} cells, fewer than half did" if missed else ""
    return f"Half of {runs} reached {threshold_text(task)} {when}{others}."


def steps_apart(task: TaskView, contrast: Any) -> str:
    """Writes the size of a difference in steps, with its interval and each side's runs that never got there.

    The size is only as fine as the checks. If all such runs are on the later side, more training could only widen it.
    """
    own, other = contrast.censored_runs, contrast.baseline_censored_runs
    if getattr(contrast, "kind", "") == "interaction":
        own, other = 0, 0  # neither of its sides is a group of cells that a reader could name
    sooner, later = (own, other) if contrast.effect < 0 else (other, own)
    low, high = sorted(np.sign(contrast.effect) * np.array([contrast.low, contrast.high]))
    size = f"about {step_text(abs(contrast.effect))} steps{' or more' * bool(later and not sooner)}"
    runs = f"{own:,} of {task.data.seeds:,} seeds" if hasattr(contrast, "variant") else counted(own, "run")
    censored = f"; {runs} did not reach the threshold, against {other:,}" if own or other else ""
    return f"{size} (95% interval {step_text(low)} to {step_text(high)}{censored})"
