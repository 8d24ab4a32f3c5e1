"""Finds, saves and loads the smallest model that solves a task."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from xorjax.core.errors import InputError
from xorjax.core.family import Cell
from xorjax.core.interrupts import plain_interrupts
from xorjax.core.paths import PathLike, as_folder
from xorjax.core.platforms import computing_on
from xorjax.core.progress import Progress
from xorjax.core.whereabouts import Whereabouts
from xorjax.families.model import Model, saved_parts
from xorjax.runner.fine_tuning import going_on
from xorjax.runner.request import config_settings, given_study, is_study, task_study
from xorjax.store.checkpoint import load_checkpoint
from xorjax.study.study import Study

__all__ = ["Model", "fit", "load", "save"]

PlugIn = Callable[..., Any] | str | None


def fit(
    task: PathLike | tuple[Any, Any] | Mapping[str, Any] | Callable[..., Any] | None = None,
    *,
    config: Mapping[str, Any] | PathLike | None = None,
    init: Mapping[str, Any] | Model | None = None,
    frozen: Sequence[str] | None = None,
    granularity: Literal["component", "tensor"] = "component",
    seeds: int | Sequence[int] | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    confidence: float | None = None,
    label: str | None = None,
    device: str | None = None,
    quiet: bool = True,
) -> Model:
    """Searches for the smallest model that solves a task, or trains the one that `config` describes.

    Args:
        task: A name such as "xor", "parity:3" or "table:0110", the path of a CSV file, or arrays `(X, y)`.
            If X holds text or sequences, or y fractions, validation data chooses among a few Transformers.
            Or a study (a bundled name, a TOML file or a dict), whose smallest successful model is returned.
            With a Transformer's `config`, also a generated task's name or a task function.
            By default "xor", or with a model as `init`, that model's own task.
        config: One model's settings, as a dict, JSON text or a JSON file. Switches left out are on.
            The best seed is returned, for a Transformer on validation data, and `model.solved` says if it solved.
            With a study, these settings override the study's.
        init: A trained model to go on from, with its own settings wherever `config` gives none.
            Or for the block, initial values by tensor name, for a run of `config`. Other tensors start as usual.
        frozen: What keeps the values that it has in the model `init`: tensors, or groups such as "decoder.0".
        granularity: Whether the search turns off whole components, or freezes single tensors too.
        seeds: A count, or the seeds themselves. By default 64 for the block, 4 for a Transformer, and 1 with `init`.
        confidence: The probability that every row must give its true label. By default 0.9.
        label: The CSV column that holds the label. By default one headed "label", or else the last.
        device: "cpu", "gpu" or "tpu". By default, the best that is present.
        quiet: Whether to keep progress off standard error.

    Raises:
        InputError: Before any training, for a bad task, setting or device.
        NoModelFound: If a search finds nothing. The message says what was ruled out.
    """
    if granularity not in ("component", "tensor"):
        raise InputError(f"granularity {granularity!r}: choose 'component' or 'tensor'")
    if (config is not None or isinstance(init, Model)) and granularity == "tensor":
        raise InputError("granularity='tensor' is a search, so it takes no config; to freeze tensors, set 'frozen'")
    if is_study(task) and (init is not None or granularity == "tensor"):
        raise InputError("a study says itself which cells to search, so it takes neither init nor granularity")
    if isinstance(init, str | Path):
        raise InputError(f"init takes a model, not a path; give it xorjax.minimal.load({str(init)!r})")
    if frozen is not None and not isinstance(init, Model):
        raise InputError("frozen needs a model as init; to keep parts at their random start, set 'frozen' in config")
    if init is not None and config is None and not isinstance(init, Model):
        raise InputError("init needs a config, which says what model the weights belong to")
    settings = None if config is None else config_settings(config)
    seeds = 1 if seeds is None and init is not None else seeds
    options = {"seeds": seeds, "steps": steps, "learning_rate": learning_rate, "confidence": confidence, "label": label}
    options = {key: value for key, value in options.items() if value is not None}
    with plain_interrupts(), computing_on(device):
        study, cell = _planned(task, settings, options, init, frozen)
        return _fitted(study, cell, None if is_study(task) else granularity, device, quiet)


def _planned(task: Any, settings: Any, options: Mapping[str, Any], init: Any, frozen: Any) -> tuple[Study, Cell | None]:
    """Gives the study, and the one cell to train unless there is to be a search."""
    if isinstance(init, Model):
        return going_on(init, task, settings or {}, frozen, options)
    if is_study(task):
        return given_study(task, settings, options), None
    study = task_study("xor" if task is None else task, settings, options)
    if settings is None:
        return study, None
    return study, study.cells[0] if init is None else study.cells[0].with_initial_weights(init)


def _fitted(study: Study, cell: Cell | None, granularity: str | None, device: str | None, quiet: bool) -> Model:
    """Trains the cell, or else searches: by the family's own way if there is a `granularity`."""
    from xorjax.engine.devices import find_hardware
    from xorjax.families.trainer import Trainer
    from xorjax.report.screen import file_lines
    from xorjax.runner.fitting import fit_cell, fit_study

    trainer = Trainer(find_hardware(device), Progress(quiet), every_step=True)
    for line in file_lines(study):
        trainer.progress.note(line)
    if cell is not None:
        return fit_cell(cell, study, trainer)
    if granularity is None or study.family.search is None:
        return fit_study(study, trainer)
    model: Model = study.family.search(study, trainer, granularity)
    return model


def save(model: Model, path: PathLike) -> Path:
    """The same as `model.save(path)`."""
    if not isinstance(model, Model):
        raise InputError(f"save takes a model and then a path, but its first argument is a {type(model).__name__}")
    return model.save(path)


def load(
    path: PathLike,
    *,
    logit_bias: PlugIn = None,
    attention: PlugIn = None,
    positions: PlugIn = None,
    norm_type: PlugIn = None,
    activation: PlugIn = None,
    kind: PlugIn = None,
    files: PathLike | None = None,
    plug_ins: Sequence[Callable[..., Any] | str] = (),
) -> Model:
    """Opens a saved model.

    A checkpoint holds no code. So to predict, a model needs each of its plug-ins under that plug-in's key, as a
    function or `file.py:function`, unless the file that trained it is still in its place and unchanged. `kind` is for
    a Flax module of your own. `files` and `plug_ins` are as for `xorjax.sweep.load`, and also find its task and data.

    Raises:
        CheckpointError: If it is missing, damaged, or from a newer release.
    """
    description, arrays = load_checkpoint(as_folder(path))
    given = {"logit_bias": logit_bias, "attention": attention, "positions": positions, "norm_type": norm_type}
    given |= {"activation": activation, "kind": kind}
    by_key, needed = {key: code for key, code in given.items() if code is not None}, saved_parts(description)
    if spare := [key for key in by_key if key not in needed]:
        noun = "logit bias" if spare[0] == "logit_bias" else f"plug-in under {spare[0]!r}"
        raise InputError(f"the model at {path} has no {noun}")

    from xorjax.families.saved import saved_model

    return saved_model(description, arrays, by_key, Whereabouts.of(as_folder(path), files, plug_ins, given))
