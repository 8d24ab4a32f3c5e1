"""What the golden tests measure, through names that every release has.

values.json holds the measurements of commit d786d7b (0.1.1). To add a case, put that commit first on PYTHONPATH and
run this file. Never record values from a later commit.
"""

import json
import zlib
from pathlib import Path

import jax
import numpy as np

import xorjax
from xorjax.models import AttentionBlock, BlockConfig, LogitBias, Transformer, TransformerConfig
from xorjax.runner.options import load_study

HERE = Path(__file__).parent
RELEASED = HERE.parent / "data" / "format-1"
SEED, STEPS = 3, 6

SMALL = {"layers": 1, "d_model": 8, "heads": 2, "d_ff": 12, "batch_size": 8, "warmup": 2, "learning_rate": 0.02}
REVERSE = SMALL | {"task": "reverse", "min_length": 2, "length": 4, "train_size": 100, "test_size": 10}
CELLS = {
    "block": {"task": "xor"},
    "block, featurewise": {"task": "parity:3", "scoring": "featurewise", "d_k": 3, "frozen": ["w_k", "head_b"]}
    | {"weight_decay": 0.1, "init_noise": 0.5},
    "encoder": REVERSE | {"kind": "encoder", "positions": "alibi", "bias": False, "frozen": ["q"], "clip_norm": 0.5},
    "decoder": REVERSE
    | {"kind": "decoder", "positions": "rope", "norm_type": "rms", "activation": "gelu", "tie_embeddings": False}
    | {"optimiser": "lion", "schedule": "linear", "weight_decay": 0.1},
    "encoder-decoder": REVERSE
    | {"kind": "encoder_decoder", "decoder_layers": 2, "positions": "learned", "norm": "pre", "dropout": 0.1}
    | {"label_smoothing": 0.1, "beam": 2},
    "own data": SMALL | {"task": "classification", "train_file": str(RELEASED / "reviews.csv"), "optimiser": "sgd"},
    "ascender": REVERSE | {"kind": "decoder", "logit_bias": "ascender", "neighbours": 2, "beta": 1.0},
    "plug-in": REVERSE | {"kind": "encoder", "logit_bias": f"{RELEASED / 'decay.py'}:decay", "rate": 0.3},
}


def summary(array):
    """Its shape, and a sum whose weights tell every order of the entries apart."""
    weights = np.random.RandomState(zlib.crc32(repr(np.shape(array)).encode())).normal(size=np.shape(array))
    return {"shape": list(np.shape(array)), "sum": round(float((weights * np.asarray(array)).sum()), 6)}


def cell_id(name):
    return load_study({}, CELLS[name]).cells[0].id


def trained(name, **settings):
    config = CELLS[name] | settings
    return xorjax.minimal.fit(config.pop("task"), config=config, seeds=[SEED], steps=STEPS)


def training(name):
    model, unmoved = trained(name), trained(name, learning_rate=1e-30)
    return {
        "names": list(model.params),
        "num_params": model.num_params,
        "initial": {name: summary(tensor) for name, tensor in unmoved.params.items()},
        "losses": model.losses.tolist(),
        "metrics": model.metrics,
    }


def modules():
    """Each public module with the arguments of a call."""
    tokens, rng = np.array([2, 4, 5, 0]), np.random.RandomState(0)
    sizes = {"layers": 1, "d_model": 8, "heads": 2}
    both = TransformerConfig(kind="encoder_decoder", norm="pre", positions="learned", tie_embeddings=False, **sizes)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in [(1, 5, 8), *[(1, 5, 2, 4)] * 3]]
    return {
        "block": (AttentionBlock(BlockConfig(d_k=2, frozen=("b_k",))), [np.array([[-1, 1], [1, 1]])]),
        "encoder": (Transformer(TransformerConfig(kind="encoder", **sizes), 9), [tokens]),
        "decoder": (Transformer(TransformerConfig(kind="decoder", positions="rope", **sizes), 9), [tokens]),
        "encoder-decoder": (Transformer(both, 9, 6), [tokens, np.array([6, 7, 3])]),
        "logit bias": (LogitBias(options={"neighbours": 2}), arrays),
    }


def module_call(name):
    module, arguments = modules()[name]
    output, variables = jax.jit(module.init_with_output)(jax.random.key(0), *arguments)
    return {
        "params": {name: summary(tensor) for name, tensor in variables["params"].items()},
        "output": summary(output),
    }


if __name__ == "__main__":
    assert xorjax.__version__ == "0.1.1"
    values = {
        "jax": jax.__version__,
        "ids": {name: cell_id(name) for name in CELLS},
        "training": {name: training(name) for name in CELLS},
        "modules": {name: module_call(name) for name in modules()},
    }
    (HERE / "values.json").write_text(json.dumps(values, separators=(",", ":")).replace('},"', '},\n"') + "\n")
