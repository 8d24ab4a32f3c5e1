"""The tables of `runs.csv`, `cells.csv`, `curves.csv` and `tuning.csv`, as pandas frames."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xorjax.analysis.minimality import Minimality
from xorjax.analysis.tuning import Choice
from xorjax.analysis.verdicts import Finding
from xorjax.runs import curve_steps
from xorjax.study.block_cell import BlockCell
from xorjax.study.study import Study, Variant


def _labels(variants: Sequence[Variant]) -> pd.DataFrame:
    def flat(value: Any) -> Any:
        return " ".join(map(str, value)) if isinstance(value, tuple) else value

    rows = [{column: flat(value) for column, value in variant.labels.items()} for variant in variants]
    return pd.DataFrame(rows, index=range(len(rows)))


def labelled(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """With the varied fields in front. The table's index is the row of each cell in `cells.csv`."""
    labels = _labels(study.variants).loc[table.index].reset_index(drop=True)
    labels = labels.rename(columns=lambda name: f"task.{name}" if name in table else name)
    return labels.join(table.reset_index(drop=True))


def runs_frame(study: Study, findings: Mapping[str, Finding]) -> pd.DataFrame:
    tables = [findings[variant.cell.id].table.runs for variant in study.variants]
    columns = {name: np.concatenate([runs[name] for runs in tables]) for name in ("seed", "diverged", "solved")}
    # Cells may differ in their test lengths, and so in their metrics.
    alike = itertools.groupby((runs["metrics"] for runs in tables), key=lambda metrics: metrics.dtype)
    metrics = pd.concat([pd.DataFrame(np.concatenate(list(group))) for _, group in alike], ignore_index=True)
    labels = _labels(study.variants)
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
    return labelled(study, pd.concat(frames))


def cells_frame(
    study: Study, findings: Mapping[str, Finding], tasks: Sequence[Minimality], model_names: Mapping[str, str]
) -> pd.DataFrame:
    smallest = {task.smallest.cell.id for task in tasks if task.smallest}
    minimal = {minimal.smallest.cell.id for task in tasks for minimal in task.sets}
    best = {task.best.cell.id for task in tasks if task.best}
    front = {finding.cell.id for task in tasks for finding in task.front}

    def row(finding: Finding) -> dict[str, Any]:
        trained, cell = finding.table, finding.cell
        low, high = trained.interval if finding.is_judged else (np.nan, np.nan)
        return {
            "num_params": cell.num_params,
            "seeds": len(trained.runs),
            "solved_seeds": trained.solved_seeds,
            "success_low": low,
            "success_high": high,
            "verdict": finding.verdict if finding.is_judged else None,
            "reason": finding.reason,
            "witness": finding.witness_source or None,
            "first_seed": trained.first_seed,
            "diverged_seeds": int(trained.runs["diverged"].sum()),
            "smallest": cell.id in smallest,
            "minimal_set": cell.id in minimal,
            "on_front": cell.id in front,
            "best": cell.id in best,
            "saved_as": model_names.get(cell.id),
        }

    rows = pd.DataFrame([row(findings[variant.cell.id]) for variant in study.variants])
    return _labels(study.variants).join(rows.astype({"first_seed": "Int64"}))


def tuning_frame(choices: Sequence[Choice]) -> pd.DataFrame:
    """A row for each variant and value that was tried. It holds nothing that was measured on test data."""
    variants, rows = [], []
    for choice in choices:
        for candidate in choice.candidates:
            tuning, table, is_chosen = candidate.tuning, candidate.table, candidate is choice.chosen
            row: dict[str, Any] = {"seeds": len(tuning.runs), "diverged_seeds": int(tuning.runs["diverged"].sum())}
            loss = "validation_nll"
            if isinstance(tuning.cell, BlockCell):
                loss, row["solved_seeds"] = "loss", tuning.solved_seeds
            row |= {loss: tuning.mean_loss, "chosen": is_chosen, "at_edge": is_chosen and bool(choice.edges)}
            row |= {"in_doubt": candidate in choice.rivals, f"study_{loss}": table.mean_loss if table else np.nan}
            variants.append(candidate.variant)
            rows.append(row)
    return _labels(variants).join(pd.DataFrame(rows))
