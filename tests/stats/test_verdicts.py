import numpy as np
import pytest
from scipy.stats import binomtest

from tests.helpers import all_configs, block_cell
from xorjax.analyses.proofs import retry_seeds
from xorjax.core.errors import SoundnessError
from xorjax.core.runs import best_run, make_runs
from xorjax.stats.minimality import minimality
from xorjax.stats.verdicts import JudgedCell, Proof, TrainedCell, success_interval

PROOF = Proof("a claim", "a conflict")


def trained(config, solved_seeds):
    solved = np.arange(10) >= 10 - solved_seeds
    runs = make_runs({"seed": np.arange(10), "solved": solved, "diverged": solved & False, "score": solved * 1.0})
    return TrainedCell(block_cell(config), runs, best_run(runs))


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 64), (1, 64), (29, 64), (64, 64)])
def test_intervals_are_exact(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(0.95, "exact")
    assert success_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-9)


def test_verdicts():
    config = all_configs()[0]
    none, some = trained(config, 0), trained(config, 3)
    cells = [
        JudgedCell(some),
        JudgedCell(none, None, (none, some)),
        JudgedCell(none, PROOF),
        JudgedCell(none, None, (none,)),
    ]
    assert [(judged.verdict, judged.witness_source) for judged in cells] == [
        ("solved", "table"), ("solved", "search"), ("impossible", ""), ("not_found", "")
    ]  # fmt: skip
    assert (some.first_seed, cells[1].trained.solved_seeds) == (7, 0)
    assert "below 30.8%" in cells[3].reason


def test_solved_and_impossible_is_a_loud_error():
    with pytest.raises(SoundnessError, match="proved impossible"):
        JudgedCell(trained(all_configs()[0], 1), PROOF)


def test_the_second_try_uses_other_seeds():
    seeds = [0, 2**32 - 1, 2**32 - 3]
    assert len(set(retry_seeds(seeds)) - set(seeds)) == 3


def test_planted_minimal_sets_are_recovered_with_how_sure_they_are():
    def judged(config):
        works = (config.bias and config.d_k > 1) or (config.softmax and config.layer_norm)
        is_open = config.switches_on == ("softmax",) and config.d_k == 1
        return JudgedCell(trained(config, 2 * config.d_k * works), None if works or is_open else PROOF)

    result = minimality([judged(config) for config in all_configs() if config.scoring == "dot"])
    sets = [(s.smallest.cell.model.switches_on, s.smallest.cell.num_params, s.is_proved) for s in result.sets]
    assert sets == [(("softmax", "layer_norm"), 4, False), (("bias",), 9, True)]
    assert (result.smaller.impossible, result.smaller.not_found) == (7, 1)
    assert [(f.cell.num_params, f.trained.solved_seeds) for f in result.front] == [(4, 2), (7, 4), (10, 6), (13, 8)]


def test_a_set_is_not_proved_minimal_when_its_subsets_were_not_tried():
    (only,) = minimality([JudgedCell(trained(all_configs()[-1], 5))]).sets
    assert not only.is_proved
