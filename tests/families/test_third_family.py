"""A family that the package has never heard of gets all that the built-in ones get."""

import pandas as pd
import pytest

import xorjax
from tests.families.perceptron import PERCEPTRON
from xorjax import CheckpointError, InputError
from xorjax.study.families import FAMILIES

STUDY = {
    "seeds": 8,
    "baseline": {"nonlinear": False},
    "model": {"kind": "perceptron"},
    "grid": {"nonlinear": [False, True]},
}
ROWS = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    FAMILIES.append(PERCEPTRON)
    yield xorjax.sweep.run(STUDY, out=tmp_path_factory.mktemp("perceptron"), quiet=True)
    FAMILIES.remove(PERCEPTRON)


def test_its_sweep_is_one_program_and_finds_that_xor_is_not_linear(results):
    assert results.cells.verdict.tolist() == ["not_found", "solved"]
    assert results.manifest["timings"]["table"]["programs"] == 1
    assert "Smallest successful model for xor: 32 parameters (nonlinear = true)" in str(results)


def test_it_gets_statistics_and_a_report(results):
    assert results.comparisons.set_index("metric").conclusion["solved"] == "higher"
    assert "Better success rate: nonlinear = true" in (results.out / "report.html").read_text()
    assert (results.out / "figures/curves.pdf").exists()


def test_its_checkpoint_predicts(results, command):
    (folder,) = (results.out / "models").iterdir()
    model = xorjax.minimal.load(folder)
    assert model.predict(ROWS).tolist() == [0, 1, 1, 0]
    assert model.explain().startswith("A model of 32 parameters that solves xor")
    assert [line[-1] for line in command("predict", folder)[1].splitlines()[1:]] == list("0110")


def test_its_checkpoint_is_refused_where_the_family_is_unknown(results, monkeypatch):
    monkeypatch.setattr("xorjax.study.families.FAMILIES", FAMILIES[:-1])
    with pytest.raises(CheckpointError, match="kind 'perceptron', which no family here has"):
        xorjax.minimal.load(next((results.out / "models").iterdir()))


@pytest.mark.usefixtures("no_training", "plain_figures")
def test_its_runs_are_reused(results):
    pd.testing.assert_frame_equal(xorjax.sweep.run(STUDY, out=results.out, quiet=True).runs, results.runs)


@pytest.mark.slow
@pytest.mark.usefixtures("results")
def test_it_can_be_tuned_and_fitted():
    tuned = STUDY | {"tuned": ["learning_rate"], "grid": STUDY["grid"] | {"learning_rate": [1e-6, 0.05]}}
    assert xorjax.sweep.run(tuned, quiet=True).cells.query("nonlinear").learning_rate.item() == 0.05
    assert xorjax.minimal.fit("xor", config={"kind": "perceptron"}).predict(ROWS).tolist() == [0, 1, 1, 0]


@pytest.mark.usefixtures("results")
def test_its_keys_are_checked():
    with pytest.raises(InputError, match="Did you mean 'hidden'"):
        xorjax.sweep.run(STUDY, settings={"hiden": 2})
