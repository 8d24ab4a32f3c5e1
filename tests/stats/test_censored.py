import numpy as np
import pytest
from scipy import stats

from benchmarks import censoring
from tests.stats.test_statistics import DECIDED, factorial
from tests.tiers import tiered
from xorjax.stats.contrasts import comparisons_frame, effects_frame
from xorjax.stats.design import Design, Measurements
from xorjax.stats.paired import STEP_SEEDS, median_interval, median_step, share_solved

NEVER = np.inf
PAIR = factorial({"case": "xy"}, case="x")


def watched(steps, last=1000, diverged=None, **fields):
    steps = np.asarray(steps, float)
    diverged = np.zeros(steps.shape, bool) if diverged is None else diverged
    return Measurements(diverged, {"solved_step": steps}, last_steps=np.resize(last, len(steps)).tolist(), **fields)


def drawn(seed, shape):
    steps = np.ceil(np.random.default_rng(seed).lognormal(6.4, 0.8, shape) / 50) * 50
    return np.where(steps > 1000, NEVER, steps)


def kaplan_meier(steps, last=1000):
    return stats.ecdf(stats.CensoredData.right_censored(np.minimum(steps, last), steps > last))


def area_under_survival(steps, last=1000):
    """The restricted mean, by its definition."""
    return kaplan_meier(steps, last).sf.evaluate(np.arange(last)).sum()


@pytest.mark.parametrize("seeds", [1, 2, 5, 8, 33])
def test_the_curve_and_the_median_are_scipys_kaplan_meier(seeds):
    for steps in drawn(seeds, (20, seeds)):
        reference, (points, shares) = kaplan_meier(steps).cdf, share_solved(steps)
        np.testing.assert_allclose(shares, reference.evaluate(points))
        assert shares.max(initial=0) == pytest.approx(reference.evaluate(1000))
        assert median_step(steps) == reference.quantiles[reference.probabilities > 0.5 - 1e-9].min(initial=NEVER)


@pytest.mark.parametrize("seeds", [5, 6, 9, 20, 64])
def test_the_medians_interval_is_scipys(seeds):
    steps = drawn(seeds, seeds)
    np.testing.assert_array_equal(median_interval(steps), stats.quantile_test(steps).confidence_interval())


def test_contrasts_are_of_the_areas_under_the_kaplan_meier_curves():
    design, steps = factorial({"a": "01", "b": "01"}, a="0", b="0"), drawn(0, (4, 12))
    areas = np.array(list(map(area_under_survival, steps)))
    comparisons, effects = (frame(design, watched(steps)) for frame in (comparisons_frame, effects_frame))
    np.testing.assert_allclose(comparisons[["mean", "effect"]].T, [areas[1:], areas[1:] - areas[0]])
    np.testing.assert_allclose(effects.effect, [[-0.5, -0.5, 0.5, 0.5], [-0.5, 0.5, -0.5, 0.5], [1, -1, -1, 1]] @ areas)
    never = np.isinf(steps).sum(1)
    assert (comparisons.censored_runs.tolist(), set(comparisons.baseline_censored_runs)) == (
        list(never[1:]),
        {never[0]},
    )
    assert never.min() > 0


def test_the_test_is_the_paired_t_test_with_a_typical_difference_added_each_way():
    steps = drawn(1, (2, 10))
    differences = np.diff(np.minimum(steps, 1000), axis=0)[0]
    spread = np.sqrt(differences.var(ddof=1) + 2 * np.mean(differences**2) / 9)
    reference = stats.ttest_1samp(differences.mean() + spread * stats.zscore(differences, ddof=1), 0)
    (row,) = comparisons_frame(PAIR, watched(steps)).itertuples()
    assert (row.p_value, row.low, row.high) == pytest.approx((reference.pvalue, *reference.confidence_interval()))


def test_a_cell_that_solves_early_but_seldom_learns_later():
    (row,) = comparisons_frame(PAIR, watched([[300] * 12, [50] + [NEVER] * 11])).itertuples()
    assert (row.conclusion, row.seeds) == ("higher", 12)


