import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import cpu_trainer, loss_and_gradient, one_run, token_f1, token_losses, transformer_cells
from xorjax.core.runs import STEP_LOSS
from xorjax.core.tensors import unflatten
from xorjax.engine.compiler import compiler_options, jitted
from xorjax.models.transformer.context import Masks
from xorjax.parts.optimisers import OPTIMISERS, Trained, make_optimiser, make_schedule
from xorjax.plugins.binding import with_options
from xorjax.training.planning import make_group

SEEDS = np.arange(2, dtype=np.uint32)
# Between them, these turn every traced switch both ways.
SWITCHED = [
    {"norm": "pre", "positions": "learned", "tie_embeddings": False, "dropout": 0.2, "feed_forward": False},
    {"norm": "none", "positions": "rope", "bias": False, "softmax": False, "score_scale": "none", "frozen": ["v"]},
    {"norm_type": "rms", "positions": "alibi", "residual": False, "score_scale": "log_n", "attention_dropout": 0.1},
    {"positions": "start", "sink": True, "window": 2},
    {"positions": "rope", "rope_base": 3.0, "qk_norm": True, "output_gate": True},
    {},
]


@pytest.mark.slow
def test_a_masked_cell_computes_what_the_model_built_without_its_parts_computes():
    cells = [transformer_cells({"kind": "encoder_decoder"} | settings)[0] for settings in SWITCHED]
    shared = make_group(cells)
    assert {name for name, values in shared.variation.values if len(values) > 1} == set(Masks._fields)
    for cell in cells:
        masked, alone = loss_and_gradient(shared, cell), loss_and_gradient(make_group([cell]), cell)
        assert masked[2] == alone[2] == cell.num_params
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), masked[:2], alone[:2])


@pytest.fixture(scope="module")
def cells():
    train = {"steps": 100, "weight_decay": 0.3, "clip_norm": 1.0, "average_last": 3}
    frozen = [[], ["q", "k", "embedding"]]
    return transformer_cells({"dropout": 0.1}, train, frozen=frozen, learning_rate=[0.01, 1e30])


@pytest.fixture(scope="module")
def results(cells):
    with jax.debug_key_reuse(True):
        return cpu_trainer(every_step=True).train(cells, range(4), "table")


def test_frozen_tensors_keep_their_bits_under_weight_decay_and_averaging(cells, results):
    cell, group = cells[2], make_group(cells)
    initial, trained = one_run(group, cell, 1).initial, unflatten(cell.tensors, results[cell.id].runs["params"][1])
    for name, tensor in cell.tensors.items():
        if tensor.spread:
            assert np.array_equal(trained[name].ravel(), initial[group.layout.spans[name]]) != tensor.trains, name
    assert cells[0].num_params - cell.num_params == 2 * (8 * 8 + 8) + 14 * 8


def test_a_nan_stays_in_its_run_and_order_changes_nothing(cells, results):
    assert [results[cell.id].runs["diverged"].tolist() for cell in cells] == [[False] * 4, [True] * 4] * 2
    calm = [
        dataclasses.replace(cell, train=cell.train.model_copy(update={"learning_rate": 0.02})) for cell in cells[1::2]
    ]
    again = cpu_trainer(every_step=True).train([*calm, *cells[2::-2]], [3, 10, 11, 12], "table")
    for cell in cells[::2]:
        assert again[cell.id].runs[0].tobytes() == results[cell.id].runs[3].tobytes()


@pytest.mark.slow
def test_a_run_alone_on_one_device_has_the_same_early_losses(cells, results):
    best = results[cells[0].id].best[0]
    alone = cpu_trainer(devices=1, every_step=True).train(cells[:1], [best["seed"]], "table")[cells[0].id].best[0]
    np.testing.assert_allclose(alone["curves"][STEP_LOSS][:10], best["curves"][STEP_LOSS][:10], rtol=1e-3)
    assert best["curves"]["loss"][-1] < best["curves"]["loss"][0] - 0.3


def test_the_dropout_of_embeddings_is_the_usual_one_unless_it_is_set():
    cells = transformer_cells(dropout=[0.0, 0.3], embedding_dropout=[None, 0.0, 0.3])
    group = make_group(cells)
    loss = {(c.model.dropout, c.model.embedding_dropout): float(loss_and_gradient(group, c)[0]) for c in cells}
    assert (loss[0.0, None], loss[0.3, None]) == (loss[0.0, 0.0], loss[0.3, 0.3])
    assert len(set(loss.values())) == 4


