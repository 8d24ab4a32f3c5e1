"""What a report says of a cell: its question, its examples, and which of its keys made no difference."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from xorjax.core.formatting import counted, span
from xorjax.study.stated import OPTAX_NAMES, uses
from xorjax.tasks.answers import examples_as_text
from xorjax.tasks.encoding import Dataset
from xorjax.tasks.files.settings import OwnTask

if TYPE_CHECKING:
    from xorjax.study.sequence_cell import SequenceCell

_EXAMPLE_CHARACTERS = 100


def asked(cell: "SequenceCell") -> list[str]:
    return [_question(cell), _examples(cell)]


def _question(cell: "SequenceCell") -> str:
    data, layout = cell.data, cell.data.layout
    if data.window:
        return f"The model reads up to {counted(data.window, 'token')} of running text, and predicts the next."
    wanted = {
        "label": f"one of {counted(len(layout.outputs), 'label')}" if cell.gives_classes else "a number",
        "tags": "a token at each position that is asked",
        "sequence": "a sequence, which it writes a token at a time",
    }
    example = data.origin.shown[0][1:] if data.origin.shown else next(examples_as_text(data))
    given, answer = (text[:_EXAMPLE_CHARACTERS] + "..." * (len(text) > _EXAMPLE_CHARACTERS) for text in example)
    return f'For each input the model must give {wanted[layout.form]}. The answer to "{given}" is "{answer}".'


def _examples(cell: "SequenceCell") -> str:
    data = cell.data
    if data.table_inputs:
        rows = counted(data.count("train"), "row")
        return f"Each run trains on all {rows} of the truth table and is tested on the same: nothing is held out."
    (train, validation, test), noun = _sizes(data), "token" if data.window else "example"
    trained = counted(len(cell.used_lengths) if cell.curriculum else train, noun)
    if lengths := cell.trained_lengths:
        trained += f" of length {span(*lengths)}"
    sentence = f"The data hold {trained} for training, {validation:,} for validation and {test:,} for the test."
    further = [f"{data.count(f'at_{length}'):,} at {length}" for length in getattr(cell.task, "test_lengths", ())]
    sentence += f" Further tests, by length: {', '.join(further)}." if further else ""
    stages = [f"up to {longest} from step {first:,}" for first, longest in cell.curriculum]
    return sentence + (f" A curriculum allows lengths {', and '.join(stages)}." if stages else "")


def _sizes(data: Dataset) -> list[int]:
    count = data.count_targets if data.window else data.count
    return [count(split) for split in ("train", "validation", "test")]


def idle_keys(cell: "SequenceCell") -> set[str]:
    options = {name for checked in cell.train_parts for name in checked.options}
    training = set(_idle_in_training(cell)) - options
    return {f"task.{key}" for key in _idle_in_task(cell)} | {f"train.{key}" for key in training}


def _idle_in_task(cell: "SequenceCell") -> Iterator[str]:
    task, data = cell.task, cell.data
    if all(len(split) == 1 for split in data.splits.values()):
        yield "buckets"
    if isinstance(task, OwnTask):
        yield from _idle_in_own_task(task)
        yield from () if data.origin.tokeniser else ("tokens", "lowercase", "max_length", "too_long")
    elif data.table_inputs:
        yield from ("test_size", "held_out", "data_seed")
    else:
        held_out_sizes = [data.count(split) for split in data.splits if split != "train"]
        yield from ["test_size"] * (getattr(task, "test_size", None) not in held_out_sizes)
        yield from ["held_out"] * (getattr(task, "train_fraction", None) is not None)


def _idle_in_own_task(task: OwnTask) -> Iterator[str]:
    is_text, has_files = task.name == "text", bool(task.validation_file and task.test_file)
    yield from ("max_length", "too_long", "data_seed") if is_text else ("length",)
    if task.metric != "bleu":
        yield "bleu_tokeniser"
    if has_files or task.test_size:
        yield "held_out"
    if has_files:
        yield from ["test_size"] if task.train_size else ["test_size", "data_seed"]


def _idle_in_training(cell: "SequenceCell") -> Iterator[str]:
    train = cell.train
    if cell.data.layout.form != "sequence":
        yield from ("beam", "length_penalty")
    elif train.beam == 1:
        yield "length_penalty"
    if cell.data.numbers:
        yield "label_smoothing"
    if not train.weight_decay:
        yield "no_decay"
    yield from (key for key in OPTAX_NAMES if not uses(cell, key))
