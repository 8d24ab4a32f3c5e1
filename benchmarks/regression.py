"""A Transformer against least squares and the mean, on the diabetes data that scikit-learn ships.

Run `pip install scikit-learn`, and then `python -m benchmarks.regression`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import xorjax

SPLITS = 5
HELD_OUT = 88
SCORERS = {"rmse": root_mean_squared_error, "mae": mean_absolute_error, "r2": r2_score}
STUDY = {
    "seeds": 8,
    "tuned": ["learning_rate", "dropout"],
    "tuning_seeds": 4,
    "model": {"layers": 1, "d_model": 16, "heads": 2, "d_ff": 32, "norm": "pre", "positions": "none"},
    "train": {"steps": 600, "warmup": 50, "checkpoint": "best"},
    "grid": {"learning_rate": [0.001, 0.003, 0.01], "dropout": [0.0, 0.2]},
}


def split(frame, seed):
    rows = frame.iloc[np.random.default_rng(seed).permutation(len(frame))]
    return {"test": rows[:HELD_OUT], "validation": rows[HELD_OUT : 2 * HELD_OUT], "train": rows[2 * HELD_OUT :]}


def scores(truths, predictions):
    return {name: scorer(truths, predictions) for name, scorer in SCORERS.items()}


def peer_scores(peer, parts):
    train, test = parts["train"], parts["test"]
    peer.fit(train.drop(columns="target"), train.target)
    return scores(test.target, peer.predict(test.drop(columns="target")))


def transformer_runs(parts):
    with tempfile.TemporaryDirectory() as folder:
        files = {f"{name}_file": Path(folder, f"{name}.csv") for name in parts}
        for part, file in zip(parts.values(), files.values(), strict=True):
            part.to_csv(file, index=False)
        results = xorjax.sweep.run(STUDY | {"task": {"name": "regression", **files}}, quiet=True)
    # The best seed's figures must be those that scikit-learn finds for its predictions.
    best = results.runs.loc[results.runs.validation_rmse.idxmin()]
    for name, value in scores(parts["test"].target, results.predictions.prediction).items():
        np.testing.assert_allclose(best[name], value, rtol=1e-4)
    return results.runs


def main():
    frame, rows = load_diabetes(as_frame=True, scaled=False).frame, []
    for seed in range(SPLITS):
        parts = split(frame, seed)
        runs = transformer_runs(parts)
        chosen = f"learning_rate {runs.learning_rate[0]}, dropout {runs.dropout[0]}"
        print(f"split {seed}, {chosen}: rmse by seed", *runs.rmse.map("{:.1f}".format), flush=True)
        rows += [
            {"model": "mean", "split": seed, **peer_scores(DummyRegressor(), parts)},
            {"model": "least squares", "split": seed, **peer_scores(LinearRegression(), parts)},
            {"model": "Transformer", "split": seed, **runs[list(SCORERS)].mean(skipna=False)},
        ]
    table = pd.DataFrame(rows)
    print(table.pivot_table("rmse", "split", "model").round(2), end="\n\n")
    print(table.groupby("model")[list(SCORERS)].mean().round(3))


if __name__ == "__main__":
    main()
