"""The screen that a sweep of Transformers ends with."""

from collections.abc import Mapping, Sequence

import numpy as np

from xorjax.analysis.minimality import Minimality
from xorjax.analysis.verdicts import Finding
from xorjax.report.explain import goal_text
from xorjax.report.words import MAX_ROWS, aligned, counted, label_text, rate_cells, wrapped
from xorjax.runs import Runs
from xorjax.study.roles import CASE
from xorjax.study.study import Study
from xorjax.study.transformer_cell import TransformerCell


def transformer_lines(study: Study, findings: Mapping[str, Finding], tasks: Sequence[Minimality]) -> list[str]:
    cells = [cell for cell in study.cells if isinstance(cell, TransformerCell)]
    goals = dict.fromkeys(goal_text(cell) for cell in cells if findings[cell.id].is_judged)
    metrics = list(dict.fromkeys(name for cell in cells for name in _metrics_to_show(cell)))
    columns = _naming_columns(study)

    table = [[*columns, "params", *(["solved", "95%"] if goals else []), *metrics]]
    for variant in study.variants[:MAX_ROWS]:
        finding = findings[variant.cell.id]
        labels = [label_text(variant.labels[column]) for column in columns]
        rates = rate_cells(finding.table) if finding.is_judged else ["-", "-"] if goals else []
        table.append(
            [*labels, f"{variant.cell.num_params:,}", *rates, *(_spread(finding.table.runs, m) for m in metrics)]
        )
    diverged = [int(findings[variant.cell.id].table.runs["diverged"].sum()) for variant in study.variants[:MAX_ROWS]]
    if any(diverged):
        table = [[*row, str(count)] for row, count in zip(table, ["diverged", *diverged], strict=True)]
    hidden = len(study.variants) - MAX_ROWS
    solved_means = f" Solved means {' or '.join(goals)}." if goals else ""
    lines = [
        *aligned(table, "<" * len(columns) + ">" * (len(table[0]) - len(columns))),
        *([f"... and {counted(hidden, 'more cell')}"] if hidden > 0 else []),
        *wrapped(f"On test data: mean (sd) over the seeds that did not diverge.{solved_means}"),
        "",
        *(["No cell solved the task."] if goals and not any(task.smallest for task in tasks) else []),
    ]
    for task in tasks[:MAX_ROWS]:
        for title, chosen in (
            ("Smallest successful model", task.smallest),
            ("Best model on validation data", task.best),
            ("Best model with a logit bias", task.best_biased),
        ):
            if chosen:
                cell = chosen.cell
                own = next(variant.labels for variant in study.variants if variant.cell.id == cell.id)
                named = f" ({', '.join(f'{c} = {label_text(own[c])}' for c in columns)})" if columns else ""
                lines += wrapped(f"{title} for {cell.task_name}: {counted(cell.num_params, 'parameter')}{named}.")
    return lines


def _naming_columns(study: Study) -> list[str]:
    """A case's name stands for all that the case sets, so beside it only the axes of the grid are shown."""
    variants, columns = study.variants, list(study.variants[0].labels)
    if CASE not in columns:
        return columns
    first_case = [variant.labels for variant in variants if variant.labels[CASE] == variants[0].labels[CASE]]
    return [CASE, *(c for c in columns if c in study.tuned or len({labels[c] for labels in first_case}) > 1)]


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
