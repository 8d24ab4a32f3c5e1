"""Gives trained cells their verdicts: proves those impossible that it can, and gives the undecided a second try.

docs/reference/proofs.md has the arguments. A prover is imported when it is first needed, as each loads its own solver.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

from xorjax.core.formatting import counted
from xorjax.core.progress import Progress
from xorjax.core.runs import MAX_SEED
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.sequences import SequenceSpec
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.training.trainer import Trainer

_RETRY_LEARNING_RATES = (0.01, 0.03, 0.1)
# Pairs of `init_scale` and `init_noise`. Noise matters where weights are frozen: only the head is random there.
_RETRY_STARTS = ((0.3, 0.1), (1.0, 0.0), (1.0, 1.0), (3.0, 3.0))
_MAX_RETRY_SEEDS = 16
_HEADS_SOLVER = "a search for keys with a linear programme for the values"


def judge(trained: Mapping[str, TrainedCell], study: Study, trainer: Trainer) -> dict[str, JudgedCell]:
    """Judges cells of any family. Solved ones go through the arguments too, as a check on those."""
    if study.is_of_block:
        judged = _judge_each(_prove_block, trained, "Proving", trainer.progress)
        return judged | _retrain_undecided(judged, study.seeds, trainer) if study.second_try else judged

    from xorjax.analyses.proofs.heads_prover import is_covered

    judged = {cell_id: JudgedCell(runs) for cell_id, runs in trained.items()}
    covered = {cell_id: runs for cell_id, runs in trained.items() if is_covered(runs.cell)}
    prove_or_solve = partial(_prove_or_solve_heads, second_try=study.second_try)
    return judged | _judge_each(prove_or_solve, covered, "Proving and solving", trainer.progress)


def _judge_each(
    judge_one: Callable[[TrainedCell], JudgedCell], trained: Mapping[str, TrainedCell], stage: str, progress: Progress
) -> dict[str, JudgedCell]:
    judged = {}
    if trained:
        with progress.stage(f"{stage} ({counted(len(trained), 'cell')})") as advance:
            for cell_id, runs in trained.items():
                judged[cell_id] = judge_one(runs)
                advance(len(judged) / len(trained))
    return judged


def _prove_block(trained: TrainedCell) -> JudgedCell:
    from xorjax.analyses.proofs.block_prover import prove, prove_by_structure

    attempt = prove_by_structure if trained.solved_seeds else prove
    return JudgedCell(trained, attempt(trained.cell.model, trained.cell.data))


def _retrain_undecided(
    judged: Mapping[str, JudgedCell], seeds: Sequence[int], trainer: Trainer
) -> dict[str, JudgedCell]:
    """Gives the blocks that are only not found their second try."""
    retries = {cell_id: _retry_cells(first.cell) for cell_id, first in judged.items() if first.verdict == "not_found"}
    if not retries:
        return {}
    trained = trainer.train(list(itertools.chain(*retries.values())), retry_seeds(seeds), "second_try")
    return {
        cell_id: dataclasses.replace(judged[cell_id], second_try=tuple(trained[cell.id] for cell in cells))
        for cell_id, cells in retries.items()
    }


def _retry_cells(cell: CellSpec) -> list[CellSpec]:
    """Lists the same model, table and number of steps, from other starts and at other rates."""
    settings = (
        {"learning_rate": rate, "init_scale": scale, "init_noise": noise, "weight_decay": 0.0}
        for rate, (scale, noise) in itertools.product(_RETRY_LEARNING_RATES, _RETRY_STARTS)
    )
    return [dataclasses.replace(cell, train=cell.train.model_copy(update=update)) for update in settings]


def retry_seeds(seeds: Sequence[int]) -> list[int]:
    """Picks seeds that the study did not use. A study with few seeds asks for a quick answer, and gets as few."""
    used = set(seeds)
    unused = (seed for seed in range(MAX_SEED, 0, -1) if seed not in used)
    return sorted(itertools.islice(unused, min(len(seeds), _MAX_RETRY_SEEDS)))


def _prove_or_solve_heads(trained: TrainedCell, second_try: bool) -> JudgedCell:
    from xorjax.analyses.proofs.heads_prover import prove
    from xorjax.analyses.proofs.heads_solver import can_be_solved, find_witness

    cell = cast(SequenceSpec, trained.cell)
    judged = JudgedCell(trained, prove(cell))
    if judged.verdict != "not_found" or not second_try or not can_be_solved(cell):
        return judged
    run = find_witness(cell, trained.best)
    attempts = () if run is None else (TrainedCell(cell, run, run),)
    return dataclasses.replace(judged, second_try=attempts, solver=_HEADS_SOLVER)
