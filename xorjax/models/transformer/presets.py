"""The published architectures that `preset` names. Each gives defaults, which a study's own keys override."""

from typing import Any

_PRE_NORM_DECODER = {"kind": "decoder", "norm": "pre", "scale_embeddings": False}

PAPER_PRESETS: dict[str, dict[str, Any]] = {
    "base": {"layers": 6, "d_model": 512, "d_ff": 2048, "heads": 8, "dropout": 0.1},
    "big": {"layers": 6, "d_model": 1024, "d_ff": 4096, "heads": 16, "dropout": 0.3},
}
"""Those of Vaswani et al. 2017 have the paper's sizes, and bring its training too."""
PRESETS = PAPER_PRESETS | {
    "gpt2": _PRE_NORM_DECODER | {"positions": "learned", "activation": "gelu_tanh", "weight_init": "gpt2"},
    "qwen3": {
        **_PRE_NORM_DECODER,
        "norm_type": "rms",
        "positions": "rope",
        "rope_base": 1_000_000.0,
        "qk_norm": True,
        "activation": "swiglu",
        "bias": False,
        "weight_init": "normal",
    },
    "mamba2": {
        **_PRE_NORM_DECODER,
        "mixer": "mamba2",
        "norm_type": "rms",
        "positions": "none",
        "feed_forward": False,
        "bias": False,
        "weight_init": "normal",
    },
}


def paper_training(d_model: int, warmup: Any) -> dict[str, Any]:
    """Gives the `[train]` of the `PAPER_PRESETS`."""
    peak = (d_model * (max(warmup, 1) if isinstance(warmup, int) else 1)) ** -0.5
    recipe = {"schedule": "inverse_sqrt", "warmup": warmup, "learning_rate": peak, "label_smoothing": 0.1}
    return recipe | {"beam": 4, "average_last": 5}
