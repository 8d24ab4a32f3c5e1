"""The append-only store of knock-outs: one file for each time that some were scored.

A row names its run by the cell's id, the seed and the shard that holds the run. So it finds that run again in any
study, and never one that was trained in its place.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from xorjax.core.errors import InputError
from xorjax.store.files import FORMAT_VERSION, read_versioned, replacing, unique_name
from xorjax.store.shards import shard_names

_FOLDER = "knockouts"
_KIND = "xorjax knock-outs"
_RUN = ["cell_id", "seed", "shard"]
# A later row takes the place of an earlier one of the same run with the same values in these columns.
_KEYS = {"parts": ["method", "metric", "part"], "sets": ["method"]}


def has_knockouts(store: Path) -> bool:
    return any((store / _FOLDER).glob("*.json"))


def stored_runs(store: Path, cell_ids: Sequence[str], seeds: Sequence[int]) -> pd.DataFrame:
    """Names a study's stored runs in its own order. `cell` is the row in `cells.csv`."""
    shards = shard_names(store, cell_ids, seeds)
    runs = [(row, cell_id, seed) for row, cell_id in enumerate(cell_ids) for seed in seeds if (cell_id, seed) in shards]
    return pd.DataFrame([(*run, shards[run[1:]]) for run in runs], columns=["cell", *_RUN], dtype=object)


def append_knockouts(store: Path, runs: pd.DataFrame, method: str, **tables: Mapping[str, Sequence[Any]]) -> None:
    """Keeps the columns of the tables `parts` and `sets`, whose rows are of these `stored_runs`."""
    content: dict[str, Any] = {"kind": _KIND, "format_version": FORMAT_VERSION}
    for name, columns in tables.items():
        rows = runs.merge(pd.DataFrame(columns, dtype=object), on=["cell", "seed"])
        content[name] = rows.drop(columns="cell").assign(method=method).to_dict("list")
    (store / _FOLDER).mkdir(exist_ok=True)
    with replacing(store / _FOLDER / f"{unique_name()}.json") as file:
        file.write(json.dumps(content).encode())


def read_knockouts(store: Path, runs: pd.DataFrame, warn: Callable[[str], None]) -> list[pd.DataFrame]:
    """Gives the tables `parts` and `sets` of these `stored_runs`, or nothing if they have none.

    The index counts the files from the earliest, and so tells which rows were scored last.
    """
    files = []
    for path in sorted((store / _FOLDER).glob("*.json")):
        try:
            files.append(read_versioned(path, _KIND))
        except InputError as error:
            warn(f"{error}; its knock-outs are left out")
    tables = []
    for name, keys in _KEYS.items() if files else ():
        rows = pd.concat(pd.DataFrame(file[name], dtype=object).assign(file=index) for index, file in enumerate(files))
        latest = rows.drop_duplicates([*_RUN, *keys], keep="last")
        tables.append(runs.merge(latest, on=_RUN).drop(columns=["cell_id", "shard"]).set_index("file"))
    return [table for table in tables if len(table)]
