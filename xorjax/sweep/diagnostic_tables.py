"""The tables that only some Transformer studies have: predictions, reliability, costs and a bias's parameters."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xorjax.analysis.minimality import Minimality
from xorjax.analysis.verdicts import Finding
from xorjax.engine.cluster import is_leader
from xorjax.engine.step_cost import step_flops, step_seconds
from xorjax.fields import digest
from xorjax.runs import Runs
from xorjax.store.resuming import ArrayFile
from xorjax.study.study import Study
from xorjax.study.transformer_cell import TransformerCell
from xorjax.sweep.trainer import Trainer
from xorjax.tasks.encoding import Dataset


def diagnostic_tables(
    study: Study,
    findings: Mapping[str, Finding],
    tasks: Sequence[Minimality],
    trainer: Trainer,
    store: Path | None,
    fresh: bool,
) -> dict[str, pd.DataFrame]:
    """By file name. Each frame's index is the row of its cell in `cells.csv`. `fresh` measures the costs again."""
    rows = dict(enumerate(findings[variant.cell.id] for variant in study.variants))
    best = {task.best.cell.id: task.saved_run(task.best) for task in tasks if task.best}
    chosen = {finding.cell.id: row for row, finding in reversed(rows.items()) if finding.cell.id in best}
    cells = [(row, rows[row].cell) for row in sorted(chosen.values())]
    diagnosed = {row: finding for row, finding in rows.items() if "reliability" in _fields(finding)}
    parts = {
        "predictions.csv": {row: _predictions(cell.data, best[cell.id]) for row, cell in cells if cell.data.shown},
        "reliability.csv": {row: _reliability(finding) for row, finding in diagnosed.items()},
        "costs.csv": _costs({row: finding.cell for row, finding in diagnosed.items()}, trainer, store, fresh),
        "bias_parameters.csv": {row: _parameters(f) for row, f in rows.items() if "bias_params" in _fields(f)},
    }
    return {name: pd.concat(frames).droplevel(1) for name, frames in parts.items() if frames}


def _fields(finding: Finding) -> tuple[str, ...]:
    return finding.table.runs.dtype.names or ()


def _predictions(data: Dataset, run: Runs) -> pd.DataFrame:
    frame = pd.DataFrame(data.shown, columns=["line", "input", "truth"])
    answers = data.answers(run["answers"][0])
    return frame.assign(prediction=answers, correct=data.are_right(answers))


def _reliability(finding: Finding) -> pd.DataFrame:
    runs = finding.table.runs
    count, confidence, right = runs["reliability"][~runs["diverged"]].sum(0, np.float64)
    with np.errstate(invalid="ignore"):
        shares = {"confidence": confidence / count, "accuracy": right / count}
    return pd.DataFrame({"bin": np.arange(len(count)) + 1, "count": count.astype(np.int64), **shares})


def _parameters(finding: Finding) -> pd.DataFrame:
    runs, rows = finding.table.runs, []
    for tensor in runs.dtype["bias_params"].names or ():
        layer, _, name = tensor.partition(".self.bias.")
        for (run, head), value in np.ndenumerate(runs["bias_params"][tensor]):
            rows.append((int(runs["seed"][run]), layer, name, head + 1, value))
    return pd.DataFrame(rows, columns=["seed", "layer", "parameter", "head", "value"])


def _costs(
    cells: Mapping[int, TransformerCell], trainer: Trainer, store: Path | None, fresh: bool
) -> dict[int, pd.DataFrame]:
    """Cells that compile to the same code are measured once. The store keeps the figures, so a rerun repeats them."""
    if not cells or not is_leader():
        return {}
    measured: dict[str, Any] = {}
    frames = {}
    with trainer.progress.stage("Measuring the cost of a step") as advance:
        for row, cell in cells.items():
            shape = repr((cell.static_key, cell.model.flags, cell.model.frozen, cell.model.bias))
            key = digest([shape, trainer.hardware.description])
            file = ArrayFile(store / "costs" / f"{key}.npz") if store else None
            measured[key] = measured.get(key) or (file.load() if file and not fresh else None)
            if not measured[key]:
                measured[key] = {"step_flops": step_flops(cell), "step_seconds": step_seconds(cell, trainer.hardware)}
                if file:
                    file.save(measured[key])
            frames[row] = pd.DataFrame({name: [float(value)] for name, value in measured[key].items()})
            advance(len(frames) / len(cells))
    return frames
