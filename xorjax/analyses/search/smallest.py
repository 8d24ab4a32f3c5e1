"""The searches for the smallest model that solves a task. Each trains small cells first, and stops once it can."""

import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import pandas as pd

from xorjax.analyses.proofs import judge
from xorjax.analyses.proofs.block_prover import prove_by_structure
from xorjax.analyses.search import summary
from xorjax.analyses.search.strategy import SearchState, SearchStep, SearchTrial, in_order
from xorjax.core.errors import InputError, NoModelFound
from xorjax.core.formatting import counted, duration
from xorjax.core.runs import Runs, best_solved_run
from xorjax.models.block.config import SWITCHES, BlockConfig
from xorjax.report.screen import set_lines
from xorjax.stats.minimality import RuledOut, minimality
from xorjax.stats.verdicts import JudgedCell, Proof, TrainedCell
from xorjax.study.sequences import SequenceSpec, goal_on_validation
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.trained.opening import model_of, model_of_study, nothing_found, smallest_model, trained_model
from xorjax.training.trainer import MAIN_RUNS, Trainer

MAX_TENSOR_CELLS = 4096
"""The tensor search gives up after the size at which it has trained this many cells."""
# A compile costs about as much as training this many blocks, so sizes are trained together up to it.
_WAVE_CELLS = 128
BRIEF_SHARE = 1 / 4
"""The share of the seeds and of the steps that a brief trial gets."""


def search(study: Study, trainer: Trainer, granularity: str | None) -> Model:
    """Searches a study's cells. A `granularity` says that `fit` chose them, and None that the user did."""
    if granularity is None or study.cells[0].family == "custom":
        return _search_groups(study, trainer)
    if study.is_of_block:
        return _search_tensors(study, trainer) if granularity == "tensor" else _search_components(study, trainer)
    if granularity == "tensor":
        raise InputError("granularity='tensor' is for truth tables")
    return _search_ladder(study, trainer)


def _search_groups(study: Study, trainer: Trainer) -> Model:
    """Trains one compiled group after another, and skips what is larger than a success."""
    groups: dict[Hashable, list[CellSpec]] = defaultdict(list)
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        groups[cell.static_key].append(cell)
    tried: list[JudgedCell] = []
    for group in groups.values():
        size = _least_solved_size(tried)
        trained = trainer.train([cell for cell in group if cell.num_params <= size], study.seeds, MAIN_RUNS)
        tried += judge(trained, study, trainer).values()
    return model_of_study(study, tried)


def _least_solved_size(cells: Sequence[JudgedCell]) -> float:
    return min((judged.cell.num_params for judged in cells if judged.witness), default=math.inf)


def _search_ladder(study: Study, trainer: Trainer) -> Model:
    """Trains one Transformer after another, until one's best seed meets the threshold on validation data.

    If none does, the best on validation data is returned. So the test data chooses nothing.
    """
    tried = []
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        judged = JudgedCell(trainer.train([cell], study.seeds, MAIN_RUNS)[cell.id])
        if cell.goal.is_met_by(goal_on_validation(cell, judged.trained.best["metrics"]))[0]:
            return model_of(judged, [f"It is the first size to reach {cell.goal.text} on validation data."])
        tried.append(judged)
    goal = minimality(tried)
    if goal.best is None:
        raise nothing_found(study, goal.smaller, "of the study")
    missed = f"No size reached {goal.best.cell.goal.text} on validation data, and this did best."
    return model_of(goal.best, [missed if goal.best.is_judged else "This size did best on validation data."])


def _search_components(study: Study, trainer: Trainer) -> Model:
    """Trains all the blocks at once, since the minimal sets of components need the larger ones too."""
    trained = trainer.train(study.cells, study.seeds, MAIN_RUNS)
    goal = minimality(list(judge(trained, study, trainer).values()))
    if goal.smallest is None:
        raise nothing_found(study, goal.smaller, _block_scope(study))
    return smallest_model(goal.smallest, goal.smaller, _block_scope(study), ["", *set_lines(goal)])


def _block_scope(study: Study) -> str:
    """Names the blocks that a claim covers. A user's settings may have left some of the table out."""
    widest = max(cell.model.d_k for cell in study.cells)
    whole_table = widest * len(("dot", "featurewise")) * 2 ** len(SWITCHES)
    is_whole = len({cell.model for cell in study.cells if not cell.model.frozen}) == whole_table
    return f"of width up to {widest}" if is_whole else "of these settings"


def _search_tensors(study: Study, trainer: Trainer) -> Model:
    """Goes up by size, over every choice of a block's tensors to train. What is proved impossible is not trained."""
    scope = _block_scope(study)
    refuted: list[tuple[int, Proof]] = []
    tried: list[JudgedCell] = []
    for proofs, wave in _waves(study.cells):
        refuted += proofs
        trained = trainer.train(wave, study.seeds, MAIN_RUNS)
        solved = [JudgedCell(runs) for runs in trained.values() if runs.solved_seeds]
        # No effort goes into cells at least as large as one that solved.
        size = _least_solved_size(solved)
        below = {cell_id: runs for cell_id, runs in trained.items() if runs.cell.num_params < size}
        tried += [*solved, *judge(below, study, trainer).values()]

        size = _least_solved_size(tried)
        outcomes = [*refuted, *((judged.cell.num_params, judged.proof) for judged in tried)]
        smaller = RuledOut.of(proof for params, proof in outcomes if params < size)
        if tried and (smallest := minimality(tried).smallest):
            return smallest_model(smallest, smaller, scope)
        if len(tried) >= MAX_TENSOR_CELLS:
            scope += f" and up to {wave[-1].num_params} parameters, where the search stops,"
            break
    raise nothing_found(study, smaller, scope)


