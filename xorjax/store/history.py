"""Says how a study differs from the one that last ran in its folder."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xorjax.store.files import write_json

_LAST = "last-study.json"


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
        elif before.get(key) != now.get(key):
            changes.append(f"{key} was {_shown(before.get(key))} and is {_shown(now.get(key))}")
    return changes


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
