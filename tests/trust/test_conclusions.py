"""What a study states must not rest on luck, on the test data's choice, or on leaving runs out."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.tuning_luck import CLOSE, PEAKED, SURE, simulate
from tests.planted import TINY, planted_sweep, planted_training
from xorjax.minimal import fit, load
from xorjax.report.data import ReportData
from xorjax.store.folder import read_snapshot

pytestmark = pytest.mark.usefixtures("plain_figures")

TUNED = TINY | {
    "seeds": 12,
    "baseline": {"heads": 1},
    "tuned": ["learning_rate"],
    "tuning_seeds": 2,
    "grid": {"heads": [1, 2], "learning_rate": [0.003, 0.01]},
}


def said(results):
    return " ".join(str(results).split())


def scored_by(nll):
    return lambda cell, seeds: (nll(cell, seeds), 1 - nll(cell, seeds) / 4)


def wobble(cell, seeds):
    return np.random.default_rng([cell.model.heads, int(cell.train.learning_rate * 1000)]).normal(size=len(seeds)) / 100


@pytest.mark.slow
@pytest.mark.parametrize(("chances", "tuning_seeds"), [(PEAKED, 2), (CLOSE, 6)])
def test_with_no_true_effect_at_most_one_tuned_study_in_twenty_reports_a_finding(chances, tuning_seeds):
    outcome = simulate(chances, chances, 2, 32, tuning_seeds, studies=300)
    assert outcome.findings <= 0.05
    assert outcome.findings_without_doubt > 0.15


def test_a_true_effect_is_still_found():
    assert simulate(PEAKED, SURE, 2, 32, 6, studies=40).findings > 0.9


def test_a_baseline_that_was_unlucky_in_tuning_gives_no_finding():
    def nll(cell, seeds):
        is_misled = cell.model.heads == 1 and seeds[0] >= 10**9
        return (1 if (cell.train.learning_rate == 0.003) != is_misled else 2) + wobble(cell, seeds)

    results = planted_sweep(TUNED, scored_by(nll))
    assert results.cells.learning_rate.tolist() == [0.003, 0.003]
    assert set(results.comparisons.conclusion) <= {"undecided", "tied"}
    assert "or for 1 of them over those and the study's seeds together" in said(results)


def test_a_difference_that_rests_on_a_value_in_doubt_is_undecided_and_says_what_settles_it(tmp_path, command):
    def outcome(cell, seeds):
        """Validation cannot tell the rates apart, and the baseline's first rate alone tests badly."""
        is_first = cell.train.learning_rate == 0.003
        nll = np.where(seeds % 2 == is_first, 2, 1) - is_first / 100
        return nll, (0.3 if is_first and cell.model.heads == 1 else 0.8) + wobble(cell, seeds)

    results = planted_sweep(TUNED, outcome, tmp_path / "out")
    row = results.comparisons.set_index("metric").loc["exact_match"]
    assert (row.conclusion, row.rests_on_tuning) == ("undecided", True)
    assert row.low < 0 < 0.45 < row.effect < row.high
    assert results.tuning.in_doubt.sum() == 2
    assert "To settle it, rank the values with more tuning_seeds or seeds" in said(results)
    written = (tmp_path / "out/comparisons.csv").read_bytes()
    assert command("report", tmp_path / "out", "--quiet")[0] == 0
    assert (tmp_path / "out/comparisons.csv").read_bytes() == written


def test_a_difference_that_holds_at_every_value_in_doubt_is_a_finding():
    results = planted_sweep(TUNED, scored_by(lambda cell, seeds: 3 - cell.model.heads + wobble(cell, seeds)))
    assert results.tuning.in_doubt.any()
    assert results.comparisons.set_index("metric").conclusion["exact_match"] == "higher"


def validation_and_test_disagree(cell, seeds):
    """Seed 0 validates best, and seed 2 alone passes the test."""
    return 1 + seeds / 10 + cell.model.heads, np.where(seeds == 2, 0.95, 0.5)


def test_the_saved_seed_is_the_best_on_validation_data():
    with planted_training(validation_and_test_disagree):
        model = fit("reverse", config=TINY["model"] | {"threshold": 0.9, "train_size": 50}, seeds=3)
    assert (model.seed, model.solved) == (0, False)
    assert "Seed 0 is the best of the 3 on validation data" in model.explain()


def test_the_smallest_successful_model_says_that_the_test_chose_it(tmp_path):
    results = planted_sweep(TINY | {"seeds": 3}, validation_and_test_disagree, tmp_path)
    model = load(tmp_path / "models" / results.cells.saved_as[0])
    assert (model.seed, model.solved) == (2, True)
    for text in (str(results), model.explain(), (tmp_path / "report.html").read_text()):
        assert "The test data chose its seed" in " ".join(text.split())


