"""Small operations with gradients that suit XLA's CPU backend.

JAX's own rules for ReLU and normalisation keep their inputs, which XLA recomputes in every kernel that reads them.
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


@jax.custom_vjp
def product(a: Array, b: Array) -> Array:
    """`a @ b` for stacks of small matrices."""
    return a @ b


def _product_backward(kept: tuple[Array, Array], grads: Array) -> tuple[Array, Array]:
    # JAX's own rule contracts over rows, which misses the fast kernel. Transposing the narrower array is cheaper.
    a, b = kept
    return grads @ b.mT, a.mT @ grads if a.shape[-1] <= grads.shape[-1] else (grads.mT @ a).mT


product.defvjp(lambda a, b: (a @ b, (a, b)), _product_backward)
