"""A part's options: their full names, their short names, and what a model remembers of them."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import xorjax
from tests.helpers import model_with
from xorjax import InputError
from xorjax.models import Transformer, TransformerConfig
from xorjax.runner.options import load_study

EXAMPLES = Path(__file__).parents[2] / "examples"
TASK = {"name": "reverse", "length": 3, "train_size": 40, "test_size": 4}
MODEL = {"kind": "decoder", "layers": 1, "d_model": 4, "heads": 1}


def near(x, window=3, power=1.0):
    return -power * np.tri(len(x), k=-window)


def powered(x, power=1.0):
    return power * x


def rounding(learning_rate, precision=3, power=1.0):
    return optax.sgd(learning_rate * power * (1 + 10.0**-precision))


def repeated(rng, length=3, window=1):
    return [rng.randrange(10) for _ in range(length)], window


def study_of(model=(), overrides=None, **tables):
    parts = {"logit_bias": near, "activation": powered}
    return load_study({"task": TASK, "model": MODEL | parts | dict(model)} | tables, overrides)


def settings_of(*args, **kwargs):
    (cell,) = study_of(*args, **kwargs).cells
    return cell.settings


@pytest.mark.parametrize(
    ("written", "choices"),
    [
        ({"model": {"window": 2}}, '"model.window" or "logit_bias.window"'),
        ({"overrides": {"window": 2}}, '"model.window" or "logit_bias.window"'),
        ({"grid": {"window": [1, 2]}}, '"model.window" or "logit_bias.window"'),
        ({"case": [{"window": 2}]}, '"model.window" or "logit_bias.window"'),
        ({"model": {"window": 2}, "overrides": {"logit_bias": "none"}}, '"model.window" or "logit_bias.window"'),
        ({"train": {"optimiser": rounding, "precision": 5}}, '"train.precision" or "optimiser.precision"'),
        (
            {"model": {"logit_bias": "none"}, "overrides": {"task": repeated, "window": 2}},
            '"task.window" or "model.window"',
        ),
    ],
)
def test_a_short_name_that_is_also_a_key_is_refused_with_both_full_names(written, choices):
    with pytest.raises(InputError, match=choices):
        study_of(**written)


@pytest.mark.parametrize(
    "tables", [{"model": {"layers": 3}}, {"grid": {"layers": [3]}}, {"overrides": {"layers": 3}}], ids=str
)
def test_a_short_name_sets_both_a_transformers_key_and_a_modules_field(tables):
    grid = {"kind": ["decoder", f"{EXAMPLES}/my_model.py:GatedConvolution"]} | tables.get("grid", {})
    study = load_study({"task": TASK, "model": tables.get("model", {}), "grid": grid}, tables.get("overrides"))
    transformer, module = (cell.settings for cell in study.cells)
    assert (transformer["model.layers"], module["kind.layers"]) == (3, 3)


def test_a_mistyped_option_is_answered_with_its_parts_own():
    with pytest.raises(InputError, match=r"Did you mean 'logit_bias\.window'"):
        study_of({"logit_bias.windo": 2})


def test_full_names_set_a_key_and_an_option_apart():
    settings = settings_of({"model.window": 2, "logit_bias.window": 1})
    assert (settings["model.window"], settings["logit_bias.window"]) == (2, 1)
    study = study_of(grid={"model": {"window": [0, 2]}, "logit_bias": {"window": [1, 2]}})
    assert [variant.labels for variant in study.variants[:2]] == [
        {"model.window": 0, "logit_bias.window": 1},
        {"model.window": 0, "logit_bias.window": 2},
    ]
    assert len({cell.id for cell in study.cells}) == 4


def test_a_short_name_goes_to_every_part_that_has_it():
    owners = ("logit_bias", "activation", "optimiser")
    study = study_of(train={"optimiser": rounding}, grid={"power": [2.0, 3.0]})
    assert [[cell.settings[f"{key}.power"] for key in owners] for cell in study.cells] == [[2, 2, 2], [3, 3, 3]]
    assert [variant.labels for variant in study.variants] == [{"power": 2.0}, {"power": 3.0}]
    settings = settings_of({"power": 2.0}, {"activation.power": 5.0}, train={"optimiser": rounding})
    assert [settings[f"{key}.power"] for key in owners] == [2, 5, 1]


def test_two_spellings_of_one_option_are_refused():
    with pytest.raises(InputError, match=r"sets activation\.power twice"):
        study_of({"power": 2.0, "activation.power": 3.0})
    with pytest.raises(InputError, match="is on the grid as power"):
        study_of(overrides={"activation.power": 3.0}, grid={"power": [1.0, 2.0]})


def test_an_override_of_a_part_drops_its_options():
    plain = settings_of({"logit_bias": "none"})
    assert settings_of({"logit_bias.window": 2}, {"logit_bias": "none"}) == plain


def test_a_tasks_option_cannot_have_the_name_of_a_key_of_the_task():
    with pytest.raises(InputError, match="'train_fraction' is taken; rename it"):
        study_of(overrides={"task": lambda train_fraction=10: [([n], n % 2) for n in range(train_fraction)]})


def test_each_part_computes_with_its_own_value_and_a_saved_model_keeps_them_apart(tmp_path):
    values = {"model.window": 3, "logit_bias.window": 1, "logit_bias.power": 2.0, "activation.power": 0.5}
    (cell,) = study_of(values).cells
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.normal(size=tensor.shape)) for name, tensor in cell.tensors.items()}
    model = xorjax.minimal.load(model_with(cell, params).save(tmp_path), logit_bias=near, activation=powered)
    assert {key: model.config[key] for key in values} == values

    built_in = {"logit_bias": lambda x: near(x, 1, 2.0), "activation": lambda x: powered(x, 0.5)}
    options = {key: value for key, value in values.items() if key != "model.window"}
    layout, tokens = cell.data.layout, np.asarray(model.encode([1, 2, 3]))
    for parts in (built_in, {"logit_bias": near, "activation": powered} | options):
        config = TransformerConfig(**MODEL, window=3, **parts)
        module = Transformer(config, layout.vocabulary_size, output_ids=layout.output_ids)
        expected = jax.jit(module.apply)({"params": params}, tokens)
        np.testing.assert_allclose(model.logits([[1, 2, 3]])[0], expected, atol=1e-5)

    again = load_study({"task": TASK}, model.config | {"logit_bias": near, "activation": powered})
    assert again.cells[0].id == cell.id