@pytest.mark.parametrize(("validation", "width", "layers"), [((0.5, 1.0, 1.0), 32, 1), ((0.5, 0.6, 0.7), 32, 2)])
def test_fit_climbs_its_ladder_on_validation_data(validation, width, layers):
    def outcome(cell, seeds):
        rung = (cell.model.d_model > 8) + (cell.model.layers > 1)
        return 1 - validation[rung], float(rung == 0)

    with planted_training(outcome):
        model = fit(([f"word {i}" for i in range(40)], ["odd" if i % 2 else "even" for i in range(40)]))
    assert (model.config["d_model"], model.config["layers"], model.solved) == (width, layers, False)


def test_the_screen_of_a_large_study_gives_the_one_effect_that_is_there():
    idle = ("bias", "residual", "qk_norm", "output_gate", "feed_forward")
    study = TINY | {"seeds": 6, "grid": {name: [False, True] for name in ("softmax", *idle)}}
    results = planted_sweep(study, lambda cell, seeds: (1.0, 0.2 + 0.5 * cell.model.softmax + seeds / 100))
    ending = str(results).strip().rpartition("\n\n")[2]
    assert all(word in ending for word in ("softmax", "0.5"))
    assert not any(name in ending for name in idle)


def test_the_screen_and_the_statistics_count_a_diverged_run_alike():
    def outcome(cell, seeds):
        return np.where((seeds == 0) & (cell.model.heads == 2), np.nan, 1.0), 0.8

    results = planted_sweep(TINY | {"seeds": 4, "baseline": {"heads": 1}, "grid": {"heads": [1, 2]}}, outcome)
    assert results.comparisons.set_index("metric")["mean"]["exact_match"] == pytest.approx(0.6)
    (row,) = (line for line in str(results).splitlines() if line.startswith("2 "))
    assert "0.600 (0.400)" in row


@pytest.mark.parametrize(("losses", "median"), [([1, 2, 4, 8], 3), ([1, 2, 4, np.nan], 3), ([1, 2, np.nan], 2)])
def test_curves_are_true_medians(tmp_path, losses, median):
    planted_sweep(TINY | {"seeds": len(losses)}, lambda cell, seeds: (np.array(losses), 0.5), tmp_path)
    description, arrays = read_snapshot(tmp_path)
    (curves,) = ReportData.restored(description["summary"], arrays).summary.tasks["reverse"].curves
    assert curves.bands["loss"][1][-1] == pytest.approx(median)


def decay(q, param, rate=0.1):
    return -param("slope", init=rate) * np.abs(np.arange(q.shape[1])[:, None] - np.arange(q.shape[1]))


def test_a_grid_in_which_one_cell_lacks_a_factor_gives_the_contrasts_that_exist():
    def outcome(cell, seeds):
        gain = {None: 0.0, 0.1: 0.1, 20.0: 0.4}[cell.settings.get("logit_bias.rate", None)]
        return 1.0, gain + seeds / 100 + np.random.default_rng(int(gain * 10)).normal(size=len(seeds)) / 1000

    results = planted_sweep(TINY | {"seeds": 6, "grid": {"logit_bias": ["none", decay], "rate": [0.1, 20.0]}}, outcome)
    effects = results.effects.query("metric == 'exact_match'")
    assert list(zip(effects.kind, effects.factor, effects.conclusion, strict=True)) == [
        ("main", "logit_bias", "higher"),
        ("main", "rate", "higher"),
    ]
    assert effects.effect.tolist() == pytest.approx([0.25, 0.3], abs=0.005)


def test_every_setting_of_an_option_is_compared_with_the_plain_model_that_lacks_it():
    def outcome(cell, seeds):
        return 1.0, seeds / 100 + cell.model.heads / 10 + cell.settings.get("logit_bias.neighbours", 0) / 100

    grid = {"logit_bias": ["none", "ascender"], "neighbours": [1, 2], "heads": [1, 2]}
    results = planted_sweep(TINY | {"seeds": 6, "baseline": {"logit_bias": "none"}, "grid": grid}, outcome)
    comparisons = results.comparisons.query("metric == 'exact_match'")
    assert sorted(comparisons.effect) == pytest.approx([0.01, 0.01, 0.02, 0.02], abs=1e-6)
    main = results.effects.query("metric == 'exact_match' and kind == 'main'").set_index("factor").effect
    expected = pd.Series({"logit_bias": 0.015, "neighbours": 0.01, "heads": 0.1})
    pd.testing.assert_series_equal(main, expected, check_names=False, atol=1e-6)
