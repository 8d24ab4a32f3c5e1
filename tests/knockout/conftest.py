import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    """A copy of the folders that 0.1.1 wrote, with their studies' files."""
    return shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "released")
