"""From cells to findings: train, prove, and give what is still undecided a second try."""

import dataclasses
import math
from collections.abc import Sequence

from xorjax.analysis.prover import prove, prove_by_structure
from xorjax.analysis.second_try import retry_cells, retry_seeds
from xorjax.analysis.verdicts import Finding
from xorjax.report.words import counted
from xorjax.study.block_cell import BlockCell
from xorjax.study.kinds import Cell
from xorjax.sweep.trainer import Trainer


def examine(
    cells: Sequence[Cell], seeds: Sequence[int], trainer: Trainer, second_try: bool, only_smaller: bool = False
) -> dict[str, Finding]:
    """With `only_smaller`, no effort goes into cells at least as large as one that solved."""
    trained = trainer.train(cells, seeds, "table")
    if not all(isinstance(cell, BlockCell) for cell in cells):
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
