"""The `scan` and the `tap` that a part of a layer is given. The model decides how they run, and the part does not."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Container
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace
from jax import Array
from jax.tree_util import keystr

Step = Callable[[Any, Any], tuple[Any, Any]]
Tap = Callable[[str, Array], Array]
Form = Literal["parallel", "by_token", "forward_only", "steps_only"]
"""How scans run. The first suits XLA, and the second generated code. The third is the second without the means that
save memory in a gradient. The last is for probes, and never takes a parallel form."""

# The gradient keeps the state at the start of each block of tokens, and computes the others again.
_LEAST_BLOCK = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Scanning:
    """Says how the scans and the taps of one call run."""

    form: Form = "parallel"
    is_padded: bool = True
    """False promises that every token is real."""
    tap: Tap | None = None
    """Gets each activation that is `wanted` with its name, and gives the array to go on with."""
    wanted: Callable[[str], bool] = lambda name: False
    replaced: Container[str] = ()
    """The wanted activations that the tap changes."""
    states: dict[str, list[Array]] | None = None
    """In decoding, each scan takes its state from here, and leaves the next one."""
    is_first: Any = True
    """Whether decoding is at its first token, where each scan starts from its own state."""


class Scanner:
    """Serves one call of a part, on one example."""

    def __init__(self, scanning: Scanning, real: Array) -> None:
        self._scanning, self._real, self._tokens = scanning, real if scanning.is_padded else None, len(real)
        # The sublayer around the part has activations of these names.
        self._calls = Counter(["output", "residual", "weights"])
        self._trace: Any = current_trace()

    def tap(self, name: str, x: Array) -> Array:
        """Names an activation, so that a user can read it and replace it."""
        if self._trace is None:
            return x
        if not self.is_outermost:
            raise TypeError(
                f"the tap {name!r} lies inside a step or a transformation; return the array, and tap it then"
            )
        if name == "heads" and (jnp.ndim(x) != 3 or x.shape[1] != self._tokens):
            raise TypeError(f"the tap 'heads' has shape {jnp.shape(x)}; expected (heads, {self._tokens} tokens, width)")
        return self._tapped(self._unique(name), x)

    def scan(
        self,
        step: Step,
        state: Any,
        inputs: Any,
        *,
        reverse: bool = False,
        parallel: Callable[[Any], Any] | None = None,
        prefer_parallel: bool = False,
        name: str = "state",
    ) -> Any:
        """Gives the outputs of `jax.lax.scan` over the tokens, where padding leaves the state as it was.

        Args:
            reverse: Goes from the last token to the first, as only an encoder may.
            parallel: Gives the same outputs from the inputs, which are zero at padding, without a loop over the tokens.
            prefer_parallel: Whether that form is the quicker one in generated code too.
            name: That of the state among the activations.
        """
        shapes = [jnp.shape(array) for array in jax.tree.leaves(inputs)]
        if {shape[:1] for shape in shapes} != {(self._tokens,)}:
            raise TypeError(
                f"the inputs of scan need the {self._tokens} tokens on their first axis, and those of "
                f"linear_recurrence on their second; scan got {shapes}"
            )
        scanning, (state, inputs) = self._scanning, jax.tree.map(jnp.asarray, (state, inputs))
        if self.is_outermost and not reverse:
            name = self._unique(name)
            if scanning.states is not None:
                return self._from_kept_state(scanning.states, name, step, state, inputs)
            names = jax.tree.map_with_path(lambda path, _: keystr((name, *path), simple=True, separator="."), state)
            if any(map(scanning.wanted, jax.tree.leaves(names))):
                return self._with_tapped_states(names, step, state, inputs)
        if parallel and (scanning.form == "parallel" or (prefer_parallel and scanning.form != "steps_only")):
            return parallel(jax.tree.map(self._without_padding, inputs))
        loop = _in_blocks if scanning.form != "forward_only" and self._tokens >= 2 * _LEAST_BLOCK else jax.lax.scan
        flipped = partial(jax.tree.map, lambda array: array[::-1] if reverse else array)
        return flipped(loop(partial(_step_unless_padding, step), state, flipped((self._real, inputs)))[1])

    def untapped(self, function: Callable[[], Any]) -> Any:
        """Calls a function whose scans and taps are no part of the model's own computation."""
        trace, self._trace = self._trace, None
        try:
            return function()
        finally:
            self._trace = trace

    @property
    def is_outermost(self) -> bool:
        """Whether the part is outside any `vmap` or loop of its own, from which no array could be taken out."""
        return bool(current_trace() == self._trace)

    def _unique(self, name: str) -> str:
        self._calls[name] += 1
        return f"{name}#{self._calls[name]}" if self._calls[name] > 1 else name

    def _tapped(self, name: str, x: Array) -> Array:
        return self._scanning.tap(name, x) if self._scanning.tap and self._scanning.wanted(name) else x

    def _without_padding(self, x: Array) -> Array:
        return x if self._real is None else jnp.where(self._real.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.zeros_like(x))

    def _from_kept_state(self, states: dict[str, list[Array]], name: str, step: Step, start: Any, inputs: Any) -> Any:
        """Takes one step of decoding. If a probe gives several tokens, each takes that step on its own."""
        state, structure = jax.tree.flatten(start)
        if name in states:
            state = list(map(partial(jnp.where, self._scanning.is_first), state, states[name]))
        new_state, outputs = jax.vmap(partial(step, jax.tree.unflatten(structure, state)))(inputs)
        states[name] = [array[-1] for array in jax.tree.leaves(new_state)]
        return outputs

    def _with_tapped_states(self, names: Any, step: Step, state: Any, inputs: Any) -> Any:
        """Hands the tap each token's state. What it puts in the place of one is what the next token starts from."""
        is_replaced = any(name in self._scanning.replaced for name in jax.tree.leaves(names))

        def tapped_step(carry: Any, item: Any) -> tuple[Any, Any]:
            (state, history), (index, token) = carry, item
            state, output = _step_unless_padding(step, state, token)
            history = jax.tree.map(lambda rows, row: rows.at[index].set(row), history, state)
            if is_replaced:
                state = jax.tree.map(lambda name, rows: self._tapped(name, rows)[index], names, history)
            return (state, history), output

        empty = jax.tree.map(lambda array: jnp.zeros((self._tokens, *array.shape), array.dtype), state)
        items = jnp.arange(self._tokens), (self._real, inputs)
        (_, history), outputs = jax.lax.scan(tapped_step, (state, empty), items)
        jax.tree.map(self._tapped, names, history)
        return outputs


