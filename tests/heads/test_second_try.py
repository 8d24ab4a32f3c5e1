import dataclasses

import numpy as np
import pandas as pd
import pytest

import xorjax
from benchmarks.heads import SIX_BITS, bound, least_lead
from tests.families.own_modules import Attending
from tests.heads.cells import COVERED, PLAIN, flax_leads, random_weights, study, table_cell
from tests.helpers import cpu_trainer
from tests.tiers import tiered
from xorjax.analyses.proofs import heads_prover, heads_solver, judge
from xorjax.analyses.proofs.heads_float64 import Float64Model
from xorjax.analyses.proofs.heads_solver import find_witness
from xorjax.core.errors import SoundnessError
from xorjax.core.runs import make_runs
from xorjax.core.tensors import Start, unflatten
from xorjax.minimal import fit, load
from xorjax.runner.options import load_study
from xorjax.stats.verdicts import Proof, TrainedCell
from xorjax.study import describing
from xorjax.study.document import read_document
from xorjax.tasks.truth_table import named_table


def untrained(cell, seeds=1):
    """Runs with random weights, which spares a test the training."""
    weights = random_weights(cell, seeds, 0.5)
    outcome = {"seed": np.arange(seeds, dtype=np.uint32), "diverged": np.zeros(seeds, bool), "score": np.zeros(seeds)}
    figures = {"solved": np.zeros(seeds, bool), "metrics": {"nll": np.ones(seeds)}, "curves": {"loss": np.ones(seeds)}}
    return make_runs(outcome | figures | {"params": np.hstack([own.reshape(seeds, -1) for own in weights.values()])})


def margins(cell, run):
    return named_table(describing.task_name(cell)).signs * flax_leads(cell, unflatten(cell.tensors, run["params"]))[0]


def judged(cell, runs):
    trained = TrainedCell(cell, runs, runs)
    return judge({"": trained}, load_study(study("xor"), None), cpu_trainer())[""]


