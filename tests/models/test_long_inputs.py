"""Attention in blocks, and as cuDNN's kernel, against the plain way."""

import re

import jax
import numpy as np
import pytest

from tests.accelerators import lowered, planned, pretended
from tests.helpers import one_learner, transformer_cells
from tests.models.networks import EVERY_OPTION, random_network
from tests.parts import own_parts
from tests.tiers import tiered
from xorjax.engine.group import with_placement
from xorjax.parts.attention import TAKE_ONE_QUERY, blockwise, fused
from xorjax.training import sequences
from xorjax.training.planning import make_group

CASES = {
    "encoder": {},
    "decoder": {"kind": "decoder", "dropout": 0.2, "positions": "alibi", "score_scale": "log_n", "window": 4},
    "every option": EVERY_OPTION | {"kind": "encoder_decoder", "dropout": 0.2},
    "no softmax": {"softmax": False, "window": 2},
    **{own.__name__: {"kind": "decoder", "attention": own.__name__, "dropout": 0.2} for own in TAKE_ONE_QUERY},
}
LONG = {"name": "first", "min_length": 600, "length": 600, "train_size": 8, "test_size": 2}


def use_blocks(monkeypatch):
    """Makes all but the shortest inputs long. Blocks of 3 leave the last one part empty."""
    monkeypatch.setattr(blockwise, "LONGEST_PLAIN", 3)
    monkeypatch.setattr(blockwise, "BLOCK", 3)


def cell_and_group(model, **changes):
    (cell,) = transformer_cells({"layers": 2} | model, task={"min_length": 4, "length": 10})
    return cell, with_placement(make_group([cell]), **changes)


def loss_and_gradient(cell, group):
    """On a padded batch, with dropout, for two runs side by side. Also gives the program's text."""
    runs = group.runs(cell, np.arange(2, dtype=np.uint32))
    moved = runs.initial + np.random.default_rng(0).normal(0, 0.2, runs.initial.shape).astype(np.float32)

    def of_run(params, run):
        learner = group.learner(run, group.data())
        batch = learner.batch(np.int32(3))._replace(part=1)
        loss, grads = jax.value_and_grad(learner.loss)(group.layout.split(params), batch)
        return loss, group.layout.join(grads)

    traced = jax.jit(jax.vmap(of_run)).trace(moved, runs)
    return *traced.lower().compile()(moved, runs), str(traced.jaxpr)


@pytest.mark.parametrize("name", tiered(CASES, slow=["decoder", "every option"]))
def test_blocks_give_the_plain_values_and_gradients(name, monkeypatch):
    plain_loss, plain_grads, plain_text = loss_and_gradient(*cell_and_group(CASES[name]))
    use_blocks(monkeypatch)
    loss, grads, text = loss_and_gradient(*cell_and_group(CASES[name]))
    assert text.count("scan[") > plain_text.count("scan[")
    np.testing.assert_allclose(loss, plain_loss, rtol=1e-5)
    np.testing.assert_allclose(grads, plain_grads, atol=1e-5 * np.abs(plain_grads).max())


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"positions": "alibi"}, {"attention": "differential"}], ids=str)
def test_the_report_gets_the_first_rows_of_the_plain_attention(model, monkeypatch):
    network, example = random_network(kind="encoder", **model), (np.zeros(0, int), np.arange(10) % 5 + 4)
    _, whole = jax.jit(network.attentions)(*example)
    use_blocks(monkeypatch)
    _, first = jax.jit(lambda *example: network.attentions(*example, queries=4))(*example)
    for name, arrays in whole.items():
        np.testing.assert_allclose(first[name]["weights"], arrays["weights"][:, :4], atol=1e-5)
    assert jax.eval_shape(network.attentions, *example)[1][name]["weights"].shape == (2, 10, 10)


def has_square_array(cells, stage):
    length = cells[0].data.longest
    return bool(re.search(rf"\D{length}x{length}x", lowered(cells, "tpu", stage)[1].as_text()))


@pytest.mark.parametrize("name", tiered(["decoder", "encoder", "sigmoid"], slow=["decoder"]))
def test_no_array_of_a_long_input_has_an_entry_for_each_pair_of_tokens(name):
    cells = transformer_cells({"layers": 2} | CASES[name], task=LONG)
    assert not has_square_array(cells, "whole")


