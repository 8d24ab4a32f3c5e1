"""A cell's verdict, from its runs, its second try and its proof."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from xorjax.core.errors import SoundnessError
from xorjax.core.formatting import rate_interval
from xorjax.core.runs import Runs, best_run, best_solved_run
from xorjax.stats.paired import MIN_SEEDS
from xorjax.study.spec import CellSpec

Verdict = Literal["solved", "impossible", "not_found"]


def success_interval(successes: int, trials: int) -> tuple[float, float]:
    """Gives the exact (Clopper-Pearson) two-sided 95% interval."""
    low = betaincinv(successes, trials - successes + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, trials - successes, 0.975) if successes < trials else 1.0
    return float(low), float(high)


@dataclass(frozen=True)
class Proof:
    """Why no parameters make a cell solve its task."""

    claim: str
    """What is true of the model."""
    conflict: str
    """The examples that the claim cannot meet."""

    @property
    def reason(self) -> str:
        return f"{self.claim}; {self.conflict}"


@dataclass(frozen=True)
class TrainedCell:
    """A cell's runs, in the order of their seeds."""

    cell: CellSpec
    runs: Runs
    kept: Runs
    """The runs that may be saved as models. They keep their parameters and curves even where `runs` does not."""

    @property
    def is_judged(self) -> bool:
        """Whether the task says what counts as solved."""
        return bool(self.cell.goal.text)

    @property
    def holds_out(self) -> bool:
        """Whether the task has validation and test data of its own. A truth table trains on all its rows."""
        return self.cell.goal.validation_size > 0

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
    def rate_texts(self) -> list[str]:
        """Its solved seeds and the 95% interval of its success rate, for a table."""
        return [f"{self.solved_seeds}/{len(self.runs)}", rate_interval(*self.interval)]

    @cached_property
    def losses(self) -> NDArray[np.float64]:
        """Each run's loss on the validation data, and inf for a run without one.

        It is a sum and not a mean over the tokens, since only some kinds of model are also asked for an end token.
        """
        is_scored = ~self.runs["diverged"] & np.isfinite(self.runs["score"])
        answers = self.cell.goal.validation_size or 1
        return np.where(is_scored, -self.runs["score"].astype(np.float64) * answers, np.inf)

    @cached_property
    def standing(self) -> tuple[int, float]:
        """A key that is higher for a better cell: fewer runs without a loss, and then a lower mean loss."""
        finite = self.losses[np.isfinite(self.losses)]
        return len(finite) - len(self.runs), -float(finite.mean()) if len(finite) else -np.inf

    @property
    def mean_loss(self) -> float:
        """The validation NLL, or else the training loss, over the runs that did not diverge. NaN if all did."""
        return -self.standing[1] / (self.cell.goal.validation_size or 1) if np.isfinite(self.standing[1]) else np.nan

    @property
    def first_seed(self) -> int | None:
        return int(self.runs["seed"][self.runs["solved"].argmax()]) if self.solved_seeds else None


@dataclass(frozen=True)
class JudgedCell:
    """All that is known of one cell."""

    trained: TrainedCell
    proof: Proof | None = None
    second_try: tuple[TrainedCell, ...] = ()
    solver: str = ""
    """Names what the second try did, if that was not to train again. It then holds only the weights that it found."""

    def __post_init__(self) -> None:
        if self.proof and self.witness:
            raise SoundnessError(
                f"internal error: seed {self.witness.first_seed} solves a cell that was proved impossible "
                f"({self.proof.reason}). Trust no verdict of this release, and please report it: {self.cell}"
            )

    @property
    def cell(self) -> CellSpec:
        return self.trained.cell

    @property
    def is_judged(self) -> bool:
        return self.trained.is_judged

    @cached_property
    def witness(self) -> TrainedCell | None:
        """A training of which some run solves the task."""
        if self.trained.solved_seeds:
            return self.trained
        solved = (attempt for attempt in self.second_try if attempt.solved_seeds)
        return max(solved, key=lambda attempt: attempt.best_solved["score"][0], default=None)

    @property
    def witness_source(self) -> Literal["table", "search", ""]:
        """Its `witness` in `cells.csv`: whether the study's own runs solved it, or only the second try."""
        if not self.witness:
            return ""
        return "table" if self.witness is self.trained else "search"

    @property
    def verdict(self) -> Verdict:
        return "solved" if self.witness else "impossible" if self.proof else "not_found"

    @property
    def reason(self) -> str:
        if self.proof:
            return self.proof.reason
        if not self.is_judged:
            return "the task sets no threshold"
        seeds, retries = len(self.trained.runs), sum(len(t.runs) for t in self.second_try)
        if self.trained.solved_seeds:
            return f"{self.trained.solved_seeds} of {seeds} seeds solved it"
        if self.witness and self.solver:
            return f"0 of {seeds} seeds solved it, but {self.solver} did"
        if self.witness:
            solved = sum(t.solved_seeds for t in self.second_try)
            return f"0 of {seeds} seeds solved it, but {solved} of {retries} runs with other starts and rates did"
        attempts = f"{retries} runs with other starts and rates" if retries else self.solver
        retried = f", nor did {attempts}" if attempts else ""
        bound = f"; its success rate is below {self.trained.interval[1]:.1%} (95% interval)"
        return f"0 of {seeds} seeds solved it{retried}{bound if seeds >= MIN_SEEDS else ''}"
