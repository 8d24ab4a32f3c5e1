"""No run is solved by a margin that rounding could give, and honest runs still are."""

import dataclasses
import shutil
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.after.untrained import untrained
from tests.helpers import block_cell
from tests.tiers import tiered
from xorjax.core.runs import best_run, make_runs, meets
from xorjax.models.block.config import TableTask
from xorjax.runner.options import load_study
from xorjax.store import checkpoint
from xorjax.store.legacy import without_lucky_ties
from xorjax.store.shards import append_shard, read_shards
from xorjax.tasks.encoding import END, MARK, PAD
from xorjax.training.decoding import decode

ROWS = [[0, 0], [0, 1], [1, 0], [1, 1]]
ENCODER = {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 1}
NEEDS_ORDER = {
    "seeds": 32,
    "second_try": False,
    "task": {"name": "table:0010"},
    "model": ENCODER | {"norm": "none"},
    "grid": {"positions": ["none", "learned"]},
}


@pytest.fixture(scope="module")
def needs_order(tmp_path_factory):
    return xorjax.sweep.run(NEEDS_ORDER, out=tmp_path_factory.mktemp("order"), quiet=True)


def least_margin(model):
    logits = model.logits(ROWS).astype(float)
    return ((logits[:, 1] - logits[:, 0]) * [-1, -1, 1, -1]).min()


@pytest.mark.slow
def test_a_model_without_positions_never_solves_a_table_that_needs_order(needs_order):
    runs = needs_order.runs.set_index("positions")
    models = [needs_order.model(0, seed) for seed in range(32)]
    assert sum(abs(least_margin(model)) < 1e-5 for model in models) >= 4, "training must reach the tie"
    assert not any(model.solved for model in models)
    assert not runs.solved["none"].any()
    assert runs.solved_step["none"].isna().all()
    # A tie is no worse than always giving one of its two labels.
    assert set(runs.exact_match["none"]) == {model.evaluate()["exact_match"] for model in models} == {0.75}
    assert needs_order.curves.query("positions == 'none'").validation_exact_match.max() == 0.75
    assert list(needs_order.cells.verdict) == ["not_found", "solved"]
    assert all(model.config["positions"] == "learned" for model in needs_order.models.values())


@pytest.mark.slow
def test_runs_with_a_clear_lead_are_solved(needs_order):
    is_clear = [least_margin(needs_order.model(1, seed)) > 0.01 for seed in range(32)]
    assert sum(is_clear) > 16
    assert list(needs_order.runs.query("positions == 'learned'").solved) == is_clear


class Lookup(nn.Module):
    """Gives each row of a table of two bits the logits of `offset`, and `offset` plus the row's own lead."""

    vocabulary: int
    leads: str
    offset: float = 0.0
    dtype: str = "float32"

    @nn.compact
    def __call__(self, tokens):
        is_one = (tokens == 5).astype(int)
        lead = jnp.array(list(map(float, self.leads.split())), self.dtype)[2 * is_one[1] + is_one[2]]
        unused = 0 * self.param("unused", nn.initializers.ones, ())
        logits = self.offset + unused + jnp.where(jnp.arange(self.vocabulary) == 5, lead, 0)
        return jnp.tile(logits, (len(tokens), 1))


TIES = [
    ("table:0010", {"leads": "-5 -1e-7 1e-7 -5"}, 0.75),
    ("table:0010", {"leads": "-5 -1e-3 1e-3 -5"}, 1),
    ("table:0010", {"leads": "-5 -1e-3 1e-3 -5", "offset": 1000.0}, 0.75),
    ("table:0010", {"leads": "-5 -0.008 0.008 -5", "dtype": "bfloat16"}, 0.75),
    ("table:0010", {"leads": "-5 -1 1 -5", "dtype": "bfloat16"}, 1),
    # `argmax` gives the first label for equal logits and for NaN.
    ("table:0010", {"leads": "0 0 5 0"}, 0.25),
    ("table:1101", {"leads": "5 5 0 5"}, 0.75),
]


