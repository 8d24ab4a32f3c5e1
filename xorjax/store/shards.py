"""The append-only store: a `.npz` shard of runs for each call, and a file for each time that knock-outs were scored.

A fresh sweep writes its shards to a folder of their own, which takes precedence once one rename has marked it whole.

A knock-out names its run by the cell's id, the seed and the shard that holds the run. So it finds that run again in
any study, and never one that was trained in its place.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xorjax import __version__
from xorjax.core.errors import CheckpointError, InputError
from xorjax.core.runs import Runs
from xorjax.store.files import FORMAT_VERSION, ArrayFile, read_versioned, replacing, unique_name, write_json

_PROVENANCE = "provenance"
_REPLACED = "replaced.json"
_KNOCKOUTS = "knockouts"
_KNOCKOUTS_KIND = "xorjax knock-outs"
_RUN = ["cell_id", "seed", "shard"]
# A later row takes the place of an earlier one of the same run with the same values in these columns.
_ROW_KEYS = {"parts": ["method", "metric", "part"], "sets": ["method"]}


@dataclass(frozen=True)
class Shard:
    """The runs that were asked for of one file, by cell id."""

    path: Path
    runs: dict[str, Runs]
    provenance: dict[str, Any] | None
    """Where and how it was trained, or None if the shard is damaged."""


def append_shard(store: Path, runs: Mapping[str, Runs], provenance: Mapping[str, Any]) -> None:
    path = store / f"{unique_name()}.npz"
    ArrayFile(path).save({**runs, _PROVENANCE: np.array(json.dumps(provenance))})


def fresh_store(store: Path) -> Path:
    """Says where a fresh sweep keeps its runs until it has them all."""
    return store / "fresh-unfinished"


def adopt_fresh_runs(store: Path, cell_ids: Iterable[str]) -> None:
    """Makes the fresh runs of these cells count in place of all that the store had of them, for any seed."""
    replaced = {"cells": sorted(cell_ids), "shards": [path.name for path in _shard_paths(store)]}
    write_json(fresh_store(store) / _REPLACED, replaced)
    number = max((int(folder.name.removeprefix("fresh-")) for folder in _fresh_folders(store)), default=0) + 1
    fresh_store(store).rename(store / f"fresh-{number:06}")


def _replaced_cells(store: Path) -> dict[str, set[str]]:
    """Lists for each shard the cells whose runs in it no longer count."""
    cells: dict[str, set[str]] = defaultdict(set)
    for folder in _fresh_folders(store):
        # Without this record the fresh runs are still read first.
        with suppress(OSError, ValueError, KeyError, TypeError):
            replaced = json.loads((folder / _REPLACED).read_bytes())
            for name in replaced["shards"]:
                cells[name].update(replaced["cells"])
    return cells


def _shard_paths(store: Path) -> list[Path]:
    return [path for folder in (*_fresh_folders(store), store) for path in sorted(folder.glob("*.npz"))]


def _by_precedence(store: Path) -> list[Path]:
    """Lists the shards, those of the latest release first: it may have trained a faulty run again."""

    def release(path: Path) -> tuple[int, ...]:
        entries = ArrayFile(path).load({_PROVENANCE})
        return release_of(json.loads(entries[_PROVENANCE].item()) if entries else {})

    return sorted(_shard_paths(store), key=release, reverse=True)


def release_of(provenance: Mapping[str, Any]) -> tuple[int, ...]:
    """Gives the version of xorjax that a shard's provenance or a manifest names."""
    return tuple(map(int, provenance.get("versions", {}).get("xorjax", __version__).split(".")[:3]))


def _fresh_folders(store: Path) -> list[Path]:
    """Lists the folders of finished fresh sweeps, the latest first."""
    return sorted(store.glob("fresh-" + "[0-9]" * 6), reverse=True)