def test_batches_and_dropout_change_by_step_and_seed_but_not_by_cell(cells):
    group = make_group(cells)

    def batch(cell, seed, step):
        run = jax.tree.map(jnp.asarray, one_run(group, cell, seed))
        drawn = group.learner(run, group.data()).batch(jnp.int32(step))
        return str(drawn.examples.tokens), str(drawn.stream)

    assert batch(cells[0], 0, 0) == batch(cells[3], 0, 0)
    for variants in zip(*(batch(cells[0], seed, step) for seed in (0, 1) for step in (0, 1)), strict=True):
        assert len(set(variants)) == 4


def test_a_presets_schedule_is_the_papers():
    (cell,) = transformer_cells({"preset": "base", "d_model": 512}, {"warmup": 4000})
    rate = make_schedule({cell.train.schedule: True}, cell.train.learning_rate, 4000.0, 100_000)
    for step in (1, 2000, 4000, 100_000):
        expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert rate(jnp.int32(step - 1)) == pytest.approx(expected, rel=1e-5)
    assert (cell.train.label_smoothing, cell.train.beam, cell.model.dropout) == (0.1, 4, 0.1)


@pytest.mark.parametrize(
    ("name", "schedule", "peer"),
    [
        (
            "adam",
            "cosine",
            optax.adamw(lambda t: optax.cosine_decay_schedule(0.1, 6)(t), 0.8, 0.9, 1e-6, weight_decay=0.2),
        ),
        ("lion", "linear", optax.lion(optax.linear_schedule(0.1, 0, 6), 0.8, 0.9, weight_decay=0.2)),
        ("sgd", "constant", optax.chain(optax.trace(0.8), optax.add_decayed_weights(0.2), optax.scale(-0.1))),
    ],
)
def test_optimisers_and_schedules_match_optaxs_own(name, schedule, peer):
    numbers = {"learning_rate": 0.1, "warmup": 0.0, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-6, "weight_decay": 0.2}
    ours = make_optimiser(
        with_options(OPTIMISERS.find(name), {}),
        numbers | {"clip_norm": 2.0, "schedule": {schedule: True}},
        {},
        Trained(6, ()),
    )
    ends = []
    for optimiser in (ours, optax.chain(optax.clip_by_global_norm(2.0), peer)):
        params = jnp.ones(4)
        state = optimiser.init(params)
        for grads in np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32):
            updates, state = optimiser.update(jnp.asarray(grads), state, params)
            params += updates
        ends.append(params)
    np.testing.assert_allclose(*ends, rtol=1e-4)


def test_smoothing_and_f1():
    logits, targets = jnp.array([[0.0, 1, 3], [2, 0, 0]]), jnp.array([6, 0])
    expected = optax.softmax_cross_entropy(logits[0], optax.smooth_labels(jnp.array([0.0, 0, 1]), 0.1))
    np.testing.assert_allclose(token_losses(logits, targets, range(4, 7), 0.1), [expected, 0], rtol=1e-5)
    assert token_f1(jnp.array([4, 4, 5, 3, 0]), jnp.array([5, 4, 6, 6, 3]), range(3, 7)) == pytest.approx(4 / 7)


@pytest.mark.usefixtures("optimised")
def test_runs_that_share_a_large_batch_each_get_their_own_losses():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(8, 1000, 11, 10)).astype(np.float32), rng.integers(10, size=(1000, 11))
    losses = jax.vmap(lambda logits, targets: token_losses(logits, targets, range(4, 14)), (0, None))
    expected = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, labels[None, ..., None], -1)[..., 0]
    for compiled in (jax.jit(losses, compiler_options=compiler_options("cpu", jax.devices()[0])), jitted(losses, 0)):
        np.testing.assert_allclose(compiled(logits, labels + 4), expected, atol=1e-5)


def test_a_batch_in_microbatches_has_the_loss_of_the_whole_dropout_included():
    (cell,) = transformer_cells({"dropout": 0.3}, task={"min_length": 60, "length": 80})
    group = make_group([cell])
    run = one_run(group, cell)

    @jax.jit
    def losses(run):
        learner, params = group.learner(run, group.data()), group.layout.split(run.initial)
        batch = learner.batch(jnp.int32(3))
        each = jax.lax.map(lambda microbatch: learner.loss(params, microbatch), learner.microbatches(batch))
        return each, learner.loss(params, batch)

    each, whole = losses(run)
    assert len(each) == 4
    assert each.sum() == pytest.approx(float(whole), rel=1e-5)