@pytest.mark.parametrize("case", tiered(TIES, quick=TIES[:1]), ids=str)
def test_a_tie_is_settled_the_worse_way(case):
    task, module, accuracy = case
    found = untrained(task, {"kind": Lookup, "layout": "encoder"} | module).evaluate()
    assert found["accuracy"] == found["exact_match"] == accuracy


@pytest.mark.slow
def test_an_answer_of_nan_is_not_the_first_label():
    model = untrained("table:0010", ENCODER).intervene({"logits": lambda logits: logits * jnp.nan})
    assert model.evaluate(ROWS[:2], [0, 0])["accuracy"] == 0


def hit(logits, targets):
    return logits.argmax(-1) == targets


@pytest.mark.slow
def test_an_own_metric_owes_nothing_to_a_tie():
    study = {"seeds": 1, "task": {"name": "table:0010", "metric": "hit", "threshold": 1.0}}
    study["model"] = {"kind": Lookup, "layout": "encoder"}
    study["train"] = {"steps": 2, "metrics": {hit: "higher"}}
    runs = xorjax.sweep.run(study | {"grid": {"leads": ["-5 -1e-7 1e-7 -5", "-5 -1 1 -5"]}}, quiet=True).runs
    assert (list(runs.hit), list(runs.solved), list(runs.solved_step.isna())) == (
        [0.75, 1],
        [False, True],
        [True, False],
    )


def is_decoded_rightly(probabilities, beam):
    """The right output is token 4 and then the end. `probabilities` of the end, 4 and 5 follow from the last token."""

    def step(source, memory, length, cache, token, index):
        return jnp.log(jnp.array(probabilities))[jnp.maximum(token - END, 0)], cache

    network = SimpleNamespace(output_ids=range(END, END + 3), start_decoding=lambda *_: ((), ()), step=step)
    prompt, targets = jnp.array([MARK, PAD, PAD]), jnp.array([4, END, PAD])
    return bool((jax.jit(lambda: decode(network, np.zeros(0, int), prompt, beam, 0.0, targets))() == targets).all())


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize(("lead", "is_right"), [(0, False), (1e-6, False), (1e-2, True)])
def test_a_decoded_token_must_lead(beam, lead, is_right):
    assert is_decoded_rightly([[0, 0.5 + lead, 0.5 - lead], [1, 0, 0], [1, 0, 0]], beam) == is_right


@pytest.mark.parametrize(("lead", "is_right"), [(1e-6, False), (1e-2, True)])
def test_a_beam_must_lead_though_none_of_its_tokens_ties(lead, is_right):
    """The outputs 4 and 5 both have a probability of 0.4."""
    assert is_decoded_rightly([[0, 0.4 + lead, 0.6 - lead], [1, 0, 0], [2 / 3, 1 / 6, 1 / 6]], 3) == is_right


def test_one_rule_says_what_meets_a_threshold():
    assert meets(np.float32([495, 494]) / np.float32(500), 0.99, 1).tolist() == [True, False]
    assert meets(np.float32([1e-8, 1e-7]), 1e-8, -1).tolist() == [True, False]
    assert not meets(np.float32([np.nan, np.inf]), 0, 1).any()
    assert not meets(np.float32([np.nan, -np.inf]), 0, -1).any()


def test_no_confidence_lets_the_block_solve_by_a_tie():
    assert load_study({"task": {"confidence": 0.50000001}}, None).cells[0].goal.is_met_by(
        [0.50000006, 0.501]
    ).tolist() == [False, True]
    assert load_study({"task": {"confidence": 1 - 1e-9}}, None).cells[0].goal.is_met_by([1 - 1e-8, 1.0]).tolist() == [
        False,
        True,
    ]
    runs = make_runs({"solved": np.ones(2, bool), "metrics": {"min_probability": np.array([0.50000006, 0.501])}})
    cell = dataclasses.replace(block_cell({}), task=TableTask(confidence=0.50000001))
    trusted = without_lucky_ties(cell, runs, {"versions": {"xorjax": "0.1.6"}}, rescore=None)
    assert trusted["metrics"]["min_probability"].tolist() == [0.501]


