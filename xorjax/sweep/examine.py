"""From cells to findings: tune, train, prove, and give what is still undecided a second try."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from xorjax.analysis.prover import prove, prove_by_structure
from xorjax.analysis.second_try import retry_cells, retry_seeds
from xorjax.analysis.tuning import Choice, choose, shortlist
from xorjax.analysis.verdicts import Finding, Trained
from xorjax.report.words import counted
from xorjax.study.block_cell import BlockCell
from xorjax.study.kinds import Cell
from xorjax.study.study import Study
from xorjax.sweep.trainer import Trainer


def first_runs(study: Study) -> tuple[list[Cell], Sequence[int]]:
    """What a study trains first. Runs that only choose a value are spared the diagnostics, which compile slowly."""
    if not study.tuning_seeds:
        return study.cells, study.seeds
    lean = [
        cell
        if isinstance(cell, BlockCell)
        else dataclasses.replace(cell, train=cell.train.model_copy(update={"diagnostics": False}))
        for cell in study.cells
    ]
    return lean, study.tuning_seeds


def examine_study(study: Study, trainer: Trainer) -> tuple[Study, dict[str, Finding], list[Choice]]:
    """The study less the tuned values that were not chosen, the findings of its cells, and those choices."""
    if not study.tuned:
        return study, examine(study.cells, study.seeds, trainer, study.second_try), []
    cells, seeds = first_runs(study)
    first = trainer.train(cells, seeds, "tuning" if study.tuning_seeds else "table")
    tuning = {cell.id: first[stand_in.id] for cell, stand_in in zip(study.cells, cells, strict=True)}
    table = tuning
    if study.tuning_seeds:
        table = trainer.train([variant.cell for variant in shortlist(study, tuning)], study.seeds, "table")
    choices = choose(study, tuning, table)
    study = dataclasses.replace(study, variants=tuple(choice.chosen.variant for choice in choices))
    chosen = {cell.id: table[cell.id] for cell in study.cells}
    return study, _judge(chosen, study.seeds, trainer, study.second_try), choices


def examine(
    cells: Sequence[Cell], seeds: Sequence[int], trainer: Trainer, second_try: bool, only_smaller: bool = False
) -> dict[str, Finding]:
    """With `only_smaller`, no effort goes into cells at least as large as one that solved."""
    return _judge(trainer.train(cells, seeds, "table"), seeds, trainer, second_try, only_smaller)


def _judge(
    trained: Mapping[str, Trained], seeds: Sequence[int], trainer: Trainer, second_try: bool, only_smaller: bool = False
) -> dict[str, Finding]:
    if not all(isinstance(table.cell, BlockCell) for table in trained.values()):
        # Proofs and the second try are for the block alone.
        return {cell_id: Finding(table) for cell_id, table in trained.items()}
    solved_sizes = (table.cell.num_params for table in trained.values() if table.solved_seeds and only_smaller)
    limit = min(solved_sizes, default=math.inf)

    findings = {}
    with trainer.progress.stage(f"Proving ({counted(len(trained), 'cell')})") as advance:
        for done, (cell_id, table) in enumerate(trained.items(), 1):
            # Solved cells go through the cheap arguments too, as a check on the prover.
            attempt = prove_by_structure if table.solved_seeds or table.cell.num_params >= limit else prove
            findings[cell_id] = Finding(table, attempt(table.cell.model, table.cell.table))
            advance(done / len(trained))

    undecided = [f for f in findings.values() if f.verdict == "not_found" and f.cell.num_params < limit]
    if second_try and undecided:
        retries = {finding.cell.id: retry_cells(finding.cell) for finding in undecided}
        results = trainer.train([c for group in retries.values() for c in group], retry_seeds(seeds), "second_try")
        for cell_id, group in retries.items():
            attempts = tuple(results[cell.id] for cell in group)
            findings[cell_id] = dataclasses.replace(findings[cell_id], second_try=attempts)
    return findings
