"""The smallest models, the minimal sets of components, and how sure each of those claims is."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xorjax.analysis.prover import Proof
from xorjax.analysis.verdicts import Finding
from xorjax.models.block_config import BlockConfig
from xorjax.runs import Runs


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


@dataclass(frozen=True)
class MinimalSet:
    """Switches that suffice under one scoring, while no subset of them solved at any width."""

    smallest: Finding
    subsets: RuledOut
    is_proved: bool
    """Whether every subset is in the study, and each of their cells is proved impossible."""


@dataclass(frozen=True)
class Minimality:
    """The answers for one task."""

    findings: tuple[Finding, ...]
    smallest: Finding | None
    smaller: RuledOut
    """The cells with fewer parameters than `smallest`, or all the cells if nothing solved."""
    sets: tuple[MinimalSet, ...]
    front: tuple[Finding, ...]
    """By size, each cell that succeeds more often than every cell of at most its size."""
    best: Finding | None
    """Of Transformers, the cell with the best mean validation score."""
    best_biased: Finding | None
    """Where `best` has no logit bias, the best of the cells that have one."""

    @property
    def models(self) -> list[Finding]:
        chosen = [self.smallest, *(minimal.smallest for minimal in self.sets), self.best, self.best_biased]
        return list({finding.cell.id: finding for finding in chosen if finding}.values())

    def saved_run(self, finding: Finding) -> Runs:
        """The run that stands for one of the `models`: its best, which for the smallest must have solved the task."""
        trained = finding.witness or finding.table
        return trained.best_solved if finding is self.smallest else trained.best

    @property
    def test_choices(self) -> list[str]:
        """What the test data chose of the smallest model: its "cell" from several, and its "seed" over a better one."""
        if self.smallest is None or not self.smallest.table.holds_out:
            return []
        is_other_seed = self.saved_run(self.smallest)["seed"][0] != self.smallest.table.best["seed"][0]
        chosen = {"cell": len(self.findings) > 1, "seed": is_other_seed}
        return [what for what, is_chosen in chosen.items() if is_chosen]


def by_task(findings: Iterable[Finding]) -> list[Minimality]:
    tasks: dict[Any, list[Finding]] = defaultdict(list)
    for finding in findings:
        tasks[finding.cell.goal].append(finding)
    return [minimality(group) for group in tasks.values()]


def minimality(findings: Sequence[Finding]) -> Minimality:
    solved = sorted((finding for finding in findings if finding.witness), key=_simplicity)
    size = solved[0].cell.num_params if solved else float("inf")
    smaller = RuledOut.of(finding.proof for finding in findings if finding.cell.num_params < size)

    front: list[Finding] = []
    for finding in sorted(solved, key=lambda f: (f.cell.num_params, -f.table.success_rate)):
        if finding.table.success_rate > (front[-1].table.success_rate if front else 0):
            front.append(finding)
    sets = _minimal_sets(findings, solved) if solved and isinstance(solved[0].cell.model, BlockConfig) else ()
    rivals = (f for f in findings if not isinstance(f.cell.model, BlockConfig) and f.table.standing[1] > -math.inf)
    ranked = sorted(rivals, key=lambda finding: finding.table.standing, reverse=True)
    best, biased = next(iter(ranked), None), next((finding for finding in ranked if finding.cell.bias), None)
    best_biased = None if biased is best else biased
    return Minimality(tuple(findings), next(iter(solved), None), smaller, sets, tuple(front), best, best_biased)


def _simplicity(finding: Finding) -> tuple[Any, ...]:
    model = finding.cell.model
    if not isinstance(model, BlockConfig):
        return finding.cell.num_params, -finding.table.success_rate, -finding.table.best["score"][0], finding.cell.id
    extras = model.positional_encoding + model.softmax + model.layer_norm
    # Scoring before success: at width 1 the two can be one function, whose rates differ only by this CPU's rounding.
    return model.num_params, extras, model.scoring, -finding.table.success_rate, model.d_k, finding.cell.id


def _minimal_sets(findings: Sequence[Finding], solved: Sequence[Finding]) -> tuple[MinimalSet, ...]:
    def parts(finding: Finding) -> frozenset[str]:
        # With the scoring as one more element, sets under different scorings never hold each other.
        return frozenset((finding.cell.model.scoring, *finding.cell.model.switches_on))

    sufficient: dict[frozenset[str], Finding] = {}
    for finding in solved:
        sufficient.setdefault(parts(finding), finding)
    sets = []
    for own, smallest in sufficient.items():
        below = [finding for finding in findings if parts(finding) < own]
        if not any(finding.witness for finding in below):
            is_whole = len({parts(f) for f in below if not f.cell.model.frozen}) == 2 ** (len(own) - 1) - 1
            subsets = RuledOut.of(finding.proof for finding in below)
            sets.append(MinimalSet(smallest, subsets, is_whole and not subsets.not_found))
    return tuple(sets)