@pytest.mark.parametrize(("scores", "best"), [([9, np.nan, np.inf, -5], 3), ([9, np.nan, np.nan, np.nan], 1)])
def test_a_run_that_diverged_or_has_no_finite_score_comes_last(scores, best):
    runs = make_runs({"seed": np.arange(4), "diverged": np.arange(4) == 0, "score": np.array(scores)})
    assert best_run(runs)["seed"][0] == best


def store_as_0_1_6(folder, study, lucky_cell, lucky_seed):
    """Writes a folder's runs again as 0.1.6's, of which one got every tie right."""
    cells = load_study(study, None).cells
    for shard in list(read_shards(folder / "store", [cell.id for cell in cells], range(study["seeds"]))):
        if (runs := shard.runs.get(cells[lucky_cell].id)) is not None:
            is_lucky = runs["seed"] == lucky_seed
            runs["solved"][is_lucky] = True
            for name in ("accuracy", "exact_match"):
                runs["metrics"][name][is_lucky] = runs["curves"][f"validation_{name}"][is_lucky, -1] = 1
        shard.path.unlink()
        versions = shard.provenance["versions"] | {"xorjax": "0.1.6"}
        append_shard(folder / "store", shard.runs, shard.provenance | {"versions": versions})


def assert_trains_again(folder, study, count):
    for expected in (count, 0):
        results = xorjax.sweep.run(study, out=folder, quiet=True)
        assert results.manifest["timings"]["table"]["runs"] == expected
        assert not results.runs.solved[0]
        assert np.isnan(results.runs.solved_step[0])
        assert not xorjax.sweep.load(folder).model(0, 0).solved


@pytest.mark.slow
@pytest.mark.usefixtures("plain_figures")
def test_older_runs_on_a_table_are_trained_again_unless_their_loss_rules_out_a_tie(needs_order, tmp_path):
    folder = shutil.copytree(needs_order.out, tmp_path / "out")
    store_as_0_1_6(folder, NEEDS_ORDER, 0, 0)
    doubtful = int((4 * needs_order.runs.nll > 0.68).sum())
    assert 32 <= doubtful < 48
    assert_trains_again(folder, NEEDS_ORDER, doubtful)


@pytest.mark.slow
@pytest.mark.usefixtures("plain_figures")
def test_older_runs_on_sequences_are_trained_again_only_if_their_weights_score_differently(tmp_path):
    task = {"name": "reverse", "length": 3, "symbols": 6, "test_size": 10, "train_size": 150}
    study = {"seeds": 2, "task": task, "model": ENCODER | {"positions": "learned"}, "train": {"steps": 300}}
    study["grid"] = {"learning_rate": [1e-9, 0.02]}
    honest = xorjax.sweep.run(study, out=tmp_path, quiet=True).runs[2:]
    assert honest.solved.any()
    store_as_0_1_6(tmp_path, study, 0, 0)
    assert_trains_again(tmp_path, study, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("lead", "is_solved"), [(1e-7, False), (0.1, True)])
def test_an_older_checkpoint_is_solved_only_if_its_answers_lead(lead, is_solved, tmp_path, monkeypatch):
    model = untrained("table:0010", {"kind": Lookup, "layout": "encoder", "leads": f"-9 -{lead} {lead} -9"})
    claimed = model.evaluate() | {"accuracy": 1.0, "exact_match": 1.0}
    monkeypatch.setattr(checkpoint, "__version__", "0.1.6")
    dataclasses.replace(model, solved=True, metrics=claimed).save(tmp_path)

    loaded = xorjax.minimal.load(tmp_path, kind=Lookup)
    assert (loaded.solved, loaded.metrics["exact_match"]) == (is_solved, 1 if is_solved else 0.75)
    np.testing.assert_equal(loaded.params, model.params)
    # Without its code nothing can be told, and it still opens.
    assert xorjax.minimal.load(tmp_path).metrics == claimed
