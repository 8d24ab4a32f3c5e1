import jax
import numpy as np
import optax
import pytest

from examples.my_optimiser import cautious
from tests.helpers import cpu_trainer, one_run, transformer_cells
from tests.tiers import tiered
from xorjax import InputError
from xorjax.parts.optimisers import make_schedule
from xorjax.study import describing
from xorjax.training.planning import make_group

RATE = 0.02


def updates(optimiser, params, scale=1.0):
    """The third update, on random gradients."""
    rng, state, update = np.random.default_rng(1), optimiser.init(params), jax.jit(optimiser.update)
    for _ in range(3):
        grads = {name: np.float32(scale * rng.normal(size=tensor.shape)) for name, tensor in params.items()}
        steps, state = update(grads, state, params)
    return steps


def optimiser_and_params(model=(), **train):
    (cell,) = transformer_cells(model, {"learning_rate": RATE, "schedule": "constant", "warmup": 0} | train)
    group, rng = make_group([cell]), np.random.default_rng(0)
    params = {name: np.float32(rng.normal(size=shape)) for name, shape in group.layout.shapes}
    return group.learner(one_run(group, cell), group.data()).optimiser(), params


def test_muon_is_that_of_optax_on_the_hidden_matrices_and_adam_on_the_rest():
    muon, params = optimiser_and_params({"positions": "learned", "tie_embeddings": False}, optimiser="muon")
    hidden = [name for name in params if name.endswith(".w")]
    ours = updates(muon, params)
    of_muon = updates(optax.contrib.muon(RATE, eps=1e-9), params)
    of_adam = updates(optax.adam(RATE, b2=0.98, eps=1e-9), params)
    assert len(hidden) == 6
    for name in params:
        np.testing.assert_allclose(ours[name], (of_muon if name in hidden else of_adam)[name], atol=2e-6)


@pytest.mark.parametrize("optimiser", tiered(["adam", "muon", cautious], quick=["adam"]))
def test_no_decay_spares_those_kinds_alone(optimiser):
    spared = {"weight_decay": 0.5, "no_decay": ["norm", "bias", "embedding"]}
    chain, params = optimiser_and_params({"qk_norm": True, "sink": True}, optimiser=optimiser, **spared)
    for name, step in updates(chain, params, scale=0).items():
        np.testing.assert_allclose(step, -RATE * 0.5 * params[name] * name.endswith((".w", ".sink")), atol=1e-7)


def test_no_decay_takes_names_beside_kinds():
    chain, params = optimiser_and_params(weight_decay=0.5, no_decay=["q", "ff.*.w", "embedding"])
    spared = {name for name, step in updates(chain, params, scale=0).items() if not step.any()}
    feed_forward = {name for name in params if ".ff." in name and name.endswith(".w")}
    assert len(feed_forward) == 2
    assert spared == {"embedding", "encoder.0.self.q.w", "encoder.0.self.q.b", *feed_forward}


@pytest.mark.slow
def test_muon_takes_and_leaves_tensors_by_name():
    chain, params = optimiser_and_params(optimiser="muon", muon_tensors=["self", "embedding"], no_muon=["k", "v"])
    ours, of_adam = updates(chain, params), updates(optax.adam(RATE, b2=0.98, eps=1e-9), params)
    with_muon = {name for name in params if not np.allclose(ours[name], of_adam[name], atol=2e-6)}
    assert with_muon == {"embedding", "encoder.0.self.q.w", "encoder.0.self.o.w"}


@pytest.mark.slow
def test_an_optimiser_of_optax_works_as_it_is():
    chain, params = optimiser_and_params(optimiser=optax.lamb, b2=0.9, weight_decay=0.1)
    expected = updates(optax.lamb(RATE, b2=0.9, weight_decay=0.1), params)
    for name, step in updates(chain, params).items():
        np.testing.assert_allclose(step, expected[name], atol=1e-6)


@pytest.mark.slow
def test_a_table_of_a_plug_in_is_no_matrix():
    def by_distance(x, q, param):
        at, projected = np.arange(len(x)), x @ param("projection", (x.shape[1], 2), spread=1)
        return param("table", (len(q), 3))[:, np.abs(at[:, None] - at).clip(max=2)] + (projected @ projected.T)[None]

    def with_rates(scores, v, visible, param):
        rates = jax.nn.sigmoid(param("rates", (len(v), v.shape[2])))
        return jax.nn.softmax(jax.numpy.where(visible[None], scores, -1e30)) @ v * rates[:, None]

    (cell,) = transformer_cells({"logit_bias": by_distance, "attention": with_rates})
    kinds = {
        name.rpartition(".")[2]: cell.architecture._kind_of(name, tensor.shape) for name, tensor in cell.tensors.items()
    }
    assert [kinds[name] for name in ("projection", "table", "rates", "w")] == ["matrix", "other", "other", "matrix"]


def test_wsd_rises_stays_and_falls():
    rates = make_schedule({"wsd": True}, 1.0, 10.0, 109)(np.arange(109))
    np.testing.assert_allclose(rates, [*np.arange(1, 11) / 10, *np.ones(80), *np.arange(19, 0, -1) / 20], atol=1e-5)


@pytest.mark.slow
def test_a_plug_in_that_restates_adam_trains_as_adam_does():
    def restated(learning_rate, second=0.5):
        return optax.adam(learning_rate, 0.9, second, 1e-9)

    cells = transformer_cells(train={"weight_decay": 0.1}, optimiser=["adam", restated], second=[0.98, 0.6])
    assert cells[1].static_key == cells[2].static_key
    built_in, same, other = (t.runs["metrics"]["loss"] for t in cpu_trainer().train(cells, [0], "table").values())
    assert same == pytest.approx(built_in, rel=1e-4)
    assert other != pytest.approx(built_in, rel=1e-4)


@pytest.mark.parametrize(
    ("optimiser", "message"),
    [
        (lambda beta1: optax.adam(0.1), "must take `learning_rate`"),
        (lambda learning_rate: optax.adam, "should return an optax.GradientTransformation"),
        (lambda learning_rate: optax.scale_by_adam(), r"goes uphill.*test_optimisers.py, line"),
        (lambda learning_rate: optax.adam(learning_rate, eps=0), "not finite for zero gradients"),
        (lambda learning_rate: optax.stateless(lambda grads, _: dict.fromkeys(grads, 0.0)), "names and shapes"),
        (lambda learning_rate, weight_decay: optax.sgd(learning_rate), "must also take `mask`"),
    ],
)
def test_a_faulty_optimiser_is_caught_before_training(optimiser, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(train={"optimiser": optimiser, "no_decay": ["bias"]})


@pytest.mark.slow
def test_stated_betas_and_epsilon_reach_an_optimiser_of_optax():
    chain, params = optimiser_and_params(optimiser=optax.adamw, beta1=0.5, beta2=0.6, epsilon=0.1)
    expected = updates(optax.adam(RATE, 0.5, 0.6, 0.1), params)
    for name, step in updates(chain, params).items():
        np.testing.assert_allclose(step, expected[name], atol=1e-6)


@pytest.mark.slow
def test_defaults_of_optax_that_differ_from_the_study_get_a_warning():
    (own,), (matched,) = (
        transformer_cells(train={"optimiser": optax.adamw} | options) for options in ({}, {"b2": 0.98, "eps": 1e-9})
    )
    assert [note.partition("keeps its own ")[2][:10] for note in list(describing.warnings_of(own))] == [
        "b2 = 0.999",
        "eps = 1e-0",
    ]
    assert list(describing.warnings_of(matched)) == []