def read_shards(store: Path, cell_ids: Iterable[str], seeds: Iterable[int]) -> Iterator[Shard]:
    """Yields the stored runs of these cells and seeds, one shard at a time: together they may not fit.

    Where a run comes twice, the first is the one that counts.
    """
    wanted, wanted_seeds = set(cell_ids), np.fromiter(seeds, np.uint32)
    replaced = _replaced_cells(store)
    for path in _by_precedence(store):
        entries = ArrayFile(path).load({_PROVENANCE, *(wanted - replaced[path.name])})
        if entries is None or _PROVENANCE not in entries:
            yield Shard(path, {}, None)
            continue
        origin = json.loads(entries.pop(_PROVENANCE).item())
        entries = {cell_id: runs[np.isin(runs["seed"], wanted_seeds)] for cell_id, runs in entries.items()}
        if entries := {cell_id: runs for cell_id, runs in entries.items() if len(runs)}:
            yield Shard(path, entries, origin)


def shard_names(store: Path, cell_ids: Iterable[str], seeds: Iterable[int]) -> dict[tuple[str, int], str]:
    """Names for each stored run, by its cell's id and its seed, the shard whose copy of it counts."""
    names: dict[tuple[str, int], str] = {}
    for shard in read_shards(store, cell_ids, seeds):
        held = ((cell_id, seed) for cell_id, runs in shard.runs.items() for seed in runs["seed"].tolist())
        for run in held:
            names.setdefault(run, shard.path.name)
    return names


def runs_of_seed(store: Path, cell_ids: Collection[str] | None, seed: int) -> Iterator[tuple[str, Runs]]:
    """Yields the stored runs of one seed with their cells' ids, for these cells or for all. It holds no other runs.

    Where a run comes twice, the first is the one that counts.
    """
    replaced = _replaced_cells(store)
    for path in _by_precedence(store):
        found = ArrayFile(path).matching_rows(cell_ids, lambda runs: runs["seed"] == seed) or {}
        yield from ((key, runs) for key, runs in found.items() if key not in replaced[path.name])


def stored_run(store: Path, cell_id: str, seed: int) -> Runs:
    for _, run in runs_of_seed(store, [cell_id], seed):
        return run
    raise CheckpointError(f"{store} has no undamaged copy of this run. Run the sweep again: it reuses the other runs")


def has_knockouts(store: Path) -> bool:
    return any((store / _KNOCKOUTS).glob("*.json"))


def stored_runs(store: Path, cell_ids: Sequence[str], seeds: Sequence[int]) -> pd.DataFrame:
    """Names a study's stored runs in its own order. `cell` is the row in `cells.csv`."""
    shards = shard_names(store, cell_ids, seeds)
    runs = [(row, cell_id, seed) for row, cell_id in enumerate(cell_ids) for seed in seeds if (cell_id, seed) in shards]
    return pd.DataFrame([(*run, shards[run[1:]]) for run in runs], columns=["cell", *_RUN], dtype=object)


def append_knockouts(store: Path, runs: pd.DataFrame, method: str, **tables: Mapping[str, Sequence[Any]]) -> None:
    """Keeps the columns of the tables `parts` and `sets`, whose rows are of these `stored_runs`."""
    content: dict[str, Any] = {"kind": _KNOCKOUTS_KIND, "format_version": FORMAT_VERSION}
    for name, columns in tables.items():
        rows = runs.merge(pd.DataFrame(columns, dtype=object), on=["cell", "seed"])
        content[name] = rows.drop(columns="cell").assign(method=method).to_dict("list")
    (store / _KNOCKOUTS).mkdir(exist_ok=True)
    with replacing(store / _KNOCKOUTS / f"{unique_name()}.json") as file:
        file.write(json.dumps(content).encode())


def read_knockouts(store: Path, runs: pd.DataFrame, warn: Callable[[str], None]) -> list[pd.DataFrame]:
    """Gives the tables `parts` and `sets` of these `stored_runs`, or nothing if they have none.

    The index counts the files from the earliest, and so tells which rows were scored last.
    """
    files = []
    for path in sorted((store / _KNOCKOUTS).glob("*.json")):
        try:
            files.append(read_versioned(path, _KNOCKOUTS_KIND))
        except InputError as error:
            warn(f"{error}; its knock-outs are left out")
    tables = []
    for name, keys in _ROW_KEYS.items() if files else ():
        rows = pd.concat(pd.DataFrame(file[name], dtype=object).assign(file=index) for index, file in enumerate(files))
        latest = rows.drop_duplicates([*_RUN, *keys], keep="last")
        tables.append(runs.merge(latest, on=_RUN).drop(columns=["cell_id", "shard"]).set_index("file"))
    return [table for table in tables if len(table)]
