"""Decides what the search over sizes trains next. It trains nothing itself, and never sees the test data.

Compiling a size takes about as long as training a tiny one, so most time is saved by the sizes that are left out.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from xorjax.analyses.proofs.heads_prover import prove
from xorjax.stats.verdicts import JudgedCell, Proof
from xorjax.study.describing import data_digest
from xorjax.study.sequences import SequenceSpec
from xorjax.study.study import Study
from xorjax.training.planning import make_group

PROMOTED_SHARE = 1 / 3
"""The share of a size's cells that are trained in full after a brief trial."""
NEAR_MISS = 0.5
"""A size that solves nothing still shows promise if one run's loss is below this share of its runs' median."""
# A brief trial saves about half of the training, and costs a compile.
_COSTLY_AFTER_COMPILES = 3
# The same on every machine, so that the search takes the same steps on all of them.
_ASSUMED_LANES = 16
_SIZE_KEYS = {"d_model", "layers", "decoder_layers", "d_ff", "heads", "kv_heads", "d_k", "d_v"}


@dataclasses.dataclass(frozen=True, eq=False)
class SearchCell:
    """A candidate of the search, with the values of the varied keys that name it."""

    cell: SequenceSpec
    labels: Mapping[str, Any]

    @cached_property
    def dimensions(self) -> tuple[int, ...]:
        """The values of the `_SIZE_KEYS`, with their defaults worked out. Sizes are sorted by them."""
        model = self.cell.model
        layers = (model.stacks.get(stack, 0) for stack in ("encoder", "decoder"))
        return model.d_model, *layers, model.ff_size, model.heads, model.key_heads, model.key_size, model.value_size

    @cached_property
    def proof(self) -> Proof | None:
        return prove(self.cell)

    @cached_property
    def _other_settings(self) -> str:
        return repr([data_digest(self.cell), self.cell.model.model_dump(exclude=_SIZE_KEYS), self.cell.train])

    def contains(self, other: Self) -> bool:
        """Whether it has the other's parts and training, and is at least as large in every dimension."""
        pairs = zip(self.dimensions, other.dimensions, strict=True)
        return self._other_settings == other._other_settings and all(ours >= theirs for ours, theirs in pairs)


Size = Sequence[SearchCell]
"""Candidates that share compiled code. They have the same dimensions, and differ in their parts."""


def in_order(study: Study) -> list[Size]:
    """Sorts a study's cells into sizes: the narrowest first, and at each width every size before those it contains."""
    sizes: dict[Hashable, list[SearchCell]] = defaultdict(list)
    for variant in {variant.cell.id: variant for variant in study.variants}.values():
        sizes[variant.cell.static_key].append(SearchCell(cast(SequenceSpec, variant.cell), variant.labels))
    largest_first = sorted(sizes.values(), key=lambda size: size[0].dimensions, reverse=True)
    return sorted(largest_first, key=lambda size: size[0].cell.model.d_model)


def smaller_than(limit: int, candidates: Sequence[SearchCell]) -> set[SearchCell]:
    """Finds the candidates with fewer parameters than the limit.

    Counting takes a trace of the model. So it passes over any candidate that contains one which is too large.
    """
    smaller: set[SearchCell] = set()
    too_large: list[SearchCell] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.dimensions):
        if any(map(candidate.contains, too_large)):
            continue
        if candidate.cell.num_params < limit:
            smaller.add(candidate)
        else:
            too_large.append(candidate)
    return smaller


def is_costly(candidates: Size, seeds: int) -> bool:
    """Whether, by the engine's estimates, training these in full takes so long that a brief trial is worth it."""
    cost = make_group([candidate.cell for candidate in candidates]).cost
    run_seconds = min(cost.seconds, cost.vector_seconds / _ASSUMED_LANES)
    return bool(len(candidates) * seeds * run_seconds > _COSTLY_AFTER_COMPILES * cost.compile_seconds)


