"""The append-only store of finished runs: one `.npz` shard a call, with an entry for each cell id."""

import json
import secrets
import time
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.runs import Runs, merge_runs
from xorjax.store.files import replacing

_PROVENANCE = "provenance"


@dataclass(frozen=True)
class Stored:
    runs: dict[str, Runs]
    provenance: list[dict[str, Any]]
    """Where and how each shard that holds some of these runs was trained."""
    damaged: list[Path]


def append_shard(store: Path, runs: Mapping[str, Runs], provenance: Mapping[str, Any]) -> None:
    entries: dict[str, Any] = {**runs, _PROVENANCE: np.array(json.dumps(provenance))}
    with replacing(store / f"{time.time_ns():020}-{secrets.token_hex(4)}.npz") as file:
        np.savez(file, **entries)


def read_shards(store: Path, cell_ids: Iterable[str], seeds: Iterable[int]) -> Stored:
    """The stored runs of these cells and seeds. Where a run is there twice, the older one counts."""
    wanted, wanted_seeds = set(cell_ids), np.fromiter(seeds, np.uint32)
    parts: dict[str, list[Runs]] = defaultdict(list)
    provenance, damaged = [], []
    for path in sorted(store.glob("*.npz")):
        try:
            # The zip's checksums catch flipped bits.
            with path.open("rb") as file, np.load(file) as shard:
                entries = {cell_id: shard[cell_id] for cell_id in wanted.intersection(shard.files)}
                origin = json.loads(shard[_PROVENANCE].item())
        except (zipfile.BadZipFile, OSError, ValueError, EOFError, KeyError, NotImplementedError, RuntimeError):
            damaged.append(path)
            continue
        entries = {cell_id: runs[np.isin(runs["seed"], wanted_seeds)] for cell_id, runs in entries.items()}
        for cell_id, runs in entries.items():
            if len(runs):
                parts[cell_id].append(runs)
        if any(map(len, entries.values())):
            provenance.append(origin)
    return Stored({cell_id: merge_runs(runs) for cell_id, runs in parts.items()}, provenance, damaged)
