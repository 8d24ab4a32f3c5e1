"""A Transformer's optimiser and schedule, with every number traced."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from xorjax.models.switching import may_be_on

SCHEDULES = ("constant", "linear", "cosine", "inverse_sqrt")


def learning_rate(settings: Mapping[str, Any], steps: int, done: Array) -> Array:
    """Rises linearly to `learning_rate` over the warm-up, and then follows the schedule."""
    step, warmup = done.astype(jnp.float32) + 1, jnp.maximum(settings["warmup"], 1)
    progress = (step - warmup) / jnp.maximum(steps + 1 - warmup, 1)
    decays = jnp.stack([1.0, 1 - progress, (1 + jnp.cos(jnp.pi * progress)) / 2, jnp.sqrt(warmup / step)])
    return settings["learning_rate"] * jnp.where(step < warmup, step / warmup, decays[settings["schedule"]])


def make_optimiser(name: str, settings: Mapping[str, Any], steps: int, trains: Any) -> optax.GradientTransformation:
    def clip(grads: Array, params: Array) -> Array:
        # Frozen and switched-off tensors have gradients too, which must not count towards the norm.
        grads = jnp.where(trains, grads, 0)
        norm, limit = jnp.sqrt((grads * grads).sum()), settings["clip_norm"]
        return grads * jnp.where((limit > 0) & (norm > limit), limit / norm, 1)

    def decay(updates: Array, params: Array) -> Array:
        return updates + settings["weight_decay"] * params

    if name == "adam":
        direction = optax.scale_by_adam(settings["beta1"], settings["beta2"], settings["epsilon"])
    elif name == "lion":
        direction = optax.scale_by_lion(settings["beta1"], settings["beta2"])
    else:
        direction = optax.trace(settings["beta1"])
    return optax.chain(
        optax.stateless(clip) if may_be_on(settings["clip_norm"]) else optax.identity(),
        direction,
        optax.stateless(decay) if may_be_on(settings["weight_decay"]) else optax.identity(),
        optax.scale_by_schedule(lambda done: -learning_rate(settings, steps, done)),
    )
