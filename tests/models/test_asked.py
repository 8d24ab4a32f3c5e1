"""Leaving out the positions that nothing asks for changes no loss and no gradient, with dropout too."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.helpers import one_run, transformer_cells
from tests.tiers import tiered
from xorjax.engine.group import with_placement
from xorjax.models import architecture
from xorjax.training.cost import count_flops, step_flops
from xorjax.training.planning import make_group


def scattered(rng, length=12):
    """Asks at up to a third of the positions, anywhere, for the token before."""
    tokens = [rng.randrange(5) for _ in range(length)]
    asked = rng.sample(range(length), rng.randint(1, length // 3))
    return tokens, [tokens[at - 1] if at in asked else None for at in range(length)]


SCATTERED = {"name": scattered, "min_length": 6, "length": 12, "test_lengths": [18]}
FIXED, VARIED = {"length": 6, "min_length": 6}, {"length": 6, "min_length": 2}
CASES = {
    "a label, read first": ({"kind": "encoder", "positions": "alibi", "output_gate": True}, VARIED | {"name": "first"}),
    "a label, read last": (
        {"kind": "decoder", "positions": "rope", "layers": 2, "norm": "pre"},
        VARIED | {"name": "parity"},
    ),
    "an answer at one place": ({"kind": "decoder", "score_scale": "log_n", "sink": True, "window": 3}, FIXED),
    "answers at many": ({"kind": "decoder", "logit_bias": "ascender", "neighbours": 2, "short_conv": 2}, VARIED),
    "answers anywhere": ({"kind": "decoder", "positions": "alibi", "window": 3}, SCATTERED),
    "answers anywhere, from a mixer": ({"kind": "decoder", "mixer": "gated_conv"}, SCATTERED),
    "no layers": ({"kind": "decoder", "layers": 0, "norm": "pre"}, VARIED),
    "another attention": ({"kind": "decoder", "attention": "softpick", "residual": False}, VARIED),
}


@pytest.mark.parametrize(
    "case", tiered(CASES, quick=["no layers"], slow=["a label, read first", "answers at many", "answers anywhere"])
)
def test_the_asked_positions_give_the_loss_and_gradient_of_all(case, monkeypatch):
    model, task = CASES[case]
    (cell,) = transformer_cells(model | {"dropout": 0.2}, task=task)
    group = make_group([cell])
    run = one_run(group, cell)

    def outcomes(run, data):
        learner, params = group.learner(run, data), group.layout.split(run.initial)
        gradient = jax.value_and_grad(learner.loss)(params, learner.batch(np.int32(3)))
        final = learner.summarise(learner.evaluate(params, None)) if task is SCATTERED else None
        return gradient, learner.observe(params, group.loop.curves), final

    def measured():
        return jax.jit(lambda *arguments: outcomes(*arguments))(run, group.data()), step_flops(group, cell)

    found, flops = measured()
    monkeypatch.setattr(architecture, "_LARGEST_SHARE", 0)
    expected, all_flops = measured()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-5), found, expected)
    assert flops < all_flops


def test_as_many_positions_are_computed_as_any_example_asks_for():
    (cell,) = transformer_cells({"kind": "decoder"}, task=SCATTERED)
    dataset = cell.data.dataset
    for split, with_tests, count in [("train", False, 4), ("at_18", True, 6)]:
        targets = dataset.splits[split][-1].targets
        positions = architecture.target_positions(targets, *dataset.asked_within(targets.shape[1], with_tests))
        assert positions.size == count
        assert (np.diff(positions.positions) > 0).all()
        np.testing.assert_array_equal(positions.put_back(positions.of(targets, axis=-1)), targets)


def test_a_test_that_asks_for_more_has_no_say_in_training():
    (cell,) = transformer_cells({"kind": "decoder"}, task=SCATTERED)
    dataset = cell.data.dataset
    everywhere = tuple(bucket._replace(targets=bucket.tokens) for bucket in dataset.splits["test"])
    dataset = dataclasses.replace(dataset, splits=dataset.splits | {"test": everywhere})
    targets = dataset.splits["train"][-1].targets
    in_training, in_tests = (dataset.asked_within(targets.shape[1], with_tests) for with_tests in (False, True))
    assert in_training == dataset.asked_in_training(-1)
    assert architecture.target_positions(targets, *in_training).size == 4
    assert architecture.target_positions(targets, *in_tests) is None


@pytest.mark.slow
def test_leaving_out_keys_in_the_future_changes_no_loss_and_no_gradient():
    model = {"kind": "decoder", "layers": 2, "positions": "alibi", "window": 20, "sink": True, "score_scale": "log_n"}
    task = {"min_length": 20, "length": 27, "buckets": 1}
    (cell,) = transformer_cells(model | {"dropout": 0.2, "attention_dropout": 0.0}, task=task)

    def gradient(group):
        run = one_run(group, cell)
        learner = group.learner(run, group.data())
        function, arguments = (
            jax.value_and_grad(learner.loss),
            (group.layout.split(run.initial), learner.batch(np.int32(3))),
        )
        traced = jax.jit(function).trace(*arguments)
        return traced.lower().compile()(*arguments), count_flops(traced.jaxpr.jaxpr)

    group = make_group([cell])
    (found, flops), (expected, all_flops) = gradient(with_placement(group, in_lanes=True)), gradient(group)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-5), found, expected)
    assert flops < 0.9 * all_flops
