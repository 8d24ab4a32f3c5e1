import dataclasses
import json

import numpy as np
import pytest

from tests.helpers import all_configs, block_cell
from xorjax import InputError
from xorjax.models.block import float64
from xorjax.report.model_view import SURFACE_AXIS


def test_a_blocks_attention_gives_its_logits(small_model):
    rng = np.random.default_rng(0)
    for config in (config for config in all_configs() if config.weights and config.bias and not config.layer_norm):
        params = {name: rng.normal(size=config.shape(name)) for name in config.tensors}
        model = dataclasses.replace(small_model, _spec=block_cell(config, "parity:3"), params=params)
        (attention,) = model.attention([1, 0, 1]).values()
        logit = (attention.weights @ attention.v).ravel() @ params["head_w"] + params["head_b"]
        assert logit == pytest.approx(float64.logits(config, params, [[1, -1, 1]])[0], rel=1e-4, abs=1e-5)
        assert (attention.queries, attention.keys) == (["1"], ["1", "0", "1"])
        if not config.softmax:
            scores = attention.q @ attention.k.swapaxes(1, 2) / config.d_k**0.5
            np.testing.assert_allclose(attention.weights, scores, rtol=1e-4, atol=1e-6)
    assert small_model.attention()["block"].keys == ["0", "0"]
    with pytest.raises(InputError, match=r"shape \(2,\)"):
        small_model.attention([0, 1, 1])


def test_a_block_predicts_from_its_frozen_tensors_too_into_an_array_of_the_callers_own(small_model):
    config = all_configs()[0]
    params = {name: np.full(config.shape(name), 0.5, np.float32) for name in config.tensors}
    model = dataclasses.replace(small_model, _spec=block_cell(config), params=params)
    ones = model.predict_proba([[0, 1], [1, 1]])
    np.testing.assert_allclose(ones, float64.probabilities(config, params, [[-1, 1], [1, 1]]), rtol=1e-12)
    assert ones.flags.writeable


def test_the_decision_surface_has_x_1_along_its_rows(small_model):
    model = dataclasses.replace(small_model, params=small_model.params | {"head_w": np.float32([0.1, 0.2])})
    at = {bit: np.abs(SURFACE_AXIS - (2 * bit - 1)).argmin() for bit in (0, 1)}
    surface, expected = model._view().surface.probabilities, model.predict_proba([[0, 1], [1, 0]])
    assert abs(expected[0] - expected[1]) > 0.001
    assert [surface[at[1]][at[0]], surface[at[0]][at[1]]] == pytest.approx(expected, abs=1e-4)
    assert small_model._repr_html_().count("<img") == 2


def test_the_numpy_export_opens_with_numpy_alone(small_model, tmp_path):
    small_model.to_numpy(tmp_path / "model.npz")["w_q"][:] = 0
    with np.load(tmp_path / "model.npz") as file:
        assert json.loads(file["description"].item())["config"]["d_k"] == 2
        assert all(np.array_equal(file[name], tensor) for name, tensor in small_model.params.items())
    with pytest.raises(InputError, match="cannot write"):
        small_model.to_numpy(tmp_path / "absent" / "model.npz")
