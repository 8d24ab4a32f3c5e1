"""What releases wrote must open in every later one. Never regenerate these files: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xorjax
from xorjax.store.files import FORMAT_VERSION

RELEASED = sorted((Path(__file__).parents[1] / "data").glob("format-*"))


@pytest.fixture(params=RELEASED, ids=lambda folder: folder.name)
def released(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "released")


def test_there_is_a_fixture_for_the_format_that_is_written_today():
    assert RELEASED[-1].name == f"format-{FORMAT_VERSION}"


@pytest.mark.parametrize("family", ["block", "transformer"])
def test_a_checkpoint_predicts_what_it_did(released, family):
    expected = json.loads((released / "expected.json").read_text())[family]
    (folder,) = (released / family / "models").iterdir()
    model = xorjax.minimal.load(folder)
    np.testing.assert_allclose(model.predict_proba(expected["inputs"]), expected["probabilities"], atol=1e-4)
    assert model.num_params == expected["num_params"]


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("family", ["block", "transformer"])
def test_an_output_folder_is_reported_and_rerun_without_training(released, family, command):
    before = pd.read_csv(released / family / "runs.csv")
    assert command("report", released / family, "--quiet")[0::2] == (0, "")
    assert "Findings" in (released / family / "report.html").read_text(encoding="utf-8")
    xorjax.sweep.run(released / f"{family}.toml", out=released / family, quiet=True)
    pd.testing.assert_frame_equal(pd.read_csv(released / family / "runs.csv")[before.columns], before)
