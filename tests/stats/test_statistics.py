import itertools

import numpy as np
import pytest
from scipy import stats

from tests.tiers import tiered
from xorjax.metrics import direction
from xorjax.stats.contrasts import comparisons_frame, effects_frame
from xorjax.stats.design import Design, Measurements
from xorjax.stats.paired import holm, paired_tests

SWITCH = ["true", "false"]
FACTORS = {"a": SWITCH, "b": SWITCH, "c": ["1", "2", "3"]}
TRIALS = 1000
DECIDED = ["higher", "lower"]


def factorial(factors=FACTORS, tasks=1, **baseline):
    """A simulation's trials are the tasks of one study, since each task is analysed and corrected apart."""
    cells = list(itertools.product(range(tasks), *factors.values()))
    task, *labels = ([str(value) for value in column] for column in zip(*cells, strict=True))
    return Design(task, dict(zip(factors, labels, strict=True)), baseline)


def measured(diverged=None, **values):
    values = {name: np.asarray(array, float) for name, array in values.items()}
    shape = next(iter(values.values())).shape
    return Measurements(np.zeros(shape, bool) if diverged is None else diverged, values)


def noise(rng, design, seeds):
    """Cells share most of a seed's luck, as they do when they share its batches and initial weights."""
    shared = rng.normal(0, 2, (len(design.rows), seeds))[np.array(design.tasks, int)]
    return shared + rng.normal(size=shared.shape)


def is_on(design, factor, level="true"):
    return (np.array(design.factors[factor]) == level)[:, None]


def sampling_error(trials):
    return 3 * np.sqrt(0.05 * 0.95 / trials)


@pytest.mark.parametrize("frame", tiered([effects_frame, comparisons_frame], slow=[comparisons_frame]))
@pytest.mark.parametrize(("metric", "seeds"), [("nll", 5), ("skewed", 10), ("solved", 32)])
def test_with_no_effect_false_findings_are_rare_and_intervals_cover(frame, metric, seeds):
    design = factorial(tasks=TRIALS, a="false", b="false", c="1")
    draws = noise(np.random.default_rng(0), design, seeds)
    values = {"nll": draws, "skewed": np.exp(draws / 3), "solved": draws > 0.5}[metric]
    table = frame(design, measured(**{metric: values}))
    assert table.conclusion.isin(DECIDED).groupby(table.task).any().mean() <= 0.05 + sampling_error(TRIALS)
    assert (table.p_value <= 0.05).mean() <= 0.06
    assert 0.94 <= ((table.low <= 0) & (table.high >= 0)).mean() <= (0.99 if metric == "solved" else 0.97)


@pytest.mark.parametrize(("rate", "other", "seeds"), [(0.5, 0.5, 6), (0.03, 0, 64), (0.9, 0.1, 10), (0.7, 0.4, 32)])
def test_intervals_for_a_difference_of_rates_cover_it_even_near_certainty(rate, other, seeds):
    draws = np.random.default_rng(1).random((2, 4000, seeds))
    tests = paired_tests(1.0 * (draws[0] < rate) - (draws[1] < other), np.ones(4000), np.ones(4000))
    assert np.mean((tests["low"] <= rate - other) & (rate - other <= tests["high"])) >= 0.94


def test_a_planted_effect_and_interaction_come_out_with_their_sign_and_size():
    design = factorial(tasks=400)
    a, b = is_on(design, "a"), is_on(design, "b")
    values = 1.5 * a - 2.0 * a * b - 0.7 * is_on(design, "c", "3") + noise(np.random.default_rng(2), design, 32)
    table = effects_frame(design, measured(nll=values)).fillna({"factor_2": ""})
    planted = {("a", "true", ""): 0.5, ("b", "true", ""): -1, ("c", "3", ""): -0.7, ("a", "true", "b"): -2}
    assert len(table) == 400 * (4 + 5)
    for term, found in table.groupby(["factor", "level", "factor_2"]):
        truth = planted.get(term, 0)
        assert found.effect.mean() == pytest.approx(truth, abs=0.04)
        assert ((found.low <= truth) & (truth <= found.high)).mean() == pytest.approx(0.95, abs=sampling_error(400))
        assert not truth or (found.conclusion == ("higher" if truth > 0 else "lower")).mean() > 0.9


