"""Judges trained Transformers on truth tables: proves cells impossible, and gives the undecided a second try."""

import dataclasses
from collections.abc import Mapping
from typing import cast

import numpy as np

from xorjax.core.formatting import counted
from xorjax.core.runs import Runs
from xorjax.core.tensors import unflatten
from xorjax.families.trainer import Trainer
from xorjax.families.transformer.cell import TransformerCell
from xorjax.families.transformer.heads.float64 import Float64Model
from xorjax.families.transformer.heads.proofs import prove
from xorjax.families.transformer.heads.scope import allowed_mistakes, is_covered, table_of
from xorjax.families.transformer.heads.witness import can_be_solved, find_witness
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study.study import Study

_SOLVER = "a search for keys with a linear programme for the values"
# A smaller lead is a tie, which the rounding of float32 may tip either way.
_LEAST_LEAD = 1e-6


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
    proof = prove(cell)
    judged = JudgedCell(_rechecked(trained, is_impossible=proof is not None), proof)
    # A cell that starts from given weights asks what training makes of those.
    if judged.verdict != "not_found" or not second_try or cell.start or not can_be_solved(cell):
        return judged
    run = find_witness(cell, trained.best)
    attempts = () if run is None else (TrainedCell(cell, run, run),)
    return dataclasses.replace(judged, second_try=attempts, solver=_SOLVER)


def _rechecked(trained: TrainedCell, is_impossible: bool) -> TrainedCell:
    """Takes `solved` from the runs that do not hold up in float64.

    On rows that a model cannot tell apart, training drives the lead to zero, where rounding may give the right labels.
    """
    cell = _cell_of(trained)
    with_weights = trained.runs if "params" in (trained.runs.dtype.names or ()) else trained.kept
    solved = with_weights[with_weights["solved"]]
    false_seeds = [run["seed"] for run in solved if not _holds_up(cell, run["params"])]
    if is_impossible and len(false_seeds) == len(solved):
        # Of a large model only the best runs keep their weights, and the proof speaks for the others.
        false_seeds = list(trained.runs["seed"])

    def corrected(runs: Runs) -> Runs:
        runs = runs.copy()
        runs["solved"] &= ~np.isin(runs["seed"], false_seeds)
        return runs

    return TrainedCell(cell, corrected(trained.runs), corrected(trained.kept))


def _holds_up(cell: TransformerCell, params: Runs) -> bool:
    margins = table_of(cell).signs * Float64Model(cell, unflatten(cell.tensors, params)).leads()
    return int((margins <= _LEAST_LEAD).sum()) <= allowed_mistakes(cell)


def _cell_of(trained: TrainedCell) -> TransformerCell:
    return cast(TransformerCell, trained.cell)