class SearchTrial(NamedTuple):
    """One training of a candidate. Its runs are `solved` if they met the threshold on validation data."""

    candidate: SearchCell
    judged: JudgedCell
    is_brief: bool

    @property
    def solves(self) -> bool:
        return self.judged.witness is not None

    @property
    def least_loss(self) -> float:
        return float(self.judged.trained.losses.min())


class SearchStep(NamedTuple):
    """Some candidates of one size, to be trained together."""

    candidates: Size
    is_brief: bool = False


@dataclasses.dataclass(frozen=True)
class SearchState:
    """A search over sizes, as far as it has come."""

    sizes: Sequence[Size]
    seeds: int
    trials: tuple[SearchTrial, ...] = ()

    @property
    def candidates(self) -> list[SearchCell]:
        return [candidate for size in self.sizes for candidate in size]

    @cached_property
    def standing(self) -> dict[SearchCell, SearchTrial]:
        """The trial that speaks for each candidate that has had one: the full one, unless only the brief one solved."""
        worst_first = sorted(self.trials, key=lambda trial: (trial.solves, not trial.is_brief))
        return {trial.candidate: trial for trial in worst_first}

    @cached_property
    def smallest(self) -> SearchTrial | None:
        """The trial that solved with the fewest parameters. Ties go to more seeds that solved, and then by loss."""

        def rank(trial: SearchTrial) -> tuple[float, ...]:
            return trial.candidate.cell.num_params, -trial.judged.trained.solved_seeds, trial.least_loss

        return min((trial for trial in self.standing.values() if trial.solves), key=rank, default=None)

    @cached_property
    def smaller(self) -> set[SearchCell]:
        """The candidates with fewer parameters than the smallest model so far, or all while there is none."""
        if self.smallest is None:
            return set(self.candidates)
        return smaller_than(self.smallest.candidate.cell.num_params, self.candidates)

    @cached_property
    def next_step(self) -> SearchStep | None:
        """The first step that is left in any size, or None at the end of the search."""
        return next((step for step in map(self._step_in, self.sizes) if step.candidates), None)

    def is_given_up(self, candidate: SearchCell) -> bool:
        """Whether a larger model with the same parts was tried in a size that showed no promise."""
        return any(larger.contains(candidate) for larger in self._hopeless)

    def _step_in(self, size: Size) -> SearchStep:
        trials = self._trials_of(size)
        trained_in_full = {trial.candidate for trial in trials if not trial.is_brief}
        left = [candidate for candidate in size if candidate not in trained_in_full and self._is_wanted(candidate)]
        if not trials:
            left = [candidate for candidate in left if not self.is_given_up(candidate)]
            return SearchStep(left, is_brief=len(left) * PROMOTED_SHARE >= 1 and is_costly(left, self.seeds))
        if any(trial.solves for trial in trials):
            return SearchStep(left)
        if trained_in_full:
            return SearchStep([])
        best_first = [trial.candidate for trial in sorted(trials, key=lambda trial: trial.least_loss)]
        return SearchStep(best_first[: math.ceil(len(trials) * PROMOTED_SHARE)])

    def _is_wanted(self, candidate: SearchCell) -> bool:
        # The smallest model may come from a brief trial, and then its cell still gets the full one.
        is_smallest = self.smallest is not None and candidate is self.smallest.candidate
        return is_smallest or (candidate in self.smaller and not candidate.proof)

    def _trials_of(self, size: Size) -> list[SearchTrial]:
        return [trial for trial in self.trials if trial.candidate in size]

    @cached_property
    def _hopeless(self) -> list[SearchCell]:
        by_size = map(self._trials_of, self.sizes)
        return [trial.candidate for trials in by_size if not _shows_promise(trials) for trial in trials]


def _shows_promise(trials: Sequence[SearchTrial]) -> bool:
    """Whether a size has solved the task, has come near, or is yet to be trained in full."""
    losses = [loss for trial in trials if not trial.is_brief for loss in trial.judged.trained.losses]
    if not losses or any(trial.solves for trial in trials):
        return True
    return bool(min(losses) < NEAR_MISS * np.median(losses))
