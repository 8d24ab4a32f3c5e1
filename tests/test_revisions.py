"""Pins what each revision of a built-in part computes.

If one of these fails, stores hold runs that the code would no longer give. Raise the part's number in
xorjax/plugins/revisions.py, and pin the new values under it.
"""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import block_cell, cpu_trainer, module_cells, transformer_cells
from tests.models.networks import EVERY_OPTION
from xorjax.models import BlockConfig
from xorjax.parts.attention import ATTENTIONS
from xorjax.parts.biases import LOGIT_BIASES
from xorjax.parts.mixers import MIXERS
from xorjax.plugins.revisions import REVISIONS

TRAIN = {"steps": 8, "learning_rate": 0.05}
FAR = {"distance": "position", "neighbourhood": "hybrid", "radius": 2.0, "heading": "value", "standardize": True}
ADAM = {"weight_decay": 0.1, "clip_norm": 0.5, "label_smoothing": 0.1, "schedule": "inverse_sqrt", "average_last": 2}
UNUSUAL = {"norm": "pre", "norm_type": "rms", "score_scale": "log_n", "dropout": 0.1, "activation": "gelu"}


class Tiny(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        # Its start is not drawn, since Flax may change how it draws.
        table = self.param("table", lambda key: jnp.eye(self.vocabulary))
        return table[tokens].cumsum(0)


def cells_of(part):
    if part == "block":
        models = [BlockConfig(scoring=s, d_k=3, softmax=on) for s in ("dot", "featurewise") for on in (True, False)]
        return [block_cell(model, **TRAIN, weight_decay=0.1) for model in models]
    if part == "transformer":
        positions = ["sinusoidal", "learned", "rope", "alibi", "start"]
        return [
            *transformer_cells({"kind": "encoder_decoder"}, TRAIN | ADAM, positions=positions),
            *transformer_cells({"kind": "decoder"} | UNUSUAL, TRAIN | {"optimiser": "sgd"}),
            *transformer_cells({"kind": "decoder"} | EVERY_OPTION, TRAIN | {"schedule": "wsd"}),
        ]
    if part == "custom":
        return module_cells(Tiny, train=TRAIN)
    if part == "muon":
        return transformer_cells({}, TRAIN | {"optimiser": part})
    if part in ATTENTIONS.built_in:
        return transformer_cells({"kind": "decoder", "attention": part}, TRAIN)
    if part in MIXERS.built_in:
        return transformer_cells({"kind": "decoder", "mixer": part}, TRAIN)
    options = [{"neighbours": 2}, FAR | {"neighbours": 2}, {"form": "positional"}]
    return [transformer_cells({"logit_bias": part, "beta": 1.0} | own, TRAIN)[0] for own in options]


def final_losses(part):
    return [float(t.runs["metrics"]["loss"][0]) for t in cpu_trainer().train(cells_of(part), [0], "table").values()]


PINNED = {
    ("block", 1): [0.58167, 0.52707, 0.57871, 0.60303],
    ("transformer", 1): [2.16132, 2.18586, 2.27013, 2.30451, 2.22615, 2.36863, 2.27409],
    ("ascender", 1): [2.22383, 2.23544, 2.14651],
    ("custom", 2): [1.86415],
    ("muon", 2): [2.14996],
    ("sigmoid", 1): [2.26479],
    ("relu", 1): [2.21414],
    ("softpick", 1): [2.22733],
    ("differential", 1): [2.223],
    ("linear", 1): [2.21665],
    ("gated_linear", 1): [2.31006],
    ("recurrent", 1): [2.27227],
    ("deltanet", 1): [2.24019],
    ("gated_deltanet", 1): [2.27227],
    ("deltaproduct", 1): [2.13402],
    ("kda", 1): [2.21453],
    ("gla", 1): [2.25029],
    ("mamba2", 1): [2.19228],
    ("mlstm", 1): [2.23625],
    ("lstm", 1): [2.23638],
    ("gated_conv", 1): [2.22855],
}
PARTS = dict.fromkeys(part for part, _ in PINNED)


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_a_part_trains_as_its_revision_did(part):
    np.testing.assert_allclose(final_losses(part), PINNED[part, REVISIONS.get(part, 1)], rtol=2e-4)


def test_every_built_in_bias_attention_and_mixer_is_pinned():
    assert {*REVISIONS, *LOGIT_BIASES.built_in, *ATTENTIONS.built_in, *MIXERS.built_in} <= PARTS.keys()


@pytest.mark.parametrize(("name", "is_used"), [("tags", True), ("token_f1", True), ("number", False), ("bleu", False)])
def test_a_new_revision_of_a_kind_of_task_or_a_metric_changes_only_its_cells(name, is_used, monkeypatch):
    (cell,) = transformer_cells()
    before = cell.id
    monkeypatch.setitem(REVISIONS, name, 2)
    assert (dataclasses.replace(cell).id != before) == is_used


@pytest.fixture(scope="module")
def cells():
    return {name: cells_of(name)[0] for name in PARTS}


@pytest.mark.parametrize("part", PARTS)
def test_a_new_revision_changes_the_cells_that_use_the_part_and_no_others(part, cells, monkeypatch):
    def ids():
        return {name: dataclasses.replace(cell).id for name, cell in cells.items()}

    before = ids()
    monkeypatch.setitem(REVISIONS, part, REVISIONS.get(part, 1) + 1)
    changed = {name for name, own in ids().items() if own != before[name]}
    assert changed == (PARTS.keys() - {"block", "custom"} if part == "transformer" else {part})
