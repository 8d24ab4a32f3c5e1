"""The ways in which `fit` trains: one given cell, a study, the whole table, or tensor by tensor."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xorjax.analysis.minimality import RuledOut, minimality
from xorjax.analysis.prover import Proof, prove_by_structure
from xorjax.analysis.verdicts import Finding
from xorjax.errors import NoModelFound
from xorjax.minimal.model import Model
from xorjax.minimal.selection import chosen_model, model_of, smallest_model
from xorjax.models.block_config import BlockConfig
from xorjax.report.block_screen import set_lines
from xorjax.report.explain import claim_lines, goal_text, smaller_sentence
from xorjax.report.words import wrapped
from xorjax.study.block_cell import BlockCell
from xorjax.study.kinds import Cell
from xorjax.study.study import Study
from xorjax.sweep.examine import examine, examine_study
from xorjax.sweep.trainer import Trainer

MAX_TENSOR_CELLS = 4096
"""The tensor search gives up after the size at which it has trained this many cells."""
# A compile costs about as much as training this many cells, so sizes are trained together up to it.
_WAVE_CELLS = 128
_SCORING_NOTE = (
    "This config names no scoring, so it used 'dot'. The reference study's figures used 'featurewise': "
    'add "scoring": "featurewise" to reproduce them.'
)


def fit_cell(cell: Cell, seeds: Sequence[int], trainer: Trainer) -> Model:
    (finding,) = examine([cell], seeds, trainer, second_try=False).values()
    lacks_scoring = isinstance(cell, BlockCell) and "scoring" not in cell.model.model_fields_set
    return model_of(finding, wrapped(_SCORING_NOTE) if lacks_scoring and not finding.witness else [])


def search_ladder(study: Study, trainer: Trainer) -> Model:
    """Trains the cells from the smallest up, until one's best seed meets the threshold on validation data.

    If none does, the best on validation data is returned. So the test data chooses nothing.
    """
    findings = []
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        (finding,) = examine([cell], study.seeds, trainer, second_try=False).values()
        task, metrics = finding.cell.task, finding.table.best["metrics"]
        if task.is_met_by(metrics[f"validation_{task.metric}"])[0]:
            return model_of(finding, [f"It is the first size to reach {goal_text(cell)} on validation data."])
        findings.append(finding)
    task = minimality(findings)
    if task.best is None:
        raise _nothing_found(study, task.smaller, "of the study")
    return model_of(task.best, [f"No size reached {goal_text(task.best.cell)} on validation data, and this did best."])


def search_study(study: Study, trainer: Trainer) -> Model:
    """Trains one compiled group after another, smallest first, and skips what is larger than a success.

    Where the task has no threshold, it gives the best model.
    """
    groups: dict[Any, list[Cell]] = defaultdict(list)
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        groups[cell.static_key].append(cell)
    # Tuning compares the cells of each variant, so none of those can be skipped.
    findings = list(examine_study(study, trainer)[1].values()) if study.tuned else []
    for group in () if study.tuned else groups.values():
        size = min((finding.cell.num_params for finding in findings if finding.witness), default=math.inf)
        cells = [cell for cell in group if cell.num_params <= size]
        findings += examine(cells, study.seeds, trainer, study.second_try).values()
    task = minimality(findings)
    if task.smallest is None and task.best and not task.best.is_judged:
        return chosen_model(task.best, task)
    if task.smallest is None:
        raise _nothing_found(study, task.smaller, "of the study")
    return chosen_model(task.smallest, task)


def search_components(study: Study, trainer: Trainer) -> Model:
    task = minimality(list(examine(study.cells, study.seeds, trainer, study.second_try).values()))
    if task.smallest is None:
        raise _nothing_found(study, task.smaller, _scope(study))
    return smallest_model(task.smallest, task.smaller, _scope(study), ["", *set_lines(task)])


def search_tensors(study: Study, trainer: Trainer) -> Model:
    """Goes up by size, over every choice of tensors to train. What is proved impossible is not trained."""
    refuted: list[tuple[int, Proof]] = []
    findings: list[Finding] = []
    scope = _scope(study)
    for proofs, wave in _waves([cell for cell in study.cells if isinstance(cell, BlockCell)]):
        refuted += proofs
        findings += examine(wave, study.seeds, trainer, study.second_try, only_smaller=True).values()
        smallest = minimality(findings).smallest
        size = smallest.cell.num_params if smallest else float("inf")
        outcomes = [*refuted, *((finding.cell.num_params, finding.proof) for finding in findings)]
        smaller = RuledOut.of(proof for params, proof in outcomes if params < size)
        if smallest:
            return smallest_model(smallest, smaller, scope)
        if len(findings) >= MAX_TENSOR_CELLS:
            scope += f" and up to {wave[-1].num_params} parameters, where the search stops,"
            break
    raise _nothing_found(study, smaller, scope)


def _waves(cells: Sequence[BlockCell]) -> Iterator[tuple[list[tuple[int, Proof]], list[BlockCell]]]:
    """Whole sizes, smallest first: the cells that structure refutes, and the rest."""
    whole = [cell for cell in cells if cell.model.weights and cell.model.bias]
    proofs: list[tuple[int, Proof]] = []
    wave: list[BlockCell] = []
    for size in range(max(cell.num_params for cell in whole) + 1):
        for cell in whole:
            for model in _choices(cell.model, size):
                if proof := prove_by_structure(model, cell.table):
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


def _scope(study: Study) -> str:
    return f"of width up to {max(cell.model.d_k or 0 for cell in study.cells)}"


def _nothing_found(study: Study, ruled_out: RuledOut, scope: str) -> NoModelFound:
    advice = ["More seeds or steps may find one."] if ruled_out.not_found else []
    lines = [f"no model solved {study.cells[0].task_name}.", smaller_sentence(ruled_out, scope), *advice]
    return NoModelFound("\n".join([*wrapped(" ".join(lines)), *claim_lines(ruled_out)]))
