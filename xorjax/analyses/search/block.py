"""Searches the block's whole table for the smallest model: by components, or tensor by tensor."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from xorjax.analyses.proofs.block import prove_by_structure
from xorjax.analyses.proofs.block.judging import judge
from xorjax.analyses.selection import nothing_found, smallest_model
from xorjax.core.errors import InputError
from xorjax.models.block.config import SWITCHES, BlockConfig
from xorjax.report.block_screen import set_lines
from xorjax.stats.minimality import RuledOut, minimality
from xorjax.stats.verdicts import JudgedCell, Proof
from xorjax.study.block import BlockSpec
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.training.trainer import MAIN_RUNS, Trainer

MAX_TENSOR_CELLS = 4096
"""The tensor search gives up after the size at which it has trained this many cells."""
# A compile costs about as much as training this many cells, so sizes are trained together up to it.
_WAVE_CELLS = 128


def search(study: Study, trainer: Trainer, granularity: str) -> Model:
    scope = _scope(study)
    if granularity == "tensor":
        return _search_tensors(study, trainer, scope)
    goal = minimality(list(judge(trainer.train(study.cells, study.seeds, MAIN_RUNS), study, trainer).values()))
    if goal.smallest is None:
        raise nothing_found(study, goal.smaller, scope)
    return smallest_model(goal.smallest, goal.smaller, scope, ["", *set_lines(goal)])


def _scope(study: Study) -> str:
    """Names the cells that a claim covers. A user's settings may have left some of the table out."""
    widest = max(cell.model.d_k for cell in study.cells)
    whole_table = widest * len(("dot", "featurewise")) * 2 ** len(SWITCHES)
    is_whole = len({cell.model for cell in study.cells if not cell.model.frozen}) == whole_table
    return f"of width up to {widest}" if is_whole else "of these settings"


def _search_tensors(study: Study, trainer: Trainer, scope: str) -> Model:
    """Goes up by size, over every choice of tensors to train. What is proved impossible is not trained."""
    refuted: list[tuple[int, Proof]] = []
    judged_cells: list[JudgedCell] = []
    for proofs, wave in _waves(study.cells):
        refuted += proofs
        judged_cells += judge(trainer.train(wave, study.seeds, MAIN_RUNS), study, trainer, only_smaller=True).values()
        smallest = minimality(judged_cells).smallest
        size = smallest.cell.num_params if smallest else float("inf")
        outcomes = [*refuted, *((judged.cell.num_params, judged.proof) for judged in judged_cells)]
        smaller = RuledOut.of(proof for params, proof in outcomes if params < size)
        if smallest:
            return smallest_model(smallest, smaller, scope)
        if len(judged_cells) >= MAX_TENSOR_CELLS:
            scope += f" and up to {wave[-1].num_params} parameters, where the search stops,"
            break
    raise nothing_found(study, smaller, scope)


def _waves(cells: Sequence[Any]) -> Iterator[tuple[list[tuple[int, Proof]], list[BlockSpec]]]:
    """Yields whole sizes, smallest first: the cells that structure refutes, and the rest."""
    whole = [cell for cell in cells if cell.model.weights and cell.model.bias]
    if not whole:
        raise InputError("granularity='tensor' chooses among all the tensors, so it needs weights and bias on")
    proofs: list[tuple[int, Proof]] = []
    wave: list[BlockSpec] = []
    for size in range(max(cell.num_params for cell in whole) + 1):
        for cell in whole:
            for model in _choices(cell.model, size):
                if proof := prove_by_structure(model, cell.data):
                    proofs.append((size, proof))
                else:
                    wave.append(dataclasses.replace(cell, model=model))
        if len(wave) >= _WAVE_CELLS:
            yield proofs, wave
            proofs, wave = [], []
    yield proofs, wave


def _choices(model: BlockConfig, size: int) -> Iterator[BlockConfig]:
    vectors = [name for name in model.tensors if name != "head_b"]
    for scalars in ((), ("head_b",)):
        count, rest = divmod(size - len(scalars), model.d_k)
        if count >= 0 and not rest:
            yield from (model.training_only(chosen + scalars) for chosen in itertools.combinations(vectors, count))