@pytest.mark.parametrize(
    ("seeds", "conclusion"), [(2, "too_few_seeds"), (STEP_SEEDS - 1, "undecided"), (STEP_SEEDS, "lower")]
)
def test_it_takes_five_seeds_that_agree(seeds, conclusion):
    table = comparisons_frame(PAIR, watched([[NEVER] * seeds, [100] * seeds]))
    assert (table.conclusion.item(), table.effect.item()) == (conclusion, -900)


def test_cells_of_different_lengths_are_compared_as_far_as_both_ran():
    steps = drawn(2, 16)
    table = comparisons_frame(PAIR, watched([np.where(steps > 500, NEVER, steps), steps], last=[500, 1000]))
    assert (table.conclusion.item(), table["mean"].item()) == ("tied", pytest.approx(area_under_survival(steps, 500)))


def test_a_short_cell_that_is_not_comparable_does_not_cut_the_others_short():
    design = Design(["t"] * 3, {"case": list("xyz")}, {"case": "x"}, {"solved_step": [0, 0, 1]})
    table = comparisons_frame(design, watched([[900] * 6, [600] * 6, [50] * 6], last=[1000, 1000, 100]))
    assert (table.conclusion.tolist(), table.effect[0]) == (["lower", "not_comparable"], -300)


def test_runs_that_diverged_never_solved_unless_they_had_already():
    diverged = np.repeat([[False], [True]], 8, 1)
    table = comparisons_frame(PAIR, watched([[200] * 8, [200] + [NEVER] * 7], diverged=diverged))
    assert (table.conclusion.item(), table.effect.item(), table.diverged_runs.item()) == ("higher", 700, 8)


def test_nothing_is_concluded_from_runs_that_never_solved_or_lack_the_metric():
    design = factorial({"case": "wxyz"}, case="w")
    table = comparisons_frame(design, watched([[NEVER] * 6, [NEVER] * 6, [np.nan] * 6, [100] * 6]))
    assert table.set_index("variant").conclusion.to_dict() == {"x": "never_solved", "z": "lower"}
    assert (np.isnan(table.effect[0]), table.p_adjusted[1]) == (True, table.p_value[1])
    assert comparisons_frame(PAIR, watched(np.full((2, 6), NEVER))).empty


def test_a_finding_must_hold_at_the_tuned_values_in_doubt():
    steps, rival = [[NEVER] * 8, [100] * 8], watched([[100] * 8, [100] * 8])
    table = comparisons_frame(PAIR, watched(steps, rivals=(rival,)))
    assert (table.conclusion.item(), table.rests_on_tuning.item(), table.low.item()) == ("undecided", True, -1000)


def test_a_plug_in_of_that_name_is_an_ordinary_metric():
    values = np.random.default_rng(3).normal(2000, size=(2, 6))
    table = comparisons_frame(PAIR, watched(values, directions={"solved_step": 1}))
    assert table.p_value.item() == pytest.approx(stats.ttest_rel(*values).pvalue)
    assert "censored_runs" not in table


@pytest.mark.parametrize("shape", censoring.SHAPES)
@pytest.mark.parametrize("seeds", tiered([3, 8, 16], slow=[8]))
def test_false_findings_are_at_most_5_percent(shape, seeds):
    assert censoring.found(censoring.tested(censoring.TWO_CELLS, censoring.drawn(shape, 2000, 2, seeds)))[0] <= 0.05


@pytest.mark.parametrize(("advantage", "seeds", "lowest", "highest"), [(0, 3, 0, 0.05), (3, 32, 0.9, 1)])
def test_studies_whose_runs_solve_early_or_never(advantage, seeds, lowest, highest):
    """With three seeds and no effect, the plain t test finds one in about a fifth of these."""
    steps = censoring.drawn("Early or never", 100, 12, seeds, advantage=advantage).reshape(-1, seeds)
    table = comparisons_frame(factorial({"case": range(12)}, 100, case="0"), watched(steps, censoring.STEPS))
    assert lowest <= table.conclusion.isin(DECIDED).groupby(table.task).any().mean() <= highest
