import numpy as np
import pandas as pd
import pytest
from scipy import stats

import xorjax
from tests.helpers import python
from tests.planted import TINY, planted_sweep

ONLY = {
    "alignment": {"separation": False, "cohesion": False},
    "<b>'cohesion": {"alignment": False, "separation": False},
}


@pytest.mark.slow
def test_a_study_with_diagnostics_writes_its_tables_and_draws_them_again(tmp_path, capsys):
    model = TINY["model"] | {"logit_bias": "ascender", "neighbours": 2, "feed_forward": False}
    train = {"steps": 20, "warmup": 1, "diagnostics": True, "batch_size": 4}
    study = {"seeds": 1, "task": TINY["task"], "model": model, "train": train, "grid": {"beta": [0.0, 2.0]}}
    results = xorjax.sweep.run(study, out=tmp_path, quiet=True)
    assert capsys.readouterr().err == ""
    bins, costs, betas = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("reliability", "costs", "bias_parameters"))

    gaps = (bins["count"] * (bins.confidence - bins.accuracy).abs()).groupby(bins.beta).sum() / (10 * 4)
    np.testing.assert_allclose(gaps, results.runs.ece, atol=1e-5)
    assert (costs[["step_flops", "step_seconds"]] > 0).all(axis=None)
    assert len(betas) == 2 * 3 * 2
    assert 0 < (betas.value - betas.beta).abs().max() < 0.1
    assert "cluster_persistence" not in results.runs

    figures = {path.stem: path.read_text() for path in (tmp_path / "figures").glob("*.svg")}
    assert {"reliability", "bias-parameters", "sensitivity"} <= figures.keys()
    assert all(name in figures["attention"] for name in ("base", "alignment", "separation", "neighbourhood"))
    page = (tmp_path / "report.html").read_bytes()
    assert python("-m", "xorjax", "report", tmp_path, "--quiet").stderr == ""
    assert (tmp_path / "report.html").read_bytes() == page


@pytest.mark.slow
@pytest.mark.parametrize(("plain_nll", "saved"), [(0.5, [True, False, True]), (5.0, [False, False, True])])
def test_the_best_cell_with_a_bias_is_saved_and_drawn_whether_or_not_it_wins(tmp_path, capsys, plain_nll, saved):
    def outcome(cell, seeds):
        return (3 - cell.settings["logit_bias.beta"] if cell.parts else plain_nll), 0.5

    cases = [{"name": "plain"}] + [{"name": f"b{beta}", "logit_bias": "ascender", "beta": beta} for beta in (1.0, 2.0)]
    cells = planted_sweep(TINY | {"seeds": 1, "case": cases}, outcome, tmp_path).cells
    assert capsys.readouterr().err == ""
    folders = cells.saved_as.fillna("")
    assert (folders != "").tolist() == saved
    assert cells.best.tolist() == [saved[0], False, not saved[0]]
    assert ("of those with a logit bias" in xorjax.minimal.load(tmp_path / "models" / folders[2]).note) == saved[0]
    assert "neighbourhood" in (tmp_path / "figures" / "attention.svg").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("plain_figures")
def test_the_reader_switches_the_sensitivity_by_task_term_and_metric(tmp_path, visit):
    jitter = np.array([0.01, -0.02, 0.03, 0.0])

    def outcome(cell, seeds):
        slope = (0.1 if cell.settings["logit_bias.alignment"] else -0.2) * (2 if cell.task.name == "copy" else 1)
        return 1 + cell.settings["logit_bias.beta"], 0.5 + cell.settings["logit_bias.beta"] * (slope + jitter)

    study = TINY | {"seeds": 4, "grid": {"task": ["reverse", "copy"], "logit_bias": ["ascender"], "beta": [0.0, 1.0]}}
    page = visit(planted_sweep(study | {"case": [{"name": n} | on for n, on in ONLY.items()]}, outcome, tmp_path))

    def shown(**choices):
        for name, value in choices.items():
            page.select_option(f"#sensitivity [name={name}]", value)
        last = page.inner_text("#sensitivity figcaption").rpartition(";")[2].replace("(", "").replace(")", "").split()
        return [float(last[i]) for i in (0, 1, 3)]

    def expected(differences):
        return pytest.approx([differences.mean(), *stats.ttest_1samp(differences, 0).confidence_interval()], rel=0.01)

    assert shown() == expected(0.1 + jitter)
    assert shown(term="<b>'cohesion") == expected(-0.2 + jitter)
    assert shown(task="copy") == expected(-0.4 + jitter)
    assert shown(metric="nll") == expected(0.4 - jitter)
    assert page.locator("#sensitivity circle").count() == 2
