"""Searches sizes and parts for the smallest Transformer that meets a task's threshold on validation data."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial

import pandas as pd

from xorjax.analyses.search import summary
from xorjax.analyses.search.candidates import in_order
from xorjax.analyses.search.strategy import Search, Trial
from xorjax.analyses.search.trials import is_costly, take
from xorjax.core.errors import NoModelFound
from xorjax.core.formatting import counted, duration
from xorjax.core.runs import Runs, best_solved_run
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.trained.opening import trained_model
from xorjax.training.trainer import Trainer


def search_sizes(study: Study, trainer: Trainer, budget: float, write: Callable[[pd.DataFrame], None] | None) -> Model:
    """Takes one step after another, until none is left or `budget` seconds have gone into new runs.

    Steps follow from results alone. So a search with stored runs repeats its earlier steps for free, and then goes on.
    `write` gets the table after every step, so that a search that fails or is stopped leaves one too.
    """
    search, spent = Search(in_order(study)), 0.0
    cells, note = counted(len(study.cells), "cell"), trainer.progress.note
    note(f"Searching {cells} in {counted(len(search.sizes), 'size')}, with a budget of {duration(budget)}")
    while (step := search.next_step(partial(is_costly, seeds=len(study.seeds)))) and spent < budget:
        note(summary.step_line(step))
        start, runs_before = time.monotonic(), _new_runs(trainer)
        trials = take(step, study, trainer)
        spent += time.monotonic() - start if _new_runs(trainer) > runs_before else 0
        search = search.after(trials)
        note(summary.progress_line(trials, search, spent))
        if write:
            write(summary.table(search))
    if search.smallest is None:
        raise NoModelFound(summary.failure(search, study))
    return _model_of(search.smallest, search, trainer)


def _new_runs(trainer: Trainer) -> int:
    return sum(timings.runs for timings in trainer.timings.values())


def _model_of(smallest: Trial, search: Search, trainer: Trainer) -> Model:
    cell, run = smallest.judged.cell, _chosen_run(smallest, trainer)
    is_proved = bool(search.smaller) and all(candidate.proof for candidate in search.smaller)
    model = dataclasses.replace(trained_model(cell, run), proved_minimal=is_proved)
    return dataclasses.replace(model, note=summary.note(model, search), searched=summary.table(search))


def _chosen_run(smallest: Trial, trainer: Trainer) -> Runs:
    """Gives the best run of those that solved the validation data, now with its own verdict on the test data."""
    trained = smallest.judged.witness or smallest.judged.trained
    if not trained.holds_out:
        return trained.best_solved
    return trainer.find_run(trained.cell.id, int(best_solved_run(trained.runs)["seed"][0]))
