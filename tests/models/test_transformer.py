import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models.networks import random_network, stepwise_logits
from tests.tiers import tiered
from xorjax.core.tensors import count_params
from xorjax.models import Transformer, TransformerConfig
from xorjax.models.transformer.architecture import TransformerNetwork
from xorjax.models.transformer.context import plain_context
from xorjax.models.transformer.layers import Normalisation
from xorjax.models.transformer.tensors import tensors_of
from xorjax.parts import noise, positions
from xorjax.parts.attention.scores import SCORE_SCALES, attention_weights
from xorjax.tasks.encoding import END, MARK
from xorjax.training.decoding import decode

SOURCE = np.array([4, 5, 6, 3])
VARIANTS = [
    {"kind": "encoder_decoder", "positions": "sinusoidal", "score_scale": "log_n"},
    {"kind": "encoder_decoder", "positions": "learned", "softmax": False, "norm": "pre", "norm_type": "rms"},
    {"kind": "decoder", "positions": "rope", "d_k": 5, "d_v": 3, "tie_embeddings": False},
    {"kind": "decoder", "positions": "alibi", "softmax": False, "score_scale": "log_n", "residual": False},
]


@partial(jax.jit, static_argnums=0)
def _logits(module, params, source, tokens):
    return TransformerNetwork(module, params).logits(source, tokens)


def logits(network, tokens, source=SOURCE):
    return np.asarray(_logits(network.module, network.params, source, np.array(tokens)))


def on_device(network):
    return dataclasses.replace(network, params=jax.tree.map(jnp.asarray, network.params))


@pytest.mark.parametrize("settings", tiered(VARIANTS, quick=VARIANTS[2:3]))
def test_neither_the_future_nor_padding_leaks_and_the_cache_gives_the_same_logits(settings):
    network, tokens = on_device(random_network(**settings)), [2, 4, 5, 6, 7]
    whole, changed = logits(network, tokens), logits(network, [2, 4, 5, 8, 8])
    np.testing.assert_array_equal(whole[:3], changed[:3])
    assert np.abs(whole[3:] - changed[3:]).max() > 1e-3
    np.testing.assert_allclose(logits(network, [*tokens, 0, 0, 0], np.pad(SOURCE, (0, 2)))[:5], whole, atol=1e-4)
    stepwise = jax.jit(partial(stepwise_logits, network))
    np.testing.assert_allclose(stepwise(SOURCE, np.array(tokens)), whole, atol=1e-4)


def test_an_encoder_without_positions_ignores_order_and_padding():
    network = random_network(kind="encoder", positions="none", score_scale="log_n")
    np.testing.assert_allclose(logits(network, [6, 5, 4, 0, 0])[2::-1], logits(network, [4, 5, 6]), atol=1e-5)


@pytest.mark.parametrize("softmax", [True, False])
def test_hidden_weights_are_exactly_zero_and_an_empty_row_is_harmless(softmax):
    visible = jnp.array([[1, 1, 0], [0, 0, 0]], bool)

    def weights(q):
        scaled = SCORE_SCALES["log_n"](q, visible)
        return attention_weights(scaled @ jnp.array([[[1e5, 1e5, -1.0]]]), visible, softmax)

    q = jnp.full((1, 2, 1), -1e5)
    assert not np.asarray(weights(q))[0][~visible].any()
    assert weights(q)[0, 0, 0] == pytest.approx(0.5 if softmax else -1e10 * np.log(2))
    assert np.isfinite(jax.grad(lambda q: weights(q).sum())(q)).all()


@pytest.mark.slow
@pytest.mark.parametrize("norm_type", ["layer", "rms"])
def test_zero_vectors_identical_tokens_and_an_empty_source_give_finite_gradients(norm_type):
    network = random_network(layers=1, norm_type=norm_type, positions="none", score_scale="log_n")

    def total(params):
        return dataclasses.replace(network, params=params).logits(jnp.zeros(3, int), jnp.full(3, 4)).sum()

    gradient = jax.jit(jax.grad(total))
    for params in (network.params, jax.tree.map(np.zeros_like, network.params)):
        assert all(np.isfinite(grad).all() for grad in gradient(params).values())


@pytest.mark.parametrize(("scale", "factor"), [("none", 1), ("sqrt_d", 0.5), ("log_n", 0.5 * np.log(3))])
def test_score_scales(scale, factor):
    visible = jnp.array([[True, True, True, False]])
    scores = attention_weights(SCORE_SCALES[scale](jnp.ones((1, 1, 4)), visible) @ jnp.ones((1, 4, 4)), visible, False)
    assert scores[0, 0, 0] == pytest.approx(4 * factor)