@pytest.mark.parametrize("model", COVERED, ids=str)
def test_float64_agrees_with_the_flax_module(model):
    cell = table_cell("parity:3", **model)
    weights = random_weights(cell, 3, 0.5)
    ours = [Float64Model(cell, {name: own[i] for name, own in weights.items()}).leads() for i in range(3)]
    np.testing.assert_allclose(ours, flax_leads(cell, weights), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", tiered(COVERED[:-1], quick=COVERED[4:5]), ids=str)
def test_it_finds_weights_under_every_covered_setting(model):
    cell = table_cell("and" if "softmax" in model or "heads" in model else "xor", **model)
    assert margins(cell, find_witness(cell, untrained(cell))).min() > 2


@pytest.mark.parametrize("bits", tiered(range(1, 6), quick=[3]))
def test_parity_takes_as_many_heads_as_bits(bits):
    cell = table_cell(f"parity:{bits}", heads=bits, d_model=8, d_k=1)
    assert margins(cell, find_witness(cell, untrained(cell))).min() > 2


@pytest.mark.parametrize("frozen", [["q", "o", "embedding"], ["k"]], ids=str)
def test_frozen_tensors_keep_their_bits(frozen):
    cell = table_cell("xor", frozen=frozen)
    run = untrained(cell)
    before, after = (unflatten(cell.tensors, own["params"]) for own in (run, find_witness(cell, run)))
    assert all(np.array_equal(before[name], after[name]) for name, own in cell.tensors.items() if not own.trains)


def test_frozen_values_get_no_second_try():
    cell = table_cell("xor", frozen=["v"])
    assert judged(cell, untrained(cell)).reason == "0 of 1 seeds solved it"


def test_a_run_that_diverged_is_no_obstacle():
    cell = table_cell("xor")
    run = untrained(cell)
    run["params"], run["diverged"] = np.nan, True
    assert margins(cell, find_witness(cell, run)).min() > 2


def test_weights_that_do_not_pass_the_recheck_are_no_witness(monkeypatch):
    cell = table_cell("xor")
    with monkeypatch.context() as patch:
        patch.setattr(heads_solver, "solve_values", lambda model, signs: model.params)
        assert find_witness(cell, untrained(cell), rounds=1) is None
    monkeypatch.setattr(heads_solver, "_logits", lambda module, weights, tokens: np.zeros((*tokens.shape, 2)))
    assert find_witness(cell, untrained(cell), rounds=1) is None


def test_a_real_solution_of_an_impossible_cell_stops_the_sweep(monkeypatch):
    cell = table_cell("xor")
    run = find_witness(cell, untrained(cell))
    monkeypatch.setattr(heads_prover, "prove", lambda cell: Proof("false", "claim"))
    with pytest.raises(SoundnessError):
        judged(cell, run)


@pytest.mark.slow
def test_tables_of_one_size_share_a_program_and_train_as_they_do_alone():
    tasks = ["parity:3", "majority:3", "table:01000111", "table:0100011-"]
    train = {"steps": 30, "warmup": 0, "batch_size": 7, "learning_rate": 0.01}
    cells = load_study(study({}, {"heads": 1, "bias": False}, train=train, grid={"task": tasks}), None).cells
    assert [cell.static_key == cells[0].static_key for cell in cells] == [True, True, True, False]
    trainer = cpu_trainer()
    together = trainer.train(cells[:3], [0, 1], "together")[cells[2].id].runs
    alone = trainer.train(cells[2:3], [0, 1], "alone")[cells[2].id].runs
    assert trainer.timings["together"].programs == 1
    np.testing.assert_allclose(together["params"], alone["params"], atol=1e-4)
    for field in ("metrics", "curves"):
        for name in alone[field].dtype.names:
            np.testing.assert_allclose(together[field][name], alone[field][name], rtol=1e-3, err_msg=name)


@pytest.mark.slow
def test_a_sweep_shows_all_three_verdicts_and_saves_the_witness(tmp_path, plain_figures):
    cases = [{"name": "one", "heads": 1}, {"name": "two"}, {"name": "stuck", "frozen": ["v"]}]
    document = study("table:01101000", case=cases, train={"steps": 2, "warmup": 0, "diagnostics": True})
    results = xorjax.sweep.run(document, out=tmp_path, quiet=True)
    cells = pd.read_csv(tmp_path / "cells.csv")
    assert cells.verdict.tolist() == ["impossible", "solved", "not_found"]
    assert (cells.witness[1], cells.solved_seeds.sum(), results.runs.solved.any()) == ("search", 0, False)
    rows = [line for line in str(results).splitlines() if line.startswith(("one ", "two ", "stuck "))]
    assert [row.rsplit(")")[-1].strip() for row in rows] == ["impossible", "solved*", "not found"]
    assert cells.reason[0] in " ".join(str(results).split())
    assert all(reason in (tmp_path / "report.html").read_text() for reason in cells.reason)

    model, table = load(tmp_path / "models" / cells.saved_as[1]), named_table("table:01101000")
    assert model.solved
    assert tuple(model.predict(table.rows)) == table.labels
    assert {own.dtype for own in model.params.values()} == {np.dtype("float32")}
    measured = model.evaluate()
    assert model.metrics == pytest.approx({name: measured[name] for name in model.metrics}, rel=0.01)

    again = xorjax.sweep.run(document | {"second_try": False}, out=tmp_path, quiet=True)
    assert again.cells.verdict.tolist() == ["impossible", "not_found", "not_found"]

    hopeless = xorjax.sweep.run(document | {"case": cases[:1]}, out=tmp_path, quiet=True)
    assert "by training alone, and the cell is proved impossible" in " ".join(str(hopeless).split())


@pytest.mark.slow
def test_transformers_are_judged_beside_a_module_of_ones_own():
    cases = [{"name": "own", "kind": Attending}, {"name": "one", **PLAIN, "heads": 1}, {"name": "two", **PLAIN}]
    results = xorjax.sweep.run(study("xor", case=cases) | {"model": {}}, quiet=True)
    assert results.cells.verdict.tolist() == ["not_found", "impossible", "solved"]


@pytest.mark.slow
def test_fit_proves_and_tries_again():
    model = fit(study("xor", grid={"heads": [1, 2]}))
    assert (model.config["heads"], model.solved, model.proved_minimal) == (2, True, True)
    assert "Proved impossible" in fit("xor", config=PLAIN | {"heads": 1}, steps=2, seeds=2).note
    cell = table_cell("xor")
    going_on = dataclasses.replace(cell, start=Start(model.params, frozenset()))
    assert judged(going_on, untrained(cell)).verdict == "not_found"


@pytest.mark.release
def test_head_count_meets_the_bound_and_lists_what_is_left(tmp_path, plain_figures, monkeypatch):
    tasks = read_document("head-count").content["grid"]["task"][1::60]
    settings = {"task": tasks, "steps": 2, "warmup": 0, "seeds": 1}
    results = xorjax.sweep.run("head-count", settings=settings, out=tmp_path, quiet=True)
    for task, name in results.cells.query("smallest")[["task.name", "saved_as"]].to_numpy():
        model = load(tmp_path / "models" / name)
        assert (model.config["heads"], model.proved_minimal) == (bound(task), True)
        assert least_lead(model, task) > 0
    for text in (str(results), (tmp_path / "report.html").read_text()):
        assert "For 18 of 18 tasks" in text
        assert "No task is left open" in text

    monkeypatch.setattr(heads_solver, "can_be_solved", lambda cell: describing.task_name(cell) != tasks[5])
    screen = " ".join(str(xorjax.sweep.run("head-count", settings=settings, quiet=True)).split())
    assert "For 17 of 18 tasks" in screen
    assert f"only not found: {tasks[5]}." in screen


@pytest.mark.release
def test_five_heads_fit_six_bit_parity_with_three_rows_flipped():
    model = fit(study(SIX_BITS, {"heads": 5, "d_model": 12, "d_k": 1}))
    assert least_lead(model, SIX_BITS) > 2
