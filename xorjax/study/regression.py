"""What a study must know of the cells that predict a number: what cannot apply, and the score to beat."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from xorjax.core.errors import InputError
from xorjax.core.formatting import amount, listed
from xorjax.study.train_config import SequenceTrain
from xorjax.tasks.encoding import Dataset
from xorjax.tasks.scaling import Numbers

if TYPE_CHECKING:
    from xorjax.study.sequence_cell import SequenceCell

FOR_TOKENS = ("label_smoothing", "beam", "length_penalty")
"""The keys of `[train]` that mean nothing for a number."""


def check_training(train: SequenceTrain) -> None:
    for key in FOR_TOKENS:
        if getattr(train, key) != SequenceTrain.model_fields[key].default:
            raise InputError(f"train.{key} does not apply to the task 'regression', which predicts one number")


def description(data: Dataset) -> dict[str, Any]:
    """What the checkpoint of a regression must remember beside that of any other task."""
    if data.numbers is None:
        return {}
    return {
        "scaling": data.numbers.scaling.saved,
        "scores_of_the_mean": data.numbers.scores_of_the_mean,
        "number_columns": list(data.origin.number_columns),
        "decimal": data.origin.decimal,
        "example_row": data.numbers.inputs["test"][0].tolist(),
    }


def scores_text(scores: Mapping[str, float]) -> str:
    return f"rmse {amount(scores['rmse'])}, mae {amount(scores['mae'])} and r2 {scores['r2']:.3f}"


def mean_sentences(cells: Sequence["SequenceCell"]) -> list[str]:
    """Says what always guessing the mean scores on the cells' test data."""
    all_numbers = filter(None, dict.fromkeys(cell.data.numbers for cell in cells))
    outcomes = list(dict.fromkeys(map(_outcome_of_the_mean, all_numbers)))
    if len(outcomes) > 1:
        return [f"The cells differ in their data. Always guessing the mean {listed(outcomes, 8)}."]
    return [f"On the test data, always guessing the training mean {outcome}." for outcome in outcomes]


def _outcome_of_the_mean(numbers: Numbers) -> str:
    name, mean, spread = numbers.scaling.output
    return f"of {name} ({amount(mean, spread)}) scores {scores_text(numbers.scores_of_the_mean)}"
