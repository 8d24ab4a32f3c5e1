"""The screen that a sweep of Transformers ends with."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from xorjax.analysis.minimality import Minimality
from xorjax.analysis.verdicts import Finding
from xorjax.report.evidence import Evidence
from xorjax.report.explain import chosen_by_test, goal_text
from xorjax.report.words import MAX_ROWS, STAND_INS, aligned, counted, label_text, rate_cells, wrapped
from xorjax.study.roles import CASE
from xorjax.study.study import Study
from xorjax.study.transformer_cell import TransformerCell


def transformer_lines(
    study: Study, findings: Mapping[str, Finding], tasks: Sequence[Minimality], evidence: Evidence
) -> list[str]:
    cells = [cell for cell in study.cells if isinstance(cell, TransformerCell)]
    goals = dict.fromkeys(goal_text(cell) for cell in cells if findings[cell.id].is_judged)
    compared_by = [notes.metric.partition("_at_")[0] for notes in evidence.summary.tasks.values()]
    wanted = dict.fromkeys([*compared_by, *(name for cell in cells for name in _metrics_to_show(cell))])
    metrics = {metric: evidence.shown(metric) for metric in wanted}
    columns = _naming_columns(study)

    table = [[*columns, "params", *(["solved", "95%"] if goals else []), *metrics]]
    for row, variant in enumerate(study.variants[:MAX_ROWS]):
        finding = findings[variant.cell.id]
        labels = [label_text(variant.labels[column]) for column in columns]
        rates = rate_cells(finding.table) if finding.is_judged else ["-", "-"] if goals else []
        spreads = [_spread(values[row]) for values in metrics.values()]
        table.append([*labels, f"{variant.cell.num_params:,}", *rates, *spreads])
    diverged = [int(findings[variant.cell.id].table.runs["diverged"].sum()) for variant in study.variants[:MAX_ROWS]]
    if any(diverged):
        table = [[*row, str(count)] for row, count in zip(table, ["diverged", *diverged], strict=True)]
    hidden = len(study.variants) - MAX_ROWS
    solved_means = f" Solved means {' or '.join(goals)}." if goals else ""
    stand_ins = f" {STAND_INS}" if any(diverged) else ""
    lines = [
        *aligned(table, "<" * len(columns) + ">" * (len(table[0]) - len(columns))),
        *([f"... and {counted(hidden, 'more cell')}"] if hidden > 0 else []),
        *wrapped(f"On test data: mean (sd) over the seeds.{stand_ins}{solved_means}"),
        "",
        *(["No cell solved the task."] if goals and not any(task.smallest for task in tasks) else []),
    ]
    settings = Counter(task.findings[0].cell.task_name for task in tasks)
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
                scope = f"one setting of {cell.task_name}" if settings[cell.task_name] > 1 else cell.task_name
                sentence = f"{title} for {scope}: {counted(cell.num_params, 'parameter')}{named}."
                caution = chosen_by_test(task) if title.startswith("Smallest") else []
                lines += wrapped(" ".join([sentence, *caution]))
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


def _spread(values: NDArray[np.float64]) -> str:
    if not np.isfinite(values).all():
        return "-"
    return f"{values.mean():.3f}" + (f" ({values.std(ddof=1):.3f})" if len(values) > 1 else "")
