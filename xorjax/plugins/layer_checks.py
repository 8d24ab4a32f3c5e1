"""Checks that a part of a layer is safe to train and to score, at each length that the study has."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.core.tensors import Tensor
from xorjax.plugins.binding import Bound, Fault, Numbers
from xorjax.plugins.layer_probes import (
    Inputs,
    Place,
    Sizes,
    by_token,
    declared_tensors,
    meets_single_tokens,
    places,
    probe_inputs,
    values,
)
from xorjax.plugins.probing import TOLERANCE, are_finite, change, changes, cuts, moved_params, trying_tokens

_WINDOW = 4
_DRAWS = 3
_FEW_TOKENS = 128
_CUTS_OF_A_MASK = 6
_WORK_OF_ANY_CALL = 2**15


def check(bound: Bound, numbers: Numbers, sizes: Sizes) -> str:
    """Refuses a faulty part, and otherwise says what was checked."""
    if found := faults(bound, numbers, sizes):
        raise Fault(". Also, ".join(found))
    if any(sizes.causal):
        return "right shapes, finite gradients, no leak of the future or of padding"
    place = places(bound, sizes)[0]
    probe = _Probe(bound, numbers, sizes, place, sizes.lengths_at(place)[0])
    sees_future = not bound.part.takes("causal") and probe.future_leak()
    remark = " (it sees the future, as an encoder may)" if sees_future else ""
    return f"right shapes, finite gradients, no leak of padding{remark}"


def faults(bound: Bound, numbers: Numbers, sizes: Sizes) -> list[str]:
    """Describes what is wrong with a part in the first place, and at the first length, where anything is."""
    for place in places(bound, sizes):
        for tokens in sizes.lengths_at(place):
            if found := list(_Probe(bound, numbers, sizes, place, tokens).faults()):
                return found
    return []


class _Mask(NamedTuple):
    """Says which keys a query sees. Its fields are traced, so that one compiled probe serves all masks."""

    causal: bool
    real: int
    """How many tokens come before the padding."""
    window: int

    def inputs(self, arrays: Any) -> Inputs:
        at = jnp.arange(len(arrays[0]))
        behind = at[:, None] - at[None]
        visible = (at[None] < self.real) & (jnp.abs(behind) < self.window) & jnp.where(self.causal, behind >= 0, True)
        return Inputs._make([*arrays, visible])


class _Probe:
    """Runs a part in one place, on random tokens of one length."""

    def __init__(self, bound: Bound, numbers: Numbers, sizes: Sizes, place: Place, tokens: int) -> None:
        self.bound, self.numbers, self.sizes, self.place, self.tokens = bound, numbers, sizes, place, tokens
        self.arrays, self.replacements = (probe_inputs(sizes, tokens, seed)[:4] for seed in (0, 1))
        self.tensors = self._declared(tokens)
        self.params = moved_params(self.tensors)
        self.mask = _Mask(place.causal, tokens, tokens)
        probes = sum(len(sizes.lengths_at(each)) for each in places(bound, sizes))
        self.cuts = cuts(tokens, work=probes * (sizes.heads * tokens**2 + _WORK_OF_ANY_CALL))

    def faults(self) -> Iterator[str]:
        shorter = self._shorter_length()
        if shorter and self._declared(shorter) != self.tensors:
            yield "its parameters depend on the number of tokens, which varies; give them a fixed size"
        elif inputs := self._not_finite_for():
            yield f"its values or gradients are not finite for {inputs}; guard each norm, root and division"
        else:
            yield from self._leaks(shorter)

    def _declared(self, tokens: int) -> dict[str, Tensor]:
        with trying_tokens(tokens):
            return declared_tensors(self.bound, self.numbers, probe_inputs(self.sizes, tokens), self.place)

    def _shorter_length(self) -> int:
        """Finds a length to compare with, or gives 0. One that the study lacks serves only if the part accepts it."""
        own = [length for length in reversed(self.sizes.lengths_at(self.place)) if length < self.tokens]
        # Only that many tokens are compared, so it should be near. One of the study's own is compiled already.
        near = [length for length in own if 3 * length >= 2 * self.tokens]
        return next(filter(self._accepts, filter(None, [*near, self.tokens * 7 // 8, *own])), 0)

    def _accepts(self, tokens: int) -> bool:
        try:
            self._declared(tokens)
        except Exception:
            return False
        return True

    def _run(self, function: Any, arrays: Any, mask: _Mask) -> Any:
        with trying_tokens(len(arrays[0])):
            return jax.device_get(
                function(self.bound, self.place, self.params, tuple(arrays), mask, dict(self.numbers))
            )

    def _not_finite_for(self) -> str:
        """Names the inputs, if there are any, for which the values or the gradients are not finite."""
        lengths, tokens = self.sizes.lengths_at(self.place), self.tokens
        trained = [length for length in lengths if length <= self.sizes.longest_trained]
        function = _with_gradients if tokens in (lengths[0], *trained[-1:]) else _by_token
        inputs = {f"{tokens} random tokens": self.arrays}
        if tokens == lengths[0]:
            # These look for a division by zero, for which a few tokens will do.
            few = _FEW_TOKENS if tokens > _FEW_TOKENS and self._accepts(_FEW_TOKENS) else tokens
            inputs["identical tokens"] = [np.repeat(array[..., :1, :], few, -2) for array in self.arrays]
            inputs["zero vectors"] = [np.zeros_like(array[..., :few, :]) for array in self.arrays]
        masks = [self.mask._replace(real=real) for real in {tokens, min(tokens, self.sizes.fewest_tokens)}]
        for name, arrays in inputs.items():
            if not all(are_finite(self._run(function, arrays, mask)) for mask in masks):
                return name
        return ""

    def _leaks(self, shorter: int) -> Iterator[str]:
        is_token_wise, on = self.bound.part.kind.is_token_wise, f"on {self.tokens} tokens,"
        advice = "take every sum, mean and neighbourhood over `visible`"
        if is_token_wise:
            advice = "treat each token on its own, and read any position from `at`"
        if self.place.causal and (by := self.future_leak()):
            yield f"it leaks the future: {on} changing later ones moves earlier results by {by:.2g}; {advice}"
        if by := self._padding_leak():
            yield f"it leaks padding: {on} changing padded ones moves the others' results by {by:.2g}; {advice}"
        elif shorter and (by := self._difference(functools.partial(self._padded_and_not, shorter))):
            counting = advice if is_token_wise else "count tokens with `visible`, and draw no random numbers"
            yield f"it leaks padding: {on} more padding moves its results by {by:.2g}; {counting}"
        elif meets_single_tokens(self.bound, self.place) and (by := self._difference(self._together_and_alone)):
            yield f"it gives other results for one token at a time, as in decoding, by {by:.2g}; {advice}"
        if self.sizes.has_window and (by := self._window_leak()):
            yield f"it ignores `window`: {on} those outside it move its results by {by:.2g}; {advice}"

    def future_leak(self) -> float:
        mask = self.mask._replace(causal=True)
        return self._leak(mask, [(slice(cut, None), slice(cut)) for cut in self.cuts])

    def _padding_leak(self) -> float:
        # Under a causal mask the padding is future too, which has been tried already.
        counts = self.cuts[: 2 if self.place.causal else _CUTS_OF_A_MASK]
        leaks = (self._leak(self.mask._replace(real=real), [(slice(real, None), slice(real))]) for real in counts)
        return next(filter(None, leaks), 0.0)

    def _window_leak(self) -> float:
        window = max(1, min(_WINDOW, self.tokens // 2))
        pairs = [(slice(cut), slice(cut + window - 1, None)) for cut in self.cuts if cut + window <= self.tokens]
        return self._leak(self.mask._replace(window=window), pairs[:_CUTS_OF_A_MASK])

    def _leak(self, mask: _Mask, pairs: list[tuple[slice, slice]]) -> float:
        """Changes the first tokens of each pair, and says how far the results of the second move, if they do."""
        before = self._run(_by_token, self.arrays, mask)
        for changed, watched in pairs:
            arrays = [array.copy() for array in self.arrays]
            for array, replacement in zip(arrays, self.replacements, strict=True):
                array[..., changed, :] = 3 * replacement[..., changed, :] + 1
            if (by := change(before[watched], self._run(_by_token, arrays, mask)[watched])) > TOLERANCE:
                return by
        return 0.0

    def _difference(self, two_ways: Any) -> float:
        """Says how far two compiled forms of the part differ, if it is for the same token in each of a few draws.

        They round differently, which now and then tips a part's own choice, such as that of a nearest neighbour.
        """
        tolerance = TOLERANCE * max(1, self.tokens / 256)
        least: Any = np.inf
        for seed in range(_DRAWS):
            least = np.minimum(least, changes(*two_ways(probe_inputs(self.sizes, self.tokens, seed)[:4])).max(1))
            if least.max() <= tolerance:
                return 0.0
        return float(least.max())

    def _padded_and_not(self, real: int, arrays: Any) -> tuple[Any, Any]:
        mask, unpadded = self.mask._replace(real=real), [array[..., :real, :] for array in arrays]
        return self._run(_by_token, arrays, mask)[:real], self._run(_by_token, unpadded, mask)

    def _together_and_alone(self, arrays: Any) -> tuple[Any, Any]:
        return self._run(_by_token, arrays, self.mask), self._run(_each_alone, arrays, self.mask)


# These are compiled once for all the values of a part's traced options.
_compiled = functools.partial(jax.jit, static_argnums=(0, 1))


@_compiled
def _by_token(bound: Bound, place: Place, params: Any, arrays: Any, mask: _Mask, numbers: Numbers) -> Array:
    return by_token(bound, place, params, mask.inputs(arrays), numbers)


@_compiled
def _each_alone(bound: Bound, place: Place, params: Any, arrays: Any, mask: _Mask, numbers: Numbers) -> Array:
    def alone(at: Array) -> Array:
        token = [array[..., at, None, :] for array in arrays]
        return by_token(bound, place._replace(start=at), params, mask.inputs(token), numbers)[0]

    return jax.vmap(alone)(jnp.arange(len(arrays[0])))


@_compiled
def _with_gradients(bound: Bound, place: Place, params: Any, arrays: Any, mask: _Mask, numbers: Numbers) -> Any:
    def total(params: Any, arrays: Any) -> Array:
        inputs = mask.inputs(arrays)
        result = values(bound, place, params, inputs, numbers)
        seen = jnp.where(inputs.visible[None], result, 0) if bound.part.kind.is_square else result
        # Dividing first keeps masks near the least float from overflowing.
        return (seen / seen.size).sum()

    return jax.value_and_grad(total, (0, 1))(params, arrays)
