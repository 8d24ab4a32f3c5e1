import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.helpers import XOR_LABELS, XOR_TOKENS, python, transformer_cells
from xorjax import InputError, NoModelFound
from xorjax.minimal import fit, load

pytestmark = pytest.mark.slow


def spell_backwards(rng, length=4):
    word = [rng.choice(["a", "0011", "NA", "=1+1", "결과"]) for _ in range(length)]
    return word, word[::-1]


TASK = {"name": spell_backwards, "min_length": 2, "length": 4, "test_size": 40, "test_lengths": [5], "threshold": 0.9}
MODEL = {"kind": "encoder_decoder", "layers": 1, "d_model": 24, "heads": 2, "d_ff": 32}
TRAIN = {"steps": 600, "learning_rate": 0.01, "beam": 2}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    study = {"seeds": 2, "task": TASK, "model": MODEL, "train": TRAIN, "grid": {"positions": ["sinusoidal", "none"]}}
    return xorjax.sweep.run(study, out=tmp_path_factory.mktemp("study"), quiet=True)


def test_reversing_needs_positions(results):
    assert results.cells.verdict.tolist() == ["solved", "not_found"]
    assert "The smallest successful model has" in str(results)
    runs, curves = (pd.read_csv(results.out / name) for name in ("runs.csv", "curves.csv"))
    np.testing.assert_allclose(runs.perplexity, np.exp(runs.nll), rtol=1e-4)
    assert (runs.solved == (runs.exact_match >= 0.9)).all()
    assert len(curves) == 4 * 21
    np.testing.assert_allclose(curves.query("step == 600").validation_nll, runs.validation_nll, rtol=1e-3)


def test_a_saved_models_predictions_give_its_reported_metrics(results):
    (name,) = results.models
    model = load(results.out / "models" / name)
    data = transformer_cells(MODEL, task=TASK | {"train_size": None})[0].data.dataset
    for split, metric in (("test", "exact_match"), ("at_5", "exact_match_at_5")):
        inputs = [[model.classes[i - 4] for i in row if i >= 4] for row in data.splits[split][0].source.tolist()]
        right = [output == word[::-1] for word, output in zip(inputs, model.predict(inputs), strict=True)]
        assert np.mean(right) == pytest.approx(model.metrics[metric])
    assert model.explain() == results.models[name].explain()
    assert sum(tensor.size for tensor in model.params.values()) == model.num_params

    command = python("-m", "xorjax", "predict", results.out / "models" / name, "0011 NA 결과 a", encoding="utf-8")
    assert command.stdout.split() == model.predict(["0011 NA 결과 a"])[0]
    with pytest.warns(UserWarning, match="read as unknown"):
        model.predict(["a zebra"])
    with pytest.raises(InputError, match="list of inputs"):
        model.predict("a NA")


def test_fit_on_a_study_finds_that_xor_takes_two_heads(tmp_path):
    model = load(fit("xor-heads", config={"positions": "learned"}, seeds=4, steps=600).save(tmp_path))
    assert (model.config["heads"], model.solved, len(model.losses)) == (2, True, 600)
    assert model.predict(XOR_TOKENS).tolist() == XOR_LABELS.tolist()
    np.testing.assert_allclose(model.predict_proba(XOR_TOKENS > 0), XOR_LABELS, atol=0.1)


def test_a_study_in_which_nothing_solves_raises():
    with pytest.raises(NoModelFound, match="no model solved parity"):
        fit({"seeds": 1, "task": {"name": "parity", "length": 8}, "model": {"kind": "encoder", "layers": 0}}, steps=1)


def test_fit_with_a_config_tags_each_position():
    model = fit(
        "recall", config={"kind": "decoder", "layers": 1, "positions": "learned", "train_size": 50}, steps=2, seeds=1
    )
    assert [len(tags) for tags in model.predict(["k0 v1 k0", "k1"])] == [3, 1]
    assert not model.solved
    with pytest.raises(InputError, match="too long"):
        model.predict([["k0"] * 40])
