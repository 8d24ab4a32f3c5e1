"""Attention-only cells on truth tables, and what the Flax module computes with them."""

import jax
import numpy as np

from xorjax.models import Transformer
from xorjax.runner.options import load_study

PLAIN = {"kind": "encoder", "readout": "last", "layers": 1, "d_model": 6, "heads": 2, "d_k": 2}
PLAIN |= {"positions": "learned", "feed_forward": False, "norm": "none"}

# Between them, these have every allowed setting that changes what a model computes.
COVERED = [
    {"heads": 1},
    {"readout": "first", "positions": "sinusoidal", "residual": False, "tie_embeddings": False},
    {"kind": "decoder", "layers": 3, "decoder_layers": 1, "positions": "start", "bias": False, "d_v": 3},
    {"positions": "rope", "d_k": 5, "rope_base": 3.0, "qk_norm": True, "score_scale": "none"},
    {"positions": "alibi", "sink": True, "output_gate": True, "kv_heads": 1, "scale_embeddings": False},
    {"positions": "none", "window": 3, "score_scale": "log_n", "dropout": 0.5},
    {"positions": "none", "kind": "decoder"},
    {"softmax": False, "heads": 3, "positions": "rope"},
    {"layers": 0},
]


def study(task, model=(), **rest):
    task = {"name": task} if isinstance(task, str) else task
    return {"seeds": 2, "task": task, "model": PLAIN | dict(model), "train": {"steps": 2, "warmup": 0}} | rest


def table_cell(task, **model):
    return load_study(study(task, model), None).cells[0]


def random_weights(cell, count, scale=1.0):
    """Several sets of weights, on the first axis of each tensor. No offset is zero and no gain is one."""
    rng = np.random.default_rng(0)
    return {name: np.float32(scale * rng.normal(size=(count, *own.shape))) for name, own in cell.tensors.items()}


def flax_leads(cell, weights):
    """For each set of weights and each row, the logit of label 1 minus that of label 0."""
    layout, ((source, tokens, _),) = cell.data.layout, cell.data.dataset.splits["test"]
    module = Transformer(cell.model, layout.vocabulary_size, cell.data.longest, output_ids=layout.output_ids)
    apply = jax.jit(jax.vmap(lambda params: module.apply({"params": params}, tokens, source if source.size else None)))
    logits = np.asarray(apply(weights), np.float64)[:, :, 0 if layout.mark_first else -1]
    return logits[..., 1] - logits[..., 0]
