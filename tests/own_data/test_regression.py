"""Trains regressions, and checks their figures against NumPy on the saved models' predictions."""

import io

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.helpers import loss_and_gradient, model_with, transformer_cells
from tests.tiers import tiered
from xorjax import InputError
from xorjax.minimal import fit, load
from xorjax.runner.options import load_study
from xorjax.training.planning import make_group

SMALL = {"layers": 1, "d_model": 16, "heads": 2, "d_ff": 32, "norm": "pre"}
OFFSET = 1e9


def houses(count=300):
    rng = np.random.default_rng(0)
    area, year = rng.uniform(30, 200, count).round(1), rng.integers(1950, 2020, count)
    price = OFFSET + area + 2 * np.abs(year - 1985) + rng.normal(0, 2, count)
    return pd.DataFrame({"area": area, "year": year, "price": price.round(2)})


def scores(truths, predictions):
    errors = np.asarray(predictions) - np.asarray(truths)
    r2 = 1 - np.sum(errors**2) / np.sum((truths - np.mean(truths)) ** 2)
    return {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.mean(np.abs(errors)), "r2": r2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("regression"), houses()
    parts = {"train": frame[:200], "validation": frame[200:250], "test": frame[250:]}
    for name, part in parts.items():
        part.to_csv(folder / f"{name}.csv", sep=";", decimal=",", index=False)
    task = {"name": "regression", "input": ["area", "year"], "threshold": 8.0}
    study = {
        "seeds": 2,
        "tuned": ["learning_rate"],
        "task": task | {f"{name}_file": folder / f"{name}.csv" for name in parts},
        "model": SMALL,
        "train": {"steps": 400, "warmup": 20, "checkpoint": "best"},
        "grid": {"learning_rate": [1e-6, 0.01]},
    }
    results = xorjax.sweep.run(study, out=folder / "out", quiet=True)
    return results, parts, folder, folder / "out/models" / results.cells.saved_as[0]


@pytest.mark.slow
def test_scores_and_predictions_are_in_the_users_units(trained):
    results, parts, _, saved = trained
    model, said, test = load(saved), results.predictions, parts["test"]
    assert list(said.line) == list(range(2, 52))
    np.testing.assert_array_equal(said.truth, test.price)
    np.testing.assert_allclose(said.prediction - OFFSET, model.predict(test) - OFFSET, atol=1e-2)
    np.testing.assert_array_equal(model.predict(said.input), model.predict(test))
    np.testing.assert_allclose(said.error, said.prediction - said.truth)

    run = results.runs.set_index("seed").loc[model.seed]
    for prefix, part in (("", test), ("validation_", parts["validation"])):
        for name, value in scores(part.price, model.predict(part)).items():
            assert run[prefix + name] == pytest.approx(value, rel=1e-3)
    assert not [name for name in results.runs if "accuracy" in name or "nll" in name]

    # The price bends with the year, which no line can follow.
    design = np.column_stack([parts["train"][["area", "year"]], np.ones(200)])
    weights = np.linalg.lstsq(design, parts["train"].price - OFFSET)[0]
    linear = OFFSET + np.column_stack([test[["area", "year"]], np.ones(50)]) @ weights
    assert run.solved
    assert run.rmse < scores(test.price, linear)["rmse"] / 3


@pytest.mark.slow
def test_validation_data_choose_the_rate_the_checkpoint_and_the_seed(trained):
    results, _, folder, saved = trained
    tuning, runs = pd.read_csv(folder / "out/tuning.csv"), results.runs.set_index("seed")
    assert tuning.learning_rate[tuning.validation_rmse.idxmin()] == runs.learning_rate[0] == 0.01
    assert load(saved).seed == runs.validation_rmse.idxmin()
    for seed, curve in pd.read_csv(folder / "out/curves.csv").groupby("seed"):
        assert runs.best_step[seed] == curve.step[curve.validation_rmse.idxmin()]
        assert runs.solved_step[seed] == curve.step[curve.validation_rmse <= 8].min()


@pytest.mark.slow
def test_the_screen_the_report_and_the_model_give_the_score_of_the_mean(trained):
    results, parts, folder, saved = trained
    guessed = scores(parts["test"].price, parts["train"].price.mean())
    wanted = "rmse {rmse:.2f}, mae {mae:.2f} and r2 {r2:.3f}".format(**guessed)
    for text in (str(results), (folder / "out/report.html").read_text(encoding="utf-8"), load(saved).explain()):
        assert wanted in " ".join(text.split())
    assert load(saved).attention([100, 1990])["encoder.0.self"].keys == ["<mark>", "area", "year"]


@pytest.mark.slow
def test_the_command_predicts_from_arguments_and_files(trained, command):
    _, parts, folder, saved = trained
    code, out, _ = command("predict", saved, "80.5,1990", "80,5;1990", folder / "test.csv")
    wanted = load(saved).predict([[80.5, 1990]] * 2 + parts["test"][["area", "year"]].to_numpy().tolist())
    assert code == 0
    np.testing.assert_allclose(np.loadtxt(io.StringIO(out)) - OFFSET, wanted - OFFSET, atol=1e-3)
    assert float(command("predict", saved, "80.5", "1990")[1]) - OFFSET == pytest.approx(wanted[0] - OFFSET, abs=1e-3)
    code, _, error = command("predict", saved, "80,1990", "80,new")
    assert code != 0
    assert "input 2: 'year' is 'new'" in error
    assert "area = 1990 is far from the training data" in command("predict", saved, "1990,80")[2]
    with pytest.raises(InputError, match="use predict"):
        load(saved).predict_proba([[80, 1990]])


@pytest.mark.parametrize("model", tiered([{}, {"kind": "decoder"}, {"kind": "encoder_decoder"}], quick=[{}]))
def test_every_kind_reads_the_numbers_and_starts_at_the_squared_error_of_its_predictions(model, tmp_path):
    houses(30).to_csv(tmp_path / "a.csv", index=False)
    study = {"task": {"name": "regression", "train_file": tmp_path / "a.csv"}, "train": {"batch_size": "full"}}
    (cell,) = load_study(study | {"model": SMALL | {"positions": "learned"} | model}, None).cells
    group = make_group([cell])
    loss, gradients, _ = loss_and_gradient(group, cell)
    assert np.abs(gradients["slopes"]).max(1).all()

    params = group.layout.split(group.runs(cell, np.uint32([0])).initial[0])
    untrained = model_with(cell, params)
    inputs, outputs = cell.data.dataset.numbers.inputs["train"], cell.data.dataset.numbers.outputs["train"]
    assert loss == pytest.approx(np.mean((untrained.predict(inputs) - outputs) ** 2) / outputs.var(), rel=1e-4)


def signed_error(logits, targets):
    return logits[:, 0] - targets


@pytest.mark.slow
def test_text_in_several_buckets_gets_its_own_predictions_and_plug_in_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr("xorjax.tasks.buckets._LEAST_SAVED_TOKENS", 1)
    monkeypatch.setattr("xorjax.tasks.encoding._EVALUATION_SAVING", 0.1)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["good", "bad", "so"], rng.choice([5, 12]))) for _ in range(300)]
    stars = [100 + 50 * text.count("good") / len(text.split()) for text in texts]
    pd.DataFrame({"text": texts, "score": stars}).to_csv(tmp_path / "a.csv", index=False)
    train = {"steps": 300, "learning_rate": 0.01, "diagnostics": True, "metrics": {signed_error: "lower"}}
    task = {"name": "regression", "train_file": tmp_path / "a.csv", "buckets": 2}
    results = xorjax.sweep.run(
        {"seeds": 1, "task": task, "model": SMALL, "train": train}, out=tmp_path / "o", quiet=True
    )

    said, (_, run) = results.predictions, next(results.runs.iterrows())
    np.testing.assert_allclose(said.truth, [stars[line - 2] for line in said.line])
    model = load(tmp_path / "o/models" / results.cells.saved_as[0])
    np.testing.assert_allclose(model.predict(said.input), said.prediction, atol=1e-3)
    frame = pd.read_csv(tmp_path / "a.csv")[:3]
    np.testing.assert_array_equal(model.predict(frame), model.predict(texts[:3]))
    assert 0.95 < run.r2 == pytest.approx(scores(said.truth, said.prediction)["r2"])
    assert run.signed_error == pytest.approx(said.error.mean(), abs=1e-4)
    assert "attention_entropy" in run
    assert "ece" not in run


