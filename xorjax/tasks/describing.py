"""What a report says of a task's data, and which scores on two sets of data can be compared."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.formatting import aligned, amount, counted, listed, span
from xorjax.metrics import BITS
from xorjax.metrics.metric import Metric
from xorjax.tasks.encoding import Dataset
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.kind import DataSpec
from xorjax.tasks.lengths import Stages, lengths_reached
from xorjax.tasks.settings import SCORING, Scored, SequenceTask, set_name

_NOTICED_SHARE = 0.1
_KEEP_THE_TEST_DATA = {*SCORING, "train_size", "test_lengths", "test_sets", "buckets"}


def further_tests(dataset: Dataset) -> list[str]:
    """Names the further test sets, as in "at_100"."""
    return [split for split in dataset.splits if split not in ("train", "validation", "test")]


def trained_lengths(dataset: Dataset, stages: Stages, steps: int) -> tuple[int, int] | None:
    """Gives the shortest and the longest length that is trained on, if the task has lengths."""
    if not (dataset.is_drawn_by_length or any(name.removeprefix("at_").isdecimal() for name in further_tests(dataset))):
        return None
    lengths = _used_lengths(dataset, stages, steps)
    return int(lengths.min()), int(lengths.max())


def examples_sentence(dataset: Dataset, stages: Stages, steps: int) -> str:
    """Says on how many examples a run trains, and on how many its scores rest."""
    if dataset.table_inputs:
        rows = counted(dataset.count("train"), "row")
        return f"Each run trains on all {rows} of the truth table and is tested on the same: nothing is held out."
    count, noun = (dataset.count_targets, "token") if dataset.window else (dataset.count, "example")
    trained = counted(len(_used_lengths(dataset, stages, steps)) if stages else count("train"), noun)
    if lengths := trained_lengths(dataset, stages, steps):
        trained += f" of length {span(*lengths)}"
    held_out = f"{count('validation'):,} for validation and {count('test'):,} for the test"
    text = f"The data hold {trained} for training, {held_out}."
    if further := [f"{count(split):,} {split.replace('_', ' ')}" for split in further_tests(dataset)]:
        text += f" Further tests: {', '.join(further)}."
    if allowed := [f"up to {longest} from step {first:,}" for first, longest in stages]:
        text += f" A curriculum allows lengths {', and '.join(allowed)}."
    return text


def untrained_answers(task: Scored, dataset: Dataset) -> Iterator[str]:
    """Warns of each of the `test_sets` that often asks for tokens which are never an answer in training."""
    for name in map(set_name, task.test_sets) if isinstance(task, SequenceTask) else ():
        if (share := 1 - np.isin(dataset.answers(name), dataset.trained_answers).mean()) > _NOTICED_SHARE:
            yield f"{share:.0%} of the answers in the test set {name} are tokens that are never an answer in training"


def idle_task_keys(task: Any, dataset: Dataset) -> Iterator[str]:
    """Yields the keys of `[task]` whose values made no difference."""
    has_sets = isinstance(task, SequenceTask) and task.train_sets
    if has_sets or all(len(split) == 1 for split in dataset.splits.values()):
        yield "buckets"
    if isinstance(task, OwnTask):
        has_files = bool(task.validation_file and task.test_file)
        yield from ("max_length", "too_long", "data_seed") if dataset.window else ("length",)
        yield from () if dataset.origin.tokeniser else ("tokens", "lowercase", "max_length", "too_long")
        if task.metric != "bleu":
            yield "bleu_tokeniser"
        if has_files or task.test_size:
            yield "held_out"
        if has_files:
            yield from ["test_size"] if task.train_size else ["test_size", "data_seed"]
    elif dataset.table_inputs:
        yield from ("test_size", "held_out", "data_seed")
    else:
        if not has_sets and all(dataset.count(split) != task.test_size for split in dataset.splits.keys() - {"train"}):
            yield "test_size"
        if task.train_fraction is not None:
            yield "held_out"


def idle_train_keys(data: DataSpec) -> list[str]:
    """Lists the keys of `[train]` that mean nothing for this kind of task."""
    return [*data.kind.refused_keys, *(() if data.layout.is_decoded else ("beam", "length_penalty"))]


def score_sections(data: DataSpec, metrics: Mapping[str, float]) -> dict[str, list[str]]:
    """Gives the titled parts of `Model.explain` that tell of its scores."""
    if not data.regression:
        return {"Metrics": aligned([(name, f"{value:.4f}") for name, value in metrics.items()], "<>")}
    scaling = data.regression.scaling
    scales = (*scaling.inputs, scaling.output)
    columns = [(scale.name, amount(scale.mean, scale.spread or None), amount(scale.spread)) for scale in scales]
    guessed = f"Always guessing the mean scores {_scores_text(data.regression.scores_of_the_mean)}."
    return {
        f"It predicts {scaling.output.name}. In the training data": aligned([("", "mean", "sd"), *columns], "<>>"),
        "Metrics": [*aligned([(name, amount(value)) for name, value in metrics.items()], "<>"), guessed],
    }


def examples_key(task: Scored, dataset: Dataset) -> str:
    """Gives a key that is equal for the cells that compete on the same examples."""
    examples = task.model_dump(exclude=SCORING)
    if dataset.origin.number_columns:
        # Choices of numeric columns compete with each other, as long as they are scored on the same rows.
        examples["input"] = dataset.origin.truths
    return repr(examples)


def unit_key(metric: Metric, task: Any, dataset: Dataset) -> Hashable:
    """Gives a key that is equal where a metric means the same. So nats a word never meet nats a character."""
    if metric.unit is None:
        return None
    truths = dataset.origin.truths.get("validation" if metric.split == "validation" else "test")
    outputs = truths.digest if truths else None
    if metric.name == "loss" and dataset.numbers:
        return outputs, dataset.numbers.scaling.output
    if metric.unit == "token":
        return outputs, _output_token(dataset)
    if metric.name == "exact_match" and dataset.window:
        return outputs, _output_token(dataset), dataset.window
    return outputs, task.bleu_tokeniser if metric.name == "bleu" else None


def comparison(metric: Metric, tasks: Sequence[Any], datasets: Sequence[Dataset]) -> tuple[str, list[str]]:
    """Gives the column by which to compare the cells of one task, and the cautions that go with it."""
    column, cautions = metric.column, _guessing_the_mean(datasets)
    vocabularies = {task.vocabulary for task in tasks if isinstance(task, OwnTask)}
    tokens_differ = len(set(map(_output_token, datasets))) > 1 or len(vocabularies) > 1
    if tokens_differ and metric.unit == "token" and metric.measure and datasets[0].layout.form != "label":
        has_bits = any(known.name == BITS for known in tasks[0].metrics)
        column = BITS if has_bits else Metric("exact_match", 1, split=metric.split).column
        cautions.append(
            f"The cells differ in their tokens or vocabulary, so they are compared by {column}, and not by "
            f"{metric.column}, which is per token."
        )
    # On the user's own data, cells with other test data have other units.
    if not datasets[0].origin.truths and (keys := _differing_keys(tasks)):
        cautions.append(
            f"The test data change with {' and '.join(keys)}. A difference along {'these' if keys[1:] else 'it'} says "
            "which data are harder, and not which model is better."
        )
    return column, cautions


def _used_lengths(dataset: Dataset, stages: Stages, steps: int) -> NDArray[np.int64]:
    """Gives the length of each training example that the curriculum ever allows."""
    lengths, reached = np.concatenate(dataset.train_lengths), lengths_reached(stages, steps)
    return lengths[lengths <= max(reached)] if reached else lengths


def _output_token(dataset: Dataset) -> Hashable:
    """Says what one output token is. A decoded output also has an end token, which is easy to get right."""
    tokeniser, form = dataset.origin.tokeniser, dataset.layout.form
    return (form, tokeniser.unit, tokeniser.subword_model) if tokeniser and form != "label" else form


def _differing_keys(tasks: Sequence[Scored]) -> list[str]:
    first, *others = (task.model_dump(exclude=_KEEP_THE_TEST_DATA) for task in dict.fromkeys(tasks))
    return [key for key, value in first.items() if any(other.get(key) != value for other in others)]


def _guessing_the_mean(datasets: Sequence[Dataset]) -> list[str]:
    """Says what always guessing the mean scores on the test data of a regression."""
    outcomes: dict[str, None] = {}
    for numbers in filter(None, dict.fromkeys(dataset.numbers for dataset in datasets)):
        name, mean, spread = numbers.scaling.output
        outcomes[f"of {name} ({amount(mean, spread)}) scores {_scores_text(numbers.scores_of_the_mean)}"] = None
    if len(outcomes) > 1:
        return [f"The cells differ in their data. Always guessing the mean {listed(list(outcomes), 8)}."]
    return [f"On the test data, always guessing the training mean {outcome}." for outcome in outcomes]


def _scores_text(scores: Mapping[str, float]) -> str:
    return f"rmse {amount(scores['rmse'])}, mae {amount(scores['mae'])} and r2 {scores['r2']:.3f}"
