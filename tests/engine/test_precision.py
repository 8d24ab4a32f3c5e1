import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.helpers import block_cell, cpu_trainer, module_cells, transformer_cells
from tests.tiers import tiered
from xorjax.engine.precision import in_precision
from xorjax.models import BlockConfig
from xorjax.models.block import float64
from xorjax.runner.doctor import RunningMean

A, B = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)


def bfloat16(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


@jax.custom_vjp
def product_with_a_rule(a, b):
    return a @ b


product_with_a_rule.defvjp(lambda a, b: (a @ b, (a, b)), lambda kept, g: (g @ kept[1].T, kept[0].T @ g))
PLACES = {
    "plain": jnp.matmul,
    "jit": jax.jit(jnp.matmul),
    "scan": lambda a, b: jax.lax.map(lambda row: row @ b, a),
    "while": lambda a, b: jax.lax.while_loop(lambda own: own[0] < 1, lambda own: (1, own[1] @ b), (0, a))[1],
    "cond": lambda a, b: jax.lax.cond(a[0, 0] > 9, jnp.add, jnp.matmul, a, b),
    "checkpoint": jax.checkpoint(jnp.matmul),
    "custom rule": product_with_a_rule,
    "gradient": lambda a, b: jax.vjp(lambda x: product_with_a_rule(x, b.T), a)[1](a)[0],
    "convolution": lambda a, b: jax.lax.conv(a[:, :, None], b.T[:, :, None], (1,), "VALID")[..., 0],
}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("place", PLACES)
def test_bfloat16_rounds_the_factors_of_every_product_and_adds_in_float32(place, platform):
    result = jax.jit(lambda a, b: in_precision("bfloat16", platform, lambda: PLACES[place](a, b)))(A, B)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, bfloat16(A) @ bfloat16(B), atol=1e-5)
    assert np.abs(result - A @ B).max() > 1e-3


def test_the_default_keeps_a_cells_id_and_the_others_change_it():
    for make in (lambda **train: block_cell(BlockConfig(), **train), lambda **train: transformer_cells({}, train)[0]):
        ids = [make(precision=name).id for name in ("highest", "high", "bfloat16")]
        assert (ids[0], len(set(ids))) == (make().id, 3)
    with pytest.raises(xorjax.InputError, match=r"train.precision = 'float16'.*'bfloat16'"):
        transformer_cells({}, {"precision": "float16"})


@pytest.mark.parametrize("kind", tiered(["decoder", RunningMean], slow=["decoder"]))
def test_bfloat16_learns_as_float32_does_and_keeps_float32_weights(kind):
    make = transformer_cells if kind == "decoder" else lambda _, *rest, **grid: module_cells(kind, (), *rest, **grid)
    cells = make({"kind": kind}, {"steps": 40, "learning_rate": 0.01}, precision=["highest", "bfloat16"])
    full, half = (own.best for own in cpu_trainer().train(cells, [0], "table").values())
    assert full["params"].tobytes() != half["params"].tobytes()
    np.testing.assert_allclose(half["curves"]["loss"], full["curves"]["loss"], rtol=0.02)
    assert np.mean(bfloat16(half["params"]) == half["params"]) < 0.1


@pytest.mark.slow
def test_a_table_in_bfloat16_is_judged_in_float64_and_the_manifest_says_so(tmp_path, plain_figures):
    model = {"d_k": 2, "softmax": False, "layer_norm": False}
    study = {"seeds": 4, "model": model, "train": {"steps": 300}, "grid": {"precision": ["highest", "bfloat16"]}}
    results = xorjax.sweep.run(study, out=tmp_path, quiet=True)
    full, half = (runs.loss.to_numpy() for _, runs in results.runs.groupby("precision", sort=False))
    assert (full != half).all()
    assert json.loads((tmp_path / "manifest.json").read_text())["precision"]["matmul"] == "bfloat16, highest"

    fitted = xorjax.minimal.fit(config=model | {"precision": "bfloat16"}, seeds=4, steps=300)
    margins = float64.logits(BlockConfig(**model), fitted.params, [[-1, -1], [-1, 1], [1, -1], [1, 1]]) * [-1, 1, 1, -1]
    assert fitted.solved
    assert fitted.metrics["loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-9)