def _waves(cells: Sequence[CellSpec]) -> Iterator[tuple[list[tuple[int, Proof]], list[CellSpec]]]:
    """Yields whole sizes, smallest first: the size and the proof of each block that structure refutes, and the rest."""
    whole = [cell for cell in cells if cell.model.weights and cell.model.bias]
    if not whole:
        raise InputError("granularity='tensor' chooses among all the tensors, so it needs weights and bias on")
    proofs: list[tuple[int, Proof]] = []
    wave: list[CellSpec] = []
    for size in range(max(cell.num_params for cell in whole) + 1):
        for cell in whole:
            for model in _blocks_of_size(cell.model, size):
                if proof := prove_by_structure(model, cell.data):
                    proofs.append((size, proof))
                else:
                    wave.append(dataclasses.replace(cell, model=model))
        if len(wave) >= _WAVE_CELLS:
            yield proofs, wave
            proofs, wave = [], []
    yield proofs, wave


def _blocks_of_size(model: BlockConfig, size: int) -> Iterator[BlockConfig]:
    """Yields this block with each choice of tensors to train that has so many parameters."""
    vectors = [name for name in model.tensors if name != "head_b"]
    for scalars in ((), ("head_b",)):
        count, rest = divmod(size - len(scalars), model.d_k)
        if count >= 0 and not rest:
            yield from (model.training_only(chosen + scalars) for chosen in itertools.combinations(vectors, count))


def search_sizes(study: Study, trainer: Trainer, budget: float, write: Callable[[pd.DataFrame], None] | None) -> Model:
    """Searches a Transformer's sizes and parts, until no step is left or `budget` seconds have gone into new runs.

    Steps follow from results alone. So a search with stored runs repeats its earlier steps for free, and then goes on.
    `write` gets the table after every step, so that a search that fails or is stopped leaves one too.
    """
    state, spent = SearchState(in_order(study), len(study.seeds)), 0.0
    cells, note = counted(len(study.cells), "cell"), trainer.progress.note
    note(f"Searching {cells} in {counted(len(state.sizes), 'size')}, with a budget of {duration(budget)}")
    while state.next_step and spent < budget:
        note(summary.step_line(state.next_step))
        start, runs_before = time.monotonic(), _new_runs(trainer)
        trials = _take_step(state.next_step, study, trainer)
        if _new_runs(trainer) > runs_before:
            spent += time.monotonic() - start
        state = dataclasses.replace(state, trials=(*state.trials, *trials))
        note(summary.progress_line(trials, state, spent))
        if write:
            write(summary.table(state))
    if state.smallest is None:
        raise NoModelFound(summary.failure(state, study))

    model = trained_model(state.smallest.judged.cell, _tested_run(state.smallest.judged, trainer))
    is_proved = bool(state.smaller) and all(candidate.proof for candidate in state.smaller)
    choice = summary.note(model, state.smallest.judged, state)
    return dataclasses.replace(model, note=choice, proved_minimal=is_proved, searched=summary.table(state))


def _new_runs(trainer: Trainer) -> int:
    return sum(timings.runs for timings in trainer.timings.values())


def _take_step(step: SearchStep, study: Study, trainer: Trainer) -> list[SearchTrial]:
    cells = [candidate.cell for candidate in step.candidates]
    if step.is_brief:
        cells = list(map(_shortened, cells))
        seeds = study.seeds[: math.ceil(len(study.seeds) * BRIEF_SHARE)]
        study = dataclasses.replace(study, seeds=seeds, second_try=False)
    purpose = f"{counted(len(cells), 'cell')}, {counted(cells[0].train.steps, 'step')}"
    judged = judge(trainer.train(cells, study.seeds, purpose), study, trainer)
    pairs = zip(step.candidates, cells, strict=True)
    return [SearchTrial(candidate, _by_validation(judged[cell.id]), step.is_brief) for candidate, cell in pairs]


def _shortened(cell: SequenceSpec) -> SequenceSpec:
    """Gives the cell of a brief trial. A curriculum names its steps, so a cell with one keeps them all."""
    if cell.train.curriculum:
        return cell
    shorter = {"steps": math.ceil(cell.train.steps * BRIEF_SHARE), "warmup": math.ceil(cell.train.warmup * BRIEF_SHARE)}
    return dataclasses.replace(cell, train=cell.train.model_copy(update=shorter))


def _by_validation(judged: JudgedCell) -> JudgedCell:
    """Replaces the test's verdict on each run by that of the validation data. A truth table has no such split."""
    if not judged.trained.holds_out:
        return judged
    runs, kept = judged.trained.runs.copy(), judged.trained.kept.copy()
    for records in (runs, kept):
        records["solved"] = judged.cell.goal.is_met_by(goal_on_validation(judged.cell, records["metrics"]))
    return JudgedCell(TrainedCell(judged.cell, runs, kept))


def _tested_run(judged: JudgedCell, trainer: Trainer) -> Runs:
    """Gives the best run of those that solved the validation data, now with its own verdict on the test data."""
    trained = judged.witness or judged.trained
    if not trained.holds_out:
        return trained.best_solved
    return trainer.find_run(trained.cell.id, int(best_solved_run(trained.runs)["seed"][0]))
