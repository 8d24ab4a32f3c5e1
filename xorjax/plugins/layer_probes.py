"""Calls a part of a layer as a model would, at the study's sizes, to learn what it computes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from xorjax.core.tensors import Tensor
from xorjax.plugins.binding import Bound, Numbers
from xorjax.plugins.identity import program_digest
from xorjax.plugins.parameters import with_plain_start
from xorjax.plugins.probing import moved_params, trying_tokens


class Inputs(NamedTuple):
    """One example in one layer. Every kind of part is probed on arguments that are made from these."""

    x: Float[Array, "tokens d_model"]
    q: Float[Array, "heads tokens d_k"]
    k: Float[Array, "heads tokens d_k"]
    v: Float[Array, "heads tokens d_v"]
    visible: Bool[Array, "tokens tokens"]


class Place(NamedTuple):
    """Where in a model a part is called."""

    causal: bool = True
    layer: int = 0
    max_length: int = 0
    start: Any = 0
    """The position of the first token."""


class Sizes(NamedTuple):
    """What a probe needs to know of a model and its data."""

    d_model: int
    heads: int
    d_k: int
    d_v: int
    max_length: int
    causal: tuple[bool, ...] = (True, False)
    """For each of its stacks, whether that hides the future."""
    layers: int = 1
    has_window: bool = False
    lengths: tuple[tuple[int, ...], ...] = ()
    """For each of its stacks, the lengths that it meets, shortest first. By default, only `max_length`."""
    longest_trained: int = 0
    fewest_tokens: int = 1
    """How many tokens the shortest input has before its padding."""

    def lengths_at(self, place: Place) -> tuple[int, ...]:
        return self.lengths[self.causal.index(place.causal)] if self.lengths else (self.max_length,)


def probe_inputs(sizes: Sizes, tokens: int, seed: int = 0) -> Any:
    # Checkpoints hold figures that follow from these draws, and only RandomState promises never to change them.
    rng = np.random.RandomState(seed)
    shapes = ((tokens, sizes.d_model), *((sizes.heads, tokens, d) for d in (sizes.d_k, sizes.d_k, sizes.d_v)))
    arrays: Any = [*(rng.normal(size=shape).astype(np.float32) for shape in shapes), np.ones((tokens, tokens), bool)]
    return Inputs(*arrays)


def places(bound: Bound, sizes: Sizes) -> list[Place]:
    """Lists the model's stacks, with each layer if the part can tell those apart."""
    layers = range(max(sizes.layers, 1) if bound.part.takes("layer") else 1)
    return [Place(causal, layer, sizes.max_length) for causal in sizes.causal for layer in layers]


def meets_single_tokens(bound: Bound, place: Place) -> bool:
    """Whether a model may give the part some tokens alone: in decoding, or in its last layer the asked ones."""
    return bool(bound.part.kind.is_token_wise and (place.causal or bound.part.kind.key != "positions"))


def values(bound: Bound, place: Place, params: Any, inputs: Inputs, numbers: Numbers) -> Array:
    kind = bound.part.kind
    return kind.as_array(kind.call(bound, kind.arguments(inputs, place), numbers, lambda name, _: params[name]), inputs)


def declared_tensors(bound: Bound, numbers: Numbers, inputs: Inputs, place: Place) -> dict[str, Tensor]:
    kind, tensors = bound.part.kind, dict[str, Tensor]()

    def declare(name: str, tensor: Tensor) -> Array:
        tensors[name] = with_plain_start(name, tensor)
        return jnp.zeros(tensor.shape)

    jax.eval_shape(lambda inputs: kind.call(bound, kind.arguments(inputs, place), numbers, declare), inputs)
    return tensors


