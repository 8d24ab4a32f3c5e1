"""Finds the task that a study on sequences names, and makes its examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from xorjax.core.config import shown, validated
from xorjax.core.errors import InputError, suggestion
from xorjax.plugins.finding import Part
from xorjax.plugins.python_file import describe_error, split_file_name
from xorjax.tasks.examples import Corpus, Example, Origin, length_of
from xorjax.tasks.files.examples import SPLITS, own_corpus
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.regression import regression_corpus
from xorjax.tasks.files.settings import FILE_KEYS, OWN_TASK_CONFIGS, OWN_TASKS, OwnTask
from xorjax.tasks.generated import TASKS
from xorjax.tasks.sampling import ExampleSet, distinct_examples, listed_splits, sampled_corpus, sampled_tests
from xorjax.tasks.settings import MAX_LENGTH, Scored, SequenceTask, set_name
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
    if task.length or task.min_length or task.further_tests or task.train_size or task.train_sets:
        raise InputError("a truth table takes no lengths, no sets and no train_size")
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
    for name, sizes in corpus.set_sizes.items():
        if 0 in sizes:
            raise InputError(
                f"training set {sizes.index(0) + 1} has too few new inputs to give any to the split {name!r}"
            )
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
        if part.is_built_in and isinstance(error, ValueError):
            raise InputError(str(error)) from None
        raise InputError(f"it failed with {describe_error(error, part.function)}") from error


def _generated(part: Part, task: SequenceTask, fraction: float | None) -> Corpus:
    _check_inherited_keys(part, task)
    test_sets = [_example_set(part, task, table, "test_sets") for table in task.test_sets]
    is_sampled = "rng" in part.parameters
    if not (is_sampled or task.train_sets):
        call, lengths = _with_settings(part, task)
        splits = listed_splits(call(), lengths, task, fraction)
        return Corpus(splits | sampled_tests(test_sets, splits, task))
    if fraction is not None:
        raise InputError("it draws its inputs and does not list them, so it takes no train_fraction. Set train_size")

    train_sets = [_example_set(part, task, table, "train_sets") for table in task.train_sets]
    train_sets = train_sets or [ExampleSet("", *_with_settings(part, task), task.train_size or _SAMPLED_TRAIN_SIZE)]
    at_lengths = [{"length": length, "size": task.test_size} for length in task.test_lengths]
    test_sets[:0] = [_example_set(part, task, table, "test_lengths") for table in at_lengths]
    corpus = sampled_corpus(train_sets, test_sets, task)
    return corpus if is_sampled and part.takes("length") else replace(corpus, drawn_at=())


def _check_inherited_keys(part: Part, task: SequenceTask) -> None:
    """Checks the keys that every training set has, and that only the further tests could take from `[task]`."""
    tests = [*task.test_sets, *({"length": length} for length in task.test_lengths)]
    for key in ("length", "min_length", *part.options) if task.train_sets else ():
        replacing = {key, "length"} if key == "min_length" else {key}
        if any(replacing.isdisjoint(table) for table in task.train_sets):
            continue
        heirs = [table for table in tests if replacing.isdisjoint(table)]
        if not heirs and getattr(task, key) != type(task).model_fields[key].default:
            raise InputError(f"{key} = {shown(getattr(task, key))} would have no effect, since every set replaces it")
        if heirs and key != "min_length" and key not in task.model_fields_set:
            raise InputError(f"every training set has its own {key}, so the test {set_name(heirs[0])} needs one too")


def _example_set(part: Part, task: SequenceTask, table: Mapping[str, Any], key: str) -> ExampleSet:
    """Makes a set of the task with these keys changed. One that has a `length` of its own inherits no `min_length`."""
    changes, known = dict(table), ["length", "min_length", *part.options]
    size = changes.pop("size")
    for unknown in changes.keys() - known:
        raise InputError(f"a set of {key} takes no {unknown!r}. {suggestion(unknown, known)}")
    inherited = dict(iter(task)) | ({"min_length": None} if "length" in changes else {})
    # Only what was stated is checked, as it was for the task itself.
    stated = {name: value for name, value in inherited.items() if name in task.model_fields_set}
    changed = validated(type(task), stated | changes, f"task.{key}")
    call, lengths = _with_settings(part, changed)
    if "rng" in part.parameters:
        return ExampleSet(set_name(table), call, lengths, size)

    lengths = range(changed.min_length or changes.get("length", 0), changes.get("length", lengths[-1]) + 1)
    if not (examples := [example for example in distinct_examples(call()) if length_of(example) in lengths]):
        raise InputError(f"it lists no example for the set {table} of {key}")
    return ExampleSet(set_name(table), lambda rng, length: rng.choice(examples), [1], size)


def _with_settings(part: Part, task: SequenceTask) -> tuple[Callable[..., Any], range]:
    """Gives the task's function with its options, and the lengths to draw at, or else to keep of those it lists."""
    takes_length, length = part.parameters.get("length"), task.length
    if takes_length and not length:
        if takes_length.default in (takes_length.empty, None):
            raise InputError("it needs task.length")
        length = takes_length.default
    if length and (task.min_length or 1) > length:
        raise InputError(f"min_length = {task.min_length} is above length = {length}")

    function = partial(part.function, **{name: getattr(task, name) for name in part.options})
    if "rng" not in part.parameters:
        longest = MAX_LENGTH if takes_length or not length else length
        return partial(function, length=length) if takes_length else function, range(task.min_length or 0, longest + 1)
    if takes_length:
        return function, range(task.min_length or length or 1, (length or 1) + 1)
    if task.length or task.min_length:
        raise InputError("lengths are set, but its function has no parameter `length`")
    return lambda length, rng: function(rng=rng), range(1, 2)
