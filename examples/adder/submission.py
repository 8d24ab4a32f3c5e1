"""The trained adder in AdderBoard's format. It needs only NumPy, and weights.json beside it."""

import json
from pathlib import Path

import numpy as np

VOCABULARY = 10
ROPE_PERIOD = 11
WIDTH = 11
"""How many digits each number is written with."""


class Decoder:
    """The model of adder.toml. It takes token ids, and gives at each position the logits of the next token."""

    def __init__(self, weights):
        self.weights = {name: np.array(values) for name, values in weights.items()}

    def __call__(self, tokens):
        radius = self.weights["radius"]
        angles = self.weights["arc"] / radius * np.linspace(-0.5, 0.5, VOCABULARY)
        embedding = radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        # One diagonal matrix serves the values, the feed-forward layer's input and the output.
        shared = self.weights["values"]

        x = embedding[tokens]
        x = x + self.attention_weights(x) @ (x * shared)
        x = x + np.tanh(x * shared) * self.weights["down"]
        return (x * shared) @ embedding.T

    def attention_weights(self, x):
        keys = x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
        angles = 2 * np.pi * np.arange(len(x)) / ROPE_PERIOD
        keys = turned(keys, np.cos(angles), np.sin(angles))
        queries = turned(keys, *self.weights["query"])

        scores = np.where(np.tri(len(x), dtype=bool), queries @ keys.T, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return shares / shares.sum(axis=-1, keepdims=True)


def turned(x, cos, sin):
    first, second = x.T
    return np.stack([first * cos - second * sin, first * sin + second * cos], axis=-1)


def generate(model, prompt, count):
    """Greedy decoding, for any model that maps tokens to logits."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def build_model():
    saved = json.loads(Path(__file__).with_name("weights.json").read_text(encoding="utf-8"))
    model = Decoder(saved["weights"])
    return model, {
        "name": "xorjax adder",
        "author": "xorjax",
        "params": sum(weight.size for weight in model.weights.values()),
        "architecture": "1-layer decoder, width 2, 1 head, RoPE of period 11, QK-norm, tanh feed-forward of 2",
        "tricks": [
            "circular digit embedding, tied to the output",
            "queries are keys, turned and stretched",
            "one diagonal matrix for the values, the feed-forward input and the output",
        ],
    }


def add(model, a, b):
    """Writes the prompt, lets the model continue it, and reads what it wrote as a number."""
    if not (0 <= a < 10**10 and 0 <= b < 10**10):
        raise ValueError(f"a and b must be from 0 to 9,999,999,999, not {a} and {b}")
    prompt = "0" + f"{a:0{WIDTH}}"[::-1] + f"{b:0{WIDTH}}"[::-1]
    answer = generate(model, [int(digit) for digit in prompt], WIDTH)
    return int("".join(map(str, reversed(answer))))
