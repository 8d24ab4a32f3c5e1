"""A covered cell's forward pass in NumPy and float64, written apart from the Flax module so that it can check that.

It computes only the token at which the label is read, and only the *lead*: the logit of label 1 minus that of label 0.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from xorjax.parts.positions import POSITIONS
from xorjax.study.sequences import SequenceSpec
from xorjax.tasks.encoding import FIRST_TOKEN

Floats = NDArray[np.floating[Any]]

_NORM_EPSILON = 1e-5


class Float64Model:
    """One set of weights on all the rows of the table.

    The lead is `constant`, plus over all heads and keys the attention's weight times the key's *vote*.
    """

    def __init__(self, cell: SequenceSpec, params: Mapping[str, Any]) -> None:
        self.config = cell.model
        self.params = {name: np.asarray(tensor, np.float64) for name, tensor in params.items()}
        self.prefix = f"{self.config.kind}.0.self."

        tokens = cell.data.dataset.splits["test"][0].tokens
        states = self._embedded(tokens)
        self._query_at = 0 if cell.data.layout.mark_first else states.shape[1] - 1
        self._query_state = states[0, self._query_at]
        distances = np.abs(np.arange(states.shape[1]) - self._query_at)
        self._keys_at = np.flatnonzero(distances < (self.config.window or np.inf))
        self.states: Floats = states[:, self._keys_at]
        """The embedded tokens that the query sees, as (rows, keys, d_model)."""
        self.bits = np.select([tokens == FIRST_TOKEN, tokens > FIRST_TOKEN], [-1, 1])[:, self._keys_at]
        """Those tokens as -1 and 1, with 0 for the extra one."""

        outputs = self.params["embedding"][FIRST_TOKEN:] if self.config.tie_embeddings else self.params["output"]
        self._readout = outputs[1] - outputs[0]

    def leads(self) -> Floats:
        """Gives each row's lead."""
        if not any(self.config.stacks.values()):
            return np.full(len(self.states), self._query_state @ self._readout)
        scores, votes = self.scores(self.projected("k")), self.votes(self.projected("v"))
        return self.constant + (self.weights(scores) * votes).sum((-2, -1))

    @property
    def constant(self) -> float:
        """The part of the lead that does not pass through the heads."""
        return float((self.config.residual * self._query_state + self._tensor("o.b")) @ self._readout)

    def projected(self, name: str) -> Floats:
        """Gives the keys or the values, as (rows, keys, features of all heads)."""
        return self.states @ self._tensor(f"{name}.w") + self._tensor(f"{name}.b")

    def scores(self, keys: Floats) -> Floats:
        """Gives the scores of these keys, as (..., rows, heads, keys). A sink is one more key."""
        config, heads = self.config, self.config.heads
        q = (self._query_state @ self._tensor("q.w") + self._tensor("q.b")).reshape(heads, 1, -1)
        k = self._in_heads(keys)
        if config.qk_norm:
            q, k = _normalised(q) * self._tensor("q_norm.gain"), _normalised(k) * self._tensor("k_norm.gain")
        if config.positions == "rope":
            q = _rotated(q, np.array([self._query_at]), config.rope_base)
            k = _rotated(k, self._keys_at, config.rope_base)
        inverse_root = config.key_size**-0.5
        scales = {"none": 1, "sqrt_d": inverse_root, "log_n": np.log(len(self._keys_at)) * inverse_root}
        scores = (q * k).sum(-1) * scales[config.score_scale]
        if config.positions == "alibi":
            scores -= np.outer(2.0 ** (-8 * np.arange(1, heads + 1) / heads), np.abs(self._keys_at - self._query_at))
        return _with_key(scores, self._tensor("sink")[:, None]) if config.sink else scores

    def weights(self, scores: Floats) -> Floats:
        return softmax(scores, -1) if self.config.softmax else scores

    def votes(self, values: Floats) -> Floats:
        """Gives what each of these values adds to the lead at a weight of 1, laid out as the scores."""
        worth = self._tensor("o.w") @ self._readout
        if self.config.output_gate:
            worth = worth * expit(self._query_state @ self._tensor("gate.w"))
        votes = (self._in_heads(values) * worth.reshape(self.config.heads, 1, -1)).sum(-1)
        return _with_key(votes, 0) if self.config.sink else votes

    def _tensor(self, name: str) -> Any:
        """Gives a tensor of the attention. Without `bias`, its offsets are 0."""
        return 0 if name.endswith(".b") and not self.config.bias else self.params[self.prefix + name]

    def _embedded(self, tokens: NDArray[np.int32]) -> Floats:
        length, width = tokens.shape[1], self.config.d_model
        states = self.params["embedding"][tokens] * (np.sqrt(width) if self.config.scale_embeddings else 1)
        scheme = POSITIONS[str(self.config.positions)]
        if scheme.is_learned:
            return states + self.params[f"{self.config.kind}.positions"][:length]
        return states + scheme.table(length, width) if scheme.table else states

    def _in_heads(self, features: Floats) -> Floats:
        """Splits keys or values into (..., rows, heads, keys, width)."""
        split = features.reshape(*features.shape[:-1], self.config.key_heads, -1).swapaxes(-2, -3)
        return split.repeat(self.config.heads // self.config.key_heads, -3)


def _with_key(array: Floats, last: Any) -> Floats:
    return np.concatenate([array, np.broadcast_to(last, (*array.shape[:-1], 1))], -1)


def _normalised(x: Floats) -> Floats:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + _NORM_EPSILON)


def _rotated(x: Floats, positions: NDArray[np.int64], base: float) -> Floats:
    """Applies RoPE, with each pair of features as one complex number."""
    half = x.shape[-1] // 2
    angles = np.outer(positions, base ** (-np.arange(half) / half))
    pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], -1)
