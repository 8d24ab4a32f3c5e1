"""Every rule, on awkward values, against XLA. The elementary functions are compared with SciPy in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from tests.simd.lanes import assert_same_as_xla, generated, kernel_of, needs_generated_code
from xorjax.engine.simd import control, translate
from xorjax.engine.simd.graph import UnsupportedError

pytestmark = needs_generated_code
RANDOM = np.random.default_rng(0)
FLOATS = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 0.1, 77.7, 3e9, -5e9, np.inf, -np.inf, np.nan])
INTEGERS = np.int32([0, 1, -1, 2, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31), 123456789])
X, Y = RANDOM.normal(size=(2, 4, 3, 4, 5)).astype(np.float32)
# Some lie outside their axis, and some repeat.
PLACES = RANDOM.integers(-6, 7, size=(4, 3, 2)).astype(np.int32)


def pairs(values):
    """Every pair of the values, in each of four lanes at another place."""
    return [
        np.stack([np.roll(side, lane) for lane in range(4)])
        for side in np.array([*itertools.product(values, repeat=2)]).T
    ]


def of_floats(x, y):
    unary = (jnp.negative, jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.isfinite, jnp.square)
    roots = (jnp.sqrt, lax.rsqrt, jax.nn.relu, jnp.exp2, jnp.log2, lax.stop_gradient, jnp.copy)
    binary = (lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne)
    powers = [x**n for n in (-2, 0, 1, 3, 4)] + [x**y, jnp.clip(x, -1, 2), lax.clamp(y, x, 2.0), x / 3]
    casts = [x.astype(dtype) for dtype in (jnp.int32, jnp.uint32, bool)] + [abs(x).view(jnp.int32)]
    casts += [lax.reduce_precision(x * y, 8, bits) for bits in (1, 7)]
    return [f(x) for f in (*unary, *roots)], [f(x, y) for f in binary], powers, casts


def of_integers(x, y):
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    binary = (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.ge, lax.eq, *shifts)
    others = [-x, ~x, abs(x), jnp.sign(x), x & y, x | y, x ^ y, x >> 3, x // 5, x % 5, x.astype(jnp.float32), x * x * x]
    return [f(x, y) for f in binary], others, x.astype(jnp.int32), x.astype(jnp.uint32)


def of_flags(x, y):
    return (
        x & y,
        x | y,
        x ^ y,
        ~x,
        x == y,
        x < y,
        jnp.maximum(x, y),
        x.astype(int),
        x.astype(jnp.float32),
        x.all(),
        x.any(),
    )


ELEMENTWISE = {
    "floats": (of_floats, FLOATS),
    "signed": (of_integers, INTEGERS),
    "unsigned": (of_integers, INTEGERS.astype(np.uint32)),
    "flags": (of_flags, [False, True]),
}


@pytest.mark.parametrize("case", ELEMENTWISE)
def test_elementwise_rules_agree_with_xla_on_every_pair_of_awkward_values(case):
    function, values = ELEMENTWISE[case]
    assert_same_as_xla(function, *pairs(values), rtol=2e-5, atol=1e-37)


def with_gradient(function):
    def both(x, y, places):
        value, pull_back = jax.vjp(lambda x, y: function(x, y, places), x, y)
        return value, pull_back(jax.tree.map(jnp.cos, value))

    return both


def recurrence(x, y, _):
    def step(state, row):
        state = jnp.tanh(state * row[0] + row[1])
        return state, state.sum(0)

    return lax.scan(step, y[0], (x, y)), lax.scan(step, jnp.zeros((4, 5)), (x, y), reverse=True)


def swapping_states(x, y, _):
    return lax.fori_loop(0, 3, lambda i, s: (s[1], s[0] + i, s[2][::-1] * 2, s[3], s[1]), (x, y, x, y, x))


def branches(x, y, places):
    cases = [lambda x: x * 2, jnp.sin, lambda x: x + y]
    return lax.switch(places[0, 0], cases, x), lax.scan(
        lambda x, i: (lax.switch(i, cases, x), None), x, jnp.arange(-1, 5)
    )[0]


def convolutions(x, y, _):
    def convolve(kernel, **options):
        return lax.conv_general_dilated(x, kernel, options.pop("strides", [1]), options.pop("pad", "SAME"), **options)

    return (
        convolve(y[..., :2], pad=[(2, -1)], strides=[2]),
        convolve(y.reshape(6, 2, 5)[..., :3], feature_group_count=2, rhs_dilation=[2]),
        convolve(
            y[:2, :1].repeat(5, 0)[:3].repeat(5, 1),
            dimension_numbers=("NWC", "WIO", "NWC"),
            lhs_dilation=[2],
            pad=[(1, 1)],
        ),
        lax.conv(x[None], y[None, :, :2, :2], (1, 2), "VALID"),
    )


def random_draws(x, y, places):
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(places[0, 0]), 7))
    rows = jax.vmap(lambda row: jax.random.uniform(jax.random.fold_in(second, row), (4, 5)))(jnp.arange(3))
    raw = jax.random.uniform(jax.random.key_data(first), y.shape)
    return x * jax.random.bernoulli(first, 0.7, x.shape), y * rows + raw


ARRAYS = {
    "convolutions": convolutions,
    "random draws": random_draws,
    "views": lambda x, y, _: (
        x.T,
        x[1:, ::2, ::-2],
        x[:, None, 2],
        x.reshape(3, 2, 2, 5),
        x.T.reshape(5, 12),
        x.ravel(),
    ),
    "joins": lambda x, y, _: (jnp.concatenate([x, y[:, :0], y], 1), jnp.stack([x, y], 2), jnp.tile(x, (2, 1, 2))),
    "splits": lambda x, y, _: (
        jnp.split(x, [1, 1, 3], 2),
        jnp.unstack(y, axis=1),
        jnp.repeat(x, 2, 1),
        jnp.roll(y, 2, 2),
    ),
    "pads": lambda x, y, _: (
        lax.pad(x, y[0, 0, 0], [(1, 2, 1), (-1, 1, 0), (0, -2, 2)]),
        jnp.triu(x),
        jnp.eye(4) @ y[0],
    ),
    "reductions": lambda x, y, _: (x.sum((0, 2)), x.max(1), y.min(), x.prod(2), x[:, :0].sum(1), x.var(-1)),
    "running": lambda x, y, _: (
        x.cumsum(1),
        lax.cumsum(y, 2, reverse=True),
        x.cumprod(0),
        lax.cummax(x, 2),
        lax.cummin(x),
    ),
    "products": lambda x, y, _: (
        x @ y.mT,
        jnp.einsum("abc,dbc->da", x, y),
        jnp.einsum("abc,abc->b", x, y),
        x[0, 0] @ y[0, 0],
    ),
    "softmax": lambda x, y, _: (
        jax.nn.softmax(x, where=y > -1),
        jax.nn.logsumexp(x, 1),
        jax.nn.gelu(y, approximate=False),
    ),
    "gathers": lambda x, y, p: (x[p[:, 0]], x[:, p], x[p[:, 0], :, p[:, 1]], jnp.take_along_axis(y[:, 0], p % 5, 1)),
    "filled gathers": lambda x, y, p: (x.at[p].get(mode="fill", fill_value=7), jnp.take(y, p, 2, mode="clip")),
    "tables": lambda x, y, p: (jnp.asarray(X[0])[p] * x[0, 0, 0], x[np.array([2, 0, 2])], x[:, np.array([[1], [3]])]),
    "scatters": lambda x, y, p: (
        x.at[p[:, 0]].add(y),
        x.at[:, p[0]].add(y[:, :2], mode="clip"),
        x.at[1, 1:3].add(y[0, :2]),
    ),
    "writes": lambda x, y, p: (x.at[p[0, 0]].set(y[0]), x.at[:, 1:3, 2].set(1), x.at[np.array([2, 0])].set(y[:2])),
    "windows": lambda x, y, p: (
        lax.dynamic_slice(x, (p[0, 0], 1, p[0, 1]), (2, 2, 3)),
        lax.dynamic_update_slice(x, y[:2, :, :2], (p[1, 0], 0, p[1, 1])),
        lax.dynamic_update_slice(x, y[:1, :2], (5, 1, 0)),
        jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, 2))(x, p[:, 0]),
    ),
    "recurrence": recurrence,
    "swapping states": swapping_states,
    "branches": branches,
    "calls": lambda x, y, _: (jax.checkpoint(jnp.sin)(x), jax.nn.softplus(y), lax.optimization_barrier((x, y))),
}


@pytest.mark.parametrize("case", ARRAYS)
def test_array_rules_and_their_gradients_agree_with_xla(case):
    assert_same_as_xla(ARRAYS[case], X, Y, PLACES, rtol=1e-4, atol=1e-4)
    assert_same_as_xla(with_gradient(ARRAYS[case]), X, Y, PLACES, rtol=1e-4, atol=1e-4)


def test_the_place_of_an_extreme_is_the_first_and_a_nan_wins():
    x = np.where(X > 1.5, np.nan, X.round())
    assert_same_as_xla(lambda x, p: (x.argmax(1), x.argmin(2), x.max(0), p.argmax(0), p.min(), p.T @ p), x, PLACES)


@pytest.mark.parametrize("stop", [0, 2, 7])
def test_a_loop_may_have_a_length_that_is_only_known_when_it_runs(stop):
    def write_rows(stop, x):
        return lax.fori_loop(2, stop, lambda i, x: lax.dynamic_update_index_in_dim(x, x[(i + 1) % 3] + i, i % 3, 0), x)

    assert_same_as_xla(write_rows, X, shared=(np.int32(stop),))


@pytest.mark.slow
def test_the_cases_above_use_every_rule(monkeypatch):
    seen, apply = set(), translate._Translator._apply
    monkeypatch.setattr(
        translate._Translator,
        "_apply",
        lambda self, equation, *rest: seen.add(equation.primitive.name) or apply(self, equation, *rest),
    )
    for function, values in ELEMENTWISE.values():
        kernel_of(function, *pairs(values))
    for function in ARRAYS.values():
        kernel_of(function, X, Y, PLACES)
        kernel_of(with_gradient(function), X, Y, PLACES)
    tested_apart = {*FUNCTIONS, "argmax", "argmin", "while"}
    # These are only names for other code, or belong to other releases of JAX.
    passing = {"name", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "stack", "unstack", "tile"}
    passing |= {"copy", "device_put", "empty", "empty2", "fma", "fmuladd", "log2", "one_minus_square", "polynomial"}
    assert {*translate.RULES, *control.RULES} - seen - tested_apart - passing == set()


FUNCTIONS = {
    "exp": (np.exp, 4e-7),
    "expm1": (np.expm1, 6e-7),
    "log": (np.log, 4e-7),
    "log1p": (np.log1p, 6e-7),
    "logistic": (special.expit, 4e-7),
    "tanh": (np.tanh, 6e-7),
    "erf": (special.erf, 4e-7),
    "erfc": (special.erfc, 1e-5),
    "sin": (np.sin, 4e-7),
    "cos": (np.cos, 4e-7),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_elementary_function_is_accurate_over_its_whole_range(name):
    reference, tolerance = FUNCTIONS[name]
    is_periodic = name in ("sin", "cos")
    sizes = np.concatenate([np.geomspace(1e-30, 1e5 if is_periodic else 1e38, 5000), np.linspace(0, 100, 5000)])
    x = np.float32([*sizes, *-sizes, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -0.0]).reshape(8, -1)
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64)).astype(np.float32)
    found = generated(getattr(lax, name), x)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=2e-7 if is_periodic else 3e-38)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "no rule for the primitive `sort`"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "arrays of type bfloat16"),
        (lambda x: x % 2, "remainder of floats"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), "length differs between runs"),
    ],
)
def test_what_has_no_rule_is_named_unless_its_result_is_never_used(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        kernel_of(function, X)
    assert_same_as_xla(lambda x: (function(x), x + 1)[1], X)


def test_arrays_of_another_shape_are_refused_before_machine_code_reads_them():
    with pytest.raises(TypeError, match=r"expected float32\[4, 3, 4, 5\], got float32\[4, 2, 4, 5\]"):
        kernel_of(jnp.sin, X)((), [X[:, :2]])


def test_printing_is_not_silently_dropped():
    with pytest.raises(UnsupportedError, match="side effects"):
        kernel_of(lambda x: jax.debug.print("{}", x) or x, X)
