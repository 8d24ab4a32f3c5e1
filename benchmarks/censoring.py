"""How often does a study find that one cell learns sooner, when none does, and when one does?

    python -m benchmarks.censoring [STUDIES]

Every run's step of solving is drawn from one of `SHAPES` and censored at `STEPS`. The plain paired t test of the same
restricted steps is shown for comparison.
"""

import itertools
import sys

import numpy as np
from scipy.special import ndtr

from xorjax.stats import contrasts
from xorjax.stats.design import Design
from xorjax.stats.paired import DECIDED, paired_tests, restricted_mean_test

STEPS = 2000


def on_grid(steps, points):
    """The first point of the curves at or after each step, or infinity if that is beyond the last."""
    spacing = STEPS / points
    return np.where(steps > STEPS, np.inf, np.ceil(steps / spacing) * spacing)


# Each turns a run's luck, which is standard normal, into its step.
SHAPES = {
    "All solve, nearly normal": lambda luck: on_grid(800 * np.exp(0.15 * luck), 1000),
    "Skewed, 10% censored": lambda luck: on_grid(550 * np.exp(luck), 20),
    "80% censored": lambda luck: on_grid(4600 * np.exp(luck), 20),
    "Early or never": lambda luck: on_grid(np.where(luck > 0, np.inf, 100 + 200 * ndtr(luck)), 1000),
    "Ties on a grid of 4 points": lambda luck: on_grid(1000 * np.exp(0.2 * luck), 4),
}


def weights_of(build, **factors):
    """The weights of a factorial design's contrasts, as (contrasts, cells)."""
    labels = list(map(list, zip(*itertools.product(*factors.values()), strict=True)))
    design = Design(["task"] * len(labels[0]), dict(zip(factors, labels, strict=True)), dict.fromkeys(factors, "0"))
    return build(design, "task", np.zeros(len(design.tasks), np.int64)).weights.toarray()


TWO_CELLS = weights_of(contrasts.comparisons, a="01")
TWELVE_CELLS = [weights_of(build, a="01", b="01", c="012") for build in (contrasts.comparisons, contrasts.effects)]


def drawn(shape, studies, cells, seeds, shared=0.0, advantage=0.0):
    """Draws steps, as (studies, cells, seeds).

    `shared` is the share of the luck's variance that a seed gives to all cells, and `advantage` the standard
    deviations by which the last cell is luckier.
    """
    rng = np.random.default_rng(0)
    of_seed, own = rng.normal(size=(studies, 1, seeds)), rng.normal(size=(studies, cells, seeds))
    luck = np.sqrt(shared) * of_seed + np.sqrt(1 - shared) * own
    luck[:, -1] -= advantage
    return SHAPES[shape](luck)


def tested(weights, steps):
    """Gives xorjax's tests and the plain ones for each study. Neither tests a contrast in which no run solved."""
    limit = weights.clip(0).sum(1) * STEPS
    for study in steps:
        differences = (weights @ np.minimum(study, STEPS)).round(6)
        differences[np.abs(weights) @ np.isfinite(study).sum(1) == 0] = np.nan
        yield restricted_mean_test(differences, limit)(), paired_tests(differences)


def found(studies):
    """The share of the studies that have a finding, by xorjax's test and by the plain one."""
    return np.mean([[np.isin(tests["conclusion"], DECIDED).any() for tests in both] for both in studies], axis=0)


def false_findings(shape, seeds, studies):
    designs = [(TWO_CELLS, 0), (TWO_CELLS, 0.5), *((weights, 0) for weights in TWELVE_CELLS)]
    shares = [found(tested(own, drawn(shape, studies, own.shape[1], seeds, shared))) for own, shared in designs]
    return "{:.1%} ({:.1%})".format(*np.max(shares, axis=0))


def power_and_coverage(shape, seeds, studies):
    truth = (TWO_CELLS @ np.minimum(drawn(shape, 1, 2, 10**6, advantage=1.5)[0], STEPS).mean(1)).item()
    results = list(tested(TWO_CELLS, drawn(shape, studies, 2, seeds, 0.5, 1.5)))
    covered = np.mean([own["low"] <= truth <= own["high"] for own, _ in results if np.isfinite(own["low"])])
    return "{:.0%} ({:.0%}); {:.1%}".format(*found(results), covered)


def main(studies=4000):
    for figure, all_seeds in ((false_findings, (3, 6, 8, 16, 32)), (power_and_coverage, (6, 8, 16, 32))):
        print(figure.__name__, all_seeds)
        for shape in SHAPES:
            print(
                "| " + " | ".join([shape, *(figure(shape, seeds, studies) for seeds in all_seeds)]) + " |", flush=True
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
