"""Turns a finding into a model, with the note that says how it was chosen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xorjax.analysis.minimality import Minimality, RuledOut
from xorjax.analysis.verdicts import Finding
from xorjax.minimal.block_model import BlockModel
from xorjax.minimal.model import Model
from xorjax.minimal.transformer_model import TransformerModel, task_description
from xorjax.report.explain import chosen_by_test, claim_lines, smaller_sentence
from xorjax.report.words import counted, wrapped
from xorjax.runs import STEP_LOSS, Runs, curve_steps
from xorjax.study.block_cell import BlockCell


def model_of(
    finding: Finding, note: Sequence[str] = (), proved_minimal: bool = False, saved: Runs | None = None
) -> Model:
    """The `saved` run of a finding as a model. By default that is its best, in the training that solved if one did."""
    trained = finding.witness or finding.table
    cell, run = trained.cell, (trained.best if saved is None else saved)[0]
    if trained.holds_out and len(trained.runs) > 1 and run["seed"] == trained.best["seed"][0]:
        note = [f"Seed {run['seed']} is the best of the {len(trained.runs):,} on validation data.", *note]
    steps, is_dense = cell.train.steps, STEP_LOSS in run["curves"].dtype.names
    shared: dict[str, Any] = {
        "params": {name: tensor.copy() for name, tensor in cell.unflatten(run["params"]).items()},
        "seed": int(run["seed"]),
        "solved": bool(run["solved"]),
        "metrics": {name: float(run["metrics"][name]) for name in run["metrics"].dtype.names},
        "losses": run["curves"][STEP_LOSS].copy() if is_dense else run["curves"]["loss"][:-1].copy(),
        "loss_steps": np.arange(steps) if is_dense else curve_steps(steps)[:-1],
        "proved_minimal": proved_minimal,
        "note": "\n".join([*wrapped(_outcome(finding)), *note]),
    }
    if isinstance(cell, BlockCell):
        return BlockModel(_cell=cell, **shared)
    bias = cell.sizes.logit_bias
    return TransformerModel(_config=cell.model, _train=cell.train, _task=task_description(cell), _bias=bias, **shared)


def smallest_model(finding: Finding, smaller: RuledOut, scope: str, more: Sequence[str] = ()) -> Model:
    cells = f"{scope} with fewer than {counted(finding.cell.num_params, 'parameter')}"
    note = [*wrapped(smaller_sentence(smaller, cells)), *claim_lines(smaller), *more]
    return model_of(finding, note, not smaller.not_found, (finding.witness or finding.table).best_solved)


def chosen_model(finding: Finding, task: Minimality) -> Model:
    """One of a sweep's minimal models, or its best."""
    if finding is task.best and finding is not task.smallest:
        return model_of(finding, ["Its cell has the best mean validation score of the study."])
    if finding is task.best_biased and finding is not task.smallest:
        return model_of(finding, ["Its cell has the best mean validation score of those with a logit bias."])
    if task.smallest and finding.cell.num_params == task.smallest.cell.num_params:
        return smallest_model(finding, task.smaller, "of the study", wrapped(" ".join(chosen_by_test(task))))
    return model_of(finding, ["No subset of its components solved the task in the study."])


def _outcome(finding: Finding) -> str:
    if finding.proof:
        return f"Proved impossible: {finding.reason}."
    if not finding.is_judged:
        return "The task sets no threshold, so nothing counts as solved."
    return f"{finding.reason}." if finding.witness else f"Not found: {finding.reason}."
