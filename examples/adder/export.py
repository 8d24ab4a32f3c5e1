"""Replaces weights.json with the weights of a sweep's best run on validation data."""

import argparse
import json
from pathlib import Path

import xorjax


def best_weights(folder):
    """The folder must hold a study of one cell, as adder.toml is."""
    results = xorjax.sweep.load(folder)
    seed = int(results.runs.seed[results.runs.validation_nll.idxmin()])
    model = results.model(cell=0, seed=seed)
    weights = {name: tensor.tolist() for name, tensor in model.params.items()}
    return {"seed": seed, "weights": weights}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the output folder of adder.toml")
    try:
        best = best_weights(parser.parse_args().folder)
    except xorjax.InputError as error:
        parser.error(str(error))
    Path(__file__).with_name("weights.json").write_text(json.dumps(best, indent=2) + "\n", encoding="utf-8")
