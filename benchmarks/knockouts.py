"""Times the knock-outs of 32 seeds of `recall-depth`'s two layers, against loops over its models and parts.

Usage: python -m benchmarks.knockouts FOLDER. It trains them there if need be. Run nothing else meanwhile.

The loops score each model without each part on validation and test data. Ours also finds and scores its set of heads.
"""

import dataclasses
import sys
import time
from unittest import mock

import jax
import numpy as np

import xorjax
from xorjax.analyses.knockouts import tables

SEEDS = 32
INTERVENED_SEEDS = 1
"""That loop compiles for every part of every model, so it is timed on these and scaled up."""


def timed(work):
    """Gives the result, and the seconds of the clock and of the CPU."""
    start = np.array([time.perf_counter(), time.process_time()])
    return work(), np.array([time.perf_counter(), time.process_time()]) - start


def by_intervening(model, part):
    index = part.head if part.type == "head" else ...
    return model.intervene({part.part.partition("[")[0]: lambda x: x.at[index].set(0)})


def by_editing_weights(model, part):
    """All such models share one compiled evaluation."""
    params, name = dict(model.params), f"{part.layer}.{'out' if part.type == 'feed_forward' else 'o'}"
    w = params[f"{name}.w"] = params[f"{name}.w"].copy()
    if part.type == "head":
        np.split(w, model.config["heads"])[part.head][:] = 0
    else:
        w[:], params[f"{name}.b"] = 0, np.zeros_like(params[f"{name}.b"])
    return dataclasses.replace(model, params=params)


def loop(results, parts, without):
    """Times a loop over these rows of `knockouts.csv`, and checks that it gives their scores."""

    def scores():
        models = {seed: results.model(cell=0, seed=seed) for seed in set(parts.seed)}
        return [without(models[part.seed], part).evaluate()["accuracy"] for part in parts.itertuples()]

    found, seconds = timed(scores)
    np.testing.assert_allclose(found, parts.score, atol=1e-3)
    return seconds


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    trained = xorjax.sweep.run("recall-depth", seeds=SEEDS, settings={"layers": 2}, out=sys.argv[1], quiet=True)
    results, scorers, build = dataclasses.replace(trained, out=None), [], tables.KnockoutScorer
    with mock.patch.object(tables, "KnockoutScorer", lambda *given: scorers.append(build(*given)) or scorers[0]):
        found, cold = timed(lambda: results.knockout(quiet=True))
    with mock.patch.object(tables, "KnockoutScorer", return_value=scorers[0]):
        _, warm = timed(lambda: results.knockout(quiet=True))

    parts = found.parts
    intervening = loop(results, parts[parts.seed < INTERVENED_SEEDS], by_intervening) * SEEDS / INTERVENED_SEEDS
    rows = [
        ("`knockout`", cold, cold),
        ("A loop over `intervene` and `evaluate`", intervening, cold),
        ("A loop over edited weights, jitted once", loop(results, parts, by_editing_weights), cold),
        ("`knockout`, without compiling", warm, warm),
        ("The loop over edited weights, without compiling", loop(results, parts, by_editing_weights), warm),
    ]
    print(f"| {len(parts)} knock-outs | Seconds | CPU seconds | Times ours | In CPU time |\n" + "| --- " * 5 + "|")
    for name, seconds, ours in rows:
        print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} | {' | '.join(f'{x:.1f}x' for x in seconds / ours)} |")
