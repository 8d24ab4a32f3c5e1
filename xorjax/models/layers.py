"""ReLU and normalisation, with gradients that need only their outputs.

JAX's own rules keep the inputs too, and XLA's CPU backend recomputes those in every kernel that reads them.
"""

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.models.block_config import NORM_EPSILON


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, x: jnp.where(y > 0, tangent, 0))


def _scaled(x: Array) -> tuple[Array, tuple[Array, Array]]:
    scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + NORM_EPSILON)
    return x * scale, (x * scale, scale)


def _scaled_backward(kept: tuple[Array, Array], grads: Array) -> tuple[Array]:
    y, scale = kept
    return ((grads - y * (grads * y).mean(-1, keepdims=True)) * scale,)


@jax.custom_vjp
def to_unit_rms(x: Array) -> Array:
    return _scaled(x)[0]


to_unit_rms.defvjp(_scaled, _scaled_backward)
