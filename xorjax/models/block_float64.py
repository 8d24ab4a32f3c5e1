"""The block's equations as written, in NumPy float64. It rechecks every witness and makes predictions."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.models.block_config import NORM_EPSILON, BlockConfig


def logits(config: BlockConfig, params: Mapping[str, ArrayLike], tokens: ArrayLike) -> NDArray[np.float64]:
    """Shape (..., rows), where `...` are any leading axes that the tensors share, such as seeds."""
    p = {name: np.asarray(params[name], np.float64) for name in config.tensors}
    head_b = p.pop("head_b")[..., None]
    p = {name: tensor[..., None, None, :] for name, tensor in p.items()}
    token_axis, feature_axis = -2, -1

    x = np.asarray(tokens, np.float64)
    if config.positional_encoding:
        x = x + np.sin(np.arange(x.shape[1]))
    q, k, v = (p[f"w_{part}"] * x[:, :, None] + p[f"b_{part}"] for part in "qkv")

    a = q[..., :1, :] * k / np.sqrt(config.d_k)
    if config.scoring == "dot":
        a = a.sum(feature_axis, keepdims=True)
    if config.softmax:
        axis = token_axis if config.scoring == "dot" else feature_axis
        a = np.exp(a - a.max(axis, keepdims=True))
        a /= a.sum(axis, keepdims=True)
    y = (a * v).sum(token_axis, keepdims=True)

    if config.layer_norm:
        deviation = np.sqrt(y.var(feature_axis, keepdims=True) + NORM_EPSILON)
        y = (y - y.mean(feature_axis, keepdims=True)) / deviation * p["gain"] + p["offset"]
    result: NDArray[np.float64] = (y * p["head_w"]).sum((token_axis, feature_axis)) + head_b
    return result


def probabilities(config: BlockConfig, params: Mapping[str, ArrayLike], tokens: ArrayLike) -> NDArray[np.float64]:
    """P(label 1) for each row."""
    result: NDArray[np.float64] = np.exp(-np.logaddexp(0, -logits(config, params, tokens)))
    return result
