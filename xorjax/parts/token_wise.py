"""The parts that act on each token alone: the feed-forward layer's activations, and the norms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.plugins.layer_part import TokenWise

_EPSILON = 1e-5


@jax.custom_jvp
def relu(x: Array) -> Array:
    """ReLU: max(x, 0)."""
    return jnp.maximum(x, 0)


# The rule reads the output. JAX's own keeps the input, which XLA then recomputes in every kernel that needs it.
relu.defjvps(lambda tangent, y, x: jnp.where(y > 0, tangent, 0))


def gelu(x: Array) -> Array:
    """GELU (Hendrycks and Gimpel 2016): x times the normal distribution function of x, with no tanh approximation."""
    return jax.nn.gelu(x, approximate=False)


def gelu_tanh(x: Array) -> Array:
    """GELU in the approximation by tanh that GPT-2 has."""
    return jax.nn.gelu(x, approximate=True)


def silu(x: Array) -> Array:
    """SiLU: x times the sigmoid of x (Elfwing et al. 2017)."""
    return x * jax.nn.sigmoid(x)


def swiglu(x: Array, gate: Array) -> Array:
    """SwiGLU: x times the SiLU of the gate (Shazeer 2020)."""
    return x * silu(gate)


def geglu(x: Array, gate: Array) -> Array:
    """GEGLU: x times the GELU of the gate (Shazeer 2020)."""
    return x * gelu(gate)


_FUNCTIONS = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu, "swiglu": swiglu, "geglu": geglu}
ACTIVATIONS = TokenWise("activation", _FUNCTIONS, ("gate", "param", "show"), first="x")


def _inverse_rms(x: Array) -> Array:
    return jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + _EPSILON)


@jax.custom_jvp
def rms_norm(x: Array) -> Array:
    """Divides by the root mean square (Zhang and Sennrich 2019)."""
    return x * _inverse_rms(x)


@rms_norm.defjvp
def _rms_norm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The rule reads the output. JAX's own keeps the input, which XLA then recomputes in every kernel that needs it.
    scale = _inverse_rms(*primals)
    y, scaled = primals[0] * scale, tangents[0] * scale
    return y, scaled - y * (scaled * y).mean(-1, keepdims=True)


def rms(x: Array, param: Callable[..., Array]) -> Array:
    """RMSNorm: divides by the root mean square, and multiplies by a gain."""
    return rms_norm(x) * param("gain", x.shape[1], init=1.0)[None]


def layer(x: Array, param: Callable[..., Array]) -> Array:
    """LayerNorm (Ba et al. 2016): subtracts the mean and divides by the standard deviation, with a gain and offset."""
    return rms(x - x.mean(-1, keepdims=True), param) + param("offset", x.shape[1])[None]


NORMS = TokenWise("norm_type", {"layer": layer, "rms": rms}, ("param", "show"), first="x")