def test_rope_is_a_complex_rotation_and_alibi_has_the_published_slopes():
    x = np.random.default_rng(0).normal(size=(1, 1, 6, 4)).astype(np.float32)
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.outer(np.arange(6), [1, 0.01]))
    expected = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(positions.rope(jnp.asarray(x), jnp.arange(6), 6), expected, atol=1e-5)
    np.testing.assert_allclose(
        positions.alibi(8, jnp.array([[3]]), 5)["ALiBi"][0, :, 0], -np.outer(0.5 ** np.arange(1, 9), [3, 2, 1, 0, 1])
    )


def test_rms_norm_does_not_centre():
    x, gain = np.arange(8, dtype=np.float32)[None, None], np.linspace(1, 2, 8)
    config = TransformerConfig(norm_type="rms")
    normalised = Normalisation(config).apply({"params": {"gain": gain}}, x, plain_context(config))
    np.testing.assert_allclose(normalised, x / np.sqrt(np.mean(x**2) + 1e-5) * gain, rtol=1e-5)


def test_dropout_is_unbiased_and_independent_between_steps_sites_and_neighbours():
    streams = [noise.substream(jnp.uint32(seed), jnp.int32(step)) for seed in (0, 1) for step in (0, 1)]
    masks = np.array([noise.dropout(jnp.ones(40_000), 0.3, stream, site) for stream in streams for site in "ab"])
    np.testing.assert_allclose((masks == 0).mean(1), 0.3, atol=0.01)
    np.testing.assert_allclose(masks.mean(1), 1, atol=0.015)
    assert np.abs(np.corrcoef([*masks, np.roll(masks[0], 1), np.roll(masks[0], 32)]) - np.eye(10)).max() < 0.02


@pytest.mark.slow
def test_the_linen_module():
    config = TransformerConfig(kind="decoder", layers=1, d_model=8, dropout=0.5, frozen=("q",))
    module, tokens = Transformer(config, vocabulary=9), jnp.array([2, 4, 5])
    shapes = jax.eval_shape(module.init, jax.random.key(0), tokens)["params"]
    assert sum(leaf.size for leaf in shapes.values()) == count_params(tensors_of(module)) + 72

    network = random_network(**config.model_dump())
    variables = {"params": jax.tree.map(jnp.asarray, network.params)}
    np.testing.assert_allclose(jax.jit(module.apply)(variables, tokens), logits(network, tokens), atol=1e-5)

    @jax.jit
    def gradient(key):
        return jax.grad(lambda v: module.apply(v, tokens, train=True, rngs={"dropout": key}).sum())(variables)["params"]

    one, other = gradient(jax.random.key(0)), gradient(jax.random.key(1))
    assert not one["decoder.0.self.q.w"].any()
    assert (one["embedding"] != other["embedding"]).any()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "prompt"), [("decoder", [7, 8, MARK]), ("encoder_decoder", [MARK])])
def test_beam_1_is_greedy_and_a_full_beam_is_brute_force(kind, prompt):
    ids, room, differences = range(END, END + 3), 4, 0
    base = random_network(kind=kind, layers=1, output_ids=ids)
    search = jax.jit(
        lambda params, width, penalty: decode(
            dataclasses.replace(base, params=params), SOURCE, jnp.array(prompt + [0] * (room - 1)), width, penalty
        ),
        static_argnums=1,
    )
    words = [w for n in range(1, room + 1) for w in itertools.product(ids, repeat=n) if END not in w[:-1]]
    words = [word for word in words if word[-1] == END or len(word) == room]
    for seed, penalty in itertools.product(range(8), (0.0, 0.6, 3.0)):
        network = random_network(seed, kind=kind, layers=1, output_ids=ids)

        def log_p(word, network=network):
            rows = logits(network, [*prompt, *word, *[0] * room][: len(prompt) + room])[len(prompt) - 1 :]
            return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)

        def found(width, network=network, penalty=penalty):
            return tuple(token for token in search(network.params, width, penalty).tolist() if token)

        greedy = ()
        while len(greedy) < room and END not in greedy:
            greedy += (END + int(log_p(greedy)[len(greedy)].argmax()),)
        scores = [
            sum(log_p(w)[t, token - END] for t, token in enumerate(w)) / ((5 + len(w)) / 6) ** penalty for w in words
        ]
        assert found(1) == greedy
        assert found(len(words) + 5) == words[np.argmax(scores)]
        differences += greedy != words[np.argmax(scores)]
    assert differences
