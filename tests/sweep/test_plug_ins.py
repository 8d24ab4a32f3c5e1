import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import transformer_cells
from tests.models.networks import stepwise_logits
from xorjax import CheckpointError, InputError
from xorjax.minimal import fit, load
from xorjax.models.transformer.architecture import TransformerNetwork
from xorjax.models.transformer.context import plain_context
from xorjax.training.trainer import checks_of

DECAY = """
import jax.numpy as jnp
POWER = 1
def decay(q, param, rate=0.1):
    at = jnp.arange(q.shape[1])
    return -param("slope", q.shape[0], init=rate)[:, None, None] * jnp.abs(at[:, None] - at[None])[None] ** POWER
"""


def centroid(x, scale=1.0):
    return scale * (x @ x.mean(0))[None]


def cells(bias, kind="decoder", **grid):
    return transformer_cells({"kind": kind, "logit_bias": bias}, **grid)


@pytest.mark.parametrize(
    ("bias", "kind", "message"),
    [
        (centroid, "decoder", "leaks the future.*Also, it leaks padding"),
        (centroid, "encoder", "'centroid': it leaks padding"),
        (lambda x, param: param("gain") * centroid(x), "decoder", "leaks the future"),
        (lambda x: jnp.eye(len(x)) * len(x), "encoder", "more padding moves"),
        (lambda k: jnp.linalg.norm(k[:, :, None] - k[:, None], axis=-1), "encoder", "not finite"),
        (lambda x: x, "encoder", r"has shape \(4, 8\); expected \(2, 4, 4\)"),
        (lambda x, param: param("table", len(x))[None], "encoder", "depend on the number of tokens"),
        (lambda x: None, "encoder", "should be an array"),
        (lambda x: 1 / 0, "encoder", r"ZeroDivisionError.*test_plug_ins.py, line"),
        (lambda states: 0, "encoder", "takes some of the arguments"),
        (lambda x, _hidden=2: 0, "encoder", "'_hidden' is taken"),
        ("ascendr", "encoder", "Did you mean 'ascender'"),
        ("absent.py:f", "encoder", "no such file"),
    ],
)
def test_a_faulty_bias_is_caught_before_training(bias, kind, message):
    with pytest.raises(InputError, match=message):
        cells(bias, kind)


def test_a_bias_that_looks_ahead_but_minds_padding_suits_an_encoder_alone():
    def ahead(x, visible):
        return (x @ (visible[-1] @ x))[None]

    assert "sees the future" in checks_of([cells(ahead, "encoder")[0]])[0]
    with pytest.raises(InputError, match="leaks the future"):
        cells(ahead, "encoder_decoder")


def test_options_are_factors_floats_share_a_program_and_edits_change_ids(tmp_path):
    def grid(source):
        (tmp_path / "mine.py").write_text(source)
        return transformer_cells(logit_bias=["none", f"{tmp_path}/mine.py:decay"], rate=[0.1, 0.5])

    plain, slow, fast = grid(DECAY)
    assert slow.static_key == fast.static_key != plain.static_key
    assert fast.tensors["encoder.0.self.bias.slope"].centre == 0.5
    assert [cell.id for cell in grid(DECAY)] == [plain.id, slow.id, fast.id]
    assert {cell.id for cell in grid(DECAY.replace("= 1", "= 2"))} & {plain.id, slow.id, fast.id} == {plain.id}


@pytest.mark.slow
def test_functions_that_differ_only_in_what_they_close_over_are_different_cells():
    def scaled(by):
        return lambda x: by * jnp.eye(len(x))

    def window(width):
        return lambda x: -9.0 * np.tri(len(x), k=-width)

    def jitted(slopes):
        helper = jax.jit(lambda x: slopes[:, None, None] * jnp.eye(len(x))[None])
        return lambda x: helper(x)

    biases = [scaled(1), scaled(2), window(30), window(35), jitted(np.float32([1, 2])), jitted(np.float32([2, 1]))]
    assert len({cell.id for cell in transformer_cells(task={"length": 40}, logit_bias=biases)}) == 6


def test_a_bias_may_branch_on_a_float():
    first, second = cells(lambda x, rate=1.0: jnp.eye(len(x)) * (rate if rate > 0 else 0), rate=[1.0, 2.0])
    assert first.static_key != second.static_key


def test_decoding_with_the_cache_gives_the_logits_of_the_whole_sequence():
    (cell,) = transformer_cells({"kind": "decoder", "logit_bias": "ascender", "neighbours": 2, "positions": "rope"})
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=t.shape).astype(np.float32) * 0.5 for name, t in cell.tensors.items()}
    context = plain_context(cell.model)._replace(numbers=cell.settings)
    network = TransformerNetwork(cell.architecture.module, params, context)
    source, tokens = jnp.zeros(0, int), jnp.asarray(rng.integers(4, 14, 7))

    def stepped(params):
        own = dataclasses.replace(network, params=params)
        return stepwise_logits(own, source, tokens), own.logits(source, tokens)

    np.testing.assert_allclose(*jax.jit(stepped)(params), atol=1e-4)


@pytest.mark.slow
def test_a_saved_model_finds_its_bias_only_where_that_is_safe(tmp_path):
    file = tmp_path / "mine.py"
    (tmp_path / "beside_the_bias.py").write_text("POWER = 1")
    file.write_text(DECAY.replace("POWER = 1", "from beside_the_bias import POWER"))
    config = {"kind": "encoder", "layers": 1, "d_model": 8, "logit_bias": f"{file}:decay", "rate": 0.3}
    model = fit("majority", config=config | {"train_size": 100, "test_size": 10}, seeds=1, steps=10)
    expected, saved = model.predict_proba(["1 0 1"]), model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(saved).predict_proba(["1 0 1"]), expected)
    assert load(saved).config == model.config

    (attention,) = model.attention("1 0 1").values()
    assert list(attention.terms) == ["base", "decay"]
    np.testing.assert_allclose(jax.nn.softmax(sum(attention.terms.values())), attention.weights, atol=1e-5)

    with pytest.raises(CheckpointError, match="needs its logit bias"):
        load(model.save(tmp_path)).predict(["1"])
    moved = file.rename(tmp_path / "moved.py")
    with pytest.raises(CheckpointError, match="needs its logit bias"):
        load(saved).predict(["1"])
    np.testing.assert_array_equal(load(saved, logit_bias=f"{moved}:decay").predict_proba(["1 0 1"]), expected)


@pytest.mark.slow
def test_a_saved_model_refuses_a_bias_that_computes_something_else_from_the_same_source(tmp_path):
    def reaching(window, power=1.0):
        def decay(x, param):
            distance = np.abs(np.arange(len(x))[:, None] - np.arange(len(x)))
            return jnp.where(distance > window, -1e9, -param("slope", init=1.0) * distance**power)

        return decay

    config = {"kind": "encoder", "layers": 1, "d_model": 8, "train_size": 100, "test_size": 10, "length": 31}
    saved = fit("majority", config=config | {"logit_bias": reaching(26)}, seeds=1, steps=2).save(tmp_path)
    load(saved, logit_bias=reaching(26)).predict(["1"])
    for changed in (reaching(26, 1.001), reaching(28)):
        with pytest.raises(CheckpointError, match="not the code that trained this model"):
            load(saved, logit_bias=changed).predict(["1"])
