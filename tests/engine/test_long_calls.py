import dataclasses

import numpy as np
import pytest

from tests.accelerators import planned
from tests.engine.test_waiting import SMALL
from tests.helpers import block_cell, cpu_trainer, transformer_cells
from tests.tiers import tiered
from xorjax.core.runs import STEP_LOSS
from xorjax.engine import running
from xorjax.engine.cost import generated_seconds
from xorjax.engine.group import with_placement
from xorjax.models import BlockConfig
from xorjax.store.files import ArrayFile


def in_slices(count):
    return lambda plan: dataclasses.replace(plan, group=with_placement(plan.group, slices=count))


def transformer(**train):
    return transformer_cells({"dropout": 0.2}, {"steps": 40, "batch_size": 7, "learning_rate": 0.03} | train)[0]


@pytest.mark.slow
@pytest.mark.parametrize("cell", [block_cell(BlockConfig(), steps=40), transformer(average_last=3)], ids=type)
def test_a_long_call_goes_on_from_its_saved_step_to_the_same_bits(cell, tmp_path, monkeypatch):
    def train(store=None):
        trainer = cpu_trainer(every_step=True, store=store)
        return trainer.train([cell], [0, 1], "table")[cell.id].best, trainer.timings["table"].resumed_steps

    fused, _ = train()
    monkeypatch.setattr("xorjax.engine.plan._CALL_SECONDS", 1e-9)
    monkeypatch.setattr("xorjax.engine.plan._with_slices", lambda plan: plan)
    monkeypatch.setattr(running, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(running, "_STRETCH_SECONDS", 0)
    unbroken, _ = train()
    np.testing.assert_allclose(unbroken["curves"][STEP_LOSS], fused["curves"][STEP_LOSS], rtol=1e-2)
    np.testing.assert_allclose(unbroken["curves"]["loss"], fused["curves"]["loss"], rtol=1e-2)

    def save_then_stop(self, snapshot, save=ArrayFile.save):
        save(self, snapshot)
        if snapshot.get("state 0.0", 0) >= 38:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ArrayFile, "save", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path)
    resumed, step = train(tmp_path)
    assert (step, resumed.tobytes()) == (38, unbroken.tobytes())
    assert not list((tmp_path / "unfinished").iterdir())


class Executions:
    """Notes each execution of a stage, and interrupts the one of a given number."""

    def __init__(self, monkeypatch):
        self.stages, self.last, run = [], None, running.CompiledProgram._run

        def noted(program, stage, *arguments):
            if len(self.stages) == self.last:
                self.last = None
                raise KeyboardInterrupt
            # Drawing a new state is no work worth saving.
            self.stages += [] if stage == "start" else [stage]
            return run(program, stage, *arguments)

        monkeypatch.setattr(running.CompiledProgram, "_run", noted)


@pytest.mark.slow
@pytest.mark.parametrize("stop", tiered(["Ctrl-C", "a kill"], slow=["a kill"]))
def test_wherever_a_call_of_several_chunks_stops_no_execution_is_repeated(stop, tmp_path, monkeypatch):
    (cell,) = transformer_cells(SMALL, {"steps": 3, "warmup": 1})
    monkeypatch.setattr("xorjax.training.cost._CACHED_ACTIVATIONS", 1)
    monkeypatch.setattr("xorjax.engine.plan._with_slices", in_slices(2))
    monkeypatch.setattr(running, "_STRETCH_SECONDS", 0)
    if stop == "a kill":
        monkeypatch.setattr(running, "_SAVE_SECONDS", 0)
        monkeypatch.setattr(running.SavedWork, "__exit__", lambda *_: None)
    executions = Executions(monkeypatch)

    def train(store):
        return cpu_trainer(devices=1, store=store).train([cell], [0, 1], "table")[cell.id].runs.tobytes()

    unbroken, of_a_chunk = train(None), ["advance"] * 3 + ["evaluate_slice"] * 2 + ["finish"]
    assert executions.stages == of_a_chunk * 2
    for last in range(1, 12):
        executions.stages, executions.last = [], last
        (store := tmp_path / str(last)).mkdir()
        with pytest.raises(KeyboardInterrupt):
            train(store)
        assert train(store) == unbroken
        assert executions.stages == of_a_chunk * 2
        assert not list((store / "unfinished").iterdir())


@pytest.mark.parametrize(
    ("model", "train", "task"),
    [
        pytest.param(SMALL | {"kind": "decoder"}, {"beam": 2}, {"test_lengths": [5]}, marks=pytest.mark.slow),
        pytest.param(
            SMALL, {"diagnostics": True}, {"name": "parity", "length": 9, "buckets": 2}, marks=pytest.mark.release
        ),
    ],
)
def test_an_evaluation_in_slices_gives_the_scores_of_a_whole_one(model, train, task, monkeypatch):
    (cell,) = transformer_cells(model, train, task)
    whole = cpu_trainer().train([cell], [0, 1], "table")[cell.id].best
    monkeypatch.setattr("xorjax.engine.plan._with_slices", in_slices(7))
    sliced = cpu_trainer().train([cell], [0, 1], "table")[cell.id].best
    np.testing.assert_allclose(sliced["metrics"].tolist(), whole["metrics"].tolist(), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(sliced["answers"], whole["answers"])


def test_no_execution_that_cannot_be_saved_is_planned_to_take_over_three_seconds():
    hardware = cpu_trainer().hardware
    (cell,) = transformer_cells({"kind": "decoder", "d_model": 256, "layers": 4}, {}, {"length": 64, "test_size": 999})
    (plan,) = planned([cell], hardware, seeds=2)[0].plans
    assert plan.group.cost.evaluation_seconds > 20
    assert plan.group.cost.evaluation_seconds / plan.group.placement.slices <= 3

    (program,) = planned([block_cell(BlockConfig(), steps=100_000)], hardware, seeds=4096)
    (plan,) = program.plans
    assert program.is_whole
    assert plan.chunks * generated_seconds(plan.group.cost, plan.vector) <= 3


@pytest.mark.slow
def test_devices_that_share_a_run_draw_the_same_batches_and_dropout_as_one(monkeypatch):
    monkeypatch.setattr("xorjax.training.cost._SHARED_STEP_SECONDS", 1e-9)
    cell = transformer(checkpoint="best")
    trainers = [cpu_trainer(devices, every_step=True) for devices in (1, 2)]
    assert [t.plan([cell], [0]).programs[0][0].plans[0].group.placement.data_parallel_size for t in trainers] == [1, 2]
    alone, shared = (trainer.train([cell], [0], "table")[cell.id].best[0] for trainer in trainers)
    np.testing.assert_allclose(shared["curves"][STEP_LOSS], alone["curves"][STEP_LOSS], rtol=1e-3)
    np.testing.assert_allclose(shared["metrics"].tolist(), alone["metrics"].tolist(), rtol=1e-2)


def test_the_best_checkpoint_is_the_one_that_is_tested():
    # With a truth table the test data are the validation data, and at this rate the last step is not the best.
    train = {"steps": 40, "checkpoint": "best", "learning_rate": 1.0, "schedule": "constant", "optimiser": "lion"}
    (cell,) = transformer_cells({}, train, {"name": "and", "length": None, "min_length": None, "train_size": None})
    for run in cpu_trainer().train([cell], [0, 1], "table")[cell.id].runs:
        curve = run["curves"]["validation_nll"]
        assert run["metrics"]["nll"] == pytest.approx(curve.min(), rel=1e-4, abs=1e-6)
        assert run["metrics"]["best_step"] == 2 * curve.argmin() < 40
