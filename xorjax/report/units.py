"""Says in which cells a metric means the same, so that nats a word are never set against nats a character."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from xorjax.metrics.names import BITS, SOLVED_STEP
from xorjax.study.regression import mean_sentences
from xorjax.tasks.files.settings import NUMBER_METRICS
from xorjax.tasks.settings import SCORING

if TYPE_CHECKING:
    from xorjax.study.sequence_cell import SequenceCell

_PER_TOKEN = ("loss", "nll", "perplexity", "accuracy", "token_f1", "ece", "noisy_accuracy")
_PER_EXAMPLE = ("exact_match", "macro_f1", "bleu", BITS, *NUMBER_METRICS)
_KEEP_THE_TEST_DATA = {*SCORING, "train_size", "test_lengths", "buckets"}


def unit_of(cell: "SequenceCell", metric: str) -> Hashable:
    """Gives a key that is equal for the cells in which the metric can be compared."""
    if metric == "solved":
        return cell.task.metric, cell.task.threshold, unit_of(cell, cell.task.metric)
    if metric == SOLVED_STEP and metric not in cell.directions:
        # Coarser points see a solution later. Cells of other lengths pass if their points are equally far apart.
        _, spacing, examples = cell.watching
        gap = cell.train.steps / (len(cell.curve_steps) - 1)
        return unit_of(cell, "solved"), examples, gap if spacing == "linear" else cell.curve_steps.tobytes()
    # A metric of the user's own is taken to be per token, which is the cautious guess.
    name = "nll" if metric in cell.directions else metric.removeprefix("validation_").partition("_at_")[0]
    if name not in (*_PER_TOKEN, *_PER_EXAMPLE):
        return None  # it describes the model, as an entropy does, and ranks nothing
    truths = cell.data.origin.truths.get("validation" if metric.startswith("validation_") else "test")
    outputs = truths.digest if truths else None
    if metric == "loss" and cell.data.numbers:
        return outputs, cell.data.numbers.scaling.output
    if name in _PER_TOKEN:
        return outputs, _tokens(cell)
    if name == "exact_match" and cell.data.window:
        return outputs, _tokens(cell), cell.data.window
    return outputs, getattr(cell.task, "bleu_tokeniser", None) if name == "bleu" else None


def comparison(cells: Sequence["SequenceCell"]) -> tuple[str, list[str]]:
    """Gives the metric by which to compare a task's cells, and the cautions that go with it."""
    own, common, cautions = cells[0].task.metric, _common_metric(cells), mean_sentences(cells)
    if common != own:
        cautions.append(
            f"The cells differ in their tokens or vocabulary, so they are compared by {common}, and not by {own}, "
            "which is per token."
        )
    if keys := _changes_test_data(cells):
        cautions.append(
            f"The test data change with {' and '.join(keys)}. A difference along {'these' if keys[1:] else 'it'} says "
            "which data are harder, and not which model is better."
        )
    return common, cautions


def _common_metric(cells: Sequence["SequenceCell"]) -> str:
    """The task's own metric, unless that is per token and the cells' tokens differ."""
    task = cells[0].task
    name, at, length = task.metric.partition("_at_")
    tokens = {(_tokens(cell), getattr(cell.task, "vocabulary", None)) for cell in cells}
    if name not in _PER_TOKEN or len(tokens) == 1 or cells[0].data.layout.form == "label":
        return task.metric
    return BITS if BITS in task.metrics else f"exact_match{at}{length}"


def _changes_test_data(cells: Sequence["SequenceCell"]) -> list[str]:
    """The keys of a generated task in which its cells differ, such as `length`, and their test data with them."""
    if cells[0].data.origin.truths:
        return []  # on the user's own data, such cells have different units
    first, *others = (task.model_dump(exclude=_KEEP_THE_TEST_DATA) for task in {cell.task: None for cell in cells})
    return [key for key, value in first.items() if any(other.get(key) != value for other in others)]


def _tokens(cell: "SequenceCell") -> Hashable:
    """What one output token is. A generated output also has an end token, which is easy to get right."""
    tokeniser, form = cell.data.origin.tokeniser, cell.data.layout.form
    return (form, tokeniser.unit, tokeniser.subword_model) if tokeniser and form != "label" else form
