"""Turns a finding into a model, with the note that says how it was chosen."""

from collections.abc import Sequence

from xorjax.analysis.minimality import Minimality, RuledOut
from xorjax.analysis.verdicts import Finding
from xorjax.minimal.model import Model
from xorjax.report.explain import claim_lines, smaller_sentence
from xorjax.report.words import counted, wrapped
from xorjax.runs import curve_steps, curve_stride


def model_of(finding: Finding, note: Sequence[str] = (), proved_minimal: bool = False) -> Model:
    """The witness, or the best seed of a cell that has none."""
    trained = finding.witness or finding.table
    cell, run = trained.cell, trained.best[0]
    steps, losses = cell.train.steps, run["curves"]["loss"]
    stride = curve_stride(steps, every_step=len(losses) == steps + 1)
    return Model(
        cell,
        params={name: tensor.copy() for name, tensor in cell.model.unflatten(run["params"]).items()},
        seed=int(run["seed"]),
        solved=bool(run["solved"]),
        losses=losses[:-1].copy(),
        loss_steps=curve_steps(steps, stride)[:-1],
        proved_minimal=proved_minimal,
        note="\n".join([*wrapped(_outcome(finding)), *note]),
    )


def smallest_model(finding: Finding, smaller: RuledOut, scope: str, more: Sequence[str] = ()) -> Model:
    cells = f"{scope} with fewer than {counted(finding.cell.num_params, 'parameter')}"
    note = [*wrapped(smaller_sentence(smaller, cells)), *claim_lines(smaller), *more]
    return model_of(finding, note, proved_minimal=not smaller.not_found)


def chosen_model(finding: Finding, task: Minimality) -> Model:
    """One of a sweep's minimal models."""
    if task.smallest and finding.cell.num_params == task.smallest.cell.num_params:
        return smallest_model(finding, task.smaller, "of the study")
    return model_of(finding, ["No subset of its components solved the task in the study."])


def _outcome(finding: Finding) -> str:
    if finding.proof:
        return f"Proved impossible: {finding.reason}."
    return f"{finding.reason}." if finding.witness else f"Not found: {finding.reason}."
