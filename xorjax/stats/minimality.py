"""The smallest models, the minimal sets of components, and how sure each of those claims is."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xorjax.core.formatting import counted, wrapped
from xorjax.core.runs import Runs
from xorjax.stats.verdicts import JudgedCell, Proof
from xorjax.study.describing import added_part


@dataclass(frozen=True)
class RuledOut:
    """What became of some cells that no run solved."""

    claims: tuple[tuple[str, int], ...]
    """Each argument, with the number of cells that it proves impossible."""
    not_found: int

    @classmethod
    def of(cls, proofs: Iterable[Proof | None]) -> "RuledOut":
        counts = Counter(proof and proof.claim for proof in proofs)
        not_found = counts.pop(None, 0)
        return cls(tuple((str(claim), count) for claim, count in counts.most_common()), not_found)

    @property
    def impossible(self) -> int:
        return sum(count for _, count in self.claims)

    def sentence(self, which: str) -> str:
        """Says how many are proved impossible. `which` names the cells, as in "with fewer than 5 parameters"."""
        total = self.impossible + self.not_found
        if not total:
            return f"There is no cell {which}."
        if not self.not_found:
            return f"Every cell {which} is proved impossible ({counted(total, 'cell')})."
        return (
            f"Of the {counted(total, 'cell')} {which}, {self.impossible:,} proved impossible and "
            f"{self.not_found:,} only not found: weights for those may exist."
        )

    @property
    def claim_lines(self) -> list[str]:
        return [line for claim, count in self.claims for line in wrapped(claim, f"{count:>6,}  ", " " * 8)]


@dataclass(frozen=True)
class MinimalSet:
    """Components that suffice, while no subset of them solved the task."""

    name: str
    smallest: JudgedCell
    subsets: RuledOut
    is_proved: bool
    """Whether every subset is in the study, and each of their cells is proved impossible."""


@dataclass(frozen=True)
class Minimality:
    """The answers for the cells that share one goal."""

    cells: tuple[JudgedCell, ...]
    smallest: JudgedCell | None
    smaller: RuledOut
    """The cells with fewer parameters than `smallest`, or all the cells if nothing solved."""
    sets: tuple[MinimalSet, ...]
    front: tuple[JudgedCell, ...]
    """By size, each cell that succeeds more often than every cell of at most its size."""
    best: JudgedCell | None
    """The cell with the best mean validation score, if there is such a score."""
    best_with_part: JudgedCell | None
    """Where `best` has no `added_part`, the best of the cells that have one."""

    @property
    def models(self) -> list[JudgedCell]:
        """The cells of which a model is saved."""
        chosen = [self.smallest, *(minimal.smallest for minimal in self.sets), self.best, self.best_with_part]
        return list({judged.cell.id: judged for judged in chosen if judged}.values())

    def saved_run(self, judged: JudgedCell) -> Runs:
        """Gives the run that stands for one of the `models`: its best, which for the smallest must have solved."""
        trained = judged.witness or judged.trained
        return trained.best_solved if judged is self.smallest else trained.best

    @property
    def test_cautions(self) -> list[str]:
        """The sentence to put beside the smallest model, if its test score helped to choose it."""
        if self.smallest is None or not self.smallest.trained.holds_out:
            return []
        is_other_seed = self.saved_run(self.smallest)["seed"][0] != self.smallest.trained.best["seed"][0]
        chosen = " and ".join(itertools.compress(("cell", "seed"), (len(self.cells) > 1, is_other_seed)))
        sentence = f"The test data chose its {chosen}, since solving is judged there, so its test score may flatter it."
        return [sentence] if chosen else []


def by_goal(cells: Iterable[JudgedCell]) -> list[Minimality]:
    goals: dict[Hashable, list[JudgedCell]] = defaultdict(list)
    for judged in cells:
        goals[judged.cell.goal].append(judged)
    return [minimality(rivals) for rivals in goals.values()]


def minimality(cells: Sequence[JudgedCell]) -> Minimality:
    solved = sorted((judged for judged in cells if judged.witness), key=_simplicity)
    size = solved[0].cell.num_params if solved else math.inf
    scored = (judged for judged in cells if judged.cell.goal.chosen_by and judged.trained.standing[1] > -math.inf)
    ranked = sorted(scored, key=lambda judged: judged.trained.standing, reverse=True)
    best = next(iter(ranked), None)
    best_with_part = next((judged for judged in ranked if added_part(judged.cell)), None)
    return Minimality(
        cells=tuple(cells),
        smallest=next(iter(solved), None),
        smaller=RuledOut.of(judged.proof for judged in cells if judged.cell.num_params < size),
        sets=_minimal_sets(cells, solved) if cells[0].cell.family == "block" else (),
        front=_front(solved),
        best=best,
        best_with_part=None if best_with_part is best else best_with_part,
    )


def _simplicity(judged: JudgedCell) -> tuple[Any, ...]:
    cell, trained = judged.cell, judged.trained
    if cell.family == "block":
        extras = cell.model.positional_encoding + cell.model.softmax + cell.model.layer_norm
        # Scoring before success: at width 1 the two can be one function, whose rates differ only by rounding.
        return cell.num_params, extras, cell.model.scoring, -trained.success_rate, cell.model.d_k, cell.id
    # The second try may solve a cell of which every run diverged.
    score = trained.best["score"][0]
    return cell.num_params, -trained.success_rate, math.inf if math.isnan(score) else -score, cell.id


def _front(solved: Sequence[JudgedCell]) -> tuple[JudgedCell, ...]:
    front: list[JudgedCell] = []
    for judged in sorted(solved, key=lambda judged: (judged.cell.num_params, -judged.trained.success_rate)):
        if judged.trained.success_rate > (front[-1].trained.success_rate if front else 0):
            front.append(judged)
    return tuple(front)


def _minimal_sets(judged_cells: Sequence[JudgedCell], solved: Sequence[JudgedCell]) -> tuple[MinimalSet, ...]:
    """Finds the sets of switches that suffice under one scoring, while no subset of them solved at any width."""

    def parts(judged: JudgedCell) -> frozenset[str]:
        # With the scoring as one more element, sets under different scorings never hold each other.
        return frozenset((judged.cell.model.scoring, *judged.cell.model.switches_on))

    sufficient: dict[frozenset[str], JudgedCell] = {}
    for judged in solved:
        sufficient.setdefault(parts(judged), judged)
    sets = []
    for switches, smallest in sufficient.items():
        below = [judged for judged in judged_cells if parts(judged) < switches]
        if not any(judged.witness for judged in below):
            tried = {parts(judged) for judged in below if not judged.cell.model.frozen}
            is_whole = len(tried) == 2 ** (len(switches) - 1) - 1
            subsets = RuledOut.of(judged.proof for judged in below)
            model = smallest.cell.model
            name = f"{' + '.join(model.switches_on) or 'no component'} ({model.scoring})"
            sets.append(MinimalSet(name, smallest, subsets, is_whole and not subsets.not_found))
    return tuple(sets)
