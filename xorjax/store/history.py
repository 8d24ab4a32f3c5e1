"""Says how a study differs from the one that last ran in its folder."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xorjax.core.config import Config, digest, lazy, with_tuples
from xorjax.models.transformer.config import TransformerConfig
from xorjax.store.files import write_json
from xorjax.study.block import BlockSpec
from xorjax.study.describing import data_digest, task_name
from xorjax.study.spec import CellSpec
from xorjax.study.train_config import SequenceTrain
from xorjax.tasks.settings import SCORING

_LAST = "last-study.json"
_CONFIGS: dict[str, type[Config]] = {"model": TransformerConfig, "train": SequenceTrain}
_environment = lazy("xorjax.plugins.identity:environment")


def changes_since_last(store: Path, description: Mapping[str, Any]) -> list[str]:
    """Lists what differs from the folder's last study. `description` holds settings and digests, in nested dicts."""
    try:
        before = dict(_flat(json.loads((store / _LAST).read_bytes())))
    except (OSError, ValueError):
        return []
    now = dict(_flat(json.loads(json.dumps(description))))
    changes = []
    for key in dict.fromkeys([*now, *before]):
        if key.startswith("content of"):
            changes += [f"the {key} differs"] if _differs(before.get(key, []), now.get(key, [])) else []
        elif before.get(key) != now.get(key) and (key in before or not _is_at_default(key, now[key])):
            changes.append(f"{key} was {_shown(before.get(key))} and is {_shown(now.get(key))}")
    return changes


def contents_of(cells: Iterable[CellSpec]) -> dict[str, list[str]]:
    """Digests the data and the code that cells read. Each digest follows one of the settings for which it holds."""
    contents: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        if isinstance(cell, BlockSpec):
            contents[task_name(cell)].add(data_digest(cell))
            continue
        task, layout = cell.task.model_dump(exclude=SCORING), cell.data.layout
        settings = digest(repr((task, layout.kind, layout.mark_first, cell.train.batch_size == "full")))
        contents["the data" if task.get("train_file") else task_name(cell)].add(f"{settings} {cell.data.digest}")
        for part in cell.parts:
            settings = digest(repr((part.bound.options, part.traced, part.sizes, _environment())))
            contents[part.name].add(f"{settings} {part.bound.digest}")
    return {f"content of {name}": sorted(digests) for name, digests in contents.items()}


def _is_at_default(key: str, value: Any) -> bool:
    """Whether a key has its default. The last study may have been run before there was such a key."""
    section, _, name = key.partition(".")
    field = _CONFIGS[section].model_fields.get(name) if section in _CONFIGS else None
    return field is not None and (with_tuples(value) == field.default or value == {})


def remember(store: Path, description: Mapping[str, Any]) -> None:
    write_json(store / _LAST, dict(description))


def _differs(before: list[str], now: list[str]) -> bool:
    """Whether a digest has changed under the same settings. Each entry is a digest of those, a space, and its own."""
    settings = [{entry.rpartition(" ")[0] for entry in entries} for entries in (before, now)]
    return any(entry.rpartition(" ")[0] in settings[0] & settings[1] for entry in set(before) ^ set(now))


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key == "case" and isinstance(value, list):
        value = {case.pop("name"): case for case in value}
    if not isinstance(value, dict):
        yield key, value
        return
    for name, item in value.items():
        yield from _flat(item, f"{key}.{name}" if key else name)


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)[:80]
