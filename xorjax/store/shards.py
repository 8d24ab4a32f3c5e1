"""The append-only store of finished runs: one `.npz` shard a call, with an entry for each cell id.

A fresh sweep writes its shards to a folder of their own, which takes precedence once one rename has marked it whole.
"""

import json
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.runs import Runs
from xorjax.store.files import replacing
from xorjax.store.resuming import DAMAGE

_PROVENANCE = "provenance"


@dataclass(frozen=True)
class Shard:
    path: Path
    runs: dict[str, Runs]
    provenance: dict[str, Any] | None
    """Where and how it was trained, or None if the shard is damaged."""


def append_shard(store: Path, runs: Mapping[str, Runs], provenance: Mapping[str, Any]) -> None:
    entries: dict[str, Any] = {**runs, _PROVENANCE: np.array(json.dumps(provenance))}
    with replacing(store / f"{time.time_ns():020}-{secrets.token_hex(4)}.npz") as file:
        np.savez(file, **entries)


def fresh_store(store: Path) -> Path:
    """Where a fresh sweep keeps its runs until it has them all."""
    return store / "fresh-unfinished"


def adopt_fresh_runs(store: Path) -> None:
    """Puts the fresh runs before all that the store had of the same cells and seeds."""
    number = max((int(folder.name.removeprefix("fresh-")) for folder in _fresh_folders(store)), default=0) + 1
    fresh_store(store).rename(store / f"fresh-{number:06}")


def _fresh_folders(store: Path) -> list[Path]:
    """The latest first."""
    return sorted(store.glob("fresh-" + "[0-9]" * 6), reverse=True)


def read_shards(store: Path, cell_ids: Iterable[str], seeds: Iterable[int]) -> Iterator[Shard]:
    """The stored runs of these cells and seeds, one shard at a time: together they may not fit.

    Where a run comes twice, the first is the one that counts.
    """
    wanted, wanted_seeds = set(cell_ids), np.fromiter(seeds, np.uint32)
    for path in (path for folder in (*_fresh_folders(store), store) for path in sorted(folder.glob("*.npz"))):
        try:
            with path.open("rb") as file, np.load(file) as shard:
                entries = {cell_id: shard[cell_id] for cell_id in wanted.intersection(shard.files)}
                origin = json.loads(shard[_PROVENANCE].item())
        except DAMAGE:
            yield Shard(path, {}, None)
            continue
        entries = {cell_id: runs[np.isin(runs["seed"], wanted_seeds)] for cell_id, runs in entries.items()}
        if entries := {cell_id: runs for cell_id, runs in entries.items() if len(runs)}:
            yield Shard(path, entries, origin)
