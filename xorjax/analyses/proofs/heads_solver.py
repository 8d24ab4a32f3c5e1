"""The second try of an attention-only Transformer: solves for keys and values that fit its table.

With the attention fixed, every row's lead is linear in the values, so a linear programme finds values that fit the
table if any do. Most attentions have none. So Gauss-Newton steps from many random starts look for one that has.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import linprog
from scipy.special import softmax

from xorjax.analyses.proofs.heads_float64 import Float64Model, Floats
from xorjax.analyses.proofs.heads_prover import layers_of, table_of
from xorjax.core.runs import Runs, columns_of, least_lead, make_runs
from xorjax.core.tensors import unflatten
from xorjax.metrics.metric import Metric, Prediction, Units
from xorjax.models.transformer.module import Transformer
from xorjax.study.sequences import SequenceSpec

MARGIN = 5.0
"""The least lead of a row's label, which gives that a probability of 99.3%."""
# How far float32 may take a lead from its value in float64.
_MAX_ROUNDING = MARGIN / 100
_MAX_HEADS, _MAX_WIDTH = 16, 128
# Each round may take so many more steps than the one before.
_ROUNDS, _FURTHER_STEPS = 8, 100
# Directions in which the tokens differ by less would take weights that float32 cannot hold.
_LEAST_SPREAD = 1e-4
_MOST_STARTS, _ROWS_OF_ALL_STARTS = 16, 1024
_BIT_SPREAD, _POSITION_SPREADS = 2.0, (0.15, 1.0)
_STRIDE = 10
_DAMPINGS, _LEAST_RELATIVE_DAMPING = (1e-6, 1e9), 1e-14


def can_be_solved(cell: SequenceSpec) -> bool:
    """Whether a covered cell has values to solve for, and is small enough."""
    config = cell.model
    is_small = config.heads <= _MAX_HEADS and max(config.d_model, config.key_size, config.value_size) <= _MAX_WIDTH
    # A cell that starts from given weights asks what training makes of those.
    return layers_of(cell) == 1 and is_small and _trains(cell, "v") and not cell.start


def find_witness(cell: SequenceSpec, run: Runs, rounds: int = _ROUNDS) -> Runs | None:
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


def _module_agrees(cell: SequenceSpec, weights: Mapping[str, Floats], leads: Floats) -> bool:
    """Whether the Flax module, and so a saved model, gives these leads, and at logits so small that none is a tie."""
    layout, tokens = cell.data.layout, cell.data.dataset.splits["test"][0].tokens
    module = Transformer(cell.model, layout.vocabulary_size, cell.data.longest, None, layout.output_ids, parent=None)
    logits = np.asarray(_logits(module, weights, tokens), np.float64)[:, 0 if layout.mark_first else -1]
    module_leads = logits[:, 1] - logits[:, 0]
    is_clear = np.abs(module_leads) > least_lead(logits).max(1)
    return bool(is_clear.all() and np.abs(module_leads - leads).max() < _MAX_ROUNDING)


