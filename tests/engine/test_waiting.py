"""Nothing is compiled twice, and nothing waits for code that it does not need."""

import optax
import pytest

import xorjax
from tests.helpers import cpu_trainer, transformer_cells
from tests.planted import TINY
from xorjax.engine import mapping, running

pytestmark = pytest.mark.usefixtures("plain_figures")
SMALL = {"feed_forward": False, "norm": "none"}


@pytest.fixture
def traced_stages(monkeypatch):
    stages, trace = [], mapping.sharded_stage
    mapping.compile_stage.cache_clear()
    monkeypatch.setattr(mapping, "sharded_stage", lambda *given: stages.append(given[0]) or trace(*given))
    return stages


@pytest.mark.slow
def test_the_tuning_the_table_and_the_costs_share_the_training_code(traced_stages, tmp_path):
    train = {"steps": 4, "warmup": 1, "diagnostics": True}
    study = TINY | {"seeds": 2, "tuning_seeds": 2, "tuned": ["learning_rate"], "train": train}
    with pytest.MonkeyPatch.context() as patch:
        # One run at a time, as for all but the tiniest models.
        patch.setattr("xorjax.training.cost._CACHED_ACTIVATIONS", 1)
        # A step that is timed is always optimised, and so is that of any tuning but the briefest.
        patch.setattr("xorjax.engine.cost.is_brief", lambda cost, seconds: seconds == 0)
        xorjax.sweep.run(study | {"grid": {"learning_rate": [0.001, 0.01, 0.1]}}, out=tmp_path, quiet=True)
    assert (tmp_path / "costs.csv").exists()
    # Only the table's evaluation, with its diagnostics, is code of its own.
    assert traced_stages == ["start", "advance", "finish", "finish"]


@pytest.mark.slow
def test_runs_are_stored_before_the_last_group_compiles_and_an_interruption_leaves_no_bad_code(
    traced_stages, tmp_path, monkeypatch
):
    monkeypatch.setattr(running, "thread_count", lambda: 1)
    cells = transformer_cells(SMALL, {"steps": 3}, d_model=[2, 4, 6])

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("xorjax.training.trainer.Trainer._note_code", stop)
        with pytest.raises(KeyboardInterrupt):
            cpu_trainer(store=tmp_path).train(cells, [0, 1], "table")
    assert traced_stages.count("advance") == 2

    trainer = cpu_trainer(store=tmp_path)
    trainer.train(cells, [0, 1], "table")
    assert (trainer.timings["table"].reused_runs, trainer.timings["table"].runs) == (2, 4)


def noisy(learning_rate):
    return optax.noisy_sgd(learning_rate, eta=1e-4, key=0)


@pytest.mark.slow
def test_an_optimiser_may_keep_a_random_key_from_stage_to_stage():
    (cell,) = transformer_cells(SMALL, {"optimiser": noisy})
    assert not cpu_trainer().train([cell], [0, 1, 2], "table")[cell.id].runs["diverged"].any()