@pytest.mark.slow
def test_what_needs_all_the_scores_gets_them_and_the_plan_counts_their_memory():
    def cells(model, train=()):
        return transformer_cells({"layers": 2} | model, train, LONG | {"min_length": 2000, "length": 2000})

    def bytes_of_a_run(*settings):
        return planned(cells(*settings), pretended("cpu"), 1)[0].bytes_per_call

    plug_in, scores = {"attention": own_parts.tempered}, 4 * 2 * 2 * 2000**2
    assert has_square_array(cells(plug_in), "advance")
    assert bytes_of_a_run(plug_in) > 8 * scores
    assert bytes_of_a_run({}, {"diagnostics": True, "batch_size": 1}) > scores > bytes_of_a_run({}, {"batch_size": 1})


@pytest.mark.parametrize("kind", tiered(["encoder", "decoder", "encoder_decoder"], slow=["encoder_decoder"]))
def test_the_fused_kernel_is_given_what_the_plain_attention_computes(kind, monkeypatch):
    plain_loss, plain_grads, _ = loss_and_gradient(*cell_and_group({"kind": kind}))
    use_blocks(monkeypatch)
    # JAX's own reference for the kernel, which takes the same arguments.
    monkeypatch.setattr(fused, "_IMPLEMENTATION", "xla")
    monkeypatch.setattr(fused, "_TYPE", np.float32)
    loss, grads, text = loss_and_gradient(*cell_and_group({"kind": kind}, uses_cudnn=True))
    assert f",{fused._TILE},{fused._TILE}]" in text
    np.testing.assert_allclose(loss, plain_loss, rtol=1e-5)
    np.testing.assert_allclose(grads, plain_grads, atol=1e-5 * np.abs(plain_grads).max())


@pytest.mark.parametrize("part", [{"sink": True}, {"window": 3}, {"positions": "alibi"}, {"dropout": 0.1}], ids=str)
def test_the_fused_kernel_is_not_given_what_it_cannot_compute(part, monkeypatch):
    use_blocks(monkeypatch)
    cell, group = cell_and_group(part, uses_cudnn=True)
    learner = one_learner(group, cell)
    batch = learner.batch(np.int32(0))
    assert "bf16" not in str(jax.make_jaxpr(learner.loss)(group.layout.split(learner.run.initial), batch))


@pytest.mark.slow
def test_the_kernel_is_tried_before_it_is_trusted(monkeypatch):
    assert "cuDNN" in fused.why_not_fused(16, True, {})
    monkeypatch.setattr(fused, "_IMPLEMENTATION", "xla")
    assert [fused.why_not_fused(16, is_causal, {}) for is_causal in (True, False)] == ["", ""]
    right = fused.fused_attention
    monkeypatch.setattr(fused, "fused_attention", lambda q, k, v, real, is_causal: right(q, k, v, real | True, False))
    assert "disagrees" in fused.why_not_fused(16, False, {})


def test_only_long_inputs_in_bfloat16_on_a_gpu_that_passes_get_cudnn(monkeypatch):
    def group(platform="gpu", precision="bfloat16", task=LONG):
        cells = transformer_cells({"layers": 2, "d_model": 16}, {"precision": precision}, task)
        return planned(cells, pretended(platform))[0].plans[0].group

    monkeypatch.setattr(sequences, "cudnn_fault", lambda width: "")
    groups = group(), group("tpu"), group(precision="high"), group(task={})
    assert [each.placement.uses_cudnn for each in groups] == [1, 0, 0, 0]
    monkeypatch.setattr(sequences, "cudnn_fault", lambda width: "too old")
    assert (group().placement.uses_cudnn, group().hints.remark[-7:]) == (False, "too old")


@pytest.mark.slow
def test_a_step_with_the_fused_kernel_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(sequences, "cudnn_fault", lambda width: "")
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    cells = transformer_cells({"layers": 2, "d_model": 16}, {"precision": "bfloat16"}, LONG)
    text = lowered(cells, "cuda")[1].as_text()
    assert re.search("cudnn.fmhaSoftmaxBackward|CustomSPMDPartitioning", text)
