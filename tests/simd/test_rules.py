"""Rules as models combine them, with their gradients, against XLA. test_types.py takes the rules one at a time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.simd.lanes import assert_same_as_xla, kernel_of, needs_generated_code
from xorjax.engine.simd.graph import UnsupportedError

pytestmark = needs_generated_code
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 4, 3, 4, 5)).astype(np.float32)
# Some lie outside their axis, and some repeat.
PLACES = RANDOM.integers(-6, 7, size=(4, 3, 2)).astype(np.int32)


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
        lax.pad(x, y[0, 0, 0], [(1, 2, 0), (-1, 1, 0), (3, 0, 0)]),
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
    "running along a long axis": lambda x, y, _: (
        x.ravel().cumsum(),
        lax.cumsum(jnp.tile(y.reshape(30, 2), (20, 1)) / 20, 0, reverse=True),
        (1 + x.ravel() / 10).cumprod(),
        lax.cummin(y.reshape(1, 60), 1, reverse=True),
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
    "windows of views and of windows": lambda x, y, p: (
        lax.dynamic_slice((x * y).T[::-2, 1:], (p[0, 0], 1, p[0, 1]), (2, 2, 2)),
        lax.dynamic_slice_in_dim(jnp.broadcast_to(y[0, 0], (4, 5)), p[1, 0], 2),
        lax.scan(lambda _, rows: lax.scan(lambda state, row: (state + row,) * 2, rows[0], rows.T[::-1].T), y[0, 0], x),
    ),
    "extreme scatters": lambda x, y, p: (x.at[p[:, 0]].max(y), jax.ops.segment_min(y, abs(p[:, 1]) % 2, 2).clip(-9, 9)),
    "pools": lambda x, y, _: (
        nn.max_pool(x, (2,), (2,)),
        nn.max_pool(y.round(), (2, 3), (1, 2), "SAME"),
        nn.pooling.min_pool(x, (3,), padding=[(2, 0)]),
        nn.avg_pool(y, (3,), (2,), "SAME", count_include_pad=False),
    ),
    "functions": lambda x, y, _: (
        (x % 0.7, jnp.fmod(x, y), abs(x[:, :1]) ** y, x**2.0, jnp.cbrt(x)),
        (jnp.tan(jnp.tanh(x)), jnp.arctan(x), jnp.arctan2(x, y), jnp.sinh(x), jnp.cosh(y)),
    ),
    "searches": lambda x, y, _: (
        x.ravel()[jnp.searchsorted(jnp.linspace(-2, 2, 9), y)],
        jnp.interp(x, jnp.arange(-2.0, 3), y[0, 0]),
        x * jnp.digitize(x.round(), np.arange(-2.0, 3), method="compare_all"),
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


@pytest.mark.parametrize("case", [name for name in ARRAYS if "gather" in name or name == "scatters"])
def test_the_rule_for_large_tables_agrees_with_xla_on_small_ones(case, monkeypatch):
    monkeypatch.setattr("xorjax.engine.simd.indexing._MOST_SEARCHED", 0)
    assert_same_as_xla(with_gradient(ARRAYS[case]), X, Y, PLACES, rtol=1e-4, atol=1e-4)


def test_few_long_sums_and_an_update_that_is_put_off_agree_with_xla():
    def step(state, x):
        return 0.5 * state + x, (state * x).sum(1)

    x = np.random.default_rng(0).standard_normal((len(X), 3, 9, 10), "f")
    assert_same_as_xla(lambda x: (x.sum((2, 1)), x.T.max(), lax.scan(step, x[0], x)), x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("terms", [1024, 1100])
def test_a_long_product_with_shared_weights_agrees_with_xla(terms):
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((terms, 5), "f"), rng.standard_normal((len(X), 3, terms), "f")
    assert_same_as_xla(lambda w, x: (x @ w, w.T @ x[0]), x, shared=(w,), rtol=1e-4, atol=1e-3)


def test_the_place_of_an_extreme_is_the_first_and_a_nan_wins():
    x = np.where(X > 1.5, np.nan, X.round())
    assert_same_as_xla(lambda x, p: (x.argmax(1), x.argmin(2), x.max(0), p.argmax(0), p.min(), p.T @ p), x, PLACES)


@pytest.mark.parametrize("stop", [0, 2, 7])
def test_a_loop_may_have_a_length_that_is_only_known_when_it_runs(stop):
    def write_rows(stop, x):
        return lax.fori_loop(2, stop, lambda i, x: lax.dynamic_update_index_in_dim(x, x[(i + 1) % 3] + i, i % 3, 0), x)

    assert_same_as_xla(write_rows, X, shared=(np.int32(stop),))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "no rule for the primitive `sort`"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "arrays of type bfloat16"),
        (lambda x: x.astype(jnp.int8) + 1, "arrays of type int8"),
        (lambda x: x.astype(jnp.uint16) // 3, "arrays of type uint16"),
        (lambda x: abs(x * 1j), "arrays of type complex64"),
        (lambda x: x.at[1].apply(jnp.sin), r"`.at\[\].apply`"),
        (lambda x: jnp.matmul(x, x.mT, precision="BF16_BF16_F32"), "`dot_general` with a chosen algorithm"),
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
