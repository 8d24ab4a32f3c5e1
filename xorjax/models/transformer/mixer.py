"""The sublayer in which a function of parts/mixers, or a plug-in, stands in the place of self-attention."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from xorjax.models.transformer.context import Context, with_scanning
from xorjax.models.transformer.decoding import rereading
from xorjax.models.transformer.layers import PaddingMask, States, Sublayer
from xorjax.plugins.layer_part import Maps
from xorjax.plugins.linen import vmap_part


class Mixer(Sublayer):
    """Calls this layer's mixer. One that keeps all its memory in scans decodes from their states."""

    is_causal: bool
    layer: int

    def body(self, x: States, context: Context, padding_mask: PaddingMask) -> States:
        config, bound = self.config, self.config.mixer_of(self.layer)
        part = MixerPart(bound, name="mixer")
        sizes = {"d_model": config.d_model, "heads": config.heads, "d_k": config.key_size, "d_v": config.value_size}
        sizes["layers"] = config.stacks["decoder" if self.is_causal else "encoder"]

        def mix(context: Context, real: PaddingMask, x: States) -> tuple[States, Maps]:
            arrays = {"x": x, "real": jnp.broadcast_to(real[:, : x.shape[1]], x.shape[:2])}
            call = partial(part, bound.select(context.numbers), arrays, causal=self.is_causal, layer=self.layer)
            return with_scanning(self, context, partial(call, **sizes))

        if self.is_mutable_collection("intermediates") and not self.is_initializing():
            self._show(
                partial(mix, context, padding_mask), x, padding_mask, None if context.taps else context.shown_queries
            )
        if context.decoding and not bound.carries_state:
            on_all = partial(mix, context._replace(decoding=None), padding_mask)
            return rereading(self, x, context.decoding, lambda x: on_all(x)[0])
        if not context.may_have_gaps:
            return context.at_targets(mix(context, padding_mask, x)[0])
        # A mixer is promised that the padding comes last.
        order = jnp.argsort(~padding_mask, stable=True)
        mixed, _ = mix(context, jnp.take_along_axis(padding_mask, order, 1), _reordered(x, order))
        return _reordered(mixed, jnp.argsort(order))

    @nn.nowrap
    def _show(self, mix: Any, x: States, padding_mask: PaddingMask, queries: int | None) -> None:
        """Leaves each token's weight in "intermediates", for at least so many queries, with the mixer's other maps."""
        tokens = x.shape[1]
        queries = min(queries or tokens, tokens)
        read = queries if self.is_causal and self.config.mixer_of(self.layer).carries_state else tokens
        mixed, pull_back, maps = jax.vjp(mix, x[:, :read], has_aux=True)
        if "weights" not in maps:
            maps["weights"] = _influence(mixed, pull_back, queries)

        heads = max(shown.shape[1] for shown in maps.values())
        maps = {
            name: jnp.pad(shown[:, :, :queries], [(0, 0)] * 3 + [(0, tokens - read)]) for name, shown in maps.items()
        }
        maps = {name: jnp.broadcast_to(shown, (len(x), heads, queries, tokens)) for name, shown in maps.items()}
        visible = padding_mask[:, None] & (jnp.tri(queries, tokens, dtype=bool) | (not self.is_causal))[None]
        arrays = {"x": x, "visible": visible, "weights": maps.pop("weights"), "terms": {}, "maps": maps}
        self.sow("intermediates", "shown", arrays)


class MixerPart(nn.Module):
    """Holds a mixer's parameters, and gives its result on a batch with the maps that it shows."""

    bound: Any

    @nn.compact
    def __call__(self, numbers: Any, arrays: Any, **shared: Any) -> tuple[States, Maps]:
        return vmap_part(self, self.bound, numbers, arrays, **shared)


def _reordered(x: States, order: Array) -> States:
    return jnp.take_along_axis(x, order[..., None], 1)


def _influence(mixed: States, pull_back: Any, queries: int) -> Float[Array, "batch 1 queries keys"]:
    """Gives each token's share in a query's result, by how far the token's input can lengthen or shorten that."""

    def shares(query: Array) -> Array:
        (gradient,) = pull_back(jnp.zeros_like(mixed).at[:, query].set(mixed[:, query]))
        sizes = jnp.linalg.norm(gradient, axis=-1)
        return sizes / sizes.sum(-1, keepdims=True).clip(1e-30)

    return jax.lax.map(shares, jnp.arange(queries)).swapaxes(0, 1)[:, None]