@partial(jax.jit, static_argnums=0)
def _logits(module: Transformer, weights: Mapping[str, Floats], tokens: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return module.apply({"params": weights}, tokens)


def _record(cell: SequenceSpec, run: Runs, weights: Mapping[str, Floats], margins: Floats) -> Runs:
    """Makes a run's record for these weights. It has the seed and the curves of the run that they started from."""
    labels, losses = cell.data.dataset.splits["test"][0].targets.max(1), np.logaddexp(0, -margins)
    # Every split is the whole table and every row is right, so one example with all the rows has the same scores.
    prediction = Prediction(labels, labels, np.ones(len(labels), bool), losses, cell.data.layout.output_ids)
    # The diagnostics were not measured on these weights, and are left out.
    names = [name for name in run.dtype["metrics"].names or () if name in cell.metrics]
    found = {
        "diverged": np.array([False]),
        "solved": np.array([True]),
        "score": np.array([-losses.mean()], np.float32),
        "metrics": {name: np.array([_score(cell.metrics[name], prediction)], np.float32) for name in names},
        "params": np.concatenate([weights[name].ravel() for name in cell.tensors])[None],
        "answers": labels[None, :, None],
    }
    return make_runs({name: columns_of(run)[name] for name in ("seed", "curves")} | found)


def _score(metric: Metric, prediction: Prediction) -> Any:
    assert metric.measure
    value = np.asarray(metric.reduce(*map(np.atleast_1d, metric.measure(prediction))))
    return metric.convert(value, Units()) if metric.convert else value


class _Projection(NamedTuple):
    """The keys' or the values' projection, as a function of a few well-scaled unknowns.

    A head needs only one feature of its keys and one of its values, so the unknowns set the first, and the rest are 0.
    """

    directions: dict[str, Floats]
    """What each unknown adds to each tensor, with the unknowns on the first axis."""
    at_zero: Floats
    """The scores or the votes where all the unknowns are 0, as (rows, heads, keys)."""
    slopes: Floats
    """What each unknown adds to those, on a further last axis."""

    def tensors(self, unknowns: Floats) -> dict[str, Floats]:
        return {name: np.tensordot(unknowns, direction, 1) for name, direction in self.directions.items()}

    def at(self, unknowns: Floats) -> Floats:
        """Gives the scores or the votes of several starts, as (starts, rows, heads, keys)."""
        # Row by row, the products are too small for BLAS to share among threads, which on busy cores is far slower.
        by_row = unknowns @ self.slopes.reshape(len(self.slopes), -1, unknowns.shape[1]).swapaxes(1, 2)
        return self.at_zero + by_row.swapaxes(0, 1).reshape(-1, *self.at_zero.shape)

    def chained(self, gradients: Floats) -> Floats:
        """Turns gradients by the scores or the votes into those by the unknowns, as (starts, rows, unknowns)."""
        by_row = gradients.reshape(*gradients.shape[:2], -1).swapaxes(0, 1)
        return (by_row @ self.slopes.reshape(*by_row.shape[::2], -1)).swapaxes(0, 1)


def solve_values(model: Float64Model, signs: Floats) -> dict[str, Floats] | None:
    """Gives the weights with the smallest values under which every row's label leads by `MARGIN`, if there are any."""
    values = _projection(model, "v", model.votes)
    weights = model.weights(model.scores(model.projected("k")))
    slopes = signs[:, None] * np.einsum("rhk,rhku->ru", weights, values.slopes)
    # Each unknown is the difference of two that are not negative, and their sum is to be least.
    both_ways = np.hstack([slopes, -slopes])
    solution = linprog(np.ones(both_ways.shape[1]), A_ub=-both_ways, b_ub=signs * model.constant - MARGIN)
    return None if solution.x is None else model.params | values.tensors(np.subtract(*np.split(solution.x, 2)))


def search_keys(model: Float64Model, signs: Floats, rng: np.random.Generator, steps: int) -> dict[str, Floats] | None:
    """Gives the weights with keys for which some values fit the table, if it finds any.

    Each start takes damped Gauss-Newton steps (Levenberg-Marquardt) on its keys and values together.
    """
    fit = _Fit(_projection(model, "k", model.scores), _projection(model, "v", model.votes), model.constant, signs)
    starts = min(_MOST_STARTS, _ROWS_OF_ALL_STARTS // len(signs))
    point = fit.at(_random_keys(model, fit.keys, rng, starts), np.zeros((starts, fit.values.slopes.shape[-1])))
    damping = np.ones(starts)
    for _ in range(steps):
        proposed = fit.stepped(point, damping)
        is_better = (proposed.missing**2).sum(1) < (point.missing**2).sum(1)
        for old, new in zip(point, proposed, strict=True):
            old[is_better] = new[is_better]
        damping = np.clip(damping * np.where(is_better, 1 / 3, 3), *_DAMPINGS)
        if (worst := point.missing.max(1)).min() < 1:
            return model.params | fit.keys.tensors(point.keys[worst.argmin()])
    return None


class _Point(NamedTuple):
    """The state of every start. The values and the leads are in units of the margin."""

    keys: Floats
    values: Floats
    missing: Floats
    """By how much each row's lead falls short of 2."""
    by_keys: Floats
    """The gradient of each lead that falls short, as (starts, rows, unknowns)."""
    by_values: Floats


class _Fit(NamedTuple):
    """The problem of giving every row's label a lead of twice the margin."""

    keys: _Projection
    values: _Projection
    constant: float
    signs: Floats

    def at(self, keys: Floats, values: Floats) -> _Point:
        weights, votes = softmax(self.keys.at(keys), -1), self.values.at(values)
        mixed = (weights * votes).sum(-1, keepdims=True)
        missing = np.maximum(2 - self.signs * (self.constant / MARGIN + mixed.sum((2, 3))), 0)
        sides = (self.signs * (missing > 0))[..., None]
        by_keys, by_values = self.keys.chained(weights * (votes - mixed)), self.values.chained(weights)
        return _Point(keys, values, missing, sides * by_keys, sides * by_values)

    def stepped(self, point: _Point, damping: Floats) -> _Point:
        """Moves the keys and the values, and then fits the values to the new keys.

        Hard tables need large values that almost cancel. So a step of the values is measured by their size.
        """
        stride = _STRIDE * np.linalg.norm(point.values, axis=1, keepdims=True).clip(1)
        gradients = np.concatenate([point.by_keys, point.by_values * stride[..., None]], -1)
        of_keys, of_values = np.split(_damped_step(point.missing, gradients, damping), [point.keys.shape[1]], 1)
        moved = self.at(point.keys + of_keys, point.values + stride * of_values)
        of_values = _damped_step(moved.missing, moved.by_values * stride[..., None], damping)
        return self.at(moved.keys, moved.values + stride * of_values)


def _damped_step(missing: Floats, gradients: Floats, damping: Floats) -> Floats:
    """Gives each start the step that best makes up what is missing, at a price of `damping` on its squared length."""
    # A copy, since BLAS shares a matrix times its own transpose among threads, however small it is.
    transposed = gradients.swapaxes(1, 2).copy()
    products = transposed @ gradients
    # Beside large products, a small damping would be rounded away and leave the equations singular.
    damping = np.maximum(damping, _LEAST_RELATIVE_DAMPING * products.max((1, 2)))
    products += damping[:, None, None] * np.eye(products.shape[1])
    return np.linalg.solve(products, transposed @ missing[..., None])[..., 0]


def _random_keys(model: Float64Model, keys: _Projection, rng: np.random.Generator, starts: int) -> Floats:
    """Draws keys under which each head prefers ones or zeros by its own large factor, and positions by small ones."""
    rows, heads, count = keys.at_zero.shape
    bits = np.zeros((rows, 1, count))
    bits[:, 0, : model.bits.shape[1]] = model.bits
    by_bit = _BIT_SPREAD * rng.normal(size=(starts, 1, heads, 1)) * bits
    spreads = np.geomspace(*_POSITION_SPREADS, starts).reshape(starts, 1, 1, 1)
    by_position = spreads * rng.normal(size=(starts, 1, heads, count))
    wanted = (by_bit + by_position).reshape(starts, -1)
    return np.linalg.lstsq(keys.slopes.reshape(wanted.shape[1], -1), wanted.T, rcond=_LEAST_SPREAD)[0].T


def _projection(model: Float64Model, name: str, effect: Callable[[Floats], Floats]) -> _Projection:
    """Finds unknowns for the projection "k" or "v". `effect` gives the scores or the votes, and must be affine."""
    inputs = model.states
    if model.config.bias:
        inputs = np.concatenate([inputs, np.ones_like(inputs[..., :1])], -1)
    _, spreads, axes = np.linalg.svd(np.unique(inputs.reshape(-1, inputs.shape[-1]), axis=0), full_matrices=False)
    axes = axes[spreads >= _LEAST_SPREAD * spreads[0]]

    width = model.params[f"{model.prefix}{name}.w"].shape[1]
    first_features = np.eye(width)[:: width // model.config.key_heads]
    matrices = np.einsum("ai,hf->haif", axes, first_features).reshape(-1, inputs.shape[-1], width)
    at_zero = effect(np.zeros((*inputs.shape[:2], width)))
    slopes = np.stack([effect(inputs @ matrix) - at_zero for matrix in matrices], -1)

    scales = np.sqrt((slopes**2).sum(1).mean((0, 1)))
    scales[scales == 0] = 1
    matrices, d_model = matrices / scales[:, None, None], model.config.d_model
    directions = {f"{model.prefix}{name}.w": matrices[:, :d_model]}
    if model.config.bias:
        directions[f"{model.prefix}{name}.b"] = matrices[:, d_model]
    return _Projection(directions, at_zero, slopes / scales)
