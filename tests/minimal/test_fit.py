import json

import jax.numpy as jnp
import numpy as np
import pytest

from tests import block_reference
from tests.helpers import FIVE_PARAMETERS, XOR_LABELS, XOR_TOKENS
from xorjax import InputError, NoModelFound
from xorjax.minimal import fit
from xorjax.models import AttentionBlock, BlockConfig
from xorjax.runner.options import task_study


def assert_solves_xor(model):
    logits = block_reference.logits(BlockConfig(**model.config), model.params, XOR_TOKENS)
    assert model.solved
    assert (logits * (2 * XOR_LABELS - 1) >= np.log(9)).all()


@pytest.mark.slow
def test_the_search_finds_five_parameters_and_proves_that_fewer_cannot():
    model = fit()
    assert (model.num_params, model.proved_minimal) == (5, True)
    assert model.config == {"scoring": "dot", "bias": True, **FIVE_PARAMETERS}
    assert_solves_xor(model)
    assert model.loss_steps.tolist() == list(range(1000))
    assert model.losses[-1] < 0.1 < model.losses[0]
    assert "weights + positional_encoding + softmax" in model.explain()


@pytest.mark.release
def test_the_tensor_search_finds_two_parameters_and_proves_that_one_cannot():
    model = fit(granularity="tensor", seeds=8)
    assert (model.num_params, model.proved_minimal) == (2, True)
    assert BlockConfig(**model.config).trained in (("b_v", "head_b"), ("b_k", "head_b"))
    assert_solves_xor(model)
    assert "fewer than 2 parameters is proved impossible" in model.note


@pytest.mark.slow
def test_a_search_that_finds_nothing_says_what_was_ruled_out():
    with pytest.raises(NoModelFound, match=r"Of the 256 cells .* \d+ proved impossible and\s+\d+\s+only"):
        fit("parity:3", seeds=1, steps=1)


def test_a_reference_config_that_fails_under_dot_says_why(tmp_path):
    config = {
        "D_k": 2,
        "weights": True,
        "bias": True,
        "positional_encoding": False,
        "softmax": True,
        "layer_norm": False,
    }
    (tmp_path / "case4.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for given in (config, json.dumps(config), tmp_path / "case4.json"):
        model = fit(config=given, seeds=2)
        assert not model.solved
        assert "Proved impossible" in model.note
        assert "featurewise" in repr(model)
    assert "featurewise" not in fit(config=config | {"scoring": "dot"}, seeds=2).note


def test_arrays_and_files_give_the_same_model_as_the_name(tmp_path, small_model):
    (tmp_path / "t.csv").write_text("y;a;b\n0;1;1\n1;0;1\n1;1;0\n0;0;0\n")
    options = {"config": small_model.config, "seeds": np.int64(2), "steps": 300}
    for model in (fit((XOR_TOKENS[::-1], XOR_LABELS), **options), fit(tmp_path / "t.csv", label="y", **options)):
        np.testing.assert_equal(model.params, small_model.params)


def test_predictions_take_any_convention_and_agree_with_the_linen_module(small_model):
    logits = AttentionBlock(BlockConfig(**small_model.config)).apply({"params": small_model.params}, XOR_TOKENS)
    for inputs in (XOR_TOKENS, XOR_TOKENS > 0, [[0, 0], [0, 1], [1, 0], [1, 1]]):
        np.testing.assert_allclose(small_model.predict_proba(inputs), 1 / (1 + np.exp(-logits)), atol=1e-4)
        assert small_model.predict(inputs).tolist() == XOR_LABELS.tolist()
    with pytest.raises(InputError, match=r"shape \(rows, 2\), got \(1, 3\)"):
        small_model.predict([[0, 1, 1]])


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"sofmax": False}}, "Did you mean 'softmax'"),
        ({"config": {"d_k": 0}}, "d_k = 0"),
        ({"config": {"d_k": [1, 2]}}, "one model"),
        ({"config": "{oops"}, "not valid JSON"),
        ({"seeds": 0}, "seeds = 0"),
        ({"steps": 2.5}, "steps = 2.5"),
        ({"task": 3}, "a task is"),
        ({"device": "cuda"}, "choose from"),
        ({"granularity": "tensors"}, "granularity"),
        ({"init": {}}, "needs a config"),
        ({"config": {}, "init": {"wq": 1}}, "Did you mean 'w_q'"),
        ({"config": {}, "init": {"w_q": [1, 2]}}, r"expected shape \(4,\), got \(2,\)"),
        ({"config": {}, "init": {"head_b": np.nan}}, "finite"),
        ({"config": {"d_k": 1, "weights": False}, "init": {"w_q": [2]}}, "does not train w_q"),
    ],
)
def test_bad_arguments_are_refused_before_training(options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)


@pytest.mark.parametrize(
    ("X", "y", "config"),
    [
        ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], {"d_k": 1}),
        ([[i % 7, i % 5, i % 3] for i in range(30)], [i % 2 for i in range(30)], {"kind": "encoder"}),
        ([[i % 7, i % 5, i % 3] for i in range(30)], [[i % 2] for i in range(30)], {"kind": "encoder"}),
        ([[i % 7, i % 5] for i in range(30)], [[i % 5, i % 7] for i in range(30)], {"kind": "decoder"}),
    ],
)
def test_jax_arrays_give_the_cell_that_numpys_give(X, y, config):
    def cell_id(as_array):
        return task_study((as_array(X), as_array(y)), config, {}).cells[0].id

    assert cell_id(jnp.array) == cell_id(np.array)


def test_a_model_predicts_from_jax_arrays(small_model):
    assert small_model.predict(jnp.array([[0, 1], [1, 1]])).tolist() == small_model.predict([[0, 1], [1, 1]]).tolist()
