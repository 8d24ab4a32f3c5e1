"""Says which cells the arguments about heads cover, and what those cells are asked to do."""

from collections.abc import Container
from typing import Any

import numpy as np

from xorjax.models.transformer.config import Dimensions
from xorjax.study.sequences import SequenceSpec
from xorjax.tasks.encoding import FIRST_TOKEN
from xorjax.tasks.truth_table import TruthTable


class _Anything:
    def __contains__(self, value: Any) -> bool:
        return True


ANY = _Anything()

ALLOWED: dict[str, Container[Any]] = {
    # The label is read at one extra token, which is the same in every row, and is linear in what the heads mix.
    "kind": ("encoder", "decoder"),
    "readout": ("first", "last"),
    "feed_forward": (False,),
    "norm": ("none",),
    "mixer": ("attention",),
    "attention": ("softmax",),
    "softmax": (True, False),
    # A key and a value depend on one bit and its position, and on no other bit.
    "logit_bias": ("none",),
    "short_conv": (0,),
    "positions": ("none", "sinusoidal", "learned", "rope", "alibi", "start"),
    "score_scale": ("none", "sqrt_d", "log_n"),
    **dict.fromkeys(("qk_norm", "kv_heads", "rope_base", "scale_embeddings"), ANY),
    # These add or multiply by what is the same in every row.
    **dict.fromkeys(("residual", "bias", "output_gate", "sink", "window", "tie_embeddings"), ANY),
    # Sizes. `is_covered` counts the layers.
    **dict.fromkeys(("preset", "layers", "decoder_layers", "d_model", "heads", "d_k", "d_v"), ANY),
    # These act in training only, or in a part that is off.
    **dict.fromkeys(("dropout", "attention_dropout", "frozen", "init_scale", "d_ff"), ANY),
    "norm_type": ("layer", "rms"),
    "activation": ANY,
}
"""The values of each key of the model under which the arguments hold. A key that is not listed allows none."""

_SHARES_OF_ROWS = ("exact_match", "accuracy")
# More than float32 can round a share by.
_ROUNDING = 1e-6


def is_covered(cell: SequenceSpec) -> bool:
    """Whether this is a model of at most one layer of plain attention, judged by its right rows of a truth table."""
    is_allowed = all(value in ALLOWED.get(key, ()) for key, value in cell.model)
    has_plug_in = any(not part.is_built_in for part in cell.parts)
    # A table with one label gives the model one output, so nothing can go wrong.
    is_table = cell.data.table_inputs is not None and cell.data.layout.outputs == (0, 1)
    counts_rows = cell.task.metric in _SHARES_OF_ROWS and cell.task.threshold is not None
    return is_allowed and not has_plug_in and is_table and counts_rows and layers_of(cell) <= 1


def sizes_of(cell: SequenceSpec) -> Dimensions:
    return cell.model.dimensions(cell.data.layout.vocabulary_size, cell.data.longest, cell.data.layout.output_ids)


def layers_of(cell: SequenceSpec) -> int:
    return sum(sizes_of(cell).stacks.values())


def table_of(cell: SequenceSpec) -> TruthTable:
    """Reads the table back from the arrays on which a covered cell is tested."""
    ((_, tokens, targets),) = cell.data.dataset.splits["test"]
    bits = tokens[tokens >= FIRST_TOKEN].reshape(len(tokens), -1) - FIRST_TOKEN
    labels = targets.max(1) - FIRST_TOKEN
    return TruthTable(tuple(map(tuple, bits.tolist())), tuple(labels.tolist()))


def allowed_mistakes(cell: SequenceSpec) -> int:
    """How many rows a run may get wrong, and still meet the threshold. At 0.99, that is one of 128."""
    rows = cell.data.dataset.count("test")
    shares = np.arange(rows) / rows + _ROUNDING
    return int(cell.goal.is_met_by(shares.astype(np.float32)).sum())
