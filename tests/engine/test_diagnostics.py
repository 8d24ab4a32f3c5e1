import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial import distance

from tests.helpers import transformer_cells
from tests.models.networks import random_network
from xorjax.engine.group import Placement
from xorjax.tasks.encoding import Arrays, padded
from xorjax.training.cost import count_flops, step_flops
from xorjax.training.diagnostics import _with_noise, diagnose_examples, summed_diagnostics
from xorjax.training.planning import make_group


def test_each_figure_matches_its_definition_on_unpadded_examples():
    network, rng = random_network(kind="encoder", output_ids=range(4, 9)), np.random.default_rng(0)
    rows = [rng.integers(4, 9, n) for n in (9, 7, 9, 7)]
    answers = [rng.integers(4, 9, len(row)) for row in rows]
    split = [Arrays(np.zeros((4, 0), np.int32), padded(rows, 12), padded(answers, 12))]

    @jax.jit
    def diagnosed(params):
        return summed_diagnostics(diagnose_examples(dataclasses.replace(network, params=params), split, Placement()))

    ours = diagnosed(network.params)

    @jax.jit
    def traced(params, row):
        return dataclasses.replace(network, params=params).attentions(row[:0], row)

    found = {name: [] for name in ours if name not in ("ece", "reliability", "noisy_accuracy")}
    bins = np.zeros((3, 15))
    for row, answer in zip(rows, answers, strict=True):
        logits, trace = jax.device_get(traced(network.params, row))
        for shares, truth in zip(np.asarray(jax.nn.softmax(logits)), answer, strict=True):
            bins[:, int(shares.max() * 15)] += 1, shares.max(), shares.argmax() + 4 == truth
        clusters = []
        for layer in trace.values():
            apart = distance.cdist(layer["x"], layer["x"], "cosine")
            clusters.append([set(np.argsort(own)[1:5]) for own in apart])
            for i, heads in enumerate(layer["weights"].swapaxes(0, 1)):
                found["attention_entropy"] += list(stats.entropy(heads, axis=1))
                found["attention_sparsity"].append(np.mean(heads < 0.1 / len(row)))
                found["long_range_share"] += list(heads[:, np.abs(np.arange(len(row)) - i) > len(row) / 4].sum(1))
                found["head_redundancy"].append(1 - distance.cosine(*heads))
        found["cluster_persistence"] += [len(a & b) / len(a | b) for a, b in zip(*clusters, strict=True)]

    assert len(found) == 5
    for name, values in found.items():
        assert ours[name] == pytest.approx(np.mean(values), abs=1e-4), name
    np.testing.assert_allclose(ours["reliability"], bins, atol=1e-4)
    assert ours["ece"] == pytest.approx(np.abs(bins[1] - bins[2]).sum() / 32, abs=1e-5)


def test_noise_hits_a_tenth_of_the_input_and_never_the_answer():
    rows = np.random.default_rng(0).integers(4, 1000, (400, 30))
    rows[:, 20] = 2
    noisy = jax.vmap(lambda row: _with_noise(row[:0], row, 20)[1])(rows)
    assert np.mean(noisy[:, :20] != rows[:, :20]) == pytest.approx(0.095, abs=0.015)
    np.testing.assert_array_equal(noisy[:, 20:], rows[:, 20:])


def test_flops_are_near_six_for_each_weight_and_token():
    (cell,) = transformer_cells({"d_model": 128, "d_ff": 512}, task={"min_length": 4})
    assert step_flops(make_group([cell]), cell) == pytest.approx(6 * cell.num_params * 8 * 4, rel=0.1)


def test_a_loop_counts_as_its_turns_written_out_do():
    def turn(state, token):
        return jnp.tanh(state @ state + token), None

    def written_out(state, tokens):
        for token in tokens:
            state, _ = turn(state, token)
        return state

    def flops(function):
        return count_flops(jax.make_jaxpr(function)(np.ones((8, 8), "f"), np.ones((32, 8, 8), "f")).jaxpr)

    ways = [written_out, *(lambda state, tokens, n=n: jax.lax.scan(turn, state, tokens, unroll=n) for n in (1, 16))]
    assert [flops(jax.jit(way)) for way in ways] == [32 * (2 * 8**3 + 2 * 8**2)] * 3
    assert np.isnan(flops(lambda state, _: jax.lax.while_loop(lambda x: x.sum() < 1e6, lambda x: x @ x, state)))


def test_a_convolution_counts_only_the_channels_of_its_group():
    def depthwise(x, filters):
        return jax.lax.conv_general_dilated(x, filters, (1,), "VALID", feature_group_count=6)

    jaxpr = jax.make_jaxpr(depthwise)(np.ones((1, 6, 12), "f"), np.ones((6, 1, 3), "f")).jaxpr
    assert count_flops(jaxpr) == 2 * 6 * 10 * 3
