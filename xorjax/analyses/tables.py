"""The tables that only some studies on sequences have: predictions, reliability, costs and a bias's parameters."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from xorjax.core.runs import Runs
from xorjax.engine.cluster import is_leader
from xorjax.engine.step_cost import gradient_flops, step_seconds
from xorjax.report.outcome import Outcome
from xorjax.stats.verdicts import TrainedCell
from xorjax.study.sequences import SequenceSpec
from xorjax.tasks.kind import DataSpec
from xorjax.training.batches import batch_shapes
from xorjax.training.trainer import Trainer


def further_tables(outcome: Outcome, trainer: Trainer) -> dict[str, pd.DataFrame]:
    rows = dict(enumerate(judged.trained for judged in outcome.rows))
    cells = [cast(SequenceSpec, judged.cell) for judged in outcome.rows]
    best = {outcome.row_of(goal.best): goal.saved_run(goal.best) for goal in outcome.goals if goal.best}
    answered = [row for row in sorted(best) if cells[row].data.dataset.origin.shown]

    def having(field: str) -> dict[int, TrainedCell]:
        return {row: trained for row, trained in rows.items() if field in (trained.runs.dtype.names or ())}

    parts = {
        "predictions.csv": {row: _predictions(cells[row].data, best[row]) for row in answered},
        "reliability.csv": {row: _reliability(trained.runs) for row, trained in having("reliability").items()},
        "costs.csv": _costs({row: cell for row, cell in enumerate(cells) if cell.train.diagnostics}, trainer),
        "bias_parameters.csv": {row: _parameters(trained.runs) for row, trained in having("bias_params").items()},
    }
    return {name: pd.concat(frames).droplevel(1) for name, frames in parts.items() if frames}


def _predictions(data: DataSpec, run: Runs) -> pd.DataFrame:
    return pd.DataFrame(data.kind.tabulate(data.dataset, run["answers"][0]))


def _reliability(runs: Runs) -> pd.DataFrame:
    count, confidence, right = runs["reliability"][~runs["diverged"]].sum(0, np.float64)
    with np.errstate(invalid="ignore"):
        shares = {"confidence": confidence / count, "accuracy": right / count}
    return pd.DataFrame({"bin": np.arange(len(count)) + 1, "count": count.astype(np.int64), **shares})


def _parameters(runs: Runs) -> pd.DataFrame:
    rows = []
    for tensor in runs.dtype["bias_params"].names or ():
        layer, _, name = tensor.partition(".self.bias.")
        for (run, head), value in np.ndenumerate(runs["bias_params"][tensor]):
            rows.append((int(runs["seed"][run]), layer, name, head + 1, value))
    return pd.DataFrame(rows, columns=["seed", "layer", "parameter", "head", "value"])


def _costs(cells: Mapping[int, SequenceSpec], trainer: Trainer) -> dict[int, pd.DataFrame]:
    """Gives the cost of a step of each cell. Cells that differ only in numbers, such as a rate, are measured once."""
    if not cells or not is_leader():
        return {}
    frames = {}
    with trainer.progress.stage("Counting the cost of a step") as advance:
        for row, cell in cells.items():
            code = repr((cell.static_key, cell.architecture.masks, cell.num_params))
            costs = trainer.measured_once(code, partial(_step_costs, cell, trainer))
            frames[row] = pd.DataFrame({name: [float(value)] for name, value in costs.items()})
            advance(len(frames) / len(cells))
    return frames


def _step_costs(cell: SequenceSpec, trainer: Trainer) -> dict[str, float]:
    # A cell was timed when it trained, unless its runs all come from a sweep that was interrupted.
    seconds = trainer.step_seconds.get(cell.id) or step_seconds(cell, trainer.hardware)
    return {"step_flops": step_flops(cell), "step_seconds": seconds}


def step_flops(cell: SequenceSpec) -> float:
    """Counts the operations in the loss and its gradient, on an average batch."""
    shares = [
        share
        for *_, share in batch_shapes(
            cell.data.dataset,
            cell.data.dataset.count("train") if cell.train.batch_size == "full" else cell.train.batch_size,
        )
    ]
    return sum(share * gradient_flops(cell, bucket) for bucket, share in enumerate(shares))
