import jax
import numpy as np
import pytest

from examples.deltanet import deltanet
from tests.helpers import transformer_cells
from tests.models import attention_reference as reference
from tests.models.networks import VOCABULARY, random_network
from tests.tiers import tiered
from xorjax import InputError
from xorjax.models import Transformer, TransformerConfig
from xorjax.parts.attention import ATTENTIONS
from xorjax.parts.attention.variants import softpick
from xorjax.plugins.layer_probes import LayerSizes, probe_inputs

BARE = {"norm": "none", "feed_forward": False, "positions": "none", "scale_embeddings": False, "heads": 4, "d_k": 4}
SHARED = {"qk_norm": True, "output_gate": True, "kv_heads": 2, "short_conv": 3, "positions": "rope", "rope_base": 7.0}
CASES = [
    *({"attention": name} for name in ("softmax", *ATTENTIONS.built_in)),
    *({"attention": name, "kind": "encoder"} for name in ("sigmoid", "relu", "softpick", "differential", "linear")),
    *({"attention": name, **SHARED} for name in ("linear", "gated_linear")),
    {"attention": "softpick", "window": 2, **SHARED},
    {"attention": "differential", "window": 4, "sink": True, **SHARED},
    {"attention": "softmax", "window": 3, "sink": True, "kind": "encoder", **SHARED},
]


def compare(tokens, **settings):
    network = random_network(**BARE | {"kind": "decoder"} | settings)
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, tokens)
    expected = reference.logits(network.params, network.module.config, tokens)
    np.testing.assert_allclose(jax.jit(network.module.apply)({"params": network.params}, tokens), expected, atol=3e-4)


@pytest.mark.parametrize("case", tiered(CASES, quick=CASES[-3:]), ids=lambda case: "-".join(map(str, case.values())))
def test_a_built_in_matches_the_loops(case):
    compare(7, **case)


@pytest.mark.parametrize(("name", "tokens"), [("linear", 67), ("gated_linear", 35)])
def test_chunks_join_up(name, tokens):
    compare(tokens, attention=name, layers=1, heads=1)


def test_the_example_deltanet_matches_the_loops():
    x, q, k, v, _ = probe_inputs(LayerSizes(d_model=6, heads=2, d_k=4, d_v=3, max_length=9), 9)
    w = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)
    mixed = deltanet(x, q, k, v, np.ones(9, bool), lambda *_, **__: w)
    np.testing.assert_allclose(mixed, reference.deltanet(x, q, k, v, w), atol=1e-4)


def test_softpick_does_not_overflow():
    def weights(scores):
        return softpick(scores, np.eye(2, dtype=np.float32)[None], np.ones((2, 2), bool), lambda weights: weights)

    scores = np.float32([[[500, 499], [-500, -500]]])
    np.testing.assert_allclose(weights(scores)[0], [jax.nn.softmax(scores[0, 0]), [0, 0]], atol=1e-6)
    assert np.isfinite(jax.jacobian(weights)(scores)).all()


@pytest.mark.parametrize("name", ["linear", "gated_linear"])
def test_a_linear_attention_holds_no_square_array(name):
    module = Transformer(TransformerConfig(kind="decoder", layers=1, attention=name), VOCABULARY)
    tokens = np.ones(1000, int)
    params = jax.eval_shape(module.init, jax.random.key(0), tokens)
    program = (
        jax.jit(jax.grad(lambda params, tokens: module.apply(params, tokens).sum())).lower(params, tokens).as_text()
    )
    assert "1000x32" in program
    assert "1000x1000" not in program


@pytest.mark.parametrize("name", ["sigmoid", "linear"])
def test_the_weights_in_a_report_are_those_that_mix_the_values(name):
    network = random_network(kind="decoder", layers=1, attention=name)
    (shown,) = jax.jit(lambda: network.attentions(None, np.arange(4, 9))[1])().values()
    q, k = np.float64(shown["q"]), np.float64(shown["k"])
    for head, row in np.ndindex(2, 5):
        seen = slice(row + 1)
        expected = reference.one_query(name, q[head, row], k[head, seen], np.eye(5)[seen], {}, 0, None, [])
        np.testing.assert_allclose(shown["weights"][head, row], expected, atol=1e-5)


def test_init_scale_scales_what_is_drawn_and_shares_a_program():
    plain, scaled = transformer_cells({"short_conv": 2}, init_scale=[1.0, 0.25])
    assert scaled.tensors == {name: t._replace(spread=t.spread / 4) for name, t in plain.tensors.items()}
    assert plain.static_key == scaled.static_key


def test_rope_base_is_for_the_cells_that_have_rope():
    cells = transformer_cells(positions=["none", "rope"], rope_base=[100.0, 10_000.0])
    assert ["model.rope_base" in cell.settings for cell in cells] == [False, True, True]
    assert cells[2].id == transformer_cells({"positions": "rope"})[0].id != cells[1].id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": "gated_linear"}, "needs kind = 'decoder'"),
        ({"attention": "gated_linear", "kind": "encoder_decoder"}, "needs kind = 'decoder'"),
        ({"attention": "linear", "window": 4}, "'linear' does not combine with window"),
        ({"attention": "linear", "positions": "alibi"}, "no logits to add to"),
        ({"attention": "linear", "logit_bias": "ascender"}, "no logits to add to"),
        ({"attention": "linear", "score_scale": "none"}, "no logits to scale"),
        ({"attention": "linear", "attention_dropout": 0.1}, "no weights to drop"),
        ({"attention": "sigmoid", "sink": True}, "no softmax for a sink"),
        ({"attention": "relu", "softmax": False}, "replaced the softmax"),
        ({"attention": "differential", "d_k": 3}, "must be even"),
        ({"attention": deltanet, "kind": "decoder", "window": 2}, "does not take `visible`"),
        ({"sink": True, "softmax": False}, "needs softmax = true"),
        ({"kv_heads": 3}, "does not divide heads"),
        ({"rope_base": 5.0}, "needs positions = 'rope'"),
    ],
)
def test_a_combination_that_means_nothing_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(settings)
