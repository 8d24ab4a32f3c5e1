"""Beam search with a key-value cache, for one example. A width of 1 is greedy decoding."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from xorjax.core.runs import least_lead
from xorjax.models.architecture import Network
from xorjax.tasks.encoding import END, PAD


class _Beams(NamedTuple):
    index: Array  # type: ignore[assignment]
    last: Array
    """Each beam's token at `index`."""
    predicted_ids: Array
    log_probability: Array
    is_ended: Array
    cache: Any


def decode(
    network: Network,
    source: Array,
    prompt: Int[Array, " tokens"],
    width: int,
    length_penalty: Any,
    targets: Int[Array, " tokens"] | None = None,
) -> Int[Array, " tokens"]:
    """Continues a prompt, which is padded to the longest total length allowed.

    Entry t of the result is the token chosen after position t: PAD inside the prompt and after END.
    The best beam has the highest log probability over ((5 + length) / 6) ** length_penalty.
    Where the right result is given as `targets`, it loses every tie.
    """
    length, ids = len(prompt), network.output_ids
    prompt_length = (prompt != PAD).sum()
    memory, empty_cache = network.start_decoding(source, length)
    step = jax.vmap(partial(network.step, source, memory, length), (0, 0, None))

    def advance(beams: _Beams) -> _Beams:
        logits, cache = step(beams.cache, beams.last, beams.index)
        if targets is not None:
            is_right = jnp.arange(len(ids))[None] == targets[beams.index] - ids.start
            logits = jnp.where(is_right, logits - least_lead(logits), logits)
        in_prompt = beams.index + 1 < prompt_length
        # A beam with no choice to make has one continuation, which costs nothing.
        is_waiting = beams.is_ended | in_prompt
        only_first = jnp.where(jnp.arange(len(ids)) == 0, 0, -jnp.inf)
        gains = jnp.where(is_waiting[:, None], only_first[None], jax.nn.log_softmax(logits))
        scores, chosen = jax.lax.top_k((beams.log_probability[:, None] + gains).ravel(), width)

        def inherited(x: Array) -> Array:
            return x if width == 1 else x[chosen // len(ids)]

        token = jnp.where(inherited(is_waiting), PAD, chosen % len(ids) + ids.start)
        return _Beams(
            index=beams.index + 1,
            last=jnp.where(in_prompt, prompt[jnp.minimum(beams.index + 1, length - 1)], token),
            predicted_ids=inherited(beams.predicted_ids).at[:, beams.index].set(token),
            log_probability=scores.astype(jnp.float32),
            is_ended=inherited(beams.is_ended) | (token == END),
            cache=jax.tree.map(inherited, cache),
        )

    start = _Beams(
        index=jnp.int32(0),
        last=jnp.full(width, prompt[0]),
        predicted_ids=jnp.full((width, length), PAD, jnp.int32),
        log_probability=jnp.full(width, -jnp.inf, jnp.float32).at[0].set(0),
        is_ended=jnp.zeros(width, bool),
        cache=jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), empty_cache),
    )
    beams = jax.lax.while_loop(lambda beams: (beams.index < length) & ~beams.is_ended.all(), advance, start)
    penalty = ((5 + (beams.predicted_ids != PAD).sum(1)) / 6) ** length_penalty
    return beams.predicted_ids[jnp.argmax(beams.log_probability / penalty)]