class Summing(nn.Module):
    vocabulary: int
    layout = "encoder"

    @nn.compact
    def __call__(self, tokens):
        total = (nn.Embed(self.vocabulary, 8)(tokens) * (tokens != 0)[:, None]).sum(0)
        return jnp.tile(nn.Dense(self.vocabulary)(total), (len(tokens), 1))


@pytest.mark.slow
def test_fit_takes_a_frame_and_a_module_of_ones_own_reads_bins(tmp_path):
    frame = houses()
    config = {"kind": Summing, "learning_rate": 0.02}
    fit((frame[["area", "year"]], frame.price), config=config, seeds=1, steps=300).save(tmp_path)
    model = load(tmp_path, kind=Summing)
    assert scores(frame.price, model.predict(frame))["r2"] > 0.95
    with pytest.warns(UserWarning, match="far from the training data"):
        assert model.predict([[-1e6, 1990]]) == model.predict([[frame.area.min(), 1990]])


def test_a_plug_in_metric_may_be_named_rmse_on_any_other_task(tmp_path):
    def rmse(logits):
        return logits[:, 0]

    (cell,) = transformer_cells(train={"metrics": {rmse: "higher"}}, task={"metric": "rmse", "threshold": -3.0})
    assert cell.goal.is_met_by(np.float32([-2, -4])).tolist() == [True, False]
    houses(30).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="must be a new one"):
        load_study({"task": {"name": "regression", "train_file": tmp_path / "a.csv"}}, {"metrics": {rmse: "lower"}})
