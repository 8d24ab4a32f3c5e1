"""Prints the weights of a sweep's best run on validation data: `python export.py FOLDER > weights.json`."""

import json
import sys

import xorjax


def best_weights(folder):
    """The folder must hold a study of one cell, as adder.toml is."""
    results = xorjax.sweep.load(folder)
    seed = int(results.runs.seed[results.runs.validation_nll.idxmin()])
    model = results.model(cell=0, seed=seed)
    weights = {name: tensor.tolist() for name, tensor in model.params.items()}
    return {"seed": seed, "weights": weights}


if __name__ == "__main__":
    print(json.dumps(best_weights(sys.argv[1]), indent=2))
