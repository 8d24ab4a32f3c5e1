"""The folders in tests/data/format-1, which releases up to 0.1.1 wrote, must open. Never write them again."""

import json
import pickle
from collections import Counter

import jax
import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.tiers import tiered
from xorjax.runner.options import load_study
from xorjax.store.collected import Collected

STUDIES = ["block", "transformer", "decoder", "encoder_decoder", "plug_in"]


@pytest.mark.parametrize("family", STUDIES)
def test_a_checkpoint_predicts_what_it_did(released, family):
    expected = json.loads((released / "expected.json").read_text())[family]
    (folder,) = (released / family / "models").iterdir()
    model = xorjax.minimal.load(folder, logit_bias=f"{released}/decay.py:decay" if family == "plug_in" else None)
    if "outputs" in expected:
        assert model.predict(expected["inputs"]) == expected["outputs"]
    else:
        np.testing.assert_allclose(model.predict_proba(expected["inputs"]), expected["probabilities"], atol=1e-4)
    assert model.num_params == expected["num_params"]


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("family", tiered(STUDIES, slow=["block", "transformer"]))
def test_an_output_folder_is_reported_and_rerun_without_training(released, family, command):
    if family == "plug_in" and jax.__version__ != "0.10.2":
        pytest.skip("a plug-in's id follows from JAX's own text for its program")
    before = pd.read_csv(released / family / "runs.csv")
    assert command("report", released / family, "--quiet")[0::2] == (0, "")
    assert "Findings" in (released / family / "report.html").read_text(encoding="utf-8")
    xorjax.sweep.run(released / f"{family}.toml", out=released / family, quiet=True)
    pd.testing.assert_frame_equal(pd.read_csv(released / family / "runs.csv")[before.columns], before)


@pytest.mark.usefixtures("no_training", "plain_figures")
def test_a_report_on_an_old_folder_withdraws_what_was_wrong_and_its_models_open(released, command):
    status, screen, _ = command("report", released / "text", "--quiet")
    screen = " ".join(screen.split())
    assert (status, "Worse nll" in screen) == (0, False)
    assert "Not comparable by nll" in screen
    assert "its findings ignore the luck of the tuning and its scores may count unknown tokens as right" in screen
    assert sorted(xorjax.minimal.load(path).num_params for path in (released / "text/models").iterdir()) == [180, 220]


def test_what_an_old_store_holds_can_be_sent_to_the_other_hosts(released):
    stored = Collected.read(released / "text/store", load_study(released / "text.toml", None).cells, [0, 1, 2])
    sent = pickle.loads(pickle.dumps(stored))
    assert (len(sent), Counter(map(type, sent.outdated))) == (6, {str: 6})


@pytest.mark.slow
def test_old_runs_stay_where_they_are_right_and_are_trained_again_where_a_metric_was_corrected(released, capsys):
    """The test text has two words that the training text lacks, but no such character."""
    before = pd.read_csv(released / "text/runs.csv").set_index("tokens")
    results = xorjax.sweep.run(released / "text.toml", out=released / "text", quiet=True)
    after, table = results.runs.set_index("tokens"), results.manifest["timings"]["table"]
    assert (table["runs"], table["reused_runs"]) == (6, 6)
    assert "training 6 stored runs again: xorjax 0.1.1 or earlier scored them" in capsys.readouterr().err
    np.testing.assert_allclose(after.nll["characters"], before.nll["characters"], rtol=1e-6)
    np.testing.assert_allclose(after.bits_per_character["characters"], before.nll["characters"] / np.log(2), rtol=1e-5)
    assert after.nll["words"].min() > before.nll["words"].max()
