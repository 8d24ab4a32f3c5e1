"""Finds the task that a study on sequences names, and makes its examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xorjax.core.errors import InputError
from xorjax.plugins.finding import Part
from xorjax.plugins.python_file import describe_error, split_file_name
from xorjax.tasks.examples import Corpus, Example, Origin, listed_splits, sampled_splits
from xorjax.tasks.files.examples import SPLITS, own_corpus
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.regression import regression_corpus
from xorjax.tasks.files.settings import FILE_KEYS, OWN_TASK_CONFIGS, OWN_TASKS, OwnTask
from xorjax.tasks.generated import TASKS
from xorjax.tasks.settings import MAX_LENGTH, Scored, SequenceTask
from xorjax.tasks.truth_table import TableFormat, is_table_name, load_table, names_a_file

_SAMPLED_TRAIN_SIZE = 20_000


class _TableAsSequences(TableFormat, SequenceTask):
    """A truth table may be a file, and so takes the keys that say how one is read."""


@dataclass(frozen=True, eq=False)
class TaskSource:
    name: str
    config_class: type[Scored]
    make: Callable[[Any], Corpus]
    """Makes the examples, from an instance of `config_class`."""
    code: Path | None = None
    """The file of a task function."""


def find_task(name: Any, folder: Path) -> TaskSource:
    """Resolves examples in memory, a task on files, a truth table, or else a task function."""
    if isinstance(name, InMemory):
        return _own_task(name.__name__, folder, name)
    if not (isinstance(name, str) or callable(name)):
        raise InputError(f"task.name = {name!r}: should be a name")
    if isinstance(name, str) and name in OWN_TASKS:
        return _own_task(name, folder, None)
    if isinstance(name, str) and _names_a_table(name, folder):
        return TaskSource(name, _TableAsSequences, partial(_table_corpus, folder))
    part = TASKS.find(name, folder)
    config_class = part.config_class(SequenceTask)
    return TaskSource(part.name, config_class, partial(_generated_corpus, part), part.file)


def files_read(source: TaskSource, task: Any, folder: Path) -> dict[str, Path]:
    """Gives the files that a task's examples come from, by the names that its settings have for them."""
    if source.code:
        return {source.name: source.code}
    names = [name for key in FILE_KEYS for name in getattr(task, key)] if isinstance(task, OwnTask) else []
    if isinstance(task, _TableAsSequences) and names_a_file(task.name, folder):
        names = [task.name]
    return {name: folder / Path(name).expanduser() for name in names}


def _own_task(name: str, folder: Path, given: InMemory | None) -> TaskSource:
    make: Callable[..., Corpus] = regression_corpus if name == "regression" else own_corpus
    return TaskSource(name, OWN_TASK_CONFIGS[name], partial(make, folder=folder, given=given))


def _names_a_table(name: str, folder: Path) -> bool:
    is_function = name in TASKS.built_in or split_file_name(name, folder)
    return not is_function and (is_table_name(name) or names_a_file(name, folder))


def _table_corpus(folder: Path, task: _TableAsSequences) -> Corpus:
    """Without a `train_fraction`, trains and tests on every row: a truth table asks what a model can represent."""
    if task.length or task.min_length or task.test_lengths or task.train_size:
        raise InputError("a truth table takes no lengths and no train_size")
    table = load_table(task.name, task.label, folder, task)
    rows: list[Example] = list(zip(table.rows, table.labels, strict=True))
    origin = Origin(notes=table.notes, read_as=table.read_as)
    if (fraction := _train_fraction(task)) is None:
        return Corpus({name: list(rows) for name in SPLITS}, is_table=True, origin=origin)
    return _filled(Corpus(listed_splits(rows, range(MAX_LENGTH + 1), task, fraction), origin=origin), fraction)


def _train_fraction(task: SequenceTask) -> float | None:
    if task.train_fraction is not None and (task.train_size or task.held_out != SequenceTask().held_out):
        raise InputError("train_fraction says how much to train on, so it takes no held_out or train_size beside it")
    return task.train_fraction


def _filled(corpus: Corpus, fraction: float | None) -> Corpus:
    """Gives the corpus back, if none of its splits is empty."""
    for name, split in corpus.splits.items():
        if not split:
            hint = f"Change length, test_lengths or {'train_fraction' if fraction else 'held_out'}"
            raise InputError(f"it has too few different inputs: its split {name!r} is empty. {hint}")
    return corpus


def _generated_corpus(part: Part, task: SequenceTask) -> Corpus:
    if task.label is not None:
        raise InputError("label names a column of a file, and this task is not one")
    fraction = _train_fraction(task)
    try:
        return _filled(_generated(part, task, fraction), fraction)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it failed with {describe_error(error, part.function)}") from error


def _generated(part: Part, task: SequenceTask, fraction: float | None) -> Corpus:
    options = {name: getattr(task, name) for name in part.options}
    takes_length = part.parameters.get("length")
    length = task.length
    if takes_length and not length:
        if takes_length.default in (takes_length.empty, None):
            raise InputError("it needs task.length")
        length = takes_length.default
    if length and (task.min_length or 1) > length:
        raise InputError(f"min_length = {task.min_length} is above length = {length}")

    function = partial(part.function, **options)
    call = function if takes_length else lambda length, **rng: function(**rng)

    if "rng" not in part.parameters:
        longest = MAX_LENGTH if takes_length or not length else length
        return Corpus(listed_splits(call(length=length), range(task.min_length or 0, longest + 1), task, fraction))
    if fraction is not None:
        raise InputError("it draws its inputs and does not list them, so it takes no train_fraction. Set train_size")
    if not takes_length and (task.length or task.min_length or task.test_lengths):
        raise InputError("lengths are set, but its function has no parameter `length`")
    lengths = range(task.min_length or length or 1, (length or 1) + 1)
    size = task.train_size or _SAMPLED_TRAIN_SIZE
    splits, drawn_at = sampled_splits(call, lengths, task, size)
    return Corpus(splits, drawn_at=drawn_at if takes_length else ())
