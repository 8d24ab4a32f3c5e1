"""Does what `fit` has planned: trains one cell, searches a study's cells, or searches over sizes."""

import dataclasses
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from xorjax.analyses.proofs import judge
from xorjax.analyses.search.smallest import search, search_sizes
from xorjax.analyses.selection import model_of, model_of_study
from xorjax.core.errors import CheckpointError
from xorjax.core.formatting import wrapped
from xorjax.core.progress import Progress
from xorjax.engine.devices import find_hardware
from xorjax.report.screen import file_lines
from xorjax.runner.execute import train_and_judge
from xorjax.runner.options import FitPlan
from xorjax.store.checkpoint import checkpoint_paths, load_checkpoint
from xorjax.store.files import set_aside
from xorjax.store.folder import SEARCH_TABLE, STORE, claimed, drafting
from xorjax.store.tables import write_csv
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.trained.model import Model
from xorjax.training.trainer import MAIN_RUNS, Trainer

_DEFAULT_BUDGET_SECONDS = 1800
_SEARCH_FOLDER = "search"
_SCORING_ADVICE = (
    "This config names no scoring, so it used 'dot'. The reference study's results used 'featurewise': "
    'add "scoring": "featurewise" to reproduce them.'
)


def fit_model(
    plan: FitPlan, granularity: str | None, budget: float | None, out: Path | None, device: str | None, quiet: bool
) -> Model:
    """Trains what is asked for. `granularity` is None for a study of the user's, whose cells are given."""
    (study, cell, sizes), progress = plan, Progress(quiet)
    folder = out / _SEARCH_FOLDER if out and sizes else None
    store = folder and folder / STORE
    trainer = Trainer(find_hardware(device), progress, store, every_step=True, holds_runs=sizes)
    for line in file_lines(study):
        progress.note(line)
    if cell is not None:
        model = _fit_cell(cell, study, trainer)
    elif sizes:
        model = _fit_sizes(study, trainer, budget or _DEFAULT_BUDGET_SECONDS, folder)
    elif study.tuned:
        # Tuning compares the cells of each variant, so none of those can be skipped.
        model = model_of_study(study, list(train_and_judge(study, trainer).judged.values()))
    else:
        model = search(study, trainer, granularity)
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


def _fit_sizes(study: Study, trainer: Trainer, budget: float, folder: Path | None) -> Model:
    """Searches over sizes. The `folder` that holds the trainer's store also gets the table of the cells."""
    if folder is None:
        return search_sizes(study, trainer, budget, None)
    warn = partial(trainer.progress.warn, in_report=False)

    def write(table: pd.DataFrame) -> None:
        with drafting(folder, (), warn) as draft:
            write_csv(draft / SEARCH_TABLE, table)

    with claimed(folder, warn):
        return search_sizes(study, trainer, budget, write)


def _fit_cell(cell: CellSpec, study: Study, trainer: Trainer) -> Model:
    trained = trainer.train([cell], study.seeds, MAIN_RUNS)
    judged = judge(trained, dataclasses.replace(study, second_try=False), trainer)[cell.id]
    if cell.start:
        return model_of(judged, ["It went on from a trained model's weights."])
    if not judged.witness and cell.family == "block" and "scoring" not in cell.model.model_fields_set:
        return model_of(judged, wrapped(_SCORING_ADVICE))
    return model_of(judged)
