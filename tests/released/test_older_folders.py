"""The folders in tests/data/format-1, which releases up to 0.1.1 wrote, must open. Never write them again."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.tiers import tiered
from xorjax.runner.options import load_study
from xorjax.store.collected import Collected

STUDIES = ["block", "transformer", "decoder", "encoder_decoder", "plug_in"]
WRONG_SUMS = "xorjax 0.1.5 or earlier trained them on a CPU with jaxlib 0.10.2, which gets some large sums wrong"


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


def as_if_trained(folder, platform="cpu", nll_factor=1, **versions):
    """Rewrites a copy's shards as those of another machine, or with a fault in their NLL."""
    for path in (folder / "store").glob("*.npz"):
        with np.load(path) as arrays:
            runs = dict(arrays)
        provenance = json.loads(runs.pop("provenance").item())
        provenance["versions"] |= versions
        provenance["device"]["platform"] = platform
        for own in runs.values() if nll_factor != 1 else ():
            own["metrics"]["nll"] *= nll_factor
        np.savez(path, **runs, provenance=json.dumps(provenance))


def words(text):
    return " ".join(text.split())


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("family", tiered(STUDIES, slow=["block", "transformer"]))
def test_a_report_is_written_and_says_that_the_sums_may_be_wrong(released, family, command):
    status, screen, errors = command("report", released / family, "--quiet")
    page = (released / family / "report.html").read_text(encoding="utf-8")
    assert (status, errors) == (0, "")
    assert "Findings" in page
    assert WRONG_SUMS in page
    assert WRONG_SUMS in words(screen)


@pytest.mark.usefixtures("no_training", "plain_figures")
@pytest.mark.parametrize(
    "machine",
    tiered([{"jaxlib": "0.10.1"}, {"platform": "gpu"}, {"xorjax": "0.1.6"}], quick=[{"platform": "gpu"}]),
    ids=str,
)
def test_runs_that_the_wrong_sums_cannot_have_touched_are_reused(released, machine, capsys):
    folder = released / "block"
    as_if_trained(folder, **machine)
    before = pd.read_csv(folder / "runs.csv")
    xorjax.sweep.run(released / "block.toml", out=folder, quiet=True)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "runs.csv")[before.columns], before)
    assert "0.10.2" not in str(xorjax.sweep.load(folder)) + capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("plain_figures")
def test_runs_with_wrong_sums_are_trained_again_once_and_the_new_ones_count(released, command, capsys):
    folder, study = released / "decoder", released / "decoder.toml"
    right = pd.read_csv(folder / "runs.csv").nll.tolist()
    as_if_trained(folder, nll_factor=3)
    (folder / "cells.csv").write_text((folder / "cells.csv").read_text() + "mine")
    before = {name: (folder / name).read_bytes() for name in ("cells.csv", "runs.csv", "curves.csv", "manifest.json")}
    assert WRONG_SUMS in words(str(xorjax.sweep.load(folder)))
    assert WRONG_SUMS in capsys.readouterr().err
    assert f"training 2 stored runs again: {WRONG_SUMS}" in command("sweep", study, "--out", folder, "--dry-run")[1]

    assert f"training 2 stored runs again: {WRONG_SUMS}" in command("sweep", study, "--out", folder, "--quiet")[2]
    assert {name: (folder / "set-aside/1" / name).read_bytes() for name in before} == before
    results = xorjax.sweep.load(folder)
    assert results.runs.nll.tolist() == pytest.approx(right, rel=0.02)
    assert [results.model(0, seed).metrics["nll"] for seed in (0, 1)] == pytest.approx(results.runs.nll.tolist())
    assert WRONG_SUMS not in (folder / "report.html").read_text(encoding="utf-8")
    _, screen, errors = command("sweep", study, "--out", folder, "--quiet")
    assert ("Nothing to train" in screen, errors) == (True, "")


def test_a_later_releases_folder_that_reused_wrong_sums_says_so(released, capsys):
    path = released / "block/manifest.json"
    manifest = json.loads(path.read_text())
    earlier = {key: manifest[key] for key in ("versions", "device")}
    path.write_text(
        json.dumps(manifest | {"versions": {"xorjax": "0.1.6", "jaxlib": "0.10.1"}, "reused_from": [earlier]})
    )
    xorjax.sweep.load(path.parent)
    assert WRONG_SUMS in capsys.readouterr().err


@pytest.mark.usefixtures("no_training", "plain_figures")
def test_a_report_on_an_old_folder_withdraws_what_was_wrong_and_its_models_open(released, command):
    status, screen, _ = command("report", released / "text", "--quiet")
    screen = " ".join(screen.split())
    assert (status, "Worse nll" in screen) == (0, False)
    assert "Not comparable by nll" in screen
    assert "its findings ignore the luck of the tuning and its scores may count unknown tokens as right" in screen
    assert sorted(xorjax.minimal.load(path).num_params for path in (released / "text/models").iterdir()) == [180, 220]


def test_what_an_old_store_holds_can_be_sent_to_the_other_hosts(released):
    as_if_trained(released / "text", jaxlib="0.10.1")
    stored = Collected.read(released / "text/store", load_study(released / "text.toml", None).cells, [0, 1, 2], None)
    sent = pickle.loads(pickle.dumps(stored))
    assert (len(sent), sent.retraining_reasons.total()) == (0, 12)


@pytest.mark.slow
def test_old_runs_that_lack_a_metric_or_have_a_wrong_one_are_trained_again(released, capsys):
    """The test text has two words that the training text lacks, but no such character."""
    as_if_trained(released / "text", jaxlib="0.10.1")
    before = pd.read_csv(released / "text/runs.csv").set_index("tokens")
    results = xorjax.sweep.run(released / "text.toml", out=released / "text", quiet=True)
    after, table = results.runs.set_index("tokens"), results.manifest["timings"]["table"]
    assert (table["runs"], table["reused_runs"]) == (12, 0)
    assert "training 6 stored runs again: xorjax 0.1.1 or earlier scored them" in capsys.readouterr().err
    np.testing.assert_allclose(after.nll["characters"], before.nll["characters"], rtol=1e-3)
    np.testing.assert_allclose(after.bits_per_character["characters"], after.nll["characters"] / np.log(2), rtol=1e-5)
    assert after.nll["words"].min() > before.nll["words"].max()
