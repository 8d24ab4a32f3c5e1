"""The slot for a mixer. Every built-in one goes through the first tests, and so does one that these tests list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.helpers import loss_and_gradient, model_with, transformer_cells
from tests.models.networks import stepwise_logits
from tests.parts import own_parts
from xorjax import InputError
from xorjax.models import Transformer, TransformerConfig
from xorjax.parts.mixers import MIXERS
from xorjax.plugins.finding import Switch
from xorjax.study.describing import idle_keys
from xorjax.study.spec import part_of
from xorjax.training.planning import make_group

TOKENS = np.array([5, 9, 4, 7, 7, 12])


def leaky_sum(x, param, scan, keep=0.9):
    width = x.shape[1]
    written = x @ param("w", (width, width), spread=width**-0.5)
    return scan(lambda state, token: (keep * state + token,) * 2, jnp.zeros(width), written)


def running_mean(x, real, causal, layer, param, show, divides: Switch = True):
    seen = real[None] & (np.tri(len(x), dtype=bool) | (not causal))
    weights = seen / jnp.where(divides, seen.sum(1, keepdims=True).clip(1), 1)
    show("weights", weights)
    return weights @ x * param("scales", (2, x.shape[1]), init=1.0)[layer % 2][None]


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    """Does what a line in the list of mixers does."""
    for function in (leaky_sum, running_mean):
        monkeypatch.setitem(MIXERS.built_in, function.__name__, function)


every_mixer = pytest.mark.parametrize("name", dict.fromkeys([*MIXERS.built_in, "leaky_sum"]))


def cells_of(name="leaky_sum", train=(), **settings):
    return transformer_cells({"kind": "decoder", "layers": 2, "mixer": name} | settings, train)


def random_params(cell):
    rng = np.random.default_rng(0)
    return {name: np.array(rng.normal(t.centre, 0.4, t.shape), np.float32) for name, t in cell.tensors.items()}


@every_mixer
def test_a_mixer_passes_the_checks_of_a_plug_in(name):
    part = part_of(*cells_of(name), "mixer")
    assert "no leak of the future or of padding" in MIXERS.check(part.bound, part.numbers, part.sizes)


@every_mixer
def test_decoding_equals_the_full_pass(name):
    (cell,) = cells_of(name)
    network = cell.architecture.network(random_params(cell))
    stepwise, whole = jax.jit(lambda t: (stepwise_logits(network, None, t), network.logits(None, t)))(TOKENS)
    np.testing.assert_allclose(stepwise, whole, atol=2e-4)


@pytest.mark.slow
@every_mixer
def test_saving_round_trips(name, tmp_path):
    (cell,) = cells_of(name)
    model = model_with(cell, random_params(cell))
    loaded = xorjax.minimal.load(model.save(tmp_path))
    assert loaded.config == model.config
    np.testing.assert_array_equal(loaded.logits(["1 2 3"]), model.logits(["1 2 3"]))


def test_a_mixer_equals_its_loop_and_its_scan_skips_padding():
    bare = {"kind": "decoder", "layers": 1, "d_model": 6, "norm": "none", "feed_forward": False, "positions": "none"}
    config = TransformerConfig(**bare, scale_embeddings=False, mixer="leaky_sum", **{"mixer.keep": 0.5})
    tokens = np.array([4, 0, 5, 6])
    logits, variables = jax.jit(Transformer(config, 9).init_with_output)(jax.random.key(0), tokens)
    assert set(variables["params"]) == {"embedding", "decoder.0.self.mixer.w"}

    table, w = (np.float64(variables["params"][name]) for name in ("embedding", "decoder.0.self.mixer.w"))
    state = np.zeros(6)
    for position in np.flatnonzero(tokens):
        state = 0.5 * state + table[tokens[position]] @ w
        np.testing.assert_allclose(logits[position], (table[tokens[position]] + state) @ table.T, atol=1e-5)


def test_options_are_factors_and_the_default_mixer_changes_no_cell():
    plain, slow, fast = transformer_cells({"kind": "decoder"}, mixer=["attention", "leaky_sum"], keep=[0.5, 0.9])
    (unstated,) = transformer_cells({"kind": "decoder"})
    assert (plain.id, plain.parts) == (unstated.id, ())
    assert [cell.settings["mixer.keep"] for cell in (slow, fast)] == [0.5, 0.9]
    assert slow.static_key == fast.static_key != plain.static_key
    assert len({plain.id, slow.id, fast.id}) == 3


@pytest.mark.slow
def test_cells_that_differ_in_a_mixers_switch_share_a_program():
    cells = transformer_cells({"mixer": "running_mean"}, divides=[True, False])
    assert cells[0].static_key == cells[1].static_key
    shared = [float(loss_and_gradient(make_group(cells), cell)[0]) for cell in cells]
    assert shared[0] != shared[1]
    np.testing.assert_allclose(shared[1], loss_and_gradient(make_group(cells[1:]), cells[1])[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 2}, "window = 2 acts on attention, which mixer = 'leaky_sum' replaces"),
        ({"attention": own_parts.tempered}, "attention = 'tempered' acts on attention"),
        ({"logit_bias": "ascender"}, "logit_bias = 'ascender' acts on attention"),
        ({"qk_norm": True}, "qk_norm = true acts on attention"),
        ({"positions": "rope"}, "positions = 'rope' acts on attention"),
        ({"frozen": ["v"]}, "freezing v acts on attention"),
        ({"positions": own_parts.stretched}, "no queries and keys"),
        ({"kind": "encoder"}, "one direction, so it needs kind = 'decoder'"),
        ({"kind": "encoder_decoder", "mixer": "running_mean", "short_conv": 2}, "short_conv = 2 acts on attention"),
        ({"mixer": "leaky_sun"}, "Did you mean 'leaky_sum'"),
        ({"mixer": leaky_sum}, "unknown mixer"),
    ],
)
def test_what_means_nothing_with_a_mixer_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        cells_of(**settings)


def test_a_model_without_attention_claims_no_heads():
    (cell,) = cells_of(heads=3)
    model = model_with(cell, random_params(cell))
    assert {"model.heads", "model.d_k", "model.sink", "model.attention"} <= idle_keys(cell)
    assert model.attention() == {}
    assert [name for name in model.activations() if ".0.self." in name] == [
        "decoder.0.self.output",
        "decoder.0.self.residual",
    ]
    assert "3 heads" not in repr(model)


@pytest.mark.slow
def test_an_encoder_decoder_keeps_its_cross_attention_and_the_keys_that_act_on_it():
    (cell,) = cells_of("running_mean", kind="encoder_decoder", qk_norm=True)
    network, source = cell.architecture.network(random_params(cell)), np.array([6, 8, 3, 0])
    assert idle_keys(cell) & {"model.heads", "model.qk_norm", "model.window"} == {"model.window"}
    assert list(jax.eval_shape(network.attentions, source, TOKENS)[1]) == ["decoder.0.cross", "decoder.1.cross"]
    stepwise = jax.jit(lambda: stepwise_logits(network, source, TOKENS))()
    np.testing.assert_allclose(stepwise, jax.jit(network.logits)(source[:3], TOKENS), atol=2e-4)


def test_only_a_mixers_matrices_are_matrices_to_an_optimiser():
    for name, tensor, kind in [("leaky_sum", "w", "matrix"), ("running_mean", "scales", "other")]:
        (cell,) = cells_of(name)
        roles = cell.architecture.tensor_roles({name: tensor.shape for name, tensor in cell.tensors.items()})
        assert dict(roles["kinds"])[f"decoder.0.self.mixer.{tensor}"] == kind


@pytest.mark.slow
def test_a_study_trains_and_reports_a_mixer_beside_attention(tmp_path, plain_figures):
    study = {
        "seeds": 2,
        "task": {"name": "copy", "length": 2, "train_size": 60, "test_size": 12},
        "model": {"kind": "decoder", "layers": 1, "d_model": 8, "heads": 2, "mixer.keep": 0.5},
        "train": {"steps": 60, "warmup": 5, "learning_rate": 0.02, "diagnostics": True},
        "grid": {"mixer": ["attention", "leaky_sum"]},
    }
    results = xorjax.sweep.run(study, out=tmp_path, quiet=True)
    runs = results.runs.set_index("mixer")
    assert runs.loc["leaky_sum", "attention_entropy"].isna().all()
    assert runs.loc["attention", "attention_entropy"].notna().all()

    first = runs.loc["leaky_sum"].iloc[0]
    model = xorjax.sweep.load(tmp_path).model(cell=1, seed=0)
    assert model.config["keep"] == 0.5
    assert model.losses[-1] < 0.8 * model.losses[0]
    assert model.evaluate()["nll"] == pytest.approx(first.nll, rel=1e-4)
    assert "leaky_sum" in (tmp_path / "report.html").read_text()
