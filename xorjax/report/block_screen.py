"""The screen that a sweep of the block ends with."""

from collections.abc import Mapping, Sequence

from xorjax.core.formatting import MAX_ROWS, aligned, counted, label_text, wrapped
from xorjax.models.block import float64
from xorjax.models.block.config import SWITCHES, BlockConfig
from xorjax.report.outcome import Outcome
from xorjax.stats.minimality import Minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.study.document import read_document
from xorjax.study.spec import Variant
from xorjax.study.study import Study, build_study
from xorjax.tasks.truth_table import row_text

_LETTERS = dict(zip(SWITCHES, "WBPSN", strict=True))
_LEGEND = "parts: " + ", ".join(f"{letter} {name}" for name, letter in _LETTERS.items())
_BUILT_IN_COLUMNS = ("case", "scoring", "d_k", *SWITCHES)


def block_lines(outcome: Outcome) -> list[str]:
    judged_cells, tasks = outcome.judged, outcome.goals
    title, variants = _variants_to_show(outcome.study)
    lines = [title, *_cell_lines(variants, judged_cells), _LEGEND, ""] if variants else []
    if len(tasks) > 1:
        return lines + _task_lines(tasks) + ([] if variants else [_LEGEND])
    return lines + _minimality_lines(tasks[0])


def _variants_to_show(study: Study) -> tuple[str, Sequence[Variant]]:
    """Chooses all of a small study, and of a large one the reference cases, if it holds each exactly once."""
    if len(study.variants) <= MAX_ROWS:
        return "Cells", study.variants
    reference = build_study(read_document("xor-reference")).variants
    matches = [[own for own in study.variants if own.cell.model == case.cell.model] for case in reference]
    if any(len(found) != 1 for found in matches):
        return "", ()
    named = [Variant({"case": case.labels["case"]}, own.cell) for case, (own,) in zip(reference, matches, strict=True)]
    return "The reference study's nine cases", named


def _cell_lines(variants: Sequence[Variant], judged_cells: Mapping[str, JudgedCell]) -> list[str]:
    own = [column for column in variants[0].labels if column == "case" or column not in _BUILT_IN_COLUMNS]
    shown_cells = [judged_cells[variant.cell.id] for variant in variants]
    rows = shown_cells[0].cell.data.rows
    is_small = len(rows) <= 4 and all(judged.cell.data.rows == rows for judged in shown_cells)
    outputs = " ".join(f"P({row_text(row)})".ljust(6) for row in rows) if is_small else "worst P(label)"
    table = [[*own, "scoring", "d_k", "parts", "params", "solved", "95%", "seed", outputs, "verdict"]]
    for variant, judged in zip(variants, shown_cells, strict=True):
        trained, model = judged.trained, judged.cell.model
        run = trained.runs[trained.runs["solved"]][0] if trained.solved_seeds else trained.best[0]
        if run["diverged"]:
            shown = "diverged"
        elif is_small:
            ones = float64.probabilities(model, model.unflatten(run["params"]), judged.cell.data.tokens)
            shown = " ".join(f"{p:.4f}" for p in ones)
        else:
            shown = f"{run['metrics']['min_probability']:.4f}"
        first = "-" if trained.first_seed is None else str(trained.first_seed)
        verdict = "2nd try" if judged.witness_source == "search" else judged.verdict
        labels = [label_text(variant.labels[column]) for column in own]
        table.append([*labels, *_model_cells(model), *trained.rate_texts, first, shown, verdict])
    note = "seed: the first seed that solved. The probabilities are that seed's, or else the best seed's."
    return [*aligned(table, "<" * len(own) + "<><>>>><<"), note]


def _model_cells(model: BlockConfig) -> list[str]:
    parts = "".join(letter if getattr(model, name) else "-" for name, letter in _LETTERS.items())
    return [model.scoring, str(model.d_k), parts, str(model.num_params)]


def _minimality_lines(task: Minimality) -> list[str]:
    if task.smallest is None:
        return ["No cell solved the task.", *wrapped(task.smaller.sentence("in this study"))]
    model = task.smallest.cell.model
    lines = [
        *wrapped(f"Smallest successful model: {counted(model.num_params, 'parameter')} ({model.summary})."),
        *wrapped(task.smaller.sentence("of this study with fewer")),
        "",
    ]
    return lines + set_lines(task)


def set_lines(task: Minimality) -> list[str]:
    table = [["needs", "scoring", "d_k", "params", "solved", "any subset"]]
    for minimal in task.sets:
        trained, subsets = minimal.smallest.trained, minimal.subsets
        model = minimal.smallest.cell.model
        sureness = "impossible" if minimal.is_proved else "not found" if subsets.not_found else "not all tried"
        solved = trained.rate_texts[0] if trained.solved_seeds else "2nd try"
        needs, sureness = (" + ".join(model.switches_on), sureness) if model.switches_on else ("nothing", "-")
        table.append([needs, model.scoring, str(model.d_k), str(model.num_params), solved, sureness])
    front = ", ".join(f"{judged.cell.num_params}: {judged.trained.success_rate:.0%}" for judged in task.front)
    return [
        "Minimal sets of components (any one of them suffices)",
        *aligned(table, "<<>>><"),
        *(wrapped(f"Best success rate by number of parameters: {front}") if front else []),
    ]


def _task_lines(tasks: Sequence[Minimality]) -> list[str]:
    table = [["task", "scoring", "d_k", "parts", "params", "solved", "95%", "smaller cells", "undecided"]]
    for task in tasks[:MAX_ROWS]:
        cell, smaller = task.cells[0].cell, task.smaller
        name = cell.data.name + (f" at {cell.task.confidence}" if cell.task.confidence != 0.9 else "")
        found = [*_model_cells(task.smallest.cell.model), *task.smallest.trained.rate_texts] if task.smallest else []
        sureness = f"{smaller.not_found} not found" if smaller.not_found else "impossible" if smaller.claims else "none"
        undecided = sum(judged.verdict == "not_found" for judged in task.cells)
        table.append([name, *(found or ["-"] * 6), sureness, f"{undecided}/{len(task.cells)}"])
    more = [f"... and {len(tasks) - MAX_ROWS} more"] if len(tasks) > MAX_ROWS else []
    return ["The smallest successful model of each task", *aligned(table, "<<><>>><>"), *more]
