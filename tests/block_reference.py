"""The block, one scalar at a time in Python's own numbers. It shares no code with the package.

It works on complex numbers, so that a complex step gives gradients to float64 precision.
"""

import cmath
import math

import numpy as np


def _softmax(scores):
    top = max(score.real for score in scores)
    powers = [cmath.exp(score - top) for score in scores]
    return [power / sum(powers) for power in powers]


def logit(config, params, row):
    """`params` holds the tensors that train, as lists. The others take their frozen values."""
    width = config.d_k
    frozen = {"w_q": 1, "w_k": 1, "w_v": 1, "gain": 1, "head_w": 1}

    def at(name, d):
        return params[name][d] if name in params else frozen.get(name, 0)

    x = [token + (math.sin(j) if config.positional_encoding else 0) for j, token in enumerate(row)]
    q = [at("w_q", d) * x[0] + at("b_q", d) for d in range(width)]
    scores = [[q[d] * (at("w_k", d) * token + at("b_k", d)) / math.sqrt(width) for d in range(width)] for token in x]
    if config.scoring == "dot":
        totals = [sum(score) for score in scores]
        a = [[weight] * width for weight in (_softmax(totals) if config.softmax else totals)]
    else:
        a = [_softmax(score) if config.softmax else score for score in scores]
    y = [sum(a[j][d] * (at("w_v", d) * token + at("b_v", d)) for j, token in enumerate(x)) for d in range(width)]
    if config.layer_norm:
        mean = sum(y) / width
        deviation = cmath.sqrt(sum((value - mean) ** 2 for value in y) / width + 1e-5)
        y = [(y[d] - mean) / deviation * at("gain", d) + at("offset", d) for d in range(width)]
    return sum(y[d] * at("head_w", d) for d in range(width)) + at("head_b", 0)


def _as_lists(params):
    return {name: np.ravel(tensor).tolist() for name, tensor in params.items()}


def logits(config, params, tokens):
    return np.array([complex(logit(config, _as_lists(params), row)).real for row in np.asarray(tokens).tolist()])


def loss_gradient(config, params, tokens, labels):
    """Of the mean binary cross-entropy."""
    errors = 0.5 * (1 + np.tanh(logits(config, params, tokens) / 2)) - labels
    gradient = {}
    for name, tensor in params.items():
        entries = []
        for d in range(np.size(tensor)):
            stepped = _as_lists(params)
            stepped[name][d] += 1e-30j
            slopes = [complex(logit(config, stepped, row)).imag / 1e-30 for row in np.asarray(tokens).tolist()]
            entries.append(np.mean(errors * slopes))
        gradient[name] = np.reshape(entries, np.shape(tensor))
    return gradient
