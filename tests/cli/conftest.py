import pandas as pd
import pytest

from xorjax.analyses.compare import CompareFlags, read_runs
from xorjax.tasks.files.text import FileFormat


def read_file(path, metric, **flags):
    return read_runs(path, FileFormat(), CompareFlags(metric, **flags))


@pytest.fixture
def read(tmp_path):
    """Reads a frame, a text or bytes as `compare` does, and gives the data of the report."""

    def data_of(runs, metric="accuracy", **flags):
        content = runs.to_csv(index=False) if isinstance(runs, pd.DataFrame) else runs
        path = tmp_path / "runs.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, metric, **flags)

    return data_of
