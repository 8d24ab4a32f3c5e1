"""Decides from the trials so far what to train next. It trains nothing itself, and never sees the test data.

Compiling a size takes about as long as training a tiny one, so most time is saved by the sizes that are left out.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xorjax.analyses.search.candidates import Candidate, Size, smaller_than
from xorjax.stats.verdicts import JudgedCell

PROMOTED_SHARE = 1 / 3
"""The share of a size's cells that are trained in full after a brief trial."""
NEAR_MISS = 0.5
"""A size that solves nothing still shows promise if one run's loss is below this share of its runs' median."""


class Trial(NamedTuple):
    """One training of a candidate. Its runs are `solved` if they met the threshold on validation data."""

    candidate: Candidate
    judged: JudgedCell
    is_brief: bool

    @property
    def solves(self) -> bool:
        return self.judged.witness is not None

    @property
    def least_loss(self) -> float:
        return float(self.judged.trained.losses.min())


class Step(NamedTuple):
    """Some candidates of one size, to be trained together."""

    candidates: Sequence[Candidate]
    is_brief: bool = False


@dataclasses.dataclass(frozen=True)
class Search:
    """A search, as far as it has come."""

    sizes: Sequence[Size]
    trials: tuple[Trial, ...] = ()

    def after(self, trials: Sequence[Trial]) -> "Search":
        return Search(self.sizes, (*self.trials, *trials))

    @functools.cached_property
    def standing(self) -> dict[Candidate, Trial]:
        """The trial that speaks for each candidate that has had one: the full one, unless only the brief one solved."""
        worst_first = sorted(self.trials, key=lambda trial: (trial.solves, not trial.is_brief))
        return {trial.candidate: trial for trial in worst_first}

    @functools.cached_property
    def smallest(self) -> Trial | None:
        """The trial that solved with the fewest parameters. Ties go to more seeds that solved, and then by loss."""

        def rank(trial: Trial) -> tuple[float, ...]:
            return trial.candidate.cell.num_params, -trial.judged.trained.solved_seeds, trial.least_loss

        return min((trial for trial in self.standing.values() if trial.solves), key=rank, default=None)

    @functools.cached_property
    def smaller(self) -> set[Candidate]:
        """The candidates with fewer parameters than the smallest model so far."""
        return smaller_than(self.smallest.candidate.cell.num_params if self.smallest else math.inf, self.sizes)

    def is_given_up(self, candidate: Candidate) -> bool:
        """Whether a larger model with the same parts was tried in a size that showed no promise."""
        return any(larger.contains(candidate) for larger in self._hopeless)

    def next_step(self, is_costly: Callable[[Sequence[Candidate]], bool]) -> Step | None:
        """Gives the first step that is left in any size, or None at the end of the search.

        `is_costly` says whether some candidates train for so long that a brief trial is worth its compile.
        """
        steps = (self._step_in(size, is_costly) for size in self.sizes)
        return next((step for step in steps if step.candidates), None)

    def _step_in(self, size: Size, is_costly: Callable[[Sequence[Candidate]], bool]) -> Step:
        trials = self._trials_of(size)
        trained_in_full = {trial.candidate for trial in trials if not trial.is_brief}
        left = [own for own in size if own not in trained_in_full and self._is_wanted(own)]
        if not trials:
            left = [candidate for candidate in left if not self.is_given_up(candidate)]
            return Step(left, is_brief=len(left) * PROMOTED_SHARE >= 1 and is_costly(left))
        if any(trial.solves for trial in trials):
            return Step(left)
        if trained_in_full:
            return Step([])
        best_first = [trial.candidate for trial in sorted(trials, key=lambda trial: trial.least_loss)]
        return Step(best_first[: math.ceil(len(trials) * PROMOTED_SHARE)])

    def _is_wanted(self, candidate: Candidate) -> bool:
        # The smallest model may come from a brief trial, and then its cell still gets the full one.
        is_smallest = self.smallest is not None and candidate is self.smallest.candidate
        return is_smallest or (candidate in self.smaller and not candidate.proof)

    def _trials_of(self, size: Size) -> list[Trial]:
        return [trial for trial in self.trials if trial.candidate in size]

    @functools.cached_property
    def _hopeless(self) -> list[Candidate]:
        by_size = map(self._trials_of, self.sizes)
        return [trial.candidate for trials in by_size if not _shows_promise(trials) for trial in trials]


def _shows_promise(trials: Sequence[Trial]) -> bool:
    """Whether a size has solved the task, has come near, or is yet to be trained in full."""
    losses = [loss for trial in trials if not trial.is_brief for loss in trial.judged.trained.losses]
    if not losses or any(trial.solves for trial in trials):
        return True
    return bool(min(losses) < NEAR_MISS * np.median(losses))
