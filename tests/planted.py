"""Sweeps in which a function decides each run's result, so that all but the training is real, and takes no time."""

from unittest import mock

import numpy as np

from xorjax.core.runs import make_runs, runs_to_keep
from xorjax.runner.options import load_study
from xorjax.runner.sweeping import run_study
from xorjax.stats.verdicts import TrainedCell
from xorjax.study.sequences import curve_names
from xorjax.training.trainer import Trainer

TINY = {
    "task": {"name": "reverse", "length": 4, "train_size": 50, "test_size": 10, "threshold": 0.9},
    "model": {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 2, "d_ff": 8},
}


def planted_training(outcome):
    """`outcome(cell, seeds)` gives the validation NLL and the test score. An NLL of NaN is a run that diverged."""

    def train(trainer, cells, seeds, purpose, earlier_jobs=()):
        trainer.timings[purpose].runs += len(cells) * len(seeds)
        runs = {cell.id: _runs(cell, np.array(seeds, np.uint32), outcome) for cell in cells}
        if trainer._held:
            trainer._held.add(runs)
        return {cell.id: TrainedCell(cell, runs[cell.id], runs_to_keep(runs[cell.id])) for cell in cells}

    return mock.patch.object(Trainer, "train", train)


def planted_sweep(study, outcome, out=None):
    with planted_training(outcome):
        return run_study(load_study(study, None), out, None, None, True)


def _runs(cell, seeds, outcome):
    nll, score = (np.broadcast_to(values, seeds.shape).astype(np.float32) for values in outcome(cell, seeds))
    score = np.where(np.isnan(nll), np.nan, score)
    curve = nll[:, None] * np.linspace(3, 1, len(cell.train.curve_steps), dtype=np.float32)
    metrics = {"loss": nll, "exact_match": score, "nll": 1 - score, "validation_nll": nll, "entropy": nll + score}
    if cell.task.metric == "accuracy":
        metrics |= {"accuracy": score, "validation_accuracy": 1 - nll}
    params = (
        np.random.default_rng(0)
        .normal(size=(len(seeds), sum(t.size for t in cell.tensors.values())))
        .astype(np.float32)
    )
    fields = {"seed": seeds, "diverged": np.isnan(nll), "solved": cell.goal.is_met_by(score), "score": -nll}
    if cell.data.dataset.origin.shown:
        fields["answers"] = np.zeros((len(seeds), len(cell.data.dataset.origin.shown), 1), np.int32)
    curves = {name: np.full_like(curve, np.nan) for name in curve_names(cell)} | {
        "loss": curve,
        "validation_nll": curve,
    }
    return make_runs(fields | {"metrics": metrics, "curves": curves, "params": params})
