"""ASCender: alignment, separation and cohesion, after the rules of flocking, as a logit bias."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import Field

from xorjax.parts.attention.scores import Term, dense, product
from xorjax.parts.token_wise import relu
from xorjax.plugins.finding import Switch

TERMS = ("alignment", "separation", "cohesion")
_BETAS = {"flock": (0.1, 0.1, 0.1), "positional": (0.2, 0.15, 0.1)}
# Each holds about a quarter of the visible tokens at initialisation; for positions, the four on either side.
_RADII = {"latent": 1.0, "cosine": 0.8, "position": 4.0}
_CLIP = 2.0

Positive = Annotated[float, Field(gt=0)]


def ascender(
    x: Array,
    q: Array,
    k: Array,
    v: Array,
    visible: Array,
    param: Callable[..., Array],
    show: Callable[[str, Array], None],
    form: Literal["flock", "positional"] = "flock",
    alignment: Switch = True,
    separation: Switch = True,
    cohesion: Switch = True,
    beta: float | None = None,
    beta_alignment: float | None = None,
    beta_separation: float | None = None,
    beta_cohesion: float | None = None,
    learn_betas: bool = True,
    distance: Literal["latent", "cosine", "position"] = "latent",
    neighbourhood: Literal["knn", "radius", "hybrid"] = "knn",
    neighbours: Annotated[int, Field(ge=1)] = 16,
    radius: Annotated[float, Field(ge=0)] | None = None,
    heading: Literal["key", "value", "embedding"] = "key",
    tau: Positive = 1.0,
    delta: float = 0.2,
    kappa: Positive | None = None,
    standardize: bool = False,
) -> dict[str, Term]:
    """Gives the terms that docs/reference/ascender.md defines. Every sum runs over what the query may see."""
    heads, _, d_k = q.shape
    switches = dict(zip(TERMS, (alignment, separation, cohesion), strict=True))
    # A term whose switch is an array is built, and has a beta of zero in the runs that lack it.
    wanted = [name for name, is_on in switches.items() if is_on is not False]
    if not wanted:
        return {}
    if form == "positional":
        terms = _positional(q, k)
    else:
        # Membership carries no gradient, so a projection that only chooses neighbours cannot train.
        trains = wanted != ["alignment"] or heading == "embedding"
        width, z = max(1, d_k // 2), k[..., :1]
        if trains or distance != "position":
            projection = param("projection", (x.shape[1], heads * width), spread=(3 / x.shape[1]) ** 0.5, trains=trains)
            z = (x @ projection).reshape(len(x), heads, width).swapaxes(0, 1)
        squared = _squared_distances(z, distance)
        allowed = visible & ~jnp.eye(len(x), dtype=bool)
        is_near = allowed[None] if neighbourhood == "radius" else _nearest(squared, allowed, neighbours)
        if neighbourhood != "knn":
            is_near = is_near & (squared <= (_RADII[distance] if radius is None else radius) ** 2)
        is_near = jnp.broadcast_to(is_near, (heads, *visible.shape))
        show("neighbourhood", is_near)
        closeness = jnp.where(is_near, jnp.exp(squared * (-1 / tau)), 0)
        # One product gives the weighted sum of the neighbours, and in its last column their total weight.
        sums = product(closeness, jnp.concatenate([z, jnp.ones_like(z[..., :1])], -1))
        to_self = jnp.where((z != 0).any(-1, keepdims=True) | (distance != "cosine"), 1, jnp.exp(-1 / tau))
        density = jnp.minimum(1, sums[..., -1:] / (neighbours / 2 if kappa is None else kappa))
        u = unit({"key": k, "value": v, "embedding": z}[heading])
        terms = {
            "alignment": lambda beta: (beta * unit(product(is_near.astype(u.dtype), u)), u),
            "separation": partial(_separation, unit(z), density, closeness, delta),
            "cohesion": partial(_cohesion, z, (sums[..., :-1] + to_self * z) / (sums[..., -1:] + to_self), tau),
        }

    weighted: dict[str, Term] = {}
    for name, stated, usual in zip(TERMS, (beta_alignment, beta_separation, beta_cohesion), _BETAS[form], strict=True):
        if name in wanted:
            scale: Any = next(value for value in (stated, beta, usual) if value is not None)
            scale = param(f"beta_{name}", heads, init=scale)[:, None, None] if learn_betas else scale
            scale = scale if switches[name] is True else jnp.where(switches[name], scale, 0)
            weighted[name] = (
                scale * _standardized(dense(terms[name](1.0)), visible) if standardize else terms[name](scale)
            )
    if form == "positional":
        summed: Any = sum(map(dense, weighted.values()))
        weighted["clipping"] = jnp.clip(summed, -_CLIP, _CLIP) - summed
    return weighted


def unit(x: Array) -> Array:
    """Scales vectors to length 1. Zero stays zero, with a finite gradient."""
    squared = (x * x).sum(-1, keepdims=True)
    return x * jnp.where(squared > 1e-12, jax.lax.rsqrt(jnp.where(squared > 1e-12, squared, 1)), 0)


def _offsets(tokens: int, dtype: Any) -> Array:
    at = jnp.arange(tokens, dtype=dtype)
    return ((at[:, None] - at[None]) ** 2)[None]


def _squared_distances(z: Array, distance: str) -> Array:
    """Gives all pairs' squared distances as one product, so that no array is tokens x tokens x width."""
    if distance == "position":
        return _offsets(z.shape[1], z.dtype)
    if distance == "cosine":
        return 1 - product(unit(z), unit(z).mT)
    left, right = _gaps(z, z)
    return product(left, right.mT)


