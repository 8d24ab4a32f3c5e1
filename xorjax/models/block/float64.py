"""The block's equations as written, in NumPy float64. It checks every verdict, and explains a model."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.models.block.config import NORM_EPSILON, BlockConfig

_TOKENS, _FEATURES = -2, -1


def attention(
    config: BlockConfig, params: Mapping[str, ArrayLike], tokens: ArrayLike
) -> tuple[NDArray[np.float64], ...]:
    """Gives the first token's q, and k, v and the weights, as arrays that broadcast to (..., rows, tokens, d_k)."""
    x = np.asarray(tokens, np.float64)
    if config.positional_encoding:
        x = x + np.sin(np.arange(x.shape[1]))
    q, k, v = (_spread(params[f"w_{part}"]) * x[:, :, None] + _spread(params[f"b_{part}"]) for part in "qkv")
    q = q[..., :1, :]

    a = q * k / np.sqrt(config.d_k)
    if config.scoring == "dot":
        a = a.sum(_FEATURES, keepdims=True)
    if config.softmax:
        axis = _TOKENS if config.scoring == "dot" else _FEATURES
        a = np.exp(a - a.max(axis, keepdims=True))
        a /= a.sum(axis, keepdims=True)
    return q, k, v, a


def logits(config: BlockConfig, params: Mapping[str, ArrayLike], tokens: ArrayLike) -> NDArray[np.float64]:
    """Gives logits of shape (..., rows), where `...` are any leading axes that the tensors share, such as seeds."""
    _, _, v, a = attention(config, params, tokens)
    y = (a * v).sum(_TOKENS, keepdims=True)
    if config.layer_norm:
        deviation = np.sqrt(y.var(_FEATURES, keepdims=True) + NORM_EPSILON)
        y = (y - y.mean(_FEATURES, keepdims=True)) / deviation * _spread(params["gain"]) + _spread(params["offset"])
    head_b = np.asarray(params["head_b"], np.float64)[..., None]
    result: NDArray[np.float64] = (y * _spread(params["head_w"])).sum((_TOKENS, _FEATURES)) + head_b
    return result


def probabilities(config: BlockConfig, params: Mapping[str, ArrayLike], tokens: ArrayLike) -> NDArray[np.float64]:
    """Gives P(label 1) for each row."""
    result: NDArray[np.float64] = np.exp(-np.logaddexp(0, -logits(config, params, tokens)))
    return result


def metrics(margins: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """Gives a run's metrics, from each row's logit times the sign of its label. The rows are the last axis."""
    with np.errstate(invalid="ignore"):
        losses = np.logaddexp(0, -margins)
    accuracy = np.where(np.isnan(margins).all(-1), np.nan, (margins > 0).mean(-1))
    return {"loss": losses.mean(-1), "accuracy": accuracy, "min_probability": np.exp(-losses.max(-1))}


def _spread(tensor: ArrayLike) -> NDArray[np.float64]:
    """Adds axes for the rows and the tokens."""
    return np.asarray(tensor, np.float64)[..., None, None, :]
