"""The best model's wrong answers: as the report keeps them, and as its tables."""

from collections import Counter
from typing import Any

import pandas as pd

from xorjax.core.formatting import amount, counted, visible
from xorjax.report.data import Mistakes
from xorjax.report.sheets import Column, Sheet
from xorjax.report.task_view import TaskView

MAX_MISTAKES = 100
MAX_CLASSES = 20
_MAX_CHARACTERS = 400
_OTHERS = "(others)"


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
        listed={str(name): list(map(_kept, values.tolist())) for name, values in wrong[:MAX_MISTAKES].items()},
        confusions=[(_kept(truth), _kept(given), count) for (truth, given), count in pairs.items()],
    )


def _kept(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return visible(value[:_MAX_CHARACTERS]) + "\N{HORIZONTAL ELLIPSIS}" * (len(value) > _MAX_CHARACTERS)


def mistake_sentences(mistakes: Mistakes | None, has_test_lengths: bool) -> list[str]:
    if mistakes is None or mistakes.wrong is None:
        return []
    outcome = f"wrong on {mistakes.wrong:,} of" if mistakes.wrong else "right on all"
    examples = counted(mistakes.examples, "test example") + " of the trained lengths" * has_test_lengths
    return [f"The best model's seed {mistakes.seed} is {outcome} {examples}."]


def mistakes_sheet(task: TaskView, name: str) -> Sheet | None:
    if not (mistakes := task.notes.mistakes) or mistakes.wrong == 0:
        return None
    largest_error = mistakes.listed["error"][0] if mistakes.wrong is None else None
    columns = [_column(title, values, largest_error) for title, values in mistakes.listed.items()]
    listed, examples = len(columns[0].texts), counted(mistakes.examples, "test example")
    if mistakes.wrong is None:
        note = f"The {listed:,} largest errors of {_model(task, mistakes)}, on {examples}."
    else:
        note = f"The {counted(mistakes.wrong, 'wrong answer')} of {_model(task, mistakes)}, on {examples}."
        note += f" Shown are the first {listed:,}." if listed < mistakes.wrong else ""
    return Sheet(name, columns, note, labels=0, numbers=pd.DataFrame(mistakes.listed))


def confusion_sheet(task: TaskView, name: str) -> Sheet | None:
    """Counts the answers by their true and their given class. Of many classes, the most confused stand alone."""
    if not (mistakes := task.notes.mistakes) or not mistakes.confusions:
        return None
    errors: Counter[str] = Counter()
    for truth, given, count in mistakes.confusions:
        errors.update(dict.fromkeys((truth, given), count * (truth != given)))
    if len(errors) > MAX_CLASSES and not mistakes.wrong:
        return None
    alone = sorted((label for label, _ in errors.most_common(MAX_CLASSES)), key=_natural_order)
    labels = alone + [_OTHERS] * (len(errors) > len(alone))
    place = {label: index for index, label in enumerate(alone)}
    counts = [[0] * len(labels) for _ in labels]
    for truth, given, count in mistakes.confusions:
        counts[place.get(given, -1)][place.get(truth, -1)] += count

    columns = [Column(f"said {label}", list(map(str, own)), True) for label, own in zip(labels, counts, strict=True)]
    note = (
        f"The answers of {_model(task, mistakes)}, on {counted(mistakes.examples, 'test example')}. "
        "A row is a true class, and a column the class that the model gave."
    )
    note += f" The {MAX_CLASSES} most confused of {len(errors):,} classes stand alone." if labels != alone else ""
    return Sheet(name, [Column("truth", labels, False), *columns], note)


def _natural_order(label: str) -> tuple[float, str]:
    return int(label) if label.isdecimal() else float("inf"), label


def _model(task: TaskView, mistakes: Mistakes) -> str:
    described = ", ".join(filter(None, [task.design.name(mistakes.row), f"seed {mistakes.seed}"]))
    return f"the best model of {task.name} ({described}, chosen on validation data)"


def _column(title: str, values: list[Any], largest_error: float | None) -> Column:
    """Numbers get as many decimals as show the errors, however large they are themselves."""
    texts = [amount(value, largest_error) if isinstance(value, float) else str(value) for value in values]
    return Column(title, texts, not isinstance(values[0], str))
