"""The ways in which `fit` trains any family: one given cell, a whole study, or a search over sizes."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from xorjax.analyses.search import block, ladder
from xorjax.analyses.search.sizes import search_sizes
from xorjax.analyses.selection import chosen_model, model_of, nothing_found
from xorjax.core.errors import CheckpointError
from xorjax.core.formatting import wrapped
from xorjax.core.progress import Progress
from xorjax.engine.devices import find_hardware
from xorjax.report.screen import file_lines
from xorjax.runner.examine import examine, examine_study
from xorjax.runner.options import FitPlan
from xorjax.stats.minimality import minimality
from xorjax.stats.verdicts import JudgedCell
from xorjax.store.checkpoint import checkpoint_paths, load_checkpoint
from xorjax.store.derived import drafting
from xorjax.store.files import set_aside
from xorjax.store.folder import SEARCH_TABLE, STORE, claimed
from xorjax.store.tables import write_csv
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.training.trainer import Trainer

DEFAULT_BUDGET_SECONDS = 1800
_SEARCH_FOLDER = "search"
_SEARCHES = {"block": block.search, "transformer": ladder.search}


def fit_model(
    plan: FitPlan, granularity: str | None, budget: float | None, out: Path | None, device: str | None, quiet: bool
) -> Model:
    """Trains what is asked for. A study's cells are searched in their family's own way if there is a `granularity`."""
    (study, cell, sizes), progress = plan, Progress(quiet)
    folder = out / _SEARCH_FOLDER if out and sizes else None
    store = folder and folder / STORE
    trainer = Trainer(find_hardware(device), progress, store, every_step=True, holds_runs=sizes)
    for line in file_lines(study):
        progress.note(line)
    if cell is not None:
        model = _fit_cell(cell, study, trainer)
    elif sizes:
        model = _fit_sizes(study, trainer, budget or DEFAULT_BUDGET_SECONDS, folder)
    elif granularity is None or study.cells[0].family not in _SEARCHES:
        model = _fit_study(study, trainer)
    else:
        model = _SEARCHES[study.cells[0].family](study, trainer, granularity)
    # There is no report here, so the model carries the warnings.
    warnings = [line for warning in progress.report_warnings for line in wrapped(f"Warning: {warning}")]
    return dataclasses.replace(model, note="\n".join(filter(None, [model.note, *warnings])))


def save_fitted(model: Model, out: Path, progress: Progress) -> None:
    """Saves a model. Another one that is there is set aside, since no store may hold it."""
    # `save` sets an edited model aside by itself.
    with suppress(CheckpointError):
        params = load_checkpoint(out)[1]["params"]
        is_alike = params.keys() == model.params.keys()
        if not (is_alike and all(np.array_equal(params[name], model.params[name]) for name in params)):
            # The table of an earlier search would pass for this model's.
            table = out.glob(f"{_SEARCH_FOLDER}/{SEARCH_TABLE}") if model.searched is None else ()
            place = set_aside(out, [*table, *checkpoint_paths(out)])
            progress.warn(f"the model that was at {out} is set aside in {place}")
    model.save(out)


def _write_search_table(folder: Path, warn: Callable[[str], None], table: pd.DataFrame) -> None:
    with drafting(folder, (), warn) as draft:
        write_csv(draft / SEARCH_TABLE, table)


def _fit_sizes(study: Study, trainer: Trainer, budget: float, folder: Path | None) -> Model:
    """Searches over sizes. The `folder` that holds the trainer's store also gets the table of the cells."""
    warn = partial(trainer.progress.warn, in_report=False)
    write = partial(_write_search_table, folder, warn) if folder else None
    with claimed(folder, warn) if folder else nullcontext():
        return search_sizes(study, trainer, budget, write)


def _fit_cell(cell: CellSpec, study: Study, trainer: Trainer) -> Model:
    judged = examine([cell], dataclasses.replace(study, second_try=False), trainer)[cell.id]
    if cell.start:
        return model_of(judged, ["It went on from a trained model's weights."])
    return model_of(judged, [] if judged.witness else wrapped(_advice(cell)))


def _advice(cell: CellSpec) -> str:
    """Says what to try where the cell that was asked for is not solved."""
    if cell.family != "block" or "scoring" in cell.model.model_fields_set:
        return ""
    return (
        "This config names no scoring, so it used 'dot'. The reference study's figures used 'featurewise': "
        'add "scoring": "featurewise" to reproduce them.'
    )


def _fit_study(study: Study, trainer: Trainer) -> Model:
    """Gives the smallest successful model, or where the task has no threshold, the best."""
    # Tuning compares the cells of each variant, so none of those can be skipped.
    cells = list(examine_study(study, trainer).judged.values()) if study.tuned else _smallest_first(study, trainer)
    goal = minimality(cells)
    if goal.smallest:
        return chosen_model(goal.smallest, goal)
    if goal.best and not goal.best.is_judged:
        return chosen_model(goal.best, goal)
    raise nothing_found(study, goal.smaller, "of the study")


def _smallest_first(study: Study, trainer: Trainer) -> list[JudgedCell]:
    """Trains one compiled group after another, and skips what is larger than a success."""
    groups: dict[Hashable, list[CellSpec]] = defaultdict(list)
    for cell in sorted(study.cells, key=lambda cell: cell.num_params):
        groups[cell.static_key].append(cell)
    done: list[JudgedCell] = []
    for group in groups.values():
        size = min((judged.cell.num_params for judged in done if judged.witness), default=math.inf)
        done += examine([cell for cell in group if cell.num_params <= size], study, trainer).values()
    return done
