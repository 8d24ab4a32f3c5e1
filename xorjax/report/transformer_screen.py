"""The screen that a sweep of Transformers ends with."""

from collections.abc import Mapping, Sequence

import numpy as np

from xorjax.analysis.minimality import Minimality
from xorjax.analysis.verdicts import Finding
from xorjax.report.words import MAX_ROWS, aligned, counted, label_text, rate_cells, wrapped
from xorjax.runs import Runs
from xorjax.study.study import Study, Variant
from xorjax.study.transformer_cell import TransformerCell


def transformer_lines(study: Study, findings: Mapping[str, Finding], tasks: Sequence[Minimality]) -> list[str]:
    cells = [cell for cell in study.cells if isinstance(cell, TransformerCell)]
    goals = dict.fromkeys(
        f"{c.task.metric} {'<=' if c.task.lower_is_better else '>='} {c.task.threshold:g}" for c in cells
    )
    metrics = list(dict.fromkeys(name for cell in cells for name in _metrics_to_show(cell)))
    columns = _naming_columns(study.variants)

    table = [[*columns, "params", "solved", "95%", *metrics]]
    for variant in study.variants[:MAX_ROWS]:
        trained = findings[variant.cell.id].table
        labels = [label_text(variant.labels[column]) for column in columns]
        table.append(
            [
                *labels,
                f"{variant.cell.num_params:,}",
                *rate_cells(trained),
                *(_spread(trained.runs, m) for m in metrics),
            ]
        )
    hidden = len(study.variants) - MAX_ROWS
    lines = [
        *aligned(table, "<" * len(columns) + ">" * (3 + len(metrics))),
        *([f"... and {counted(hidden, 'more cell')}"] if hidden > 0 else []),
        *wrapped(f"On test data: mean (sd) over the seeds that did not diverge. Solved means {' or '.join(goals)}."),
        "",
    ]
    for task in tasks[:MAX_ROWS]:
        if task.smallest:
            cell = task.smallest.cell
            labels = [
                f"{c} = {label_text(v.labels[c])}" for v in study.variants if v.cell.id == cell.id for c in columns
            ]
            named = f" ({', '.join(labels[: len(columns)])})" if columns else ""
            lines += wrapped(
                f"Smallest successful model for {cell.task_name}: {counted(cell.num_params, 'parameter')}{named}."
            )
    return lines + ([] if any(task.smallest for task in tasks) else ["No cell solved the task."])


def _naming_columns(variants: Sequence[Variant]) -> list[str]:
    """A case's name stands for all that the case sets, so beside it only the axes of the grid are shown."""
    columns = list(variants[0].labels)
    if "case" not in columns:
        return columns
    first_case = [variant.labels for variant in variants if variant.labels["case"] == variants[0].labels["case"]]
    return ["case", *(column for column in columns if len({labels[column] for labels in first_case}) > 1)]


def _metrics_to_show(cell: TransformerCell) -> list[str]:
    base = cell.task.metric.partition("_at_")[0]
    others = [f"{base}_at_{length}" for length in getattr(cell.task, "test_lengths", ())] or ["accuracy", "nll"]
    return [base, *others]


def _spread(runs: Runs, metric: str) -> str:
    if metric not in (runs["metrics"].dtype.names or ()) or runs["diverged"].all():
        return "-"
    values = runs["metrics"][metric][~runs["diverged"]].astype(np.float64)
    with np.errstate(invalid="ignore"):
        return f"{values.mean():.3f}" + (f" ({values.std(ddof=1):.3f})" if len(values) > 1 else "")
