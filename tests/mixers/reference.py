"""Each mixer as its paper writes it: in float64, a token and a head at a time. `p` has one layer's tensors."""

import numpy as np
from scipy.special import expit as sigmoid

GATED_DELTANET = {"decay": "scalar", "erase": True, "write_gate": True, "negative_eigenvalues": False}
GATED_DELTANET |= {"unit_keys": True, "read_gate": "silu", "qkv_conv": 4, "reflections": 1}
PUBLISHED = {
    "recurrent": GATED_DELTANET,
    "gated_deltanet": GATED_DELTANET,
    "deltanet": GATED_DELTANET | {"decay": "none", "read_gate": "none"},
    "deltaproduct": GATED_DELTANET | {"decay": "none", "read_gate": "none", "reflections": 2},
    "kda": GATED_DELTANET | {"decay": "vector", "read_gate": "sigmoid"},
    "gla": GATED_DELTANET | {"decay": "sigmoid", "erase": False, "write_gate": False, "unit_keys": False},
}


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.logaddexp(x, 0)


def convolved(x, filters):
    return np.stack([np.convolve(column, taps)[: len(x)] for column, taps in zip(x.T, filters.T, strict=True)], 1)


def recurrent(x, p, heads, decay, erase, write_gate, negative_eigenvalues, unit_keys, read_gate, qkv_conv, reflections):
    def features(name, count):
        y = x @ p[name]
        y = silu(convolved(y, p[f"{name}_conv"]) if qkv_conv else y).reshape(len(x), heads, count, -1)
        return y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6) if unit_keys and name != "v" else y

    def alpha(token, head):
        if decay in ("none", "fixed"):
            return 1 - 2.0 ** (-5 - head) if decay == "fixed" else 1.0
        logits = (token @ p[f"{decay}_decay"]).reshape(heads, -1)[head]
        if decay == "sigmoid":
            return sigmoid(logits) ** (1 / 16)
        return np.exp(-np.exp(p["A_log"][head]) * softplus(logits + p[f"{decay}_dt_bias"].reshape(heads, -1)[head]))

    q, k, v = features("q", 1)[:, :, 0], features("k", reflections), features("v", reflections)
    d_k, y = q.shape[-1], np.zeros((len(x), heads, v.shape[-1]))
    for head in range(heads):
        state = np.zeros((d_k, v.shape[-1]))
        for t, token in enumerate(x):
            state = np.diag(alpha(token, head) * np.ones(d_k)) @ state
            for r, (key, value) in enumerate(zip(k[t, head], v[t, head], strict=True)):
                beta = sigmoid(token @ p["write_gate"][:, head * reflections + r]) if write_gate else 1
                if erase:
                    beta *= 2 if negative_eigenvalues else 1
                    state = (np.eye(d_k) - beta * np.outer(key, key)) @ state
                state = state + beta * np.outer(key, value)
            read = state.T @ q[t, head] / np.sqrt(d_k)
            y[t, head] = read / np.sqrt((read**2).mean() + 1e-5) * p["gain"]
    y = y.reshape(len(x), -1)
    if read_gate != "none":
        y = y * {"silu": silu, "sigmoid": sigmoid}[read_gate](x @ p["read_gate"])
    return y @ p["o"]


def mamba2(x, p):
    width, heads = len(p["gain"]), len(p["D"])
    z, xbc, dt = np.split(x @ p["in"], [width, -heads], 1)
    xbc = silu(convolved(xbc, p["conv"]) + p["conv_bias"])
    values, (b, c) = xbc[:, :width].reshape(len(x), heads, -1), np.split(xbc[:, width:], 2, 1)
    y = np.zeros_like(values)
    for head in range(heads):
        state = 0
        for t in range(len(x)):
            step = softplus(dt[t, head] + p["dt_bias"][head])
            state = np.exp(-np.exp(p["A_log"][head]) * step) * state + step * np.outer(values[t, head], b[t])
            y[t, head] = state @ c[t] + p["D"][head] * values[t, head]
    y = y.reshape(len(x), -1) * silu(z)
    return y / np.sqrt((y**2).mean(1, keepdims=True) + 1e-5) * p["gain"] @ p["o"]


def mlstm(x, p, heads):
    """With no running maximum, which float64 does not need."""
    q, k, v = ((x @ p[name]).reshape(len(x), heads, -1) for name in "qkv")
    write, forget = (15 * np.tanh((x @ p[name] + p[f"{name}_bias"]) / 15) for name in ("write_gate", "forget_gate"))
    y = np.zeros_like(v)
    for head in range(heads):
        memory = normaliser = 0
        for t in range(len(x)):
            i, f, query = np.exp(write[t, head]), sigmoid(forget[t, head]), q[t, head] / np.sqrt(q.shape[-1])
            memory = f * memory + i * np.outer(v[t, head], k[t, head])
            normaliser = f * normaliser + i * k[t, head]
            read = memory @ query / max(abs(normaliser @ query), 1)
            y[t, head] = (read - read.mean()) / np.sqrt(read.var() + 1e-6)
    return y.reshape(len(x), -1) * p["gain"] * sigmoid(x @ p["read_gate"]) @ p["o"]


def lstm(x, p):
    cell = hidden = np.zeros(x.shape[1])
    y = []
    for token in x:
        i, f, g, o = np.split(token @ p["in"] + hidden @ p["hidden"] + p["bias"], 4)
        cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
        y.append(hidden := sigmoid(o) * np.tanh(cell))
    return np.array(y)


def gated_conv(x, p):
    return x + (x @ p["read_gate"] + p["read_gate_bias"]) * (convolved(x, p["conv"]) + p["conv_bias"])


def mixed(name, x, p, heads, **options):
    """Gives the result of the built-in mixer of that name."""
    x, p = np.float64(x), {key: np.float64(tensor) for key, tensor in p.items()}
    if name in PUBLISHED:
        return recurrent(x, p, heads, **PUBLISHED[name] | options)
    return (
        mlstm(x, p, heads)
        if name == "mlstm"
        else {"mamba2": mamba2, "lstm": lstm, "gated_conv": gated_conv}[name](x, p)
    )
