"""Turns a flat dict of settings into a cell."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xorjax.errors import InputError
from xorjax.models.block_config import BlockConfig
from xorjax.study.cell import BlockCell, BlockTrain, TableTask
from xorjax.study.keys import Keys, validated
from xorjax.study.table_file import read_table
from xorjax.study.text import is_file
from xorjax.tasks.truth_table import TruthTable, is_table_name, named_table


def _names_a_file(name: str, folder: Path) -> bool:
    return not is_table_name(name) and ("." in name or "/" in name or is_file(folder / name))


def load_table(name: str, label: str | None, folder: Path) -> TruthTable:
    """The truth table of that name, or the one in that file."""
    if _names_a_file(name, folder):
        return read_table(folder / Path(name).expanduser(), label)
    table = named_table(name)
    if label is not None:
        raise InputError(f"label = {label!r} names a column of a file, but the task is {name!r}")
    return table


def from_working_folder(key: str, value: Any) -> Any:
    """A file named in an override lies relative to where the user is, not to the study file."""
    if key == "task.name" and isinstance(value, list):
        return [from_working_folder(key, item) for item in value]
    if key == "task.name" and isinstance(value, str) and _names_a_file(value, Path()):
        return str(Path(value).expanduser().absolute())
    return value


def section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


class CellBuilder:
    """Builds the cells of one study, and reads each of its files once."""

    keys = Keys({"task": TableTask, "model": BlockConfig, "train": BlockTrain})

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tables: dict[tuple[str, str | None], TruthTable] = {}

    def cell(self, settings: Mapping[str, Any]) -> BlockCell:
        task = validated(TableTask, section(settings, "task"), "task")
        model = validated(BlockConfig, section(settings, "model"), "model")
        train = validated(BlockTrain, section(settings, "train"), "train")
        source = (task.name, task.label)
        if source not in self._tables:
            self._tables[source] = load_table(*source, self._folder)
        return BlockCell(task, model, train, self._tables[source])
