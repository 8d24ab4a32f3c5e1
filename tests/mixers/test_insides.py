"""What a trained model with a mixer shows of itself, and what can be replaced in it."""

import numpy as np
import pytest

from tests.helpers import model_with, transformer_cells
from tests.parts.own_parts import leaky_sum
from tests.parts.test_invariants import random_params
from tests.tiers import tiered
from xorjax import InputError

TEXT, OTHER = "1 2 3 4", "5 6 3 4"
PLACE = "decoder.0.self"


def model_of(mixer, **settings):
    (cell,) = transformer_cells({"kind": "decoder", "mixer": mixer, "positions": "none"} | settings)
    return model_with(cell, random_params(cell))


def in_layer(model, text=TEXT):
    found = model.activations(text)
    return {name.removeprefix(f"{PLACE}."): array for name, array in found.items() if name.startswith(PLACE)}


@pytest.mark.slow
def test_the_state_follows_from_the_gates_and_the_weights_mix_the_values():
    found = in_layer(model_of("gated_deltanet"))
    assert list(found) == [
        *("q_conv_state", "q", "k_conv_state", "k", "v_conv_state", "v", "log_decay", "beta", "state"),
        *("read_gate", "weights", "heads", "output", "residual"),
    ]
    q, k, v, state = (found[name] for name in ("q", "k", "v", "state"))
    for head, t in np.ndindex(2, 4):
        decayed, key = np.exp(found["log_decay"][head, t + 1]) * state[t, head], k[head, t + 1]
        written = found["beta"][head, t + 1] * np.outer(key, v[head, t + 1] - key @ decayed)
        np.testing.assert_allclose(state[t + 1, head], decayed + written, atol=1e-5)
    np.testing.assert_allclose(found["weights"] @ v, np.einsum("thkv,htk->htv", state, q) / 2, atol=1e-5)


@pytest.mark.slow
def test_a_replaced_state_is_what_the_next_token_starts_from():
    model = model_of("deltanet", qkv_conv=0)
    other = in_layer(model, OTHER)["state"]
    patched = model.intervene({f"{PLACE}.state": lambda state: state.at[1].set(other[1])})
    np.testing.assert_allclose(patched.logits(TEXT)[2:], model.logits(OTHER)[2:], atol=1e-4)
    np.testing.assert_allclose(patched.logits(TEXT)[:2], model.logits(TEXT)[:2], atol=1e-4)
    assert not np.allclose(patched.logits(TEXT)[2:], model.logits(TEXT)[2:], atol=1e-2)

    np.testing.assert_allclose(patched.attention(TEXT)[PLACE].weights[:, :5, :5], in_layer(model)["weights"], atol=1e-5)

    forgetful = model.intervene({f"{PLACE}.beta": 0})
    assert not in_layer(forgetful)["state"].any()
    assert len(forgetful.predict([TEXT])) == 1
    with pytest.raises(InputError, match=r"read but not replaced.*q, k, v, beta, state"):
        model.intervene({f"{PLACE}.weights": 0})


def test_a_plug_in_shows_its_state_and_each_tokens_share():
    model = model_of(leaky_sum, keep=0.5, norm="none")
    found = in_layer(model)
    np.testing.assert_allclose(found["state"], found["output"])
    kept = np.tril(0.5 ** np.subtract.outer(np.arange(5), np.arange(5)))
    np.testing.assert_allclose(found["weights"], [kept / kept.sum(1, keepdims=True)], atol=1e-5)


@pytest.mark.parametrize(
    "name", tiered(["mamba2", "mlstm", "deltaproduct", "lstm", "gated_conv"], quick=["gated_conv"])
)
def test_the_report_shows_the_first_tokens_weights_of_a_long_input(name):
    model, text = model_of(name, heads=1), " ".join("1234" * 10)
    (whole,), (shown,) = model._attention(text, None).values(), model._attention(text, 24).values()
    assert not np.triu(whole.weights, 1).any()
    assert np.diagonal(whole.weights, 0, 1, 2).all()
    np.testing.assert_allclose(shown.weights, whole.weights[:, :24], atol=1e-4)


def test_a_model_without_attention_lists_none_of_its_keys():
    text = model_of("gated_conv").explain()
    assert "taps" in text
    assert not any(word in text for word in ("head", "sink", "softmax", "window"))
