"""Turns a flat dict of settings into a cell, for each kind of model."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pydantic import create_model

from xorjax.errors import InputError, suggestion
from xorjax.fields import Config
from xorjax.models.block_config import BlockConfig
from xorjax.study.block_cell import BlockCell, BlockTrain, TableTask
from xorjax.study.keys import Keys, validated
from xorjax.study.own_data.in_memory import InMemory
from xorjax.study.own_data.settings import FILE_KEYS, OWN_TASKS, OwnTask
from xorjax.study.table_file import load_table, names_a_file
from xorjax.study.task_source import OwnSource, TaskSource, find_task
from xorjax.study.transformer_cell import (
    SCORING,
    Scored,
    SequenceTask,
    StudyModel,
    TransformerCell,
    TransformerTrain,
    paper_training,
)
from xorjax.tasks.encoding import Corpus, Dataset, encode
from xorjax.tasks.registry import TASKS
from xorjax.tasks.truth_table import TruthTable, is_table_name

Cell = BlockCell | TransformerCell

_KINDS = ("block", "encoder", "decoder", "encoder_decoder")
TASK_KEYS = ("task", "name", "task.name")
_BIAS_KEYS = ("logit_bias", "model.logit_bias")


class CellBuilder(Protocol):
    """Builds the cells of one study, and makes each of its data sets once."""

    keys: Keys

    def cell(self, settings: Mapping[str, Any]) -> Cell: ...


def builder_for(tables: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any], folder: Path) -> CellBuilder:
    """The kinds and tasks that a study names anywhere decide which other keys it may set."""

    def named(*keys: str) -> list[Any]:
        return named_values(tables, overrides, keys)

    tasks = named(*TASK_KEYS)
    has_files = named(*FILE_KEYS, *(f"task.{key}" for key in FILE_KEYS))
    is_own = any(isinstance(task, InMemory) or (isinstance(task, str) and task in OWN_TASKS) for task in tasks)
    if has_files and not is_own:
        raise InputError(f"with a train_file, task.name must say what to learn from it: {', '.join(OWN_TASKS)}")
    kinds = named("kind", "model.kind") or ["encoder_decoder" if is_own or named("preset", "model.preset") else "block"]
    for kind in kinds:
        if kind not in _KINDS:
            raise InputError(f"model.kind = {kind!r}. {suggestion(str(kind), _KINDS)}")
    if set(kinds) == {"block"}:
        return _BlockBuilder(folder)
    if "block" in kinds:
        raise InputError("the block and Transformers take different settings, so they need separate studies")
    return _TransformerBuilder(tasks, named(*_BIAS_KEYS), folder)


def orphaned_keys(
    tables: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any], keys: Keys, folder: Path
) -> set[str]:
    """Every spelling of the options that the study gives to a task or a bias which the overrides have replaced."""
    orphans = set()
    for section, spellings in (("task", TASK_KEYS), ("model", _BIAS_KEYS)):
        replaced = _values(tables, spellings) if overrides.keys() & set(spellings) else ()
        for name in replaced:
            # A plug-in may be replaced because its file is gone.
            with suppress(InputError):
                source = find_task(name, folder) if section == "task" else _find_bias(name, folder)
                fields = set(source.config_class.model_fields) - set(keys.names)
                orphans |= {*fields, *(f"{section}.{field}" for field in fields)}
    return orphans


def _owner_of(name: str) -> str | None:
    """What takes a key of that name, among the things that are built in."""
    owners: dict[str, Sequence[type[Config]]] = {
        "the block": [TableTask, BlockConfig, BlockTrain],
        "Transformers": [StudyModel, TransformerTrain, Scored],
        "generated tasks": [SequenceTask],
        f"the tasks {', '.join(OWN_TASKS)}": [OwnTask],
        **{f"the task {task!r}": [find_task(task, Path()).config_class] for task in TASKS},
        "logit_bias = 'ascender'": [_find_bias("ascender", Path()).config_class],
    }
    return next((owner for owner, classes in owners.items() if any(name in c.model_fields for c in classes)), None)


def _owner_beside_the_block(name: str) -> str | None:
    owner = _owner_of(name)
    return owner and f"{owner}. The model is the block until you set kind to one of {', '.join(_KINDS[1:])}"


def _find_bias(name: Any, folder: Path) -> Any:
    # It loads JAX, which a study without a bias does not wait for.
    from xorjax.study.bias_source import find_bias

    return find_bias(name, folder)


def named_values(tables: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any], keys: Sequence[str]) -> list[Any]:
    """Every value that a study gives to one field, which has these spellings."""
    return list(_values([overrides], keys)) or list(_values(tables, keys))


def _values(tables: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Iterator[Any]:
    for value in (table[key] for table in tables for key in keys if key in table):
        yield from value if isinstance(value, list) else [value]


def from_working_folder(key: str, value: Any) -> Any:
    """A file named in an override lies relative to where the user is, not to the study file."""
    is_data = key.removeprefix("task.") in FILE_KEYS
    if not (is_data or key in (*TASK_KEYS, *_BIAS_KEYS)):
        return value
    if isinstance(value, list):
        return [from_working_folder(key, item) for item in value]
    if not isinstance(value, str) or (key in _BIAS_KEYS and ".py" not in value):
        return value
    is_file = is_data or (value not in TASKS | OWN_TASKS and names_a_file(value, Path()))
    return str(Path(value).expanduser().absolute()) if is_file else value


def _section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


class _BlockBuilder:
    keys = Keys({"task": TableTask, "model": BlockConfig, "train": BlockTrain}, _owner_beside_the_block)

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tables: dict[TableTask, TruthTable] = {}

    def cell(self, settings: Mapping[str, Any]) -> BlockCell:
        name = settings.get("task.name")
        is_named = isinstance(name, str) and (name in TASKS | OWN_TASKS or ".py:" in name) and not is_table_name(name)
        if is_named or callable(name) or isinstance(name, InMemory):
            raise InputError(
                "the block takes truth tables only; for this task set kind to one of " + ", ".join(_KINDS[1:])
            )
        task = validated(TableTask, _section(settings, "task"), "task")
        model = validated(BlockConfig, _section(settings, "model"), "model")
        train = validated(BlockTrain, _section(settings, "train"), "train")
        if task not in self._tables:
            self._tables[task] = load_table(task.name, task.label, self._folder, task)
        return BlockCell(task, model, train, self._tables[task])


class _TransformerBuilder:
    def __init__(self, task_names: Sequence[Any], bias_names: Sequence[Any], folder: Path) -> None:
        self._folder = folder
        self._sources: dict[Any, TaskSource | OwnSource] = {}
        self._corpora: dict[Any, Corpus] = {}
        self._datasets: dict[Any, Dataset] = {}
        classes = [self._source(name).config_class for name in task_names or [SequenceTask().name]]
        self._biases: dict[Any, Any] = {}
        self._bound: dict[Any, Any] = {}
        models = [StudyModel, *(self._bias(name).config_class for name in bias_names if name != "none")]
        self.keys = Keys({"task": _any_of(classes), "model": _any_of(models), "train": TransformerTrain}, _owner_of)

    def _bias(self, name: Any) -> Any:
        if repr(name) not in self._biases:
            self._biases[repr(name)] = _find_bias(name, self._folder)
        return self._biases[repr(name)]

    def _source(self, name: Any) -> TaskSource | OwnSource:
        if repr(name) not in self._sources:
            self._sources[repr(name)] = find_task(name, self._folder)
        return self._sources[repr(name)]

    def cell(self, settings: Mapping[str, Any]) -> TransformerCell:
        given = _section(settings, "task")
        source = self._source(given.get("name", SequenceTask().name))
        # In a study of several tasks, an option goes to those that have it.
        own = {key: value for key, value in given.items() if key in source.config_class.model_fields}
        task: Any = validated(source.config_class, own | {"name": source.name}, "task")
        kind = {"kind": OWN_TASKS[source.name]} if isinstance(source, OwnSource) else {}
        given = kind | _section(settings, "model")
        bias = None if given.get("logit_bias", "none") == "none" else self._bias(given["logit_bias"])
        model_class = bias.config_class if bias else StudyModel
        own = {key: value for key, value in given.items() if key in model_class.model_fields}
        model = validated(model_class, own | ({"logit_bias": bias.name} if bias else {}), "model")
        training = _section(settings, "train")
        train = validated(TransformerTrain, paper_training(model, training) if model.preset else training, "train")

        examples = (source, repr(task.model_dump(exclude=SCORING)))
        if examples not in self._corpora:
            self._corpora[examples] = source.corpus(task)
        layout = (examples, model.kind, model.readout)
        if layout not in self._datasets:
            try:
                corpus = self._corpora[examples]
                self._datasets[layout] = encode(corpus, model.kind, model.readout == "first", task.buckets)
            except InputError as error:
                raise InputError(f"task {source.name!r}: {error}") from None
        cell = TransformerCell(task, model, train, self._datasets[layout])
        if bias is None:
            return cell
        key = (bias, cell.sizes, *(getattr(model, name) for name in bias.options))
        if key not in self._bound:
            self._bound[key] = bias.bound(model, cell.sizes)
        return dataclasses.replace(cell, bias=self._bound[key])


def _any_of(classes: Sequence[type[Config]]) -> type[Config]:
    """For looking keys up: it has the fields of all these classes."""
    fields: Any = {name: (field.annotation, None) for cls in classes for name, field in cls.model_fields.items()}
    return create_model("Any", __base__=Config, **fields)
