"""Runs every part, built in or plugged in, through what must hold of all of them."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from examples.deltanet import deltanet
from examples.my_attention import squared
from tests.helpers import model_with, one_run, transformer_cells
from tests.models.networks import EVERY_OPTION, stepwise_logits
from tests.parts import own_parts
from tests.tiers import tiered
from xorjax.minimal import load
from xorjax.parts.attention import ATTENTIONS
from xorjax.parts.mixers import MIXERS
from xorjax.parts.mixers.recurrent import NAMED_FORMS
from xorjax.tasks.encoding import FIRST_TOKEN, PAD
from xorjax.training.planning import make_group

PLUG_INS = {"attention": own_parts.tempered, "positions": own_parts.stretched, "norm_type": own_parts.dynamic_tanh}
PLUG_INS |= {"activation": own_parts.leaky_gate, "heat": 2.0}
CASES = {
    **{name: {"attention": name} for name in ATTENTIONS.built_in},
    **{name: {"activation": name} for name in ("silu", "swiglu", "geglu")},
    **{key: {key: EVERY_OPTION[key]} for key in ("qk_norm", "output_gate", "sink", "kv_heads", "window", "short_conv")},
    "mish": {"activation": jax.nn.mish},
    "rope_base": {"positions": "rope", "rope_base": 3.0},
    "init_scale": {"init_scale": 2.0},
    "squared": {"attention": squared, "power": 3.0},
    "deltanet as attention": {"attention": deltanet},
    "table": {"positions": own_parts.table, "kind": "encoder_decoder"},
    "every option": EVERY_OPTION | {"kind": "encoder_decoder"},
    "every option, encoder": EVERY_OPTION | {"kind": "encoder", "attention": "differential"},
    "every plug-in": PLUG_INS | {"kind": "encoder_decoder", "short_conv": 2, "window": 3},
    "linear, encoder-decoder": {"attention": "linear", "kind": "encoder_decoder", "kv_heads": 1, "short_conv": 2},
    **{name: {"mixer": name} for name in MIXERS.built_in},
    "hybrid": EVERY_OPTION | {"mixer": "kda+attention", "reflections": 2, "negative_eigenvalues": True},
    "two mixers": {"mixer": "gla+deltanet", "qkv_conv": 0},
    "mixer plug-in": {"mixer": own_parts.leaky_sum, "keep": 0.5},
    "mixer outside scan": {"mixer": own_parts.shifted_sum},
    "mixer module": {"mixer": own_parts.GatedSum},
    "mixer in an encoder-decoder": {"mixer": own_parts.running_mean, "kind": "encoder_decoder"},
    "mixer in an encoder": {"mixer": own_parts.both_ways, "kind": "encoder"},
    "sigmoid with a bias": {"attention": "sigmoid", "logit_bias": "ascender", "neighbours": 2, "positions": "alibi"},
}
# A case that "every option" has too is left to `make test-release`.
SLOW = [name for name, model in CASES.items() if not model.items() <= EVERY_OPTION.items()]
# So is a named form of `recurrent`, which the hybrids have.
SLOW = [name for name in SLOW if name not in NAMED_FORMS]
TOKENS = np.array([5, 9, 4, 7, 7, 12])


@pytest.fixture(scope="module", params=tiered(CASES, quick=["gated_linear"], slow=SLOW))
def name(request):
    """The tests of one case run together, so that they share its compiled code."""
    return request.param


@functools.cache
def cell_of(name, **more):
    return transformer_cells({"kind": "decoder", "layers": 2} | CASES[name] | more, task={"length": 6})[0]


def random_params(cell):
    rng = np.random.default_rng(0)
    return {name: np.array(rng.normal(t.centre, 0.4, t.shape), np.float32) for name, t in cell.tensors.items()}


@functools.partial(jax.jit, static_argnums=0)
def _logits(group, params, run, source, tokens):
    return group.learner(run, group.data()).network(params).logits(source, tokens)


@functools.partial(jax.jit, static_argnums=0)
def _stepwise_logits(group, params, run, source, tokens):
    return stepwise_logits(group.learner(run, group.data()).network(params), source, tokens)


def logits_of(cell, source=TOKENS, tokens=TOKENS, group=None, compute=_logits):
    """Runs the cell as the engine does, alone or in a group. The tensors that only other cells have are random too."""
    group, rng = group or make_group([cell]), np.random.default_rng(1)
    params = {name: np.float32(rng.normal(size=shape)) for name, shape in group.layout.shapes} | random_params(cell)
    return np.asarray(compute(group, params, one_run(group, cell), source, tokens))


def test_masked_equals_absent(name):
    cell = cell_of(name)
    flipped = {key: not getattr(cell.model, key) for key in ("qk_norm", "output_gate", "bias")}
    other = {"window": 0 if cell.model.window else 2, "norm": "pre"}
    if cell.model.attention in ("softmax", "differential"):
        other |= {"sink": not cell.model.sink}
    if cell.model.attention in ("linear", "gated_linear", "deltanet"):
        del other["window"]
    if "attention" not in cell.model.mixers:
        flipped, other = {"bias": not cell.model.bias}, {"norm": "pre"}
    if cell.model.positions == "rope":
        other |= {"positions": "learned", "rope_base": 10_000.0}
    neighbour = dataclasses.replace(cell, model=cell.model.model_copy(update=flipped | other))
    for own, other in [(cell, neighbour), (neighbour, cell)]:
        masked = logits_of(own, group=make_group([own, other]))
        np.testing.assert_allclose(masked, logits_of(own), atol=2e-4)


def test_nothing_leaks_from_padding_or_the_future(name):
    cell = cell_of(name)
    padded, altered = np.where(np.arange(6) < 4, TOKENS, PAD), np.where(np.arange(6) < 4, TOKENS, FIRST_TOKEN + 2)
    np.testing.assert_allclose(logits_of(cell, padded, padded)[:4], logits_of(cell, TOKENS[:4], TOKENS[:4]), atol=2e-4)
    is_causal = np.allclose(logits_of(cell, tokens=altered)[:4], logits_of(cell)[:4], atol=1e-5)
    assert is_causal == (cell.model.kind != "encoder")


def test_cached_decoding_equals_the_full_pass(name):
    cell = cell_of(name, **({"kind": "decoder"} if CASES[name].get("kind") == "encoder" else {}))
    source = np.array([6, 8, 3, PAD])
    np.testing.assert_allclose(logits_of(cell, source, compute=_stepwise_logits), logits_of(cell, source), atol=2e-4)


def test_saving_round_trips(name, tmp_path):
    cell = cell_of(name)
    model = model_with(cell, random_params(cell))
    loaded = load(model.save(tmp_path), **{key: value for key, value in CASES[name].items() if callable(value)})
    assert loaded.config == model.config
    np.testing.assert_allclose(jax.jit(loaded._network.logits)(TOKENS, TOKENS), logits_of(cell), atol=2e-4)
