"""The second try: looks beyond gradient descent for weights of a cell that fit its table."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from xorjax.analyses.proofs.heads.float64 import Float64Model, Floats
from xorjax.analyses.proofs.heads.scope import layers_of, sizes_of, table_of
from xorjax.analyses.proofs.heads.solving import MARGIN, search_keys, solve_values
from xorjax.core.runs import Runs, columns_of, make_runs
from xorjax.core.solving import least_lead
from xorjax.core.tensors import unflatten
from xorjax.models.transformer.module import Transformer
from xorjax.study.sequences import SequenceSpec

ROUNDS = 8
_FURTHER_STEPS = 100
"""Each round may take so many more steps than the one before."""
MAX_HEADS, MAX_WIDTH = 16, 128
# How far float32 may take a lead from its value in float64.
_MOST_ROUNDING = MARGIN / 100

Weights = dict[str, NDArray[np.float32]]


def can_be_solved(cell: SequenceSpec) -> bool:
    """Whether a covered cell has values to solve for, and is small enough."""
    sizes = sizes_of(cell)
    is_small = sizes.heads <= MAX_HEADS and max(sizes.d_model, sizes.d_k, sizes.d_v) <= MAX_WIDTH
    return layers_of(cell) == 1 and is_small and _trains(cell, "v")


def find_witness(cell: SequenceSpec, run: Runs, rounds: int = ROUNDS) -> Runs | None:
    """Gives the record of weights that are right on every row, starting from a trained run, or None."""
    signs = table_of(cell).signs
    for params in _attentions(cell, run, signs, rounds):
        if solved := solve_values(Float64Model(cell, params), signs):
            with np.errstate(over="ignore", invalid="ignore"):
                weights = {name: tensor.astype(np.float32) for name, tensor in solved.items()}
                leads = Float64Model(cell, weights).leads()
            if (signs * leads).min() > MARGIN / 2 and _module_agrees(cell, weights, leads):
                return _record(cell, run, weights, signs * leads)
    return None


def _module_agrees(cell: SequenceSpec, weights: Weights, leads: Floats) -> bool:
    """Whether the Flax module, and so a saved model, gives these leads, and at logits so small that none is a tie."""
    layout, tokens = cell.data.layout, cell.data.dataset.splits["test"][0].tokens
    module = Transformer(cell.model, layout.vocabulary_size, cell.data.longest, None, layout.output_ids, parent=None)
    logits = np.asarray(_logits(module, weights, tokens), np.float64)[:, 0 if layout.mark_first else -1]
    own_leads = logits[:, 1] - logits[:, 0]
    is_clear = np.abs(own_leads) > least_lead(logits).max(1)
    return bool(is_clear.all() and np.abs(own_leads - leads).max() < _MOST_ROUNDING)


@partial(jax.jit, static_argnums=0)
def _logits(module: Transformer, weights: Weights, tokens: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return module.apply({"params": weights}, tokens)


def _attentions(cell: SequenceSpec, run: Runs, signs: Floats, rounds: int) -> Iterator[Mapping[str, Any]]:
    """Yields weights whose attention is worth a linear programme: first the run's own, and then new ones."""
    trained, rng = unflatten(cell.tensors, run["params"][0]), np.random.default_rng(int(run["seed"][0]))
    if not run["diverged"][0]:
        yield trained
    # Under `qk_norm` the scores are not linear in the keys, and without softmax any scores will do.
    has_keys_to_search = _trains(cell, "k") and cell.model.softmax and not cell.model.qk_norm
    for number in range(1, rounds + 1):
        # Training that fails often shrinks the embeddings until they say nothing, so each round draws them afresh.
        drawn = {
            name: tensor.centre + tensor.spread * rng.uniform(-1, 1, tensor.shape) if tensor.trains else trained[name]
            for name, tensor in cell.tensors.items()
        }
        if not has_keys_to_search:
            yield drawn
        elif found := search_keys(Float64Model(cell, drawn), signs, rng, number * _FURTHER_STEPS):
            yield found


def _trains(cell: SequenceSpec, projection: str) -> bool:
    prefix = f"{cell.model.kind}.0.self.{projection}."
    return all(tensor.trains for name, tensor in cell.tensors.items() if name.startswith(prefix))


def _record(cell: SequenceSpec, run: Runs, weights: Weights, margins: Floats) -> Runs:
    """Makes a run's record for these weights. It has the seed and the curves of the run that they started from."""
    nll = np.logaddexp(0, -margins).mean()
    shares = dict.fromkeys(("accuracy", "exact_match", "token_f1"), (margins > 0).mean())
    figures = {"loss": nll, "nll": nll, "perplexity": np.exp(nll), **shares}
    # A table's validation data is the table. The diagnostics were not measured on these weights, and are left out.
    measured = {name: name.removeprefix("validation_") for name in run.dtype["metrics"].names or ()}
    own = {
        "diverged": np.array([False]),
        "solved": np.array([True]),
        "score": np.array([-nll], np.float32),
        "metrics": {name: np.array([figures[key]], np.float32) for name, key in measured.items() if key in figures},
        "params": np.concatenate([weights[name].ravel() for name in cell.tensors])[None],
        "answers": cell.data.dataset.splits["test"][0].targets.max(1)[None, :, None],
    }
    return make_runs({name: columns_of(run)[name] for name in ("seed", "curves")} | own)