def test_effects_are_the_coefficients_of_a_regression():
    design = factorial({"a": SWITCH, "b": SWITCH, "c": SWITCH})
    values = np.random.default_rng(3).normal(size=(8, 7))
    a, b, c = (is_on(design, factor)[:, 0] - 0.5 for factor in "abc")
    expected = np.linalg.lstsq(np.column_stack([a, b, c, a * b, a * c, b * c, np.ones(8)]), values)[0][:6]
    table = effects_frame(design, measured(nll=values))
    np.testing.assert_allclose(table.effect, expected.mean(1))
    np.testing.assert_allclose(table.p_value, stats.ttest_1samp(expected, 0, axis=1).pvalue)


def test_comparisons_are_paired_t_tests_and_mcnemars_exact_test():
    rng = np.random.default_rng(4)
    values, solved = rng.normal(size=(3, 12)), rng.random((3, 12)) < [[0.9], [0.2], [0.5]]
    table = comparisons_frame(factorial({"case": "xyz"}, case="y"), measured(nll=values, solved=solved))
    assert (table.variant.tolist(), set(table.baseline)) == (["x", "z"] * 2, {"y"})
    for row in table.query("metric == 'nll'").itertuples():
        test = stats.ttest_rel(values[row.cell], values[1])
        assert (row.p_value, row.low, row.high) == pytest.approx((test.pvalue, *test.confidence_interval()))
        assert (row.mean, row.baseline_mean) == pytest.approx((values[row.cell].mean(), values[1].mean()))
    for row in table.query("metric == 'solved'").itertuples():
        wins, disagreements = (solved[row.cell] & ~solved[1]).sum(), (solved[row.cell] != solved[1]).sum()
        assert row.p_value == pytest.approx(stats.binomtest(wins, disagreements).pvalue)


def test_a_baseline_that_names_some_factors_leaves_the_others_and_the_task_as_they_are():
    design = factorial({"a": SWITCH, "c": ["1", "2"]}, tasks=2, c="2")
    table = comparisons_frame(design, measured(nll=np.repeat(2.0 ** np.arange(8)[:, None], 3, 1)))
    assert (table.task.tolist(), table.effect.tolist()) == (["0", "0", "1", "1"], [-1, -4, -16, -64])
    assert table.baseline[1] == "a = false, c = 2"


def test_a_metrics_direction_follows_from_its_name():
    names = ("macro_f1", "exact_match_at_30", "validation_nll", "ece", "attention_entropy", "piece")
    assert list(map(direction, names)) == [1, 1, -1, -1, 0, 0]


def test_holm():
    np.testing.assert_allclose(holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6])), [0.09, np.nan, 0.04, 0.09, 0.6])


@pytest.mark.parametrize(("size", "comparisons"), [(0.3, 1), (0.6, 1), (0.6, 18)])
def test_the_seeds_needed_give_80_percent_power(size, comparisons):
    draws = stats.zscore(np.random.default_rng(5).normal(size=6), ddof=1) + size
    seeds = paired_tests(np.tile(draws, (comparisons, 1)))["seeds_needed"][0]

    def power(n):
        return stats.nct.sf(stats.t.isf(0.025 / comparisons, n - 1), n - 1, size * np.sqrt(n))

    assert power(seeds - 2) < 0.8 <= power(seeds + 1)


@pytest.mark.parametrize(
    ("seeds", "conclusion"), [(1, "too_few_seeds"), (2, "too_few_seeds"), (5, "undecided"), (6, "higher")]
)
def test_seeds_that_all_agree_decide_nothing_until_there_are_six(seeds, conclusion):
    values = np.repeat([[0], [1]], seeds, 1)
    table = comparisons_frame(factorial({"case": "xy"}, case="x"), measured(solved=values, accuracy=values))
    assert (set(table.conclusion), set(table.effect)) == ({conclusion}, {1})


