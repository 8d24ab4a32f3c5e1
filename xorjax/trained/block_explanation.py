"""A block in words: its parts, its weights, its equation with the numbers in, and its predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.formatting import aligned
from xorjax.models.block import float64
from xorjax.models.block.config import BlockConfig
from xorjax.tasks.truth_table import TruthTable, row_text

_Params = Mapping[str, NDArray[Any]]


def weight_lines(model: BlockConfig, params: _Params) -> list[str]:
    rows = [(name, _numbers(params[name]), "trained" if name in model.trained else "frozen") for name in model.tensors]
    return aligned(rows, "<<<")


def equation_lines(model: BlockConfig, params: _Params) -> list[str]:
    def affine(weight: str, variable: str, offset: str, times: str = " ") -> str:
        is_one = (params[weight] == 1).all() and model.d_k == 1
        product = variable if is_one else f"{_numbers(params[weight])}{times}{variable}"
        return product + (f" + {_numbers(params[offset])}".replace("+ -", "- ") if params[offset].any() else "")

    is_scalar = model.d_k == 1
    score = "q k_j" if is_scalar else f"q {'.' if model.scoring == 'dot' else '*'} k_j / sqrt({model.d_k})"
    over = "the tokens j" if model.scoring == "dot" else "the features"
    lines = [
        f"x_j   = -1 or +1 for input j{', plus sin(j - 1)' if model.positional_encoding else ''}",
        f"q     = {affine('w_q', 'x_1', 'b_q')}",
        f"k_j   = {affine('w_k', 'x_j', 'b_k')}",
        f"v_j   = {affine('w_v', 'x_j', 'b_v')}",
        f"a_j   = softmax over {over} of {score}" if model.softmax else f"a_j   = {score}",
        "y     = sum over j of a_j v_j",
    ]
    if model.layer_norm:
        lines.append(f"y     = {affine('gain', '(y - mean(y)) / sqrt(var(y) + 1e-5)', 'offset', ' * ')}")
    return [*lines, f"logit = {affine('head_w', 'y', 'head_b', ' ' if is_scalar else ' . ')}"]


def prediction_lines(model: BlockConfig, params: _Params, table: TruthTable, most: int = 16) -> list[str]:
    """Lists every row of a small table, and of a large one the rows that the model is least sure of."""
    logits = float64.logits(model, params, table.tokens)
    ones = float64.probabilities(model, params, table.tokens)
    shown = sorted(np.argsort(logits * table.signs, kind="stable")[:most])
    rows = [(row_text(table.rows[i]), str(table.labels[i]), f"{logits[i]:.2f}", f"{ones[i]:.4f}") for i in shown]
    omitted = [f"(the {most} least certain of {len(table.rows)} rows)"] if len(table.rows) > most else []
    return aligned([("inputs", "label", "logit", "P(1)"), *rows], "<>>>") + omitted


def _numbers(values: NDArray[Any] | Sequence[float]) -> str:
    flat = [f"{value:.5g}" for value in np.ravel(values)]
    return flat[0] if len(flat) == 1 else f"[{', '.join(flat)}]"
