"""On XLA, a depthwise convolution becomes a sum of shifted products, with the same values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import module_cells, one_learner
from tests.simd.test_training import Depthwise
from xorjax.engine.rewriting import call_rewritten, depthwise_as_shifted_sums
from xorjax.training.planning import make_group


@pytest.mark.parametrize(
    ("layout", "stride", "padding", "gap", "groups", "is_replaced"),
    [
        (("NWC", "WIO", "NWC"), 1, (2, 0), 1, 6, True),
        (("NCW", "OIW", "CWN"), 2, (-1, 3), 2, 6, True),
        (("WNC", "IOW", "NCW"), 3, (0, 0), 1, 6, True),
        (("NWC", "WIO", "NWC"), 1, (2, 0), 1, 3, False),
    ],
)
def test_it_gives_the_convolutions_values_and_gradients(layout, stride, padding, gap, groups, is_replaced):
    rng, sizes = np.random.default_rng(0), {"N": 2, "C": 6, "O": 6, "I": 6 // groups}
    x, w = (rng.standard_normal([sizes.get(a, n) for a in axes], "f") for axes, n in zip(layout, (9, 3), strict=False))

    def plain(x, w):
        return jnp.sin(jax.lax.conv_general_dilated(x, w, (stride,), [padding], None, (gap,), layout, groups))

    def replaced(x, w):
        return call_rewritten(depthwise_as_shifted_sums, lambda: plain(x, w))

    def with_gradients(function):
        values, pull_back = jax.vjp(function, x, w)
        return values, *pull_back(values)

    assert ("conv_general" not in str(jax.make_jaxpr(replaced)(x, w))) == is_replaced
    for ours, theirs in zip(with_gradients(replaced), with_gradients(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_own_module_trains_without_it():
    (cell,) = module_cells(Depthwise)
    group = make_group([cell])
    learner = one_learner(group, cell)
    traced = jax.make_jaxpr(learner.loss)(group.layout.split(learner.run.initial), learner.batch(np.int32(0)))
    assert "conv_general" not in str(traced)