def _step_unless_padding(step: Step, state: Any, item: tuple[Array | None, Any]) -> tuple[Any, Any]:
    is_real, token = item
    new_state, output = step(state, token)
    return new_state if is_real is None else jax.tree.map(partial(jnp.where, is_real), new_state, state), output


def _in_blocks(step: Step, state: Any, inputs: Any) -> tuple[Any, Any]:
    """Scans as `jax.lax.scan` does. Its gradient holds about twice the root of the number of tokens in states."""
    tokens = len(jax.tree.leaves(inputs)[0])
    most = max(_LEAST_BLOCK, math.isqrt(tokens))
    # Blocks that divide the tokens save copying them.
    size = min(range(most, most // 2, -1), key=lambda size: -tokens % size)
    blocks = math.ceil(tokens / size)

    def split(x: Array) -> Array:
        # Copies of the last token fill the last block, and their outputs are dropped.
        spare = jnp.repeat(x[-1:], blocks * size - tokens, 0)
        return jnp.concatenate([x, spare]).reshape(blocks, size, *x.shape[1:])

    through_block = jax.checkpoint(partial(jax.lax.scan, step), prevent_cse=False)
    state, outputs = jax.lax.scan(through_block, state, jax.tree.map(split, inputs))
    return state, jax.tree.map(lambda y: y.reshape(blocks * size, *y.shape[2:])[:tokens], outputs)
