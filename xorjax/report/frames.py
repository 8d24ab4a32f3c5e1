"""The tables of `runs.csv`, `cells.csv` and `curves.csv`, as pandas frames."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xorjax.analysis.minimality import Minimality
from xorjax.analysis.verdicts import Finding
from xorjax.runs import curve_steps
from xorjax.study.study import Study


def _labels(study: Study) -> pd.DataFrame:
    def flat(value: Any) -> Any:
        return " ".join(map(str, value)) if isinstance(value, tuple) else value

    rows = [{column: flat(value) for column, value in variant.labels.items()} for variant in study.variants]
    return pd.DataFrame(rows, index=range(len(rows)))


def runs_frame(study: Study, findings: Mapping[str, Finding]) -> pd.DataFrame:
    tables = [findings[variant.cell.id].table.runs for variant in study.variants]
    columns = {name: np.concatenate([runs[name] for runs in tables]) for name in ("seed", "diverged", "solved")}
    # Cells may differ in their test lengths, and so in their metrics.
    alike = itertools.groupby((runs["metrics"] for runs in tables), key=lambda metrics: metrics.dtype)
    metrics = pd.concat([pd.DataFrame(np.concatenate(list(group))) for _, group in alike], ignore_index=True)
    labels = _labels(study)
    return (
        labels.loc[labels.index.repeat(len(study.seeds))]
        .reset_index(drop=True)
        .assign(
            seed=columns["seed"].astype(np.int64),
            status=np.where(columns["diverged"], "diverged", "ok"),
            solved=columns["solved"],
        )
        .join(metrics)
    )


def curves_frame(study: Study, findings: Mapping[str, Finding]) -> pd.DataFrame:
    """The learning curves: a row for each cell, seed and point."""
    frames = []
    for index, variant in enumerate(study.variants):
        runs, steps = findings[variant.cell.id].table.runs, curve_steps(variant.cell.train.steps)
        points = {"seed": np.repeat(runs["seed"], len(steps)).astype(np.int64), "step": np.tile(steps, len(runs))}
        points |= {name: runs["curves"][name].ravel() for name in runs["curves"].dtype.names or ()}
        frames.append(pd.DataFrame(points, index=np.full(len(runs) * len(steps), index)))
    return _labels(study).join(pd.concat(frames)).reset_index(drop=True)


def cells_frame(
    study: Study, findings: Mapping[str, Finding], tasks: Sequence[Minimality], model_names: Mapping[str, str]
) -> pd.DataFrame:
    smallest = {task.smallest.cell.id for task in tasks if task.smallest}
    minimal = {minimal.smallest.cell.id for task in tasks for minimal in task.sets}
    front = {finding.cell.id for task in tasks for finding in task.front}

    def row(finding: Finding) -> dict[str, Any]:
        trained, cell = finding.table, finding.cell
        low, high = trained.interval
        return {
            "num_params": cell.num_params,
            "seeds": len(trained.runs),
            "solved_seeds": trained.solved_seeds,
            "success_low": low,
            "success_high": high,
            "verdict": finding.verdict,
            "reason": finding.reason,
            "witness": finding.witness_source or None,
            "first_seed": trained.first_seed,
            "diverged_seeds": int(trained.runs["diverged"].sum()),
            "smallest": cell.id in smallest,
            "minimal_set": cell.id in minimal,
            "on_front": cell.id in front,
            "saved_as": model_names.get(cell.id),
        }

    rows = pd.DataFrame([row(findings[variant.cell.id]) for variant in study.variants])
    return _labels(study).join(rows.astype({"first_seed": "Int64"}))
