import dataclasses

import jax
import numpy as np
import pytest

from tests import block_reference
from tests.helpers import XOR_LABELS, XOR_TOKENS, all_configs, block_cell, cpu_trainer
from xorjax.core.tensors import unflatten
from xorjax.engine import compiler, mapping, running
from xorjax.models import BlockConfig
from xorjax.models.block.config import NEUTRAL
from xorjax.training.planning import make_group

SEEDS = list(range(16))
CELLS = [block_cell(config) for config in all_configs()]


@pytest.fixture(scope="module")
def table():
    return cpu_trainer().train(CELLS, SEEDS, "table")


def initial_weights(cell, cells, seeds):
    group = make_group(cells)
    flat = group.runs(cell, np.array(seeds, np.uint32)).initial
    return {name: flat[:, group.layout.place(name, cell.tensors[name])] for name in cell.model.trained}


def test_the_padded_masked_program_has_the_reference_loss_and_gradient_in_every_cell():
    for scoring in ("dot", "featurewise"):
        cells = [block_cell(config, init_noise=1.0) for config in all_configs() if config.scoring == scoring]
        group = make_group(cells)
        each = [group.runs(cell, np.array([seed], np.uint32)) for seed, cell in enumerate(cells)]
        runs = jax.tree.map(lambda *parts: np.concatenate(parts), *each)

        def loss(flat, run, group=group):
            return group.learner(run, ()).loss(group.layout.split(flat), ())

        losses, grads = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(loss)))(runs.initial, runs))
        for seed, cell in enumerate(cells):
            params = {name: value[0] for name, value in initial_weights(cell, cells, [seed]).items()}
            margins = block_reference.logits(cell.model, params, XOR_TOKENS) * (2 * XOR_LABELS - 1)
            assert losses[seed] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-4)
            expected = block_reference.loss_gradient(cell.model, params, XOR_TOKENS, XOR_LABELS)
            found = grads[seed, each[seed].trains[0]]
            assert len(found) == cell.model.num_params
            np.testing.assert_allclose(found, np.concatenate(list(expected.values())), rtol=2e-3, atol=2e-4)


def test_frozen_tensors_keep_their_bits_under_weight_decay():
    configs = [
        BlockConfig(weights=False),
        BlockConfig(d_k=2, bias=False),
        BlockConfig(frozen=("head_w", "gain", "b_v")),
    ]
    cells = [block_cell(config, steps=100, weight_decay=decay) for config in configs for decay in (0.0, 0.5)]
    results = cpu_trainer().train(cells, [0, 1], "table")
    for plain, decayed in zip(cells[::2], cells[1::2], strict=True):
        model = plain.model
        with_decay, without = (unflatten(cell.tensors, results[cell.id].runs["params"]) for cell in (decayed, plain))
        for name in set(model.tensors) - set(model.trained):
            assert (with_decay[name] == NEUTRAL[name]).all()
        moved = "w_v" if model.weights else "gain"
        assert np.abs(with_decay[moved]).sum() < np.abs(without[moved]).sum()


def test_under_one_plan_a_run_is_identical_whatever_its_neighbours(table):
    reordered = cpu_trainer().train(CELLS[::-1], [7, *range(100, 115)], "table")
    for cell in CELLS:
        assert reordered[cell.id].runs[0].tobytes() == table[cell.id].runs[7].tobytes()


@pytest.mark.slow
def test_across_plans_early_losses_are_close_and_outcomes_agree(table):
    cells = [cell for cell in CELLS if cell.model.d_k == 2]
    trainer = cpu_trainer(devices=1, memory=300_000)
    other = trainer.train(cells, SEEDS[:-1], "table")
    assert trainer.timings["table"].calls > trainer.timings["table"].programs > 1

    def column(read):
        return [np.concatenate([read(result[cell.id].runs[:15]) for cell in cells]) for result in (table, other)]

    np.testing.assert_array_equal(*column(lambda runs: runs["seed"]))
    ours, theirs = column(lambda runs: runs["curves"]["loss"])
    np.testing.assert_allclose(ours[:, 0], theirs[:, 0], rtol=1e-4)
    assert np.mean(np.abs(ours[:, 1] - theirs[:, 1]) < 1e-3) > 0.95
    # About 10 of these 960 runs end differently, and which ones depends on the CPU. 20 is three deviations more.
    assert np.mean(np.equal(*column(lambda runs: runs["solved"]))) >= 0.98


def test_a_seed_gives_the_same_start_alone_padded_and_in_other_cells():
    cell, other = block_cell(BlockConfig(d_k=2, layer_norm=False)), block_cell(BlockConfig(d_k=2, softmax=False))
    alone = initial_weights(cell, [cell], [7])
    for start in (initial_weights(cell, CELLS, range(64)), initial_weights(other, [other], range(64))):
        for name, tensor in alone.items():
            np.testing.assert_array_equal(tensor[0], start[name][7])


def test_initial_weights_fill_their_ranges_independently():
    cell = block_cell(BlockConfig(d_k=3))
    start = initial_weights(cell, [cell], range(2000))
    for name, limit in {"w_q": 1.5**0.5, "w_v": 1.5**0.5, "head_w": 3**-0.5, "head_b": 3**-0.5}.items():
        np.testing.assert_allclose([start[name].min(), start[name].max()], [-limit, limit], rtol=0.01)
    assert not start["b_k"].any()
    assert (start["gain"] == 1).all()
    draws = np.concatenate([start[name] for name in ("w_q", "w_k", "w_v", "head_w", "head_b")], axis=1)
    assert np.abs(np.corrcoef(draws.T) - np.eye(13)).max() < 0.1


def test_a_nan_stays_in_its_run(table):
    wild = block_cell(BlockConfig(softmax=False, layer_norm=False), learning_rate=1e30)
    cells = [wild, *CELLS[1:]]
    results = cpu_trainer().train(cells, SEEDS, "table")
    assert results[wild.id].runs["diverged"].all()
    assert not results[wild.id].runs["solved"].any()
    for cell in cells[1:]:
        assert results[cell.id].runs.tobytes() == table[cell.id].runs.tobytes()
        assert not table[cell.id].runs["diverged"].any()


@pytest.mark.slow
def test_the_whole_table_is_one_compile_and_one_call(monkeypatch):
    # Generated code is checked by small programs of its own, which are compiled once.
    cpu_trainer().train(CELLS, [0], "table")
    mapping.compile_stage.cache_clear()
    compiles, calls, call = [], [], running.CompiledProgram._run

    def listen(event, seconds, **details):
        compiles.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    monkeypatch.setattr(running.CompiledProgram, "_run", lambda *args: calls.append(1) or call(*args))
    results = cpu_trainer().train(CELLS, range(64), "table")
    assert (len(compiles), len(calls)) == (1, 1)
    assert all(trained.runs["seed"].tolist() == list(range(64)) for trained in results.values())


@pytest.mark.slow
def test_options_that_xla_does_not_know_are_left_out(monkeypatch):
    cell = dataclasses.replace(CELLS[-1], train=CELLS[-1].train.model_copy(update={"steps": 7}))
    fast = cpu_trainer().train([cell], [0], "table")[cell.id].runs
    mapping.compile_stage.cache_clear()
    monkeypatch.setitem(compiler.OPTIONS, "cpu", {"xla_no_such_option": 1})
    plain = cpu_trainer().train([cell], [0], "table")[cell.id].runs
    np.testing.assert_allclose(plain["curves"]["loss"], fast["curves"]["loss"], rtol=1e-4)
