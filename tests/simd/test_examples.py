"""Generated code with an example in each lane, against JAX's own gradient of the whole batch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.simd.lanes import needs_generated_code
from tests.tiers import tiered
from xorjax.engine.group import OVER_EXAMPLES
from xorjax.engine.simd.examples import ExamplesInLanes
from xorjax.engine.simd.graph import UnsupportedError

pytestmark = needs_generated_code
TOKENS, WIDTH, ROWS = 24, 64, 70


def recurrent(w, x, ids):
    return jax.lax.scan(lambda state, token: (jnp.tanh(state @ w[:WIDTH] / 8 + token),) * 2, 0 * x[0], x)[1]


def depthwise(w, x, ids):
    layout = ("NWC", "WIO", "NWC")
    return jax.lax.conv_general_dilated(x[None], w[:3, None], (1,), [(2, 0)], None, None, layout, WIDTH)


# Each takes a matrix (ROWS, WIDTH), and one example's numbers (TOKENS, WIDTH) and ids, which repeat and overshoot.
USES = {
    "a product": lambda w, x, ids: x @ w[:WIDTH],
    "products both ways round": lambda w, x, ids: jnp.tanh(x.reshape(2, -1, WIDTH) @ w[6:] / 8) @ w[:40].T,
    "a tied table": lambda w, x, ids: (w[ids] + x) @ w[3:].T,
    "columns that fill no vector": lambda w, x, ids: x[:, :14] @ w.reshape(-1, 35)[:14],
    "a slice of the columns": lambda w, x, ids: x @ w[:WIDTH, 5:37],
    "a matrix for each head": lambda w, x, ids: jnp.einsum(
        "thk,hkv->htv", x.reshape(-1, 4, 16), w[:16].reshape(4, 16, 16)
    ),
    "a transposed stack": lambda w, x, ids: jnp.tensordot(
        x.reshape(-1, 8, 8), w[:16].reshape(8, 16, 8).transpose(2, 0, 1)
    ),
    "joined and reversed": lambda w, x, ids: x @ jnp.concatenate([w[40:][::-1], w[:34]]),
    "every other row": lambda w, x, ids: x[:, :35] @ w[::2],
    "some rows replaced": lambda w, x, ids: x @ jax.lax.dynamic_update_slice(w, x[:2], (5, 0))[:WIDTH],
    "rows that are dropped": lambda w, x, ids: w.at[ids].get(mode="fill", fill_value=0) * x,
    "a small table": lambda w, x, ids: w[:5][ids % 5] * x,
    "a row that all read": lambda w, x, ids: w[jnp.arange(TOKENS) * 7 % 9] * x,
    "a gain": lambda w, x, ids: x * jnp.exp(w[0, :WIDTH])[None] + w[1, 1],
    "no example": lambda w, x, ids: w.T @ w / 10,
    "no weight": lambda w, x, ids: x,
    "a recurrence": recurrent,
    "a depthwise convolution": depthwise,
}


def summed(use):
    """Gives a function of the examples and a run's weights: the sum of the gradients, and each example's loss."""

    def loss(w, x, ids):
        return jnp.sin(use(w, x, ids) / 4).sum()

    def function(examples, w):
        def add(total, example):
            value, gradient = jax.value_and_grad(loss)(w, *example)
            return total + gradient, value

        with jax.named_scope(OVER_EXAMPLES):
            return jax.lax.scan(add, jnp.zeros_like(w), examples)

    def reference(examples, w):
        losses, pull_back = jax.vjp(lambda w: jax.vmap(loss, (None, 0, 0))(w, *examples), w)
        return *pull_back(jnp.ones_like(losses)), losses

    return function, jax.vmap(reference, (None, 0))


def random_inputs(count):
    rng = np.random.default_rng(count)
    examples = rng.standard_normal((count, TOKENS, WIDTH), "f"), rng.integers(0, ROWS + 5, (count, TOKENS), np.int32)
    return examples, rng.standard_normal((2, ROWS, WIDTH), "f")


def generated(function, examples, weights, lanes):
    kernel = ExamplesInLanes(function, examples, weights[0], lanes)
    kernel.load()
    return jax.jit(kernel)(examples, weights)


CASES = [*((use, 11, 8) for use in USES), *itertools.product(["a tied table"], [1, 16, 21], [4, 16])]
CASES += [("a product", 3, 4), ("a product", 12, 16)]


@pytest.mark.parametrize("case", tiered(CASES, quick=CASES[:2]), ids=str)
def test_the_gradient_of_a_batch_and_each_examples_result_are_jaxs(case):
    use, count, lanes = case
    (function, reference), inputs = summed(USES[use]), random_inputs(count)
    for ours, theirs in zip(generated(function, *inputs, lanes), jax.jit(reference)(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * (1 + np.abs(theirs).max()))


def test_an_examples_result_has_the_same_bits_whether_or_not_lanes_are_spare():
    function, _ = summed(USES["products both ways round"])
    examples, weights = random_inputs(8)
    _, in_a_full_vector = generated(function, examples, weights, 8)
    _, with_spare_lanes = generated(function, jax.tree.map(lambda array: array[:5], examples), weights, 8)
    np.testing.assert_array_equal(with_spare_lanes, in_a_full_vector[:, :5])


def test_no_lane_holds_a_gradient_of_its_own():
    def scratch_bytes(rows):
        function, _ = summed(lambda w, x, ids: (w[ids[:1]] + x[:1]) @ w.T)
        return ExamplesInLanes(function, random_inputs(8)[0], np.zeros((rows, WIDTH), "f"), 8).scratch_bytes

    # It grows by a few logits for each lane and row, and not by the row's 64 numbers.
    assert scratch_bytes(2000) - scratch_bytes(1000) <= 1000 * 8 * 4 * 4


def test_code_that_prints_is_refused():
    function, _ = summed(lambda w, x, ids: jax.debug.print("{}", x) or x @ w.T)
    examples, weights = random_inputs(2)
    with pytest.raises(UnsupportedError, match="side effects"):
        ExamplesInLanes(function, examples, weights[0], 8)
