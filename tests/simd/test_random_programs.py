"""Random programs of the supported primitives, with awkward values in them, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.simd.lanes import assert_same_as_xla, generated, kernel_of, needs_generated_code
from tests.tiers import tiered

# XLA's hasty code rounds differently, which tips an index or the place of a maximum in some of these programs.
pytestmark = [needs_generated_code, pytest.mark.usefixtures("optimised")]
SIZES = (1, 2, 3, 4, 7, 17)


def fitted(x, shape):
    """Gives any array that shape, by way of its memory."""
    return x if x.shape == shape else jnp.resize(x, shape)


def some_axis(random, x):
    return int(random.integers(x.ndim))


def some_slice(random, size):
    start = int(random.integers(size))
    return slice(start, None, int(random.choice([1, 2, -1])))


def product(random, x, y):
    return jnp.tanh(x @ fitted(y, (x.shape[1], int(random.choice(SIZES)))))


def looping(random, x, y):
    """A loop whose body is a random program, and whose states change places."""
    seed, reverse = random.integers(2**32), bool(random.integers(2))

    def step(states, row):
        made = run_program(np.random.default_rng(seed), [*states, row[None], y], steps=3, may_loop=False)
        return (jnp.tanh(fitted(made[-1], x.shape)), states[0]), made[-2].sum(0)

    (last, _), rows = lax.scan(step, (x, jnp.zeros_like(x)), y, reverse=reverse)
    return last + fitted(rows, x.shape)


def gathering(random, x, y):
    places = jnp.where(jnp.isfinite(y), y * 2, 0).astype(int)[:, 0]
    return x[places] if random.integers(2) else x.at[places].add(fitted(y, (len(y), x.shape[1])))


UNARY = (jnp.tanh, jnp.sin, jax.nn.sigmoid, jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.softmax, jnp.negative)
BINARY = (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda x, y: x / (1 + y * y))
STEPS = (
    lambda random, x, _: UNARY[random.integers(len(UNARY))](x),
    lambda random, x, y: BINARY[random.integers(len(BINARY))](x, fitted(y, x.shape)),
    lambda random, x, y: x * fitted(y, (1, x.shape[1])) + fitted(y, (len(x), 1)),
    lambda random, x, y: jnp.where(jnp.tri(*x.shape, dtype=bool), x, fitted(y, x.shape)),
    lambda random, x, _: x - x.mean(some_axis(random, x), keepdims=True),
    lambda random, x, _: x.max(some_axis(random, x), keepdims=True),
    lambda random, x, _: x.cumsum(some_axis(random, x)),
    lambda random, x, _: x.T if random.integers(2) else x.reshape(x.shape[::-1]),
    lambda random, x, _: x[some_slice(random, len(x)), some_slice(random, x.shape[1])],
    lambda random, x, y: jnp.concatenate([x, fitted(y, (2, x.shape[1]))]),
    lambda random, x, _: jnp.pad(x, ((0, 1), (2, 0))),
    product,
    gathering,
)


def run_program(random, arrays, steps=12, may_loop=True):
    """Each step makes a new matrix from two earlier ones. Gives them all."""
    arrays, choices = list(map(jnp.asarray, arrays)), STEPS + (looping,) * may_loop
    for _ in range(steps):
        x, y = arrays[-1 - min(int(random.integers(3)), len(arrays) - 1)], arrays[random.integers(len(arrays))]
        arrays.append(choices[random.integers(len(choices))](random, x, y))
    return arrays


def random_case(seed):
    """Gives a function of one shared matrix and two of each run, and those."""
    random = np.random.default_rng(seed)
    lanes = int(random.choice([4, 8, 16]))
    shared, x, y = (
        random.normal(size=(*lead, *random.choice(SIZES, 2))).astype("f") for lead in ([], [lanes], [lanes])
    )
    return (lambda *arrays: run_program(np.random.default_rng([seed, 1]), arrays)[-4:]), shared, x, y


@pytest.mark.parametrize("seed", tiered(range(40), quick=range(3), slow=range(3, 12)))
def test_a_random_program_and_its_gradient_agree_with_xla(seed):
    program, shared, x, y = random_case(seed)

    def with_gradient(shared, x, y):
        return jax.value_and_grad(lambda *xy: sum(jnp.sin(made).sum() for made in program(shared, *xy)), (0, 1))(x, y)

    assert_same_as_xla(with_gradient, x, y, shared=(shared,), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("seed", tiered(range(40, 70), quick=range(40, 43), slow=range(43, 52)))
def test_nan_and_infinity_spread_as_in_xla_and_never_to_another_lane(seed):
    program, shared, x, y = random_case(seed)
    clean = generated(program, x, y, shared=(shared,))
    x[0, 0, 0], x[1, -1, -1], y[1, 0, 0] = np.nan, np.inf, -np.inf
    assert_same_as_xla(program, x, y, shared=(shared,), rtol=2e-3, atol=2e-3)
    for ours, without in zip(generated(program, x, y, shared=(shared,)), clean, strict=True):
        assert ours[2:].tobytes() == without[2:].tobytes()


def test_the_bits_do_not_depend_on_the_lanes_or_the_tiles(monkeypatch):
    def trained(x, w):
        return lax.fori_loop(0, 3, lambda _, w: w - jax.grad(lambda w: jax.nn.softmax(x @ w)[:, 0].sum())(w), w)

    x, w = np.random.default_rng(0).normal(size=(2, 16, 17, 17)).astype("f")
    wide = generated(trained, x, w)
    monkeypatch.setattr("xorjax.engine.simd.tiling._TILE_SIZES", (1,))
    assert generated(trained, x[4:8], w[4:8]).tobytes() == wide[4:8].tobytes()


def test_chains_are_fused_and_memory_is_reused():
    def deep(x):
        for _ in range(20):
            x = jnp.tanh(x @ x.T + 1) * 2
        return x

    # Two arrays are enough: one that is read, and one that is written.
    x = np.zeros((4, 32, 32), "f")
    assert kernel_of(deep, x).scratch_bytes < 2.1 * x.nbytes