def _gaps(a: Array, b: Array) -> tuple[Array, Array]:
    """Gives the two factors of mean((a_i - b_j)^2)."""
    ones, (a_squares, b_squares) = jnp.ones_like(a[..., :1]), ((x * x).sum(-1, keepdims=True) for x in (a, b))
    return jnp.concatenate([-2 * a, a_squares, ones], -1) / a.shape[-1], jnp.concatenate([b, ones, b_squares], -1)


def _separation(directions: Array, density: Array, closeness: Array, delta: Any, beta: Any) -> Term:
    # The row's factors go inside the product, so that their gradients need no sum over a tokens x tokens array.
    # Only a size can pass through the ReLU, and it must not be zero, or a beta there would get no gradient.
    sign, ones = jnp.where(beta < 0, -1, 1), jnp.ones_like(density)
    left = (sign * beta + 1e-18) * density * jnp.concatenate([directions, -delta * ones], -1)
    return -sign * closeness * relu(product(left, jnp.concatenate([directions, ones], -1).mT))


def _cohesion(z: Array, centres: Array, tau: Any, beta: Any) -> Term:
    left, right = _gaps(centres, z)
    return left * (-beta / tau), right


def _positional(q: Array, k: Array) -> dict[str, Callable[[Any], Term]]:
    offsets = _offsets(q.shape[1], q.dtype)
    return {
        "alignment": lambda beta: (beta * unit(q), unit(k)),
        "separation": lambda beta: -beta * jnp.exp(-offsets / 2),
        "cohesion": lambda beta: beta * jnp.exp(-offsets / 32),
    }


def _standardized(term: Array, visible: Array) -> Array:
    def mean(values: Array) -> Array:
        return jnp.where(visible[None], values, 0).sum(-1, keepdims=True) / visible.sum(-1).clip(1)[None, :, None]

    centred = term - mean(term)
    variance = mean(centred * centred)
    # Below this, a constant row's variance is only rounding.
    varies = variance > 1e-10 * (1 + mean(term * term))
    return jnp.where(varies, centred * jnp.where(varies, variance, 1) ** -0.5, 0)


def _nearest(
    distances: Float[Array, "heads tokens tokens"], allowed: Bool[Array, "tokens tokens"], count: int
) -> Bool[Array, "heads tokens tokens"]:
    """Marks the `count` nearest allowed entries of each row. The lower index wins a tie."""
    tokens = len(allowed)
    if count >= tokens - 1:
        return jnp.broadcast_to(allowed, distances.shape)
    # A float's bits sort as it does. With the index in the lowest bits, no two keys of a row are equal.
    low = max(8, (tokens - 1).bit_length())
    bits = jax.lax.bitcast_convert_type(jnp.abs(jax.lax.stop_gradient(distances)).astype(jnp.float32), jnp.uint32)
    keys = (
        jnp.where(allowed[None], bits >> low << low, np.uint32(2**31)) | np.arange(tokens, dtype=np.uint32)[None, None]
    )
    return allowed[None] & (keys <= _smallest(keys, count)[:, :, None])


def _smallest(keys: Array, rank: int) -> Array:
    """Finds each row's key of that rank by stepping from key to key, which on a CPU is far cheaper than `top_k`."""
    # Down the columns, so that the rows fill the vector lanes.
    columns = jax.lax.optimization_barrier(keys.mT)

    def next_key(_: int, last: Array) -> Array:
        # The keys up to the last one wrap round to the top.
        gaps = columns - last[:, None] - 1
        # Halving by hand fuses with the subtraction, where one long reduction would not.
        while (half := (gaps.shape[1] + 1) // 2) > 4:
            gaps = jnp.minimum(gaps[:, :half], gaps[:, -half:])
        return last + 1 + gaps.min(1)

    return jax.lax.fori_loop(0, rank, next_key, jnp.full(keys.shape[:2], np.uint32(2**32 - 1)))
