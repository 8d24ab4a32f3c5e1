"""Attention, positions, norms, activations and metrics as plug-ins. tests/sweep/test_plug_ins.py has logit biases."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.helpers import cpu_trainer, transformer_cells
from tests.parts import own_parts
from xorjax import CheckpointError, InputError
from xorjax.models import Transformer, TransformerConfig
from xorjax.parts.attention import ATTENTIONS
from xorjax.runner.options import load_study
from xorjax.training.trainer import checks_of

TASK = {"name": "reverse", "length": 3, "train_size": 60, "test_size": 12}
MODEL = {"kind": "decoder", "layers": 1, "d_model": 8, "heads": 2}


def restated(scores, v, visible, dropout):
    return dropout(jax.nn.softmax(jnp.where(visible[None], scores, -1e30))) @ v


@pytest.mark.parametrize(
    ("key", "part", "message"),
    [
        (
            "attention",
            lambda scores, v: jax.nn.softmax(scores) @ v,
            r"leaks the future.*test_own_parts.py, line [34]\d",
        ),
        ("attention", lambda v: v.cumsum(1) / v.shape[1], "more padding moves"),
        ("attention", lambda scores: scores, r"has shape \(2, 9, 9\); expected \(2, 9, 4\)"),
        ("attention", lambda v: v / jnp.linalg.norm(v, axis=-1, keepdims=True), "not finite for zero vectors"),
        ("attention", lambda v: v.missing, r"AttributeError.*test_own_parts.py, line [34]\d"),
        ("attention", lambda query, key: 0, "takes none of the arguments"),
        ("attention", lambda v, model_dump=2: v, "'model_dump' is taken"),
        ("attention", lambda v, mask: v, r"model.mask is required.*xorjax fills: .*visible.*test_own_parts.py, line"),
        ("attention", lambda v: np.tanh(v), r"line \d+\). Use jax.numpy"),
        ("attention", lambda v: v if v.sum() > 0 else -v, r"line \d+\). Use jnp.where"),
        ("positions", lambda q, at: q, "must take `x`"),
        ("positions", lambda q, k: q, r"should return the pair \(q, k\)"),
        ("positions", lambda x: x + jnp.arange(len(x))[:, None], "one token at a time"),
        ("norm_type", lambda x: x - x.mean(0, keepdims=True), "leaks the future"),
        ("norm_type", lambda x: x / x.std(-1, keepdims=True), "not finite"),
        ("activation", lambda x: x[:, :4], r"has shape \(9, 4\); expected \(9, 16\)"),
        ("activation", jnp.sqrt, "not finite"),
    ],
)
def test_a_faulty_part_is_caught_before_training(key, part, message):
    with pytest.raises(InputError, match=f"{key} .*{message}"):
        transformer_cells({"kind": "decoder", key: part})


def test_an_attention_that_reads_past_the_window_is_caught():
    with pytest.raises(InputError, match="ignores `window`"):
        transformer_cells({"kind": "decoder", "window": 2, "attention": lambda v, visible: v.cumsum(1)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTIONS.built_in)
def test_a_copy_of_a_built_in_file_passes_as_a_plug_in(name, tmp_path):
    copy = shutil.copy(ATTENTIONS[name].__code__.co_filename, tmp_path)
    built_in, own = transformer_cells({"kind": "decoder"}, attention=[name, f"{copy}:{name}"])
    assert own.tensors == built_in.tensors
    assert "no leak" in checks_of([own])[0]


@pytest.mark.slow
def test_a_plug_in_that_restates_softmax_trains_as_the_built_in_does():
    model = {"kind": "encoder_decoder", "dropout": 0.1, "positions": "alibi", "score_scale": "log_n"}
    trained = cpu_trainer().train(transformer_cells(model, attention=["softmax", restated]), [0, 1], "table")
    built_in, own = (cell.runs["metrics"] for cell in trained.values())
    for name in built_in.dtype.names:
        np.testing.assert_allclose(own[name], built_in[name], rtol=1e-3)


def test_options_are_factors_and_floats_share_a_program():
    plain, *own = transformer_cells(norm_type=["rms", own_parts.dynamic_tanh], alpha=[0.5, 2.0])
    assert [cell.tensors["encoder.0.ff.norm.alpha"].centre for cell in own] == [0.5, 2.0]
    assert own[0].static_key == own[1].static_key != plain.static_key
    assert len({cell.id for cell in (plain, *own)}) == 3


def test_an_option_that_is_a_tuple_takes_a_list():
    def bounded(x, limits=(-1.0, 1.0)):
        return x.clip(*limits)

    def scaled(x, factors=(0.5, 2.0)):
        return factors[0] * x @ x.T

    cells = transformer_cells({"activation": bounded, "logit_bias": scaled}, limits=[[-1.0, 1.0], [0.0, 6.0]])
    assert [cell.settings["activation.limits"] for cell in cells] == [(-1, 1), (0, 6)]
    assert cells[0].id != cells[1].id


def test_an_error_in_a_file_beside_the_plug_in_names_that_file(tmp_path):
    (tmp_path / "theirs.py").write_text("def check(x):\n    assert x.ndim == 3\n")
    (tmp_path / "mine.py").write_text("from theirs import check\ndef mine(x):\n    return check(x)\n")
    with pytest.raises(InputError, match=r"AssertionError.*theirs.py, line 2"):
        transformer_cells({"activation": f"{tmp_path}/mine.py:mine"})


def test_a_gradient_alone_tells_two_parts_apart():
    def with_slope(slope):
        @jax.custom_jvp
        def same(x):
            return x

        same.defjvps(lambda tangent, *_: slope * tangent)
        return lambda x: same(x)

    variants = load_study(
        {"task": TASK, "model": MODEL, "grid": {"activation": [with_slope(n) for n in (1, 2, 1)]}}, None
    ).variants
    assert [variant.labels["activation"] for variant in variants] == ["<lambda>", "<lambda> #2", "<lambda> #3"]
    assert variants[0].cell.id == variants[2].cell.id != variants[1].cell.id


@pytest.mark.slow
def test_the_module_takes_functions_and_never_runs_a_file_that_a_config_names(tmp_path):
    tokens, key = np.array([4, 5]), jax.random.key(0)
    config = TransformerConfig(**MODEL, attention=own_parts.tempered, heat=3.0)
    params = Transformer(config, 9).init(key, tokens)["params"]
    np.testing.assert_array_equal(params["decoder.0.self.attention.gain"], [3, 3])
    assert config.model_dump()["attention"] == "tempered"

    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match=r"give it as TransformerConfig\(activation=function\)"):
        Transformer(TransformerConfig(**MODEL, activation=f"{tmp_path}/mine.py:f"), 9).init(key, tokens)


@pytest.mark.slow
def test_a_saved_model_says_which_code_it_needs_and_shows_its_maps(tmp_path, command):
    file = shutil.copy(own_parts.__file__, tmp_path)
    parts = {"attention": f"{file}:tempered", "activation": f"{file}:leaky_gate", "positions": f"{file}:table"}
    parts |= {"norm_type": f"{file}:dynamic_tanh"}
    model = xorjax.minimal.fit("reverse", config=MODEL | parts | {"length": 3, "train_size": 60}, seeds=1, steps=5)
    saved, (expected,) = model.save(tmp_path / "model"), model.predict(["1 2 3"])
    assert list(model.attention()["decoder.0.self"].maps) == ["alike (decoder.0.ff.activation)"]
    assert xorjax.minimal.load(saved).predict(["1 2 3"]) == [expected]
    with pytest.raises(InputError, match="too long"):
        model.predict(["1 " * 20])
    misfit = xorjax.minimal.load(saved, attention=lambda v, param, heat=1.0: v * param("w"), allow_changed_code=True)
    with pytest.raises(CheckpointError, match=r"does not fit this model, which has no 'decoder.0.self.attention.w'"):
        misfit.predict(["1 2 3"])

    moved = shutil.move(file, saved)
    with pytest.raises(CheckpointError, match=r"needs its attention .*--attention file.py:name"):
        xorjax.minimal.load(saved).predict(["1 2 3"])
    flags = [
        word
        for key, name in parts.items()
        for word in (f"--{key}".replace("_", "-"), name.replace(str(file), str(moved)))
    ]
    assert command("predict", saved, "1 2 3", *flags)[:2] == (0, " ".join(map(str, expected)) + "\n")


@pytest.mark.slow
def test_an_answer_that_runs_out_of_positions_gets_a_warning():
    config = MODEL | {"positions": "learned", "length": 3, "train_size": 60, "warmup": 0}
    model = xorjax.minimal.fit("reverse", config=config, seeds=1, steps=1)
    never_ending = model.params | {"embedding": np.abs(model.params["embedding"]) * (np.arange(14) == 5)[:, None]}
    never_ending |= {"decoder.0.ff.norm.gain": np.zeros(8), "decoder.0.ff.norm.offset": np.ones(8)}
    with pytest.warns(UserWarning, match="1 answer did not end, since the model has 7 positions"):
        assert len(dataclasses.replace(model, params=never_ending).predict(["1 2 3 4 5", "1 2 3"])[0]) == 2


def likelihood(logits, targets):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], 1)[:, 0]


def all_right(logits, targets, asked):
    return ((logits.argmax(1) == targets) | ~asked).all()


@pytest.mark.slow
def test_own_metrics_are_measured_on_every_split_and_can_judge_a_study(tmp_path, plain_figures):
    def surprise(logits, targets, scale=1.0):
        return -scale * likelihood(logits, targets)

    train = {"steps": 150, "warmup": 5, "scale": 2.0, "metrics": {surprise: "lower", all_right: "higher"}}
    study = {"seeds": 6, "task": TASK | {"metric": "surprise", "test_lengths": [2]}, "model": MODEL, "train": train}
    study |= {"grid": {"learning_rate": [1e-5, 0.02]}, "baseline": {"learning_rate": 1e-5}}
    xorjax.sweep.run(study, out=tmp_path, quiet=True)
    runs = pd.read_csv(tmp_path / "runs.csv")
    for form in ("{}", "validation_{}", "{}_at_2"):
        np.testing.assert_allclose(runs[form.format("surprise")], 2 * runs[form.format("nll")], rtol=1e-4)
    np.testing.assert_allclose(runs["validation_all_right"], runs["validation_exact_match"], atol=1e-6)
    comparisons = pd.read_csv(tmp_path / "comparisons.csv").set_index("metric")
    assert comparisons.loc["surprise", "conclusion"] == "lower"
    assert json.loads((tmp_path / "manifest.json").read_text())["study"]["train"]["metrics"]["surprise"] == "lower"


def test_a_metric_and_its_direction_enter_the_id():
    tables = [{}, {likelihood: "higher"}, {likelihood: "lower"}, {own_parts.margin: "higher"}]
    assert len({transformer_cells(train={"metrics": table})[0].id for table in tables}) == 4


def mean_top(logits):
    return logits.max(1).mean()


def accuracy(logits):
    return 0.0


def whole(logits):
    return logits


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([likelihood], '"higher" or "lower"'),
        ({likelihood: "up"}, '"higher" or "lower"'),
        ({"margin": "higher"}, "unknown metric 'margin'"),
        ({mean_top: "higher"}, "leaks padding"),
        ({accuracy: "higher"}, "must be a new one"),
        ({lambda logits: 0.0: "higher"}, "must be a new one"),
        ({whole: "higher"}, "one number, or one for each"),
    ],
)
def test_a_faulty_metric_is_caught_before_training(metrics, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(train={"metrics": metrics})
