import math
from functools import partial

import jax
import numpy as np
import pytest

from xorjax.parts.token_wise import ACTIVATIONS

# Each from its definition, in Python's own numbers.
REFERENCES = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + math.exp(-x)),
    "swiglu": lambda x, gate: x * gate / (1 + math.exp(-gate)),
    "geglu": lambda x, gate: x * gate * (1 + math.erf(gate / math.sqrt(2))) / 2,
}
POINTS = [-3.0, -0.5, 0.25, 2.0]


@pytest.mark.parametrize("name", ACTIVATIONS.built_in)
def test_values_and_slopes_match_the_definition(name):
    gate, step = {"gate": -0.7} if ACTIVATIONS.find(name).takes("gate") else {}, 1e-6
    ours, reference = partial(ACTIVATIONS[name], **gate), partial(REFERENCES[name], **gate)
    values, slopes = jax.vmap(jax.value_and_grad(ours))(np.float32(POINTS))
    np.testing.assert_allclose(values, [reference(x) for x in POINTS], atol=1e-6)
    np.testing.assert_allclose(slopes, [(reference(x + step) - reference(x)) / step for x in POINTS], atol=1e-5)
