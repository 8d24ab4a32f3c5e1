import jax
import jax.numpy as jnp

from xorjax.recurrence import causal_conv


def min_gru(x, param, scan, tap, expand=4):
    """minGRU (Feng et al. 2024) after a short convolution: a gate says how much of each feature a token replaces."""
    d_model = x.shape[1]
    width = expand * d_model
    x = causal_conv(scan, x, param("filter", (4, d_model), spread=0.5))
    gates = tap("gate", jax.nn.sigmoid(x @ param("gate", (d_model, width), spread=d_model**-0.5)))
    values = x @ param("value", (d_model, width), spread=d_model**-0.5)

    def step(state, token):
        gate, value = token
        state = (1 - gate) * state + gate * value
        return state, state

    return scan(step, jnp.zeros(width), (gates, values)) @ param("out", (width, d_model), spread=width**-0.5)
