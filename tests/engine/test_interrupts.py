"""Ctrl-C from Python: it is a KeyboardInterrupt, it loses little, and it leaves everything usable."""

import gc
import signal
import threading

import pytest
import z3

from tests.engine.test_waiting import SMALL, noisy
from tests.helpers import block_cell, cpu_trainer, transformer_cells
from xorjax.analyses.proofs.block_prover import RESOURCE_LIMITS, Relaxation, prove, refute
from xorjax.core.interrupts import interruptibly, plain_interrupts
from xorjax.engine import plan, running
from xorjax.models import BlockConfig
from xorjax.tasks.truth_table import named_table

pytestmark = pytest.mark.usefixtures("heeding_ctrl_c")


def test_the_wait_for_native_work_ends_before_the_work_does():
    may_end = threading.Event()

    def work():
        signal.raise_signal(signal.SIGINT)
        may_end.wait()

    with pytest.raises(KeyboardInterrupt):
        interruptibly(work)
    may_end.set()


def test_an_interrupt_that_lands_in_the_garbage_collector_is_not_lost():
    def press_once(*_):
        gc.callbacks.remove(press_once)
        raise KeyboardInterrupt

    def collect_and_go_on():
        gc.callbacks.append(press_once)
        gc.collect()
        for _ in range(600):
            threading.Event().wait(0.1)

    with pytest.raises(KeyboardInterrupt) as raised, plain_interrupts():
        collect_and_go_on()
    assert "collect_and_go_on" not in [entry.name for entry in raised.traceback]


def test_an_interrupted_proof_is_not_remembered_as_no_proof(monkeypatch):
    model = BlockConfig(d_k=1, weights=False, bias=False, positional_encoding=False, softmax=False, layer_norm=False)
    has_raised = threading.Event()

    def interrupted(*_):
        signal.raise_signal(signal.SIGINT)
        has_raised.wait()
        return z3.unknown

    refute.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(z3.Solver, "check", interrupted)
        with pytest.raises(KeyboardInterrupt):
            prove(model, named_table("xor"))
        has_raised.set()
    assert refute.cache_info().currsize == 0
    assert prove(model, named_table("xor"))


def test_z3_leaves_ctrl_c_to_python(monkeypatch):
    def endless(unknowns, row, label):
        """Two numbers whose cubes add up to a cube. z3 can neither find them nor rule them out."""
        x, y, z = z3.Ints("x y z", unknowns.context)
        if not any(row):
            threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        return z3.And(x > 0, y > 0, x * x * x + y * y * y == z * z * z)

    monkeypatch.setitem(RESOURCE_LIMITS, "QF_NIA", 0)
    with pytest.raises(KeyboardInterrupt):
        refute(Relaxation("", endless, logic="QF_NIA"), named_table("xor"))


@pytest.mark.parametrize("family", ["block", pytest.param("with a random key", marks=pytest.mark.slow)])
def test_an_interrupted_call_saves_its_last_step_and_goes_on_to_the_same_bits(family, tmp_path, monkeypatch):
    cell = (
        block_cell(BlockConfig(), steps=20) if family == "block" else transformer_cells(SMALL, {"optimiser": noisy})[0]
    )
    monkeypatch.setattr(plan, "_CALL_SECONDS", 1e-9)
    monkeypatch.setattr(running, "_STRETCH_SECONDS", 0)

    def train(store=None):
        trainer = cpu_trainer(store=store)
        return trainer.train([cell], [0, 1], "table")[cell.id].runs, trainer.timings["table"].resumed_steps

    def until_step_7(self, stage, data, runs, state=None, stretch=(), run=running.CompiledProgram._run):
        if stretch and stretch[0] == 7:
            raise KeyboardInterrupt
        return run(self, stage, data, runs, state, stretch)

    unbroken, _ = train()
    with monkeypatch.context() as patch:
        patch.setattr(running.CompiledProgram, "_run", until_step_7)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path)
    resumed, step = train(tmp_path)
    assert (step, resumed.tobytes()) == (7, unbroken.tobytes())