def programs(bound: Bound, numbers: Numbers, sizes: Sizes) -> list[Any]:
    """Digests what the part computes in each place and at each length."""
    # The model builds more around a part that takes one of these, even if the part ignores it.
    digests: list[Any] = [bound.part.takes("gate"), bound.part.takes("half_scores")]
    for place in places(bound, sizes):
        single = [1] if meets_single_tokens(bound, place) else []
        for tokens in [*reversed(sizes.lengths_at(place)), *single]:
            with trying_tokens(tokens):
                digests.append(_program(bound, dict(numbers), probe_inputs(sizes, tokens), place))
    return digests


def _program(bound: Bound, numbers: Numbers, inputs: Inputs, place: Place) -> list[Any]:
    """Digests the part's values, their gradient, the weights that it shows, and how its parameters start."""
    kind, tensors = bound.part.kind, declared_tensors(bound, numbers, inputs, place)
    params = {name: jax.ShapeDtypeStruct(tensor.shape, np.float32) for name, tensor in tensors.items()}
    # Each argument is an input of its own, since a model does not derive one from another as a probe does.
    arguments = jax.eval_shape(lambda inputs: kind.arguments(inputs, place), inputs)
    floats = {name: array for name, array in arguments.items() if array.dtype == np.float32}
    others = {name: array for name, array in arguments.items() if name not in floats}

    def outcome(params: Any, floats: Any, others: Any, numbers: Numbers) -> Any:
        def call(params: Any, floats: Any) -> tuple[Array, Any]:
            starts, maps = dict[str, Any](), dict[str, Array]()

            def lookup(name: str, tensor: Tensor) -> Any:
                starts[name] = tensor.centre, tensor.spread, tensor.trains
                return params[name]

            result = kind.call(bound, floats | others | place._asdict(), numbers, lookup, maps)
            return kind.as_array(result, inputs), (starts, maps.get("weights"))

        result, pull_back, besides = jax.vjp(call, params, floats, has_aux=True)
        return result, pull_back(jax.lax.optimization_barrier(result)), besides

    # A run stores the parameters in the order in which they are declared.
    return [list(tensors), program_digest(outcome, params, floats, others, numbers)]


def by_token(bound: Bound, place: Place, params: Any, inputs: Inputs, numbers: Numbers) -> Float[Array, "tokens n"]:
    """Gives the part's values with a row for each token. A term of the logits is reduced to a few sums."""
    result = values(bound, place, params, inputs, numbers)
    if bound.part.kind.is_square:
        seen = jnp.where(inputs.visible[None], result, 0)
        # Squashed, so that a mask's -1e9 does not drown the rest.
        squashed = jnp.sign(seen) * jnp.log1p(jnp.abs(seen))
        result = squashed @ np.random.RandomState(4).normal(size=(1, len(inputs.x), 2)).astype(np.float32)
    return jnp.moveaxis(result, -2, 0).reshape(len(inputs.x), -1)


def sample(bound: Bound, numbers: Numbers, sizes: Sizes) -> Any:
    """Gives the part's values on fixed tokens, in each place at its greatest length."""
    if not sizes.lengths:
        # This is the sample that checkpoints of 0.1.6 and earlier describe, which record no lengths.
        place = places(bound, sizes)[-1]
        return _sampled(values, bound, numbers, probe_inputs(sizes, min(sizes.max_length, 1024)), place)
    samples = []
    for place in places(bound, sizes):
        inputs = probe_inputs(sizes, tokens := sizes.lengths_at(place)[-1])
        if place.causal:
            inputs = inputs._replace(visible=np.tri(tokens, dtype=bool))
        samples.append(np.ravel(_sampled(by_token, bound, numbers, inputs, place)))
    return np.concatenate(samples)


def _sampled(function: Any, bound: Bound, numbers: Numbers, inputs: Inputs, place: Place) -> Any:
    with trying_tokens(len(inputs.x)):
        params = moved_params(declared_tensors(bound, numbers, inputs, place))
        return jax.jit(function, static_argnums=(0, 1))(bound, place, params, inputs, dict(numbers))
