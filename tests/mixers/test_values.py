"""What the built-in mixers compute, against loops written from their papers, and how their weights start."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests.helpers import one_run, transformer_cells
from tests.mixers import reference
from tests.tiers import tiered
from xorjax.parts.mixers import MIXERS
from xorjax.plugins.binding import with_options
from xorjax.plugins.probing import trace_params
from xorjax.plugins.scanning import Scanner, Scanning
from xorjax.recurrence import linear_recurrence
from xorjax.training.planning import make_group

FORMS = ("parallel", "steps_only")
SIZES = {"heads": 2, "d_k": 4, "d_v": 3, "layers": 1}
SWITCHES = {
    "decay": ["none", "fixed", "scalar", "vector", "sigmoid"],
    **dict.fromkeys(("erase", "write_gate", "negative_eigenvalues", "unit_keys"), (False, True)),
    "read_gate": ["none", "silu", "sigmoid"],
    "qkv_conv": [0, 2, 4],
}
SETTINGS = [dict(zip(SWITCHES, values, strict=True)) for values in itertools.product(*SWITCHES.values())]


def mix(bound, form, get_param, x, numbers=None, maps=None):
    arguments = {"x": x, "real": jnp.ones(len(x), bool), "causal": True, "scanning": Scanning(form)} | SIZES
    return MIXERS.call(bound, arguments, numbers or {}, get_param, maps)


def random_layer(bound, tokens, numbers=None):
    """Every tensor is random, so that a misplaced bias or gain shows."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(tokens, 6)))
    tensors, _ = trace_params(lambda get_param, x: mix(bound, "forward_only", get_param, x, numbers), x)
    return x, {name: np.float32(rng.normal(0, 0.4, tensor.shape)) for name, tensor in tensors.items()}


def assert_close(ours, theirs, tolerance=2e-4):
    for our, their in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.isfinite(our).all()
        np.testing.assert_allclose(our, their, rtol=0, atol=tolerance * max(1, np.abs(their).max()))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", tiered(MIXERS.built_in, quick=["lstm", "gated_conv"]))
def test_a_mixer_and_its_gradient_equal_those_of_its_loop(name, form):
    bound = with_options(MIXERS.find(name), {"d_state": 5, "head_size": 4} if name == "mamba2" else {})
    x, params = random_layer(bound, 71)
    rng = np.random.default_rng(1)
    direction, weights = jax.tree.map(lambda a: rng.normal(size=a.shape), (x, params)), rng.normal(size=x.shape)

    def ours(x, params):
        y, pull_back = jax.vjp(lambda x, params: mix(bound, form, lambda name, _: params[name], x), x, params)
        return y, pull_back(jnp.float32(weights))

    def theirs(step):
        return reference.mixed(name, *jax.tree.map(lambda a, d: a + step * d, (x, params), direction), heads=2)

    y, gradients = jax.jit(ours)(x, params)
    assert_close(y, theirs(0))
    slope = sum(np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (gradients, direction)), strict=True))
    assert slope == pytest.approx(np.vdot(weights, theirs(1e-7) - theirs(-1e-7)) / 2e-7, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reflections", [1, 2])
def test_every_setting_of_the_switches_equals_its_loop_in_one_program(form, reflections):
    bound = with_options(MIXERS.find("recurrent"), {"reflections": reflections}).with_traced_switches()

    def flags(setting):
        def flag(name, value):
            return value if isinstance(value, bool) else {str(other): other == value for other in SWITCHES[name]}

        return jax.tree.map(jnp.asarray, {name: flag(name, value) for name, value in setting.items()})

    x, params = random_layer(bound, 19, flags(SETTINGS[0]))
    program = jax.jit(lambda params, numbers: mix(bound, form, lambda name, _: params[name], x, numbers))
    for setting in SETTINGS:
        # As in a group, a shorter filter ends in zeros.
        is_a_tap = np.arange(4)[:, None] < (setting["qkv_conv"] or 4)
        own = {name: tensor * is_a_tap if name.endswith("conv") else tensor for name, tensor in params.items()}
        assert_close(
            program(own, flags(setting)), reference.mixed("recurrent", x, own, 2, **setting, reflections=reflections)
        )
    assert program._cache_size() == 1


GATES = {
    "decay near 0": (lambda rng, shape: -rng.uniform(50, 5000, shape), 0.5),
    "decay near 1": (lambda rng, shape: -rng.uniform(0, 1e-6, shape), 1e-6),
    "both, and beta near 2": (
        lambda rng, shape: -rng.choice([0, 1e-3, 90, 1e4], shape, p=[0.4, 0.4, 0.1, 0.1]),
        2 - 1e-6,
    ),
    "reflections only": (lambda rng, shape: np.zeros(shape), 2.0),
}


@pytest.mark.parametrize("case", tiered(itertools.product([1, 4], [False, True]), quick=[(1, True)]), ids=str)
def test_both_forms_agree_in_values_and_gradients_at_extreme_gates(case):
    (decay_width, erase), rng = case, np.random.default_rng(0)
    q, k, v, weights = np.float32(rng.normal(size=(4, 2, 100, 4)))
    # Keys that repeat make the triangular matrix as far from the identity as it can be.
    k = (k / np.linalg.norm(k, axis=-1, keepdims=True))[:, rng.integers(0, 3, 100)]

    @jax.jit
    def both_ways(*arrays):
        def one_way(form):
            scan = Scanner(Scanning(form), jnp.ones(100, bool)).scan
            y, pull_back = jax.vjp(lambda *arrays: linear_recurrence(scan, *arrays, erase=erase), *arrays)
            return y, pull_back(weights)

        return list(map(one_way, FORMS))

    for log_decay, beta in GATES.values():
        gates = np.float32(log_decay(rng, (2, 100, decay_width))), np.full((2, 100), beta, np.float32)
        assert_close(*both_ways(q, k, v, *gates), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_mlstm_holds_at_the_ends_of_its_gates(form):
    bound = with_options(MIXERS.find("mlstm"), {})
    x, params = random_layer(bound, 71)
    params |= {name: 100 * params[name] for name in ("write_gate", "forget_gate")}

    def ours(params):
        y, pull_back = jax.vjp(lambda params: mix(bound, form, lambda name, _: params[name], x), params)
        return y, pull_back(y)

    y, gradients = jax.jit(ours)(params)
    assert_close(y, reference.mixed("mlstm", x, params, 2), 1e-3)
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


def test_the_lstm_is_that_of_flax():
    bound = with_options(MIXERS.find("lstm"), {})
    x, params = random_layer(bound, 5)
    gates = zip("ifgo", *(np.split(params[name], 4, -1) for name in ("in", "hidden", "bias")), strict=True)
    cell = {}
    for gate, from_input, from_hidden, bias in gates:
        cell |= {f"i{gate}": {"kernel": from_input}, f"h{gate}": {"kernel": from_hidden, "bias": bias}}
    theirs = jax.jit(nn.RNN(nn.LSTMCell(6)).apply)({"params": {"cell": cell}}, x[None])[0]
    assert_close(jax.jit(lambda: mix(bound, "parallel", lambda name, _: params[name], x))(), theirs, 1e-5)


def test_the_gradient_of_a_scan_holds_few_states():
    def kept_numbers(tokens):
        def total(inputs):
            scan = Scanner(Scanning(), jnp.ones(tokens, bool)).scan
            return scan(lambda state, x: (jnp.tanh(state * x), state.sum()), jnp.ones(1000), inputs).sum()

        return sum(x.size for x in jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(total, x)[1], np.ones(tokens))))

    assert kept_numbers(4096) < 2 * 64 * 1000


