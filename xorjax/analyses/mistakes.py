"""The answers of each task's best model: `predictions.csv`, its mistakes, and its confusion matrix."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import amount, counted, sentences, visible
from xorjax.core.runs import Runs
from xorjax.report.contents import Analysis
from xorjax.report.data import Mistakes, ReportData, TaskNotes
from xorjax.report.document import Column, Section, Table
from xorjax.report.outcome import Outcome
from xorjax.report.task_view import TaskView
from xorjax.study.spec import CellSpec

_MAX_MISTAKES = 100
_MAX_CLASSES = 20
_MAX_CHARACTERS = 400


def _measure(outcome: Outcome, trainer: Any) -> dict[int, pd.DataFrame]:
    """Gives the best models' answers to the test, for the tasks that come from the user's files."""
    row_of = outcome.first_rows(range(len(outcome.rows)))
    return {
        row_of[goal.best.cell.id]: _answers(goal.best.cell, goal.saved_run(goal.best))
        for goal in outcome.goals
        if goal.best and goal.best.cell.data.dataset.origin.shown
    }


def _answers(cell: CellSpec, run: Runs) -> pd.DataFrame:
    return pd.DataFrame(cell.data.kind.tabulate(cell.data.dataset, run["answers"][0]))


def _annotate(task: TaskView, outcome: Outcome) -> TaskNotes:
    goal, *other_goals = outcome.goals_of(task.rows)
    row = outcome.first_rows(task.rows).get(goal.best.cell.id) if goal.best else None
    # What a second try found has no mistakes, and is no seed's.
    if goal.best is None or row is None or goal.best.witness_source == "search":
        return task.notes
    cell, run = goal.best.cell, goal.saved_run(goal.best)
    if "answers" not in (run.dtype.names or ()):
        return task.notes

    has_labels = cell.data.kind.form == "label" and bool(cell.data.classes)
    mistakes = find_mistakes(_answers(cell, run), row, int(run["seed"][0]), has_labels)
    models = task.notes.models
    if mistakes.wrong is not None and not other_goals:
        verdict = f"wrong on {mistakes.wrong:,} of" if mistakes.wrong else "right on all"
        which = " of the trained lengths" if cell.task.further_tests else ""
        examples = counted(mistakes.examples, "test example")
        models = [*models, f"The best model's seed {mistakes.seed} is {verdict} {examples}{which}."]
    return dataclasses.replace(task.notes, mistakes=mistakes, models=models)


def find_mistakes(answers: pd.DataFrame, row: int, seed: int, are_classes: bool) -> Mistakes:
    """Sums up a run's answers, which have the columns of `predictions.csv`."""
    if "correct" in answers:
        wrong = answers[~answers["correct"]].drop(columns="correct")
    else:
        wrong = answers.sort_values("error", key=abs, ascending=False, kind="stable")
    pairs = Counter(zip(answers["truth"], answers["prediction"], strict=True) if are_classes else ())
    return Mistakes(
        row=row,
        seed=seed,
        examples=len(answers),
        wrong=len(wrong) if "correct" in answers else None,
        listed={str(name): list(map(_shortened, values.tolist())) for name, values in wrong[:_MAX_MISTAKES].items()},
        confusions=[(_shortened(truth), _shortened(given), count) for (truth, given), count in pairs.items()],
    )


def _shortened(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return visible(value[:_MAX_CHARACTERS]) + ("\N{HORIZONTAL ELLIPSIS}" if len(value) > _MAX_CHARACTERS else "")


def _sections(data: ReportData, tasks: Sequence[TaskView]) -> Iterator[Section]:
    for place, task in enumerate(tasks, 1):
        if mistakes := task.notes.mistakes:
            on_task, suffix = (f" on {task.name}", f"-{place}") if len(tasks) > 1 else ("", "")
            name = ", ".join(filter(None, [task.design.name(mistakes.row), f"seed {mistakes.seed}"]))
            examples = counted(mistakes.examples, "test example")
            source = f"the best model of {task.name} ({name}, chosen on validation data), on {examples}"
            yield Section(f"Mistakes{on_task}", list(_mistakes_tables(mistakes, f"mistakes{suffix}", source)))
            yield Section(f"Confusion matrix{on_task}", list(confusion_tables(mistakes, f"confusion{suffix}", source)))


def _mistakes_tables(mistakes: Mistakes, name: str, source: str) -> Iterator[Table]:
    if mistakes.wrong == 0:
        return
    listed = pd.DataFrame(mistakes.listed)
    if mistakes.wrong is None:
        caption, largest_error = f"The {len(listed):,} largest errors of {source}.", listed["error"][0]
    else:
        caption, largest_error = f"The {counted(mistakes.wrong, 'wrong answer')} of {source}.", None
        caption += f" Shown are the first {len(listed):,}." if len(listed) < mistakes.wrong else ""

    def column(title: str, values: list[Any]) -> Column:
        # Numbers get as many decimals as show the errors, however large they are themselves.
        texts = [amount(value, largest_error) if isinstance(value, float) else str(value) for value in values]
        return Column(title, texts, is_numeric=not isinstance(values[0], str))

    yield Table(name, [], [column(title, values) for title, values in mistakes.listed.items()], caption, listed)


def confusion_tables(mistakes: Mistakes, name: str, source: str) -> Iterator[Table]:
    """Counts the answers by their true and their given class. Of many classes, the most confused stand alone."""
    errors: Counter[str] = Counter()
    for truth, given, count in mistakes.confusions:
        errors.update(dict.fromkeys((truth, given), 0 if truth == given else count))
    has_others = len(errors) > _MAX_CLASSES
    if not errors or (has_others and not mistakes.wrong):
        return
    labels = [label for label, _ in errors.most_common(_MAX_CLASSES)]
    labels.sort(key=lambda label: (int(label) if label.isdecimal() else np.inf, label))
    place = {label: index for index, label in enumerate(labels)}
    labels += ["(others)"] if has_others else []
    counts = np.zeros((len(labels), len(labels)), int)
    for truth, given, count in mistakes.confusions:
        counts[place.get(truth, -1), place.get(given, -1)] += count

    matrix = pd.DataFrame(counts, labels, [f"said {label}" for label in labels])
    caption = sentences(
        f"The answers of {source}. A row is a true class, and a column the class that the model gave.",
        f"The {_MAX_CLASSES} most confused of {len(errors):,} classes stand alone." if has_others else "",
    )
    columns = [Column.of(values) for _, values in matrix.items()]
    yield Table(name, [Column("truth", labels, is_numeric=False)], columns, caption, matrix.reset_index(names="truth"))


MISTAKES = Analysis(table="predictions.csv", measure=_measure, annotate=_annotate, sections=_sections)
