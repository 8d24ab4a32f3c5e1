"""Leaving out the positions that nothing asks for changes no loss and no gradient, with dropout too."""

import jax
import numpy as np
import pytest

from tests.helpers import one_run, transformer_cells
from tests.tiers import tiered
from xorjax.models import architecture
from xorjax.training.cost import step_flops
from xorjax.training.planning import make_group

FIXED, VARIED = {"length": 6, "min_length": 6}, {"length": 6, "min_length": 2}
CASES = {
    "a label, read first": ({"kind": "encoder", "positions": "alibi", "output_gate": True}, VARIED | {"name": "first"}),
    "a label, read last": (
        {"kind": "decoder", "positions": "rope", "layers": 2, "norm": "pre"},
        VARIED | {"name": "parity"},
    ),
    "an answer at one place": ({"kind": "decoder", "score_scale": "log_n", "sink": True, "window": 3}, FIXED),
    "answers at many": ({"kind": "decoder", "logit_bias": "ascender", "neighbours": 2, "short_conv": 2}, VARIED),
    "no layers": ({"kind": "decoder", "layers": 0, "norm": "pre"}, VARIED),
    "another attention": ({"kind": "decoder", "attention": "softpick", "residual": False}, VARIED),
}


@pytest.mark.parametrize(
    "case", tiered(CASES, quick=["no layers"], slow=["a label, read first", "a label, read last", "answers at many"])
)
def test_the_asked_positions_give_the_loss_and_gradient_of_all(case, monkeypatch):
    model, task = CASES[case]
    (cell,) = transformer_cells(model | {"dropout": 0.2}, task=task)
    group = make_group([cell])
    run = one_run(group, cell)

    def outcomes(run, data):
        learner, params = group.learner(run, data), group.layout.split(run.initial)
        gradient = jax.value_and_grad(learner.loss)(params, learner.batch(np.int32(3)))
        return gradient, learner.observe(params, group.loop.curves)

    def measured():
        return jax.jit(lambda *arguments: outcomes(*arguments))(run, group.data()), step_flops(group, cell)

    found, flops = measured()
    monkeypatch.setattr(architecture, "_LARGEST_SHARE", 0)
    expected, all_flops = measured()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-5), found, expected)
    assert flops < all_flops
