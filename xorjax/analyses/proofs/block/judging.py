"""Judges trained blocks: proves cells impossible, gives the undecided a second try, and finds minimal sets."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from xorjax.analyses.proofs.block import prove, prove_by_structure
from xorjax.core.formatting import counted
from xorjax.core.runs import MAX_SEED
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.training.trainer import Trainer

_LEARNING_RATES = (0.01, 0.03, 0.1)
# (init_scale, init_noise). Noise matters where weights are frozen: only the head is random there.
_STARTS = ((0.3, 0.1), (1.0, 0.0), (1.0, 1.0), (3.0, 3.0))
_MAX_SEEDS = 16


def judge(
    trained: Mapping[str, TrainedCell], study: Study, trainer: Trainer, only_smaller: bool = False
) -> dict[str, JudgedCell]:
    """Gives each cell a proof that it is impossible, or else a second try if no run solved it.

    With `only_smaller`, no effort goes into cells at least as large as one that solved.
    """
    solved_sizes = (own.cell.num_params for own in trained.values() if own.solved_seeds and only_smaller)
    limit = min(solved_sizes, default=math.inf)

    judged_cells = {}
    with trainer.progress.stage(f"Proving ({counted(len(trained), 'cell')})") as advance:
        for done, (cell_id, own) in enumerate(trained.items(), 1):
            # Solved cells go through the cheap arguments too, as a check on the prover.
            attempt = prove_by_structure if own.solved_seeds or own.cell.num_params >= limit else prove
            judged_cells[cell_id] = JudgedCell(own, attempt(own.cell.model, own.cell.data))
            advance(done / len(trained))

    undecided = [own for own in judged_cells.values() if own.verdict == "not_found" and own.cell.num_params < limit]
    if study.second_try and undecided:
        retries = {judged.cell.id: retry_cells(judged.cell) for judged in undecided}
        cells = list(itertools.chain(*retries.values()))
        results = trainer.train(cells, retry_seeds(study.seeds), "second_try")
        for cell_id, group in retries.items():
            attempts = tuple(results[cell.id] for cell in group)
            judged_cells[cell_id] = dataclasses.replace(judged_cells[cell_id], second_try=attempts)
    return judged_cells


def retry_cells(cell: CellSpec) -> list[CellSpec]:
    """The same model, table and number of steps, from other starts and at other rates."""
    settings = (
        {"learning_rate": rate, "init_scale": scale, "init_noise": noise, "weight_decay": 0.0}
        for rate, (scale, noise) in itertools.product(_LEARNING_RATES, _STARTS)
    )
    return [dataclasses.replace(cell, train=cell.train.model_copy(update=update)) for update in settings]


def retry_seeds(seeds: Sequence[int]) -> list[int]:
    """Picks seeds that the study did not use. A study with few seeds asks for a quick answer, and gets as few."""
    used = set(seeds)
    unused = (seed for seed in range(MAX_SEED, 0, -1) if seed not in used)
    return sorted(itertools.islice(unused, min(len(seeds), _MAX_SEEDS)))
