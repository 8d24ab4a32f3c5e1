"""How often does a study find that one cell learns sooner, when none does, and when one does?

    python -m benchmarks.censoring [STUDIES]

Each study has a step of solving for every run, drawn from one of `SHAPES` and censored at `STEPS`. The plain paired
t test of the same restricted steps is shown for comparison.
"""

import itertools
import sys

import numpy as np
from scipy.special import ndtr

from xorjax.stats.design import Design, Measurements
from xorjax.stats.effects import comparisons_frame, effects_frame
from xorjax.stats.paired import DECIDED

STEPS = 2000
SEEDS = (3, 5, 8, 16, 32)
TWO_CELLS = {"a": "01"}
TWELVE_CELLS = {"a": "01", "b": "01", "c": "012"}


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
    "Two or three points of a grid": lambda luck: on_grid(1000 * np.exp(0.2 * luck), 4),
}


def simulated(shape, factors, seeds, studies, shared=0.0, advantage=0.0):
    """Makes the studies, as the tasks of one design. Gives it with their steps of solving.

    `shared` is the share of the luck's variance that a seed gives to all cells, and `advantage` the standard
    deviations by which the cells with a = 1 are luckier.
    """
    cells = list(itertools.product(map(str, range(studies)), *factors.values()))
    tasks, *labels = map(list, zip(*cells, strict=True))
    design = Design(tasks, dict(zip(factors, labels, strict=True)), dict.fromkeys(factors, "0"))
    rng = np.random.default_rng(0)
    of_seed = rng.normal(size=(studies, seeds))[np.array(tasks, int)]
    luck = np.sqrt(shared) * of_seed + np.sqrt(1 - shared) * rng.normal(size=of_seed.shape)
    return design, SHAPES[shape](luck - advantage * np.array(design.factors["a"], int)[:, None])


def outcomes(frame, design, steps):
    """The share of the studies with a finding, the same for the plain t test, and the intervals' ends."""
    values = {"solved_step": steps, "plain": np.minimum(steps, STEPS)}
    table = frame(design, Measurements(np.zeros(steps.shape, bool), values, last_steps=[STEPS] * len(steps)))
    found = table[table["conclusion"].isin(DECIDED)]
    own, plain = (found[found["metric"] == metric]["task"].nunique() / len(design.rows) for metric in values)
    return own, plain, table[table["metric"] == "solved_step"][["low", "high"]].dropna()


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main(studies=2000):
    print("False findings: the highest share of any design, with the plain t test's in brackets")
    designs = [(comparisons_frame, TWO_CELLS), (comparisons_frame, TWELVE_CELLS), (effects_frame, TWELVE_CELLS)]
    for shape in SHAPES:
        worst = []
        for seeds in SEEDS:
            shares = [outcomes(frame, *simulated(shape, factors, seeds, studies))[:2] for frame, factors in designs]
            shares.append(outcomes(comparisons_frame, *simulated(shape, TWO_CELLS, seeds, studies, shared=0.5))[:2])
            worst.append("{:.1%} ({:.1%})".format(*np.max(shares, axis=0)))
        print_row(shape, *worst)

    print("Power for two cells that are 1.5 standard deviations apart, and the intervals' coverage")
    for shape in SHAPES:
        restricted = np.minimum(simulated(shape, TWO_CELLS, 10**6, 1, advantage=1.5)[1], STEPS).mean(1)
        truth, figures = restricted[1] - restricted[0], []
        for seeds in SEEDS[2:]:
            power, plain, ends = outcomes(comparisons_frame, *simulated(shape, TWO_CELLS, seeds, studies, 0.5, 1.5))
            covered = ((ends["low"] <= truth) & (truth <= ends["high"])).mean()
            figures.append(f"{power:.0%} ({plain:.0%}), {covered:.1%}")
        print_row(shape, *figures)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
