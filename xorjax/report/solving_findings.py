"""Says how soon a task's runs solved, and which cells learn sooner."""

from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import counted
from xorjax.core.metrics import SOLVED_STEP
from xorjax.report.task_view import TaskView, level_text
from xorjax.stats.censored import median_interval, median_step
from xorjax.stats.effects import common_horizons

NOT_REACHED = "not reached"


def solving_cells(task: TaskView) -> pd.DataFrame:
    """Sums up the steps of each cell that measures them, by its row. It is empty if no run of the task solved."""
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


def solving_outcome(task: TaskView, cells: pd.DataFrame) -> list[str]:
    """Gives the medians, and how many runs never solved. `cells` are the task's `solving_cells`."""
    sentences = [_medians(task, cells["median"])] if task.has_one_unit(SOLVED_STEP) else []
    if unsolved := cells["unsolved"].sum():
        last_steps = cells["last_step"].unique()
        within = f" in {last_steps[0]:,} steps" if len(last_steps) == 1 else ""
        total = counted(len(cells) * task.data.seeds, "run")
        counting = "; a difference counts such a run as its last step" if len(cells) > 1 else ""
        sentences.append(f"{unsolved:,} of {total} never solved{within}{counting}.")
    rows = cells.index.tolist()
    if untrained := int((task.data.runs.values[SOLVED_STEP][rows] == 0).sum()):
        sentences.append(
            f"{counted(untrained, 'run')} met the threshold at step 0, before any training, so luck can meet it: "
            "raise it, or use more validation examples."
        )
    horizons = common_horizons(task.data.runs, rows, task.design.units_of(SOLVED_STEP, rows))
    if len(cut := horizons[horizons < cells["last_step"]]):
        sentences.append(
            f"Some cells ran longer than others, so they are compared up to step {step_text(cut.min())}, "
            "and a run that solved later counts as one that never did."
        )
    return [" ".join(sentences)] if sentences else []


def _medians(task: TaskView, medians: "pd.Series[float]") -> str:
    reached = medians[np.isfinite(medians)].sort_values(kind="stable")
    if reached.empty:
        return f"The median step of solving is {NOT_REACHED}{' in any cell' * (len(medians) > 1)}."
    first, last = (f"{step_text(reached.iloc[end])} ({task.design.name(reached.index[end])})" for end in (0, -1))
    if medians.nunique() == 1:
        return f"The median step of solving is {step_text(reached.iloc[0])}."
    extent = f"is {first}" if len(reached) == 1 else f"ranges from {first} to {last}"
    missed = len(medians) - len(reached)
    others = f", and is {NOT_REACHED} in {missed:,} of {len(medians):,} cells" if missed else ""
    return f"The median step of solving {extent}{others}."


def steps_apart(task: TaskView, contrast: Any) -> str:
    """Writes the size of a difference in steps, with its interval and the runs on each side that never solved.

    It is a lower bound if all of those are on the later side, since more training could only have widened the gap.
    """
    own, other = contrast.censored_runs, contrast.baseline_censored_runs
    if getattr(contrast, "kind", "") == "interaction":
        own, other = 0, 0  # neither of its sides is a group of cells that a reader could name
    sooner, later = (own, other) if contrast.effect < 0 else (other, own)
    low, high = sorted(np.sign(contrast.effect) * np.array([contrast.low, contrast.high]))
    size = f"{'at least ' * bool(later and not sooner)}{step_text(abs(contrast.effect))} steps"
    runs = f"{own:,} of {task.data.seeds:,} seeds" if hasattr(contrast, "variant") else counted(own, "run")
    censored = f"; {runs} never solved, against {other:,}" if own or other else ""
    return f"{size} (95% interval {step_text(low)} to {step_text(high)}{censored})"
