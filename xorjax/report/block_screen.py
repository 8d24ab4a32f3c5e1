"""The body of the screen that a sweep of the block ends with."""

from collections.abc import Iterator, Sequence

from xorjax.core.formatting import MAX_ROWS, counted, label_text
from xorjax.models.block import float64
from xorjax.models.block.config import SWITCHES
from xorjax.report.document import Column, Paragraph, Section, Table
from xorjax.report.markup import terminal_text
from xorjax.report.outcome import Outcome
from xorjax.stats.minimality import Minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.study.document import read_document
from xorjax.study.spec import CASE, Variant
from xorjax.study.study import Study, build_study
from xorjax.tasks.truth_table import row_text

_LETTERS = dict(zip(SWITCHES, "WBPSN", strict=True))
_LEGEND = Paragraph("parts: " + ", ".join(f"{letter} {name}" for name, letter in _LETTERS.items()))
_MODEL_TITLES = ["scoring", "d_k", "parts", "params", "solved", "95%"]
_NUMERIC_TITLES = {"d_k", "params", "solved", "95%", "seed", "undecided"}


def block_sections(outcome: Outcome) -> Iterator[Section]:
    title, variants = _variants_to_show(outcome.study)
    if variants:
        yield Section(title, [_cells_table(variants, [outcome.judged[v.cell.id] for v in variants]), _LEGEND])
    goal, *other_goals = outcome.goals
    if other_goals:
        legend = [] if variants else [_LEGEND]
        yield Section("The smallest successful model of each task", [_tasks_table(outcome.goals), *legend])
    elif goal.smallest is None:
        yield Section("No cell solved the task.", [Paragraph(goal.smaller.sentence("in this study"))])
    else:
        model = goal.smallest.cell.model
        smallest = f"Smallest successful model: {counted(model.num_params, 'parameter')} ({model.summary})."
        yield Section("", [Paragraph(smallest), Paragraph(goal.smaller.sentence("of this study with fewer"))])
        yield _sets_section(goal)


def set_lines(goal: Minimality) -> list[str]:
    return terminal_text([_sets_section(goal)]).splitlines()


def _variants_to_show(study: Study) -> tuple[str, Sequence[Variant]]:
    """Chooses all of a small study, and of a large one the reference cases, if it holds each exactly once."""
    if len(study.variants) <= MAX_ROWS:
        return "Cells", study.variants
    named = []
    for case in build_study(read_document("xor-reference")).variants:
        cells = [variant.cell for variant in study.variants if variant.cell.model == case.cell.model]
        if len(cells) != 1:
            return "", ()
        named.append(Variant({CASE: case.labels[CASE]}, cells[0]))
    return "The reference study's nine cases", named


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]], caption: str) -> Table:
    columns = [Column(title, [str(row[i]) for row in rows], title in _NUMERIC_TITLES) for i, title in enumerate(titles)]
    return Table("", [], columns, caption)


def _model_texts(judged: JudgedCell) -> list[object]:
    """Gives what goes under `_MODEL_TITLES`."""
    model = judged.cell.model
    parts = "".join(letter if name in model.switches_on else "-" for name, letter in _LETTERS.items())
    return [model.scoring, model.d_k, parts, model.num_params, *judged.trained.rate_texts]


def _cells_table(variants: Sequence[Variant], cells: Sequence[JudgedCell]) -> Table:
    keys = [key for key in variants[0].labels if key not in ("scoring", "d_k", *SWITCHES)]
    inputs = cells[0].cell.data.rows
    is_small = len(inputs) <= 4 and all(judged.cell.data.rows == inputs for judged in cells)
    rows = []
    for variant, judged in zip(variants, cells, strict=True):
        trained, model = judged.trained, judged.cell.model
        run = trained.runs[trained.runs["solved"]][0] if trained.solved_seeds else trained.best[0]
        if run["diverged"]:
            outputs = "diverged"
        elif is_small:
            ones = float64.probabilities(model, model.unflatten(run["params"]), judged.cell.data.tokens)
            outputs = " ".join(f"{p:.4f}" for p in ones)
        else:
            outputs = f"{run['metrics']['min_probability']:.4f}"
        labels = [label_text(variant.labels[key]) for key in keys]
        verdict = "2nd try" if judged.witness_source == "search" else judged.verdict
        rows.append([*labels, *_model_texts(judged), label_text(trained.first_seed), outputs, verdict])
    title = " ".join(f"P({row_text(row)})".ljust(6) for row in inputs) if is_small else "worst P(label)"
    caption = "seed: the first seed that solved. The probabilities are that seed's, or else the best seed's."
    return _table([*keys, *_MODEL_TITLES, "seed", title, "verdict"], rows, caption)


def _sets_section(goal: Minimality) -> Section:
    rows = []
    for minimal in goal.sets:
        scoring, d_k, _, size, solved, _ = _model_texts(minimal.smallest)
        needs = " + ".join(minimal.smallest.cell.model.switches_on)
        sureness = "impossible" if minimal.is_proved else "not found" if minimal.subsets.not_found else "not all tried"
        solved = "2nd try" if minimal.smallest.witness_source == "search" else solved
        rows.append([needs or "nothing", scoring, d_k, size, solved, sureness if needs else "-"])
    front = ", ".join(f"{judged.cell.num_params}: {judged.trained.success_rate:.0%}" for judged in goal.front)
    caption = f"Best success rate by number of parameters: {front}" if front else ""
    table = _table(["needs", "scoring", "d_k", "params", "solved", "any subset"], rows, caption)
    return Section("Minimal sets of components (any one of them suffices)", [table])


def _tasks_table(goals: Sequence[Minimality]) -> Table:
    rows = []
    for goal in goals[:MAX_ROWS]:
        cell, smaller = goal.cells[0].cell, goal.smaller
        name = cell.data.name + (f" at {cell.task.confidence}" if cell.task.confidence != 0.9 else "")
        found = _model_texts(goal.smallest) if goal.smallest else ["-"] * len(_MODEL_TITLES)
        sureness = f"{smaller.not_found} not found" if smaller.not_found else "impossible" if smaller.claims else "none"
        undecided = sum(judged.verdict == "not_found" for judged in goal.cells)
        rows.append([name, *found, sureness, f"{undecided}/{len(goal.cells)}"])
    caption = f"... and {len(goals) - MAX_ROWS} more" if len(goals) > MAX_ROWS else ""
    return _table(["task", *_MODEL_TITLES, "smaller cells", "undecided"], rows, caption)
