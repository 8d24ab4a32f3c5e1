import numpy as np
import pytest

from xorjax.core.runs import make_runs
from xorjax.store.shards import append_shard, read_shards, stored_run


@pytest.mark.parametrize(("prefix", "count"), [("exact_match_at_", 500), ("exact_match_at_", 3000), ("정확도", 2)])
def test_runs_with_many_metrics_or_any_names_come_back(tmp_path, prefix, count):
    metrics = {f"{prefix}{length}": np.array([length, -length], np.float32) for length in range(count)}
    runs = make_runs({"seed": np.array([3, 4], np.uint32), "metrics": metrics})
    append_shard(tmp_path, {"cell": runs}, {})
    (shard,) = read_shards(tmp_path, ["cell"], [3, 4])
    assert shard.runs["cell"].tobytes() == runs.tobytes()
    assert stored_run(tmp_path, "cell", 4)["metrics"][f"{prefix}{count - 1}"].tolist() == [1 - count]
