"""Turns a flat dict of settings into a cell, for each kind of model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pydantic import create_model

from xorjax.errors import InputError, suggestion
from xorjax.models.block_config import BlockConfig
from xorjax.models.transformer_config import TransformerConfig
from xorjax.study.block_cell import BlockCell, BlockTrain, TableTask
from xorjax.study.keys import Keys, validated
from xorjax.study.table_file import load_table, names_a_file
from xorjax.study.task_source import TaskSource, find_task
from xorjax.study.transformer_cell import SequenceTask, TransformerCell, TransformerTrain, paper_training
from xorjax.tasks.encoding import Dataset, encode
from xorjax.tasks.examples import Splits
from xorjax.tasks.registry import TASKS
from xorjax.tasks.truth_table import TruthTable, is_table_name

Cell = BlockCell | TransformerCell

_KINDS = ("block", "encoder", "decoder", "encoder_decoder")


class CellBuilder(Protocol):
    """Builds the cells of one study, and makes each of its data sets once."""

    keys: Keys

    def cell(self, settings: Mapping[str, Any]) -> Cell: ...


def builder_for(tables: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any], folder: Path) -> CellBuilder:
    """The kinds and tasks that a study names anywhere decide which other keys it may set."""

    def named(*keys: str) -> list[Any]:
        return list(_values([overrides], keys)) or list(_values(tables, keys))

    kinds = named("kind", "model.kind") or ["encoder_decoder" if named("preset", "model.preset") else "block"]
    for kind in kinds:
        if kind not in _KINDS:
            raise InputError(f"model.kind = {kind!r}. {suggestion(str(kind), _KINDS)}")
    if set(kinds) == {"block"}:
        return _BlockBuilder(folder)
    if "block" in kinds:
        raise InputError("the block and Transformers take different settings, so they need separate studies")
    return _TransformerBuilder(named("task", "name", "task.name"), folder)


def _values(tables: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Iterator[Any]:
    for value in (table[key] for table in tables for key in keys if key in table):
        yield from value if isinstance(value, list) else [value]


def from_working_folder(key: str, value: Any) -> Any:
    """A file named in an override lies relative to where the user is, not to the study file."""
    if key not in ("task", "name", "task.name"):
        return value
    if isinstance(value, list):
        return [from_working_folder(key, item) for item in value]
    is_file = isinstance(value, str) and value not in TASKS and names_a_file(value, Path())
    return str(Path(value).expanduser().absolute()) if is_file else value


def _section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


class _BlockBuilder:
    keys = Keys({"task": TableTask, "model": BlockConfig, "train": BlockTrain})

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tables: dict[tuple[str, str | None], TruthTable] = {}

    def cell(self, settings: Mapping[str, Any]) -> BlockCell:
        name = settings.get("task.name")
        if callable(name) or (isinstance(name, str) and (name in TASKS or ".py:" in name) and not is_table_name(name)):
            raise InputError(
                "the block takes truth tables only; for this task set kind to one of " + ", ".join(_KINDS[1:])
            )
        task = validated(TableTask, _section(settings, "task"), "task")
        model = validated(BlockConfig, _section(settings, "model"), "model")
        train = validated(BlockTrain, _section(settings, "train"), "train")
        source = (task.name, task.label)
        if source not in self._tables:
            self._tables[source] = load_table(*source, self._folder)
        return BlockCell(task, model, train, self._tables[source])


class _TransformerBuilder:
    def __init__(self, task_names: Sequence[Any], folder: Path) -> None:
        self._folder = folder
        self._sources: dict[Any, TaskSource] = {}
        self._splits: dict[Any, Splits] = {}
        self._datasets: dict[Any, Dataset] = {}
        sources = [self._source(name) for name in task_names or [SequenceTask().name]]
        options = {name: field for source in sources for name, field in source.options.items()}
        any_task = create_model("AnyTask", __base__=SequenceTask, **options)
        self.keys = Keys({"task": any_task, "model": TransformerConfig, "train": TransformerTrain})

    def _source(self, name: Any) -> TaskSource:
        if repr(name) not in self._sources:
            self._sources[repr(name)] = find_task(name, self._folder)
        return self._sources[repr(name)]

    def cell(self, settings: Mapping[str, Any]) -> TransformerCell:
        given = _section(settings, "task")
        source = self._source(given.get("name", SequenceTask().name))
        # In a study of several tasks, an option goes to those that have it.
        own = {key: value for key, value in given.items() if key in source.config_class.model_fields}
        task = validated(source.config_class, own | {"name": source.name}, "task")
        model = validated(TransformerConfig, _section(settings, "model"), "model")
        training = _section(settings, "train")
        train = validated(TransformerTrain, paper_training(model, training) if model.preset else training, "train")

        examples = (source, repr(task.model_dump(exclude={"metric", "threshold"})))
        if examples not in self._splits:
            self._splits[examples] = source.splits(task)
        layout = (examples, model.kind, model.readout)
        if layout not in self._datasets:
            try:
                self._datasets[layout] = encode(
                    self._splits[examples], model.kind, model.readout == "first", source.function is None
                )
            except InputError as error:
                raise InputError(f"task {source.name!r}: {error}") from None
        return TransformerCell(task, model, train, self._datasets[layout])
