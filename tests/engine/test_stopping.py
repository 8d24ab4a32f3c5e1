"""`stop_when_solved`, against runs that do not stop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xorjax
from tests.helpers import cpu_trainer, transformer_cells
from tests.simd.lanes import needs_generated_code
from tests.simd.test_training import put_in_lanes
from tests.tiers import tiered
from xorjax import InputError
from xorjax.core.progress import Progress
from xorjax.core.runs import STEP_LOSS, least_that_meets, make_runs, meets
from xorjax.engine import running
from xorjax.stats.tuning import choose_values
from xorjax.stats.verdicts import TrainedCell
from xorjax.store.files import ArrayFile
from xorjax.study.sequences import solved_steps
from xorjax.study.spec import Variant
from xorjax.training.trainer import Trainer

MODEL = {"positions": "learned", "feed_forward": False}
TASK = {"name": "copy", "min_length": 4, "metric": "accuracy", "test_size": 150}
TRAIN = {"steps": 400, "curve_points": 41, "learning_rate": 0.01, "schedule": "constant", "curve_examples": "all"}


def cell_of(task=(), **train):
    return transformer_cells(MODEL, TRAIN | train, TASK | dict(task))[0]


def trained(cell, seeds=(0, 1, 2), store=None):
    trainer = Trainer(cpu_trainer().hardware, Progress(quiet=True), store, every_step=True, holds_runs=True)
    trainer.train([cell], seeds, "table")
    return np.concatenate([trainer.find_run(cell.id, seed) for seed in seeds]), trainer


@pytest.fixture
def steps_taken(monkeypatch):
    """The last step of each stretch of training."""
    taken, run = [], running.CompiledProgram._run

    def noted(program, stage, *arguments):
        taken.extend([int(arguments[-1][1])] if stage == "advance" else [])
        return run(program, stage, *arguments)

    monkeypatch.setattr(running.CompiledProgram, "_run", noted)
    return taken


@given(st.floats(-100, 100), st.sampled_from([1, -1]))
def test_the_training_and_the_tables_agree_on_what_meets_a_threshold(threshold, sign):
    least = least_that_meets(threshold, sign)
    values = sign * np.array([np.nextafter(least, np.float32(-np.inf)), least])
    assert meets(values, threshold, sign).tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", tiered([{"threshold": 0.9}, {"metric": "perplexity", "threshold": 1.5}], slow=[{"threshold": 0.9}]), ids=str
)
def test_a_run_ends_as_it_was_when_it_first_met_the_threshold_and_the_other_steps_are_saved(task, steps_taken):
    stopping, unbroken = cell_of(task, stop_when_solved=True), cell_of(task)
    stopped, _ = trained(stopping)
    last_step = max(steps_taken)
    whole, _ = trained(unbroken)
    ends = solved_steps(unbroken, whole).astype(int)
    assert len(set(ends)) > 1
    assert last_step == max(ends) < 300
    np.testing.assert_array_equal(solved_steps(stopping, stopped), ends)
    np.testing.assert_array_equal(stopped["metrics"]["final_step"], ends)

    for run, theirs, end in zip(stopped, whole, ends, strict=True):
        held = np.minimum(np.arange(41), end // 10)
        for name in ("loss", "validation_accuracy", "weight_norm"):
            np.testing.assert_allclose(run["curves"][name], theirs["curves"][name][held], rtol=1e-3)
        assert np.isfinite(run["curves"][STEP_LOSS]).tolist() == (np.arange(400) < end).tolist()
        # The final evaluation reads the kept weights, and so shows that those are of that step.
        assert run["metrics"]["validation_nll"] == pytest.approx(run["curves"]["validation_nll"][-1], rel=1e-4)


@pytest.mark.slow
@needs_generated_code
@pytest.mark.parametrize("way", tiered(["runs", "examples"], slow=["runs"]))
def test_in_generated_code_a_resumed_run_in_epochs_stops_at_the_same_bits(way, monkeypatch, tmp_path):
    put_in_lanes(way, monkeypatch)
    cell = cell_of({"threshold": 0.9}, stop_when_solved=True, epochs=16)
    unbroken, trainer = trained(cell)
    assert [description.partition(":")[0] for description in trainer.backends] == ["simd"]
    ends = solved_steps(cell, unbroken)

    def save_then_stop(self, snapshot, save=ArrayFile.save):
        save(self, snapshot)
        if snapshot.get("state 0.0", 0) > min(ends):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(running, "_SAVE_SECONDS", 0)
        patch.setattr(ArrayFile, "save", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            trained(cell, store=tmp_path)
    resumed, trainer = trained(cell, store=tmp_path)
    assert trainer.timings["table"].resumed_steps > min(ends)
    assert resumed.tobytes() == unbroken.tobytes()


@pytest.mark.slow
def test_cells_of_one_group_have_their_own_thresholds_and_one_that_is_never_met_takes_every_step():
    cells = [cell_of({"metric": "nll", "threshold": threshold}, stop_when_solved=True) for threshold in (1.0, 0.0)]
    trainer = cpu_trainer()
    found = trainer.train(cells, [0], "table")
    early, never = (found[cell.id].runs[0] for cell in cells)
    assert trainer.timings["table"].programs == 1
    assert 0.3 < early["metrics"]["validation_nll"] <= 1
    assert never["metrics"]["validation_nll"] == pytest.approx(never["curves"]["validation_nll"][-1], rel=1e-3)
    assert len(set(never["curves"]["weight_norm"])) == 41


@pytest.mark.slow
def test_a_model_that_stopped_says_where_and_can_be_scored_and_trained_further():
    config = {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 1, "train_size": 100, "test_size": 50}
    model = xorjax.minimal.fit("first", seeds=1, steps=400, config=config | {"stop_when_solved": True})
    assert len(model.losses) == len(model.loss_steps) == model.metrics["final_step"] < 400
    assert np.isfinite(model.losses).all()
    assert model.evaluate([[1, 0] * 6], [1])["accuracy"] == 1
    assert len(xorjax.minimal.fit(init=model, steps=40).losses) == 40


def test_tuning_prefers_runs_that_all_stop_to_those_that_overshoot_further():
    fast, slow = transformer_cells(MODEL, TRAIN | {"stop_when_solved": True}, TASK, learning_rate=[0.03, 0.003])

    def planted(cell, final_steps, nll):
        fields = {"seed": np.arange(3), "diverged": np.zeros(3, bool), "score": -np.array(nll)}
        runs = make_runs(fields | {"metrics": {"final_step": np.array(final_steps)}})
        return TrainedCell(cell, runs, runs[:1])

    runs = {fast.id: planted(fast, [50, 50, 400], [0.1, 0.1, 0.3]), slow.id: planted(slow, [120] * 3, [0.2] * 3)}
    variants = [Variant({"learning_rate": cell.train.learning_rate}, cell) for cell in (fast, slow)]
    (choice,) = choose_values(variants, ["learning_rate"], runs, runs)
    assert choice.chosen.variant.cell is slow


@pytest.mark.parametrize(
    ("task", "train", "message"),
    [
        ({"threshold": None}, {}, "needs task.threshold"),
        (
            {"metric": "accuracy_at_6", "test_lengths": [6]},
            {},
            "lack accuracy_at_6. Set task.metric to one of accuracy",
        ),
        ({"metric": "token_f1"}, {}, "lack token_f1"),
        ({}, {"checkpoint": "best"}, "keeps a run's last weights"),
        ({}, {"average_last": 3}, "keeps a run's last weights"),
    ],
)
def test_a_run_that_could_not_tell_when_to_stop_is_refused(task, train, message):
    with pytest.raises(InputError, match=message):
        cell_of(task, stop_when_solved=True, **train)
