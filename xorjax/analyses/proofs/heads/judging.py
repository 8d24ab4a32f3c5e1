"""Judges trained Transformers on truth tables: proves cells impossible, and gives the undecided a second try."""

import dataclasses
from collections.abc import Mapping
from typing import cast

from xorjax.analyses.proofs.heads.proofs import prove
from xorjax.analyses.proofs.heads.scope import is_covered
from xorjax.analyses.proofs.heads.witness import can_be_solved, find_witness
from xorjax.core.formatting import counted
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.sequences import SequenceSpec
from xorjax.study.study import Study
from xorjax.training.trainer import Trainer

_SOLVER = "a search for keys with a linear programme for the values"


def judge(trained: Mapping[str, TrainedCell], study: Study, trainer: Trainer) -> dict[str, JudgedCell]:
    """Gives each covered cell a proof that it is impossible, or else a second try if no run solved it."""
    judged_cells = {cell_id: JudgedCell(own) for cell_id, own in trained.items()}
    if covered := [cell_id for cell_id, own in trained.items() if is_covered(_cell_of(own))]:
        with trainer.progress.stage(f"Proving and solving ({counted(len(covered), 'cell')})") as advance:
            for done, cell_id in enumerate(covered, 1):
                judged_cells[cell_id] = _judged(trained[cell_id], study.second_try)
                advance(done / len(covered))
    return judged_cells


def _judged(trained: TrainedCell, second_try: bool) -> JudgedCell:
    cell = _cell_of(trained)
    # Solved cells go through the arguments too, as a check on those.
    judged = JudgedCell(trained, prove(cell))
    # A cell that starts from given weights asks what training makes of those.
    if judged.verdict != "not_found" or not second_try or cell.start or not can_be_solved(cell):
        return judged
    run = find_witness(cell, trained.best)
    attempts = () if run is None else (TrainedCell(cell, run, run),)
    return dataclasses.replace(judged, second_try=attempts, solver=_SOLVER)


def _cell_of(trained: TrainedCell) -> SequenceSpec:
    return cast(SequenceSpec, trained.cell)