def test_a_factor_that_changes_nothing_is_tied_despite_rounding():
    design = factorial({"c": ["1", "2", "3"], "a": SWITCH, "d": ["1", "2", "3"]})
    rng = np.random.default_rng(6)
    values = (rng.random((3, 1, 1, 50)) + rng.random((1, 1, 3, 50)) + np.zeros((1, 2, 1, 1))).reshape(18, 50)
    table = effects_frame(design, measured(nll=values))
    assert set(table.query("factor == 'a' or kind == 'interaction'").conclusion) == {"tied"}


def test_diverged_runs_count_against_their_cell():
    diverged = np.array([[False] * 4, [False, False, True, True]])
    values = np.where(diverged, np.nan, [[0.5, 0.6, 0.7, 0.8], [0.9, 0.1, 0, 0]])
    runs = measured(diverged, accuracy=values, nll=values, entropy=values)
    table = comparisons_frame(factorial({"case": "xy"}, case="x"), runs).set_index("metric")
    assert table["mean"].to_dict() == pytest.approx({"accuracy": 1 / 4, "nll": 1 / 2, "entropy": 1 / 2})
    assert (table.seeds.tolist(), table.diverged_runs.tolist()) == ([4, 2, 2], [2, 2, 2])
    assert effects_frame(factorial({"case": "xy"}), runs).diverged_runs.tolist() == [2, 2, 2]


@pytest.mark.parametrize("failure", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("seeds", "failed", "shift", "conclusion"),
    [(8, 4, -1, "undecided"), (8, 4, 1, "higher"), (16, 1, -1, "lower"), (8, 1, 0, "undecided")],
)
def test_a_loss_is_compared_on_the_seeds_that_have_one_but_failing_never_helps(
    failure, seeds, failed, shift, conclusion
):
    rng = np.random.default_rng(7)
    values = rng.uniform(2, 3, seeds) + np.array([[0], [shift]]) * rng.uniform(0.9, 1.1, seeds)
    values[1, :failed] = failure
    runs = measured(np.isnan(values), nll=values)
    (row,) = comparisons_frame(factorial({"case": "xy"}, case="x"), runs).itertuples()
    own, base = values[1, failed:], values[0, failed:]
    assert (row.conclusion, row.seeds, row.mean) == (conclusion, seeds - failed, pytest.approx(own.mean()))
    if shift:
        test, signs = stats.ttest_rel(own, base), stats.binomtest(failed, seeds).pvalue
        assert (row.low, row.high) == pytest.approx(test.confidence_interval())
        assert row.p_value == pytest.approx(max(test.pvalue, signs) if shift < 0 else test.pvalue)


@pytest.mark.parametrize(("metric", "top"), [("accuracy", 1), ("val/acc", 1), ("Test Acc (%)", 100), ("bleu", 100)])
def test_an_interval_stays_within_what_a_difference_can_be(metric, top):
    values = top * np.array([[0, 0, 0], [0, 0, 0], [0, 0, 0], [1, 1, 0.1]])
    design, runs = factorial({"a": "01", "b": "01"}, a="0", b="0"), measured(**{metric: values})
    (*_, row), (*_, interaction) = (frame(design, runs).itertuples() for frame in (comparisons_frame, effects_frame))
    low, high = stats.ttest_rel(values[3], values[0]).confidence_interval()
    assert (row.low, row.high) == pytest.approx((low, top))
    assert high > top
    assert interaction.high == pytest.approx(min(high, 2 * top))


def test_a_cell_that_always_diverges_gets_no_invented_loss():
    diverged = np.repeat([[False], [True]], 6, 1)
    values = np.where(diverged, np.nan, np.linspace(0.5, 0.9, 6))
    design, runs = factorial({"case": "xy"}, case="x"), measured(diverged, accuracy=values, nll=values)
    for table in (comparisons_frame(design, runs), effects_frame(design, runs)):
        assert (table.conclusion.tolist(), table.effect.isna().tolist()) == (["lower", "diverged"], [False, True])
    assert np.isnan(runs.shown("nll", [0, 1])[1]).all()


def test_a_cell_that_lacks_a_metric_is_not_compared_on_it():
    values = np.array([[1, 2, 3], [np.nan] * 3, [2, 4, 7]])
    table = comparisons_frame(factorial({"case": "xyz"}, case="x"), measured(accuracy_at_9=values))
    assert table.variant.tolist() == ["z"]
