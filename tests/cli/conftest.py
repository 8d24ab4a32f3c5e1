import pandas as pd
import pytest

from xorjax.analyses.compare.reading import Question, report_data
from xorjax.analyses.compare.table import read_run_table
from xorjax.tasks.files.text import FileFormat


def read_file(path, metric, **flags):
    return report_data(path, read_run_table(path, FileFormat(), None), Question(metric, **flags))


@pytest.fixture
def read(tmp_path):
    """Reads a frame, a text or bytes as `compare` does, and gives the data of the report."""

    def data_of(runs, metric="accuracy", **flags):
        content = runs.to_csv(index=False) if isinstance(runs, pd.DataFrame) else runs
        path = tmp_path / "runs.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, metric, **flags)

    return data_of
