"""A cell's verdict, from its runs, its second try and its proof."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from xorjax.analysis.prover import Proof
from xorjax.errors import SoundnessError
from xorjax.runs import Runs, best_run, best_solved_run
from xorjax.study.transformer_cell import TransformerCell

Verdict = Literal["solved", "impossible", "not_found"]


def success_interval(successes: int, trials: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) two-sided 95% interval."""
    low = betaincinv(successes, trials - successes + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, trials - successes, 0.975) if successes < trials else 1.0
    return float(low), float(high)


@dataclass(frozen=True)
class Trained:
    """A cell's runs, in the order of their seeds."""

    cell: Any
    """A `BlockCell` or a `TransformerCell`."""
    runs: Runs
    kept: Runs
    """The runs that may be saved as models. They keep their parameters and curves even where `runs` does not."""

    @property
    def is_judged(self) -> bool:
        """Whether the task says what counts as solved."""
        return getattr(self.cell.task, "threshold", 0) is not None

    @property
    def holds_out(self) -> bool:
        """Whether the task has validation and test data of its own. A truth table trains on all its rows."""
        return isinstance(self.cell, TransformerCell) and not self.cell.data.table_inputs

    @property
    def best(self) -> Runs:
        """The best run on validation data. Where nothing is held out, a solved run comes first."""
        return best_run(self.kept) if self.holds_out else self.best_solved

    @property
    def best_solved(self) -> Runs:
        """The best of the runs that solved the task, or of all if none did."""
        return best_solved_run(self.kept)

    @cached_property
    def solved_seeds(self) -> int:
        return int(self.runs["solved"].sum())

    @property
    def success_rate(self) -> float:
        return self.solved_seeds / len(self.runs)

    @property
    def interval(self) -> tuple[float, float]:
        return success_interval(self.solved_seeds, len(self.runs))

    @property
    def _validation_tokens(self) -> int:
        return self.cell.data.validation_tokens if self.holds_out else 1

    @cached_property
    def losses(self) -> NDArray[np.float64]:
        """Each run's loss on the validation data, and inf for a run without one.

        It is a sum and not a mean over the tokens, since only some kinds of model are also asked for an end token.
        """
        is_scored = ~self.runs["diverged"] & np.isfinite(self.runs["score"])
        return np.where(is_scored, -self.runs["score"].astype(np.float64) * self._validation_tokens, np.inf)

    @cached_property
    def standing(self) -> tuple[int, float]:
        """Higher is better: first fewer runs without a loss, and then a lower mean loss of the others."""
        finite = self.losses[np.isfinite(self.losses)]
        return len(finite) - len(self.runs), -float(finite.mean()) if len(finite) else -np.inf

    @property
    def mean_loss(self) -> float:
        """The validation NLL, or the block's loss, over the runs that did not diverge. NaN if all did."""
        return -self.standing[1] / self._validation_tokens if np.isfinite(self.standing[1]) else np.nan

    @property
    def first_seed(self) -> int | None:
        return int(self.runs["seed"][self.runs["solved"].argmax()]) if self.solved_seeds else None


@dataclass(frozen=True)
class Finding:
    """All that is known of one cell."""

    table: Trained
    proof: Proof | None = None
    second_try: tuple[Trained, ...] = ()

    def __post_init__(self) -> None:
        if self.proof and self.witness:
            raise SoundnessError(
                f"internal error: seed {self.witness.first_seed} solves a cell that was proved impossible "
                f"({self.proof.reason}). Trust no verdict of this release, and please report it: {self.cell}"
            )

    @property
    def cell(self) -> Any:
        return self.table.cell

    @property
    def is_judged(self) -> bool:
        return self.table.is_judged

    @cached_property
    def witness(self) -> Trained | None:
        """A training of which some run solves the task."""
        if self.table.solved_seeds:
            return self.table
        return max(
            (t for t in self.second_try if t.solved_seeds), key=lambda t: t.best_solved["score"][0], default=None
        )

    @property
    def witness_source(self) -> Literal["table", "search", ""]:
        return "" if not self.witness else "table" if self.witness is self.table else "search"

    @property
    def verdict(self) -> Verdict:
        return "solved" if self.witness else "impossible" if self.proof else "not_found"

    @property
    def reason(self) -> str:
        if self.proof:
            return self.proof.reason
        if not self.is_judged:
            return "the task sets no threshold"
        seeds, retries = len(self.table.runs), sum(len(t.runs) for t in self.second_try)
        if self.table.solved_seeds:
            return f"{self.table.solved_seeds} of {seeds} seeds solved it"
        if self.witness:
            solved = sum(t.solved_seeds for t in self.second_try)
            return f"0 of {seeds} seeds solved it, but {solved} of {retries} runs with other starts and rates did"
        retried = f", nor did {retries} runs with other starts and rates" if retries else ""
        bound = f"its success rate is below {self.table.interval[1]:.1%} (95% interval)"
        return f"0 of {seeds} seeds solved it{retried}; {bound}"
