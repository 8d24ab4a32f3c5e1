"""The schedules of the learning rate. Every number may be traced."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from xorjax.parts.switching import Choice, choose
from xorjax.plugins.finding import PartKind

_WSD_DECAY_SHARE = 0.2

# Each gives the share of the peak rate after the warm-up. `progress` runs from 0 to 1, since Optax's schedules take
# no traced length, and `warmups` is the step over the length of the warm-up.
SCHEDULES = PartKind(
    "schedule",
    {
        "constant": lambda progress, warmups: jnp.ones_like(progress),
        "linear": lambda progress, warmups: optax.linear_schedule(1.0, 0.0, 1)(progress),
        "cosine": lambda progress, warmups: optax.cosine_decay_schedule(1.0, 1)(progress),
        "inverse_sqrt": lambda progress, warmups: warmups**-0.5,
        "wsd": lambda progress, warmups: jnp.minimum((1 - progress) / _WSD_DECAY_SHARE, 1),
    },
)


def make_schedule(schedule: Choice, peak: Any, warmup: Any, steps: int) -> optax.Schedule:
    """The learning rate rises linearly to its peak over the warm-up, and then follows the schedule."""
    warmup = jnp.maximum(warmup, 1)

    def rate(done: Array) -> Array:
        step = jnp.asarray(done, jnp.float32) + 1
        progress = (step - warmup) / jnp.maximum(steps + 1 - warmup, 1)
        share = choose(schedule, lambda name, progress: SCHEDULES[name](progress, step / warmup), progress)
        return peak * jnp.where(step < warmup, step / warmup, share)

    return rate
