"""Finds the task that a Transformer study names, and makes its examples."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import create_model

from xorjax.errors import InputError, suggestion
from xorjax.fields import function_options
from xorjax.study.own_data.examples import SPLITS, own_corpus
from xorjax.study.own_data.in_memory import InMemory
from xorjax.study.own_data.settings import OWN_TASKS, OwnTask
from xorjax.study.python_file import failure, function_in, named_file
from xorjax.study.table_file import load_table, names_a_file
from xorjax.study.text import FileFormat, is_file
from xorjax.study.transformer_cell import SequenceTask
from xorjax.tasks.encoding import Corpus
from xorjax.tasks.examples import MAX_LENGTH, Splits, SplitSizes, listed_splits, sampled_splits
from xorjax.tasks.registry import TASKS
from xorjax.tasks.truth_table import is_table_name

_SAMPLED_TRAIN_SIZE = 20_000
OWN_DATA_HINT = (
    "A file as the task is a truth table; for text, set the task to classification, pairs or text, and train_file"
)


class _TableTask(FileFormat, SequenceTask):
    """A truth table may be a file, and so takes the keys that say how one is read."""


@dataclass(frozen=True)
class OwnSource:
    name: str
    folder: Path
    given: InMemory | None = None
    config_class = OwnTask

    def corpus(self, task: Any) -> Corpus:
        try:
            return own_corpus(task, self.folder, self.given)
        except InputError as error:
            raise InputError(f"task {self.name!r}: {error}") from None


@dataclass(frozen=True)
class TaskSource:
    name: str
    function: Callable[..., Any] | None
    """None for a truth table."""
    folder: Path

    @functools.cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        found = inspect.signature(self.function).parameters.values() if self.function else ()
        return {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The function's own parameters, as pydantic fields. Each has the type of its annotation or its default."""
        try:
            fields = function_options(self.function, ("rng", "length")) if self.function else {}
            for name in fields:
                if hasattr(SequenceTask, name) or name in SequenceTask.model_fields:
                    raise InputError(f"the parameter name {name!r} is taken; rename it")
        except InputError as error:
            raise InputError(f"task {self.name!r}: {error}") from None
        return fields

    @functools.cached_property
    def config_class(self) -> type[SequenceTask]:
        return create_model("Task", __base__=SequenceTask, **self.options) if self.function else _TableTask

    def corpus(self, task: Any) -> Corpus:
        try:
            if self.function is None:
                return self._table_corpus(task)
            splits = self._generated(self.function, task)
        except InputError as error:
            raise InputError(f"task {self.name!r}: {error}") from None
        except Exception as error:
            raise InputError(f"task {self.name!r} failed: {failure(error, self.function)}") from error
        for name, split in splits.items():
            if not split:
                raise InputError(
                    f"task {self.name!r} has too few different inputs: its split {name!r} is empty. "
                    "Change length, test_lengths or held_out"
                )
        return Corpus(splits)

    def _table_corpus(self, task: _TableTask) -> Corpus:
        """A truth table asks what a model can represent, so all of its rows train, and all are tested."""
        if task.length or task.min_length or task.test_lengths or task.train_size:
            raise InputError("a truth table takes no lengths and no train_size")
        try:
            table = load_table(self.name, task.label, self.folder, task)
        except InputError as error:
            raise InputError(f"{error}. {OWN_DATA_HINT}" if is_file(self.folder / self.name) else str(error)) from None
        splits: Splits = {name: list(zip(table.rows, table.labels, strict=True)) for name in SPLITS}
        return Corpus(splits, is_table=True, notes=table.notes, read_as=table.read_as)

    def _generated(self, function: Callable[..., Any], task: SequenceTask) -> Splits:
        if task.label is not None:
            raise InputError("label names a column of a file, and this task is not one")
        options = {name: getattr(task, name) for name in self.options}
        sizes = SplitSizes(task.train_size, task.test_size, task.held_out, task.test_lengths, task.data_seed)
        own = self._parameters.get("length")
        length = task.length or (own.default if own and own.default is not own.empty else None)
        if own and length is None:
            raise InputError("it needs task.length")
        if length and (task.min_length or 1) > length:
            raise InputError(f"min_length = {task.min_length} is above length = {length}")

        def call(length: int | None, **rng: Any) -> Any:
            return function(**rng, **options, **({"length": length} if own else {}))

        if "rng" not in self._parameters:
            longest = MAX_LENGTH if own or not length else length
            return listed_splits(call(length), range(task.min_length or 0, longest + 1), sizes)
        if not own and (task.length or task.min_length or task.test_lengths):
            raise InputError("lengths are set, but its function has no parameter `length`")
        lengths = range(task.min_length or length or 1, (length or 1) + 1)
        return sampled_splits(lambda rng, n: call(n, rng=rng), lengths, sizes, task.train_size or _SAMPLED_TRAIN_SIZE)


def find_task(name: Any, folder: Path) -> TaskSource | OwnSource:
    """From a task's name, `file.py:function`, a truth table, a function itself, or examples."""
    if isinstance(name, InMemory):
        return OwnSource(name.__name__, folder, name)
    if callable(name):
        return TaskSource(getattr(name, "__name__", "task"), name, folder)
    if not isinstance(name, str):
        raise InputError(f"task.name = {name!r}: should be a name")
    if name in OWN_TASKS:
        return OwnSource(name, folder)
    if name in TASKS:
        return TaskSource(name, TASKS[name], folder)
    if named := named_file(name, folder):
        return TaskSource(name, function_in(*named), folder)
    if is_table_name(name) or names_a_file(name, folder):
        return TaskSource(name, None, folder)
    raise InputError(f"unknown task {name!r}. {suggestion(name, [*TASKS, *OWN_TASKS, 'xor', 'file.py:function'])}")
