"""The tables of `runs.csv`, `cells.csv`, `curves.csv` and `tuning.csv`, as pandas frames."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import flat_text
from xorjax.metrics.names import SOLVED_STEP
from xorjax.report.outcome import Outcome
from xorjax.stats.tuning import Tuned
from xorjax.stats.verdicts import JudgedCell
from xorjax.study import describing
from xorjax.study.sequences import solved_steps
from xorjax.study.spec import Variant
from xorjax.study.study import Study


def _labels(variants: Sequence[Variant]) -> pd.DataFrame:
    def flat(value: Any) -> Any:
        return flat_text(value) if isinstance(value, tuple) else value

    rows = [{column: flat(value) for column, value in variant.labels.items()} for variant in variants]
    return pd.DataFrame(rows, index=range(len(rows)))


def labelled(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """Puts the varied fields in front of a table whose index is the row of each cell in `cells.csv`."""
    labels = _labels(study.variants).loc[table.index].reset_index(drop=True)
    labels = labels.rename(columns=lambda name: f"task.{name}" if name in table else name)
    return labels.join(table.reset_index(drop=True))


def runs_frame(outcome: Outcome) -> pd.DataFrame:
    study, each_cell = outcome.study, [judged.trained.runs for judged in outcome.rows]
    columns = {name: np.concatenate([runs[name] for runs in each_cell]) for name in ("seed", "diverged", "solved")}
    # Cells may differ in their test lengths, and so in their metrics.
    alike = itertools.groupby((runs["metrics"] for runs in each_cell), key=lambda metrics: metrics.dtype)
    metrics = pd.concat([pd.DataFrame(np.concatenate(list(group))) for _, group in alike], ignore_index=True)
    status = np.where(columns["diverged"], "diverged", "ok")
    runs = pd.DataFrame({"seed": columns["seed"].astype(np.int64), "status": status, "solved": columns["solved"]})
    rows = np.repeat(np.arange(len(each_cell)), len(study.seeds))
    return (
        _labels(study.variants).loc[rows].reset_index(drop=True).join(runs).join(metrics).join(_solved_steps(outcome))
    )


def _solved_steps(outcome: Outcome) -> pd.DataFrame:
    """Gives the column `solved_step`, which is empty for a run that never solved. Without any, it gives no column."""
    each_cell = [solved_steps(judged.cell, judged.trained.runs) for judged in outcome.rows]
    if all(steps is None for steps in each_cell):
        return pd.DataFrame()
    unknown = np.full(len(outcome.study.seeds), np.nan)
    steps = np.concatenate([unknown if steps is None else steps for steps in each_cell])
    return pd.DataFrame({SOLVED_STEP: np.where(np.isfinite(steps), steps, np.nan)})


def curves_frame(outcome: Outcome) -> pd.DataFrame:
    """The learning curves: a row for each cell, seed and point."""
    frames = []
    for index, judged in enumerate(outcome.rows):
        runs, steps = judged.trained.runs, judged.cell.train.curve_steps
        points = {"seed": np.repeat(runs["seed"], len(steps)).astype(np.int64), "step": np.tile(steps, len(runs))}
        points |= {name: runs["curves"][name].ravel() for name in runs["curves"].dtype.names or ()}
        frames.append(pd.DataFrame(points, index=np.full(len(runs) * len(steps), index)))
    return labelled(outcome.study, pd.concat(frames))


def cells_frame(outcome: Outcome) -> pd.DataFrame:
    goals = outcome.goals
    smallest = {goal.smallest.cell.id for goal in goals if goal.smallest}
    minimal = {minimal.smallest.cell.id for goal in goals for minimal in goal.sets}
    best = {goal.best.cell.id for goal in goals if goal.best}
    front = {judged.cell.id for goal in goals for judged in goal.front}
    saved = {judged.cell.id for goal in goals for judged in goal.models}

    def row(judged: JudgedCell) -> dict[str, Any]:
        trained, cell = judged.trained, judged.cell
        low, high = trained.interval if judged.is_judged else (np.nan, np.nan)
        return {
            "num_params": cell.num_params,
            "seeds": len(trained.runs),
            "solved_seeds": trained.solved_seeds,
            "success_low": low,
            "success_high": high,
            "verdict": judged.verdict if judged.is_judged else None,
            "reason": judged.reason,
            "witness": judged.witness_source or None,
            "first_seed": trained.first_seed,
            "diverged_seeds": int(trained.runs["diverged"].sum()),
            "smallest": cell.id in smallest,
            "minimal_set": cell.id in minimal,
            "on_front": cell.id in front,
            "best": cell.id in best,
            "saved_as": describing.folder_name(cell) if cell.id in saved else None,
        }

    rows = pd.DataFrame([row(judged) for judged in outcome.rows])
    return _labels(outcome.study.variants).join(rows.astype({"first_seed": "Int64"}))


def tuning_frame(choices: Sequence[Tuned]) -> pd.DataFrame:
    """A row for each variant and value that was tried. It holds nothing that was measured on test data."""
    variants, rows = [], []
    for choice in choices:
        for candidate in choice.candidates:
            tuning, trained, is_chosen = candidate.tuning, candidate.trained, candidate is choice.chosen
            row: dict[str, Any] = {"seeds": len(tuning.runs), "diverged_seeds": int(tuning.runs["diverged"].sum())}
            loss = tuning.cell.goal.chosen_by
            if not tuning.cell.goal.chosen_by:
                loss, row["solved_seeds"] = "loss", tuning.solved_seeds
            row |= {loss: tuning.mean_loss, "chosen": is_chosen, "at_edge": is_chosen and bool(choice.edges)}
            row |= {"in_doubt": candidate in choice.rivals, f"study_{loss}": trained.mean_loss if trained else np.nan}
            variants.append(candidate.variant)
            rows.append(row)
    return _labels(variants).join(pd.DataFrame(rows))
