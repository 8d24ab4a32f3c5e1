"""The nonlinearities of the feed-forward layer. To add one, write its function and list it at the end.

A function that takes `gate` gets a second projection of the layer's input there.
"""

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.plugins.layer_part import TokenWise


@jax.custom_jvp
def relu(x: Array) -> Array:
    """ReLU: max(x, 0)."""
    return jnp.maximum(x, 0)


# The rule reads the output. JAX's own keeps the input, which XLA then recomputes in every kernel that needs it.
relu.defjvps(lambda tangent, y, x: jnp.where(y > 0, tangent, 0))


def gelu(x: Array) -> Array:
    """GELU (Hendrycks and Gimpel 2016): x times the normal distribution function of x, with no tanh approximation."""
    return jax.nn.gelu(x, approximate=False)


def silu(x: Array) -> Array:
    """SiLU: x times the sigmoid of x (Elfwing et al. 2017)."""
    return x * jax.nn.sigmoid(x)


def swiglu(x: Array, gate: Array) -> Array:
    """SwiGLU: x times the SiLU of the gate (Shazeer 2020)."""
    return x * silu(gate)


def geglu(x: Array, gate: Array) -> Array:
    """GEGLU: x times the GELU of the gate (Shazeer 2020)."""
    return x * gelu(gate)


_FUNCTIONS = {"relu": relu, "gelu": gelu, "silu": silu, "swiglu": swiglu, "geglu": geglu}
ACTIVATIONS = TokenWise("activation", _FUNCTIONS, ("gate", "param", "show"), first="x")
