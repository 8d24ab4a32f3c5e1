"""No table shows a number that no run had, and no warning is lost."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.cli.conftest import read_file
from tests.cli.test_compare import with_value
from tests.planted import TINY, planted_sweep
from xorjax.analyses.knockouts import KnockoutView
from xorjax.analyses.lengths import length_plots
from xorjax.report.data import KnockoutData
from xorjax.report.task_view import task_views

pytestmark = pytest.mark.usefixtures("plain_figures")

STUDY = TINY | {"seeds": 6, "grid": {"heads": [1, 2, 4]}, "baseline": {"heads": 1}}
BY_NLL = STUDY | {"task": TINY["task"] | {"metric": "nll", "threshold": 0.1}}


def said(text):
    return " ".join(str(text).split())


def test_a_cell_never_shows_the_loss_of_another(tmp_path):
    def outcome(cell, seeds):
        """The test NLL is 1 minus the score. It is 777 with one head, infinite with two, and 3 or missing with four."""
        nll = {1: 777.0, 2: np.inf, 4: 3.0}[cell.model.heads]
        return np.where((cell.model.heads == 4) & (seeds < 2), np.nan, 1), np.full(len(seeds), 1 - nll)

    results = planted_sweep(BY_NLL, outcome, tmp_path)
    assert pd.read_csv(tmp_path / "tables/cells.csv").nll_mean.tolist() == [777, np.inf, 3]
    rows = {line[0]: line for line in str(results).splitlines() if re.match(r"\d +[\d,]+ ", line)}
    assert ("777.000" in rows["1"], " inf " in rows["2"], "3.000 (0.000)" in rows["4"]) == (True, True, True)
    table = results.comparisons.query("metric == 'nll'")
    assert table.conclusion.tolist() == ["not_finite", "undecided"]
    np.testing.assert_array_equal(table[["mean", "effect", "seeds"]], [[np.nan, np.nan, 0], [3, -774, 4]])
    assert table.seeds_needed.isna().all()
    page = said((tmp_path / "report.html").read_text())
    assert "Mean nll of the runs that finished ranges from 3.000 (heads = 4) to inf (heads = 2)" in page
    assert "though the run did not diverge: exact_match in 6 runs; nll in 6 runs" in page


def test_an_effect_that_diverged_runs_hide_is_not_denied():
    study = BY_NLL | {"grid": {"heads": [1, 2], "layers": [1, 2]}}
    screen = said(planted_sweep(study, lambda cell, seeds: (np.nan if cell.model.heads == 2 else 1, seeds / 10)))
    assert "Not estimated: heads; layers" in screen
    assert "No factor" not in screen


@pytest.mark.parametrize(("metric", "low", "high"), [("nll", 0, 2.2), ("accuracy", 0, 1)])
def test_a_band_stays_within_its_metrics_range(tmp_path, metric, low, high):
    rows = [(arm, seed, value, value) for arm in "xy" for seed, value in enumerate([0.01, 0.02, 0.99])]
    pd.DataFrame(rows, columns=["arm", "seed", metric, f"{metric}_at_9"]).to_csv(tmp_path / "runs.csv")
    (plot,) = length_plots(task_views(read_file(tmp_path / "runs.csv", metric))[0])
    assert set(plot.numbers.low) == {low}
    assert 1 <= plot.numbers.high.max() <= high


@pytest.mark.parametrize(
    ("metric", "effects", "expected"),
    [("exact_match", [-1, -1, -0.1], [-0.7, -1, 0.591]), ("nll", [1, 2, np.inf], [np.inf, np.nan, np.nan])],
)
def test_a_knock_outs_effect_keeps_to_its_range_and_hides_no_ruined_seed(metric, effects, expected):
    data = planted_sweep(TINY | {"seeds": 3}, lambda cell, seeds: (1, 0.5))._report_data
    shared = {"cell": 0, "status": "ok", "layer": "encoder.0.self", "metric": metric}
    shared |= dict.fromkeys(["head", "rank", "in_set", "intact", "score", "validation_effect"])
    parts = pd.DataFrame({"seed": range(3), "effect": effects} | shared).to_dict("list")
    found = KnockoutView(data, KnockoutData("zero", parts, {}, [])).effects
    np.testing.assert_allclose(found[["effect", "low", "high"]].to_numpy(float)[0], expected, atol=1e-3)


@pytest.mark.slow
def test_warnings_go_into_the_report_and_the_manifest_as_text(tmp_path, monkeypatch, capsys, command):
    note = "the <b>data</b> are odd"
    monkeypatch.setattr("xorjax.training.trainer.warnings_of", lambda cell: [note])
    study = TINY | {"seeds": 2, "train": {"steps": 2, "warmup": 1}, "task": TINY["task"] | {"length": 2}}
    pages = []
    for _ in range(2):
        xorjax.sweep.run(study, out=tmp_path / "out", quiet=True)
        assert capsys.readouterr().err.count(note) == 1
        assert json.loads((tmp_path / "out/manifest.json").read_text())["warnings"] == [note]
        pages.append((tmp_path / "out/report.html").read_text())
    assert command("report", "out")[0] == 0
    assert pages[0] == pages[1] == (tmp_path / "out/report.html").read_text()
    assert "Warning: the &lt;b&gt;data&lt;/b&gt; are odd" in pages[0]


def test_a_warning_of_tuning_is_in_the_manifest_and_once_in_the_report(tmp_path):
    study = TINY | {"seeds": 2, "grid": {"learning_rate": [0.1, 0.2]}, "tuned": "learning_rate"}
    (warning,) = planted_sweep(study, lambda cell, seeds: (cell.train.learning_rate, 0.5), tmp_path).manifest[
        "warnings"
    ]
    assert "is the lowest value" in warning
    assert (tmp_path / "report.html").read_text().count(warning) == 1


def test_a_comparison_keeps_its_warnings(command, tmp_path):
    with_value("score", 3, "<oom>").to_csv(tmp_path / "runs.csv")
    assert command("compare", "runs.csv", "--metric", "accuracy", "--out", "out")[0] == 0
    assert "&lt;oom&gt;" in (tmp_path / "out/report.html").read_text()