def initial_weights(seeds=1, **model):
    (cell,) = transformer_cells({"kind": "decoder", "layers": 2, "d_model": 32} | model)
    group = make_group([cell])
    each = [group.layout.split(one_run(group, cell, seed).initial) for seed in range(seeds)]
    return {name.removeprefix("decoder.0.self.mixer."): np.stack([own[name] for own in each]) for name in cell.tensors}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "offset", "least_rate"),
    [
        ({"mixer": "mamba2", "head_size": 1}, "dt_bias", 1),
        ({"mixer": "gated_deltanet", "heads": 32}, "scalar_dt_bias", 0),
    ],
)
def test_rates_of_decay_start_as_published_whatever_the_init_scale(model, offset, least_rate):
    weights = initial_weights(8, **model, init_scale=0.5)
    rates, steps = np.exp(weights["A_log"]).ravel(), reference.softplus(weights[offset]).ravel()
    assert stats.kstest(rates, stats.uniform(least_rate, 16 - least_rate).cdf).pvalue > 0.01
    assert stats.kstest(steps, stats.loguniform(0.001, 0.1).cdf).pvalue > 0.01
    assert np.abs(weights["o"]).max() == pytest.approx(0.5 * (128 if least_rate else 32) ** -0.5, rel=0.01)


@pytest.mark.slow
def test_other_weights_start_as_published():
    weights = initial_weights(mixer="mlstm+lstm", heads=4)
    np.testing.assert_allclose(weights["forget_gate_bias"], [[3, 4, 5, 6]])
    assert (weights["write_gate_bias"] == -10).all()
    assert weights["q"].std() == pytest.approx((2 / 5 / 32) ** 0.5, rel=0.1)
    for gate in np.split(weights["decoder.1.self.mixer.hidden"][0], 4, 1):
        np.testing.assert_allclose(gate.T @ gate, np.eye(32), atol=1e-5)

    weights = initial_weights(preset="gpt2", d_ff=64)
    for name, deviation in {"embedding": 0.02, "decoder.1.self.q.w": 0.02, "decoder.0.ff.out.w": 0.01}.items():
        assert stats.kstest(weights[name].ravel(), stats.norm(0, deviation).cdf).pvalue > 0.01
