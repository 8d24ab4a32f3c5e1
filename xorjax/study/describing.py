"""What a user is told of a cell: its names, its warnings, its question, and which of its keys made no difference."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from xorjax.core.config import digest
from xorjax.core.formatting import counted
from xorjax.metrics import DIAGNOSTICS, SOLVED, SOLVED_STEP
from xorjax.models.block.config import BlockTrain, TableTask
from xorjax.models.transformer.config import idle_model_keys
from xorjax.study.block import BlockSpec
from xorjax.study.sequences import SequenceSpec, plug_in_metrics
from xorjax.study.spec import CellSpec, part_of
from xorjax.study.stated import OPTAX_NAMES, uses
from xorjax.tasks import describing as task_text
from xorjax.tasks.lengths import curriculum_notes
from xorjax.tasks.truth_table import is_table_name

_SHORT_SWITCHES = {"positional_encoding": "position", "layer_norm": "norm"}
_ASCENDER_TERMS = ("alignment", "separation", "cohesion")
_OF_A_FLOCK = ("distance", "neighbourhood", "neighbours", "radius", "heading", "tau", "delta", "kappa")


def task_name(cell: CellSpec) -> str:
    return str(cell.data.name if isinstance(cell, BlockSpec) else cell.task.name)


def data_digest(cell: CellSpec) -> str:
    return digest(cell.data.code) if isinstance(cell, BlockSpec) else str(cell.data.digest)


def read_as(cell: CellSpec) -> str:
    """Says which columns of a file became the inputs and the output."""
    return str(cell.data.read_as if isinstance(cell, BlockSpec) else cell.data.dataset.origin.read_as)


def model_text(cell: CellSpec) -> str:
    """Names a cell's model, if that can be done better than by the study's labels."""
    return cell.model.summary if isinstance(cell, BlockSpec) else ""


def folder_name(cell: CellSpec) -> str:
    """Names a saved model. No two cells share a name, so a later study in the same folder replaces no other's."""
    task, model = _slug(task_name(cell)), cell.model
    if not isinstance(cell, BlockSpec):
        return f"{task}-{_slug(model.kind)}-{cell.num_params}-{cell.id[:8]}"
    parts = "-".join(_SHORT_SWITCHES.get(name, name) for name in model.switches_on) or "bare"
    has_defaults = (cell.train, cell.task.confidence) == (BlockTrain(), TableTask().confidence)
    is_told_by_name = is_table_name(cell.task.name) and len(task) < 24 and has_defaults and not model.frozen
    return f"{task}-{model.scoring}-d{model.d_k}-{parts}" + ("" if is_told_by_name else f"-{cell.id[:8]}")


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9_-]+", "", name.rpartition(".py:")[2].lower())[:24]


def warnings_of(cell: CellSpec) -> Iterator[str]:
    """Yields what the user must be warned of."""
    if isinstance(cell, BlockSpec):
        yield from cell.data.notes
        return
    train, dataset = cell.train, cell.data.dataset
    yield from dataset.origin.notes
    yield from task_text.untrained_answers(cell.task, dataset)
    if train.warmup > train.steps:
        yield (
            f"warmup = {train.warmup:,} is longer than steps = {train.steps:,}, so the learning rate only reaches "
            f"{train.steps / train.warmup:.0%} of learning_rate and never follows its schedule. Lower warmup"
        )
    yield from curriculum_notes(train.curriculum, dataset, train.steps)

    # An optimiser's own defaults could confound a comparison.
    if (optimiser := part_of(cell, "optimiser")) and not optimiser.is_built_in:
        part, options = optimiser.bound.part, dict(optimiser.options)
        for key, option in OPTAX_NAMES.items():
            ours, theirs = getattr(train, key), options.get(option)
            if not part.takes(key) and theirs not in (None, ours) and theirs == part.options[option][1]:
                yield f"{part} keeps its own {option} = {theirs}, where {key} is {ours}. To match, set {key}"


def question(cell: CellSpec) -> list[str]:
    """Says what a cell's task is, and on how many examples its scores rest."""
    if isinstance(cell, BlockSpec):
        return [
            f"The task is the truth table {cell.data.name}, of {counted(cell.data.num_inputs, 'input')}.",
            f"Each run trains on all its {counted(len(cell.data.rows), 'row')} and is judged on the same: "
            "nothing is held out.",
        ]
    dataset, train = cell.data.dataset, cell.train
    return [cell.data.kind.question(dataset), task_text.examples_sentence(dataset, train.curriculum, train.steps)]


def trained_lengths(cell: CellSpec) -> tuple[int, int] | None:
    """Gives the shortest and the longest length that a cell trains on, if its task has lengths."""
    if isinstance(cell, BlockSpec):
        return None
    return task_text.trained_lengths(cell.data.dataset, cell.train.curriculum, cell.train.steps)


def added_part(cell: CellSpec) -> str:
    """Names what a cell adds to the plain model, such as "a logit bias". The best cell with one is saved too."""
    bias = part_of(cell, "logit_bias")
    if bias and (bias.name != "ascender" or _ascender_terms(dict(bias.options))):
        return "a logit bias"
    return "a plug-in" if any(part.section == "model" and not part.is_built_in for part in cell.parts) else ""


def screen_metrics(cell: Any) -> list[str]:
    """Chooses the few columns that the closing screen shows."""
    name, plug_ins = cell.goal.metric.name, [metric.name for metric in plug_in_metrics(cell.train)]
    at_lengths = [cell.goal.metric.on(split).column for split in cell.task.further_tests]
    watched = {metric.name for metric in cell.data.kind.curves} - {"exact_match"}
    usual = [metric.name for metric in cell.metrics.values() if metric.split == "test" and metric.name in watched]
    return list(dict.fromkeys([name, *(at_lengths or usual), *plug_ins]))


def comparison(cells: Sequence[Any]) -> tuple[str, list[str]]:
    """Gives the column by which to compare one task's cells, and the cautions that go with it."""
    if isinstance(cells[0], BlockSpec):
        return SOLVED, []
    tasks, datasets = [cell.task for cell in cells], [cell.data.dataset for cell in cells]
    column, cautions = task_text.comparison(cells[0].goal.metric, tasks, datasets)
    if any(cell.train.stop_when_solved for cell in cells):
        cautions.append(
            "A run stopped once it met the threshold on validation data, at its final_step. "
            "So scores past the threshold do not say which cell is better."
        )
    return column, cautions


def unit_of(cell: CellSpec, column: str) -> Hashable:
    """Gives a key that is equal for the cells in which a column can be compared."""
    if isinstance(cell, BlockSpec):
        return None
    train = cell.train
    if column == SOLVED:
        return cell.task.metric, cell.task.threshold, unit_of(cell, cell.task.metric)
    if column == SOLVED_STEP and column not in cell.metrics:
        # Coarser points see a solution later. Cells of other lengths pass if their points are equally far apart.
        gap = train.steps / (len(train.curve_steps) - 1)
        points = gap if train.curve_spacing == "linear" else train.curve_steps.tobytes()
        return unit_of(cell, SOLVED), train.curve_examples, points
    metric = cell.metrics.get(column) or next((metric for metric in DIAGNOSTICS if metric.name == column), None)
    return metric and task_text.unit_key(metric, cell.task, cell.data.dataset)


def idle_keys(cell: CellSpec) -> set[str]:
    """Lists the keys whose values make no difference to a cell, each under its section."""
    if not isinstance(cell, SequenceSpec):
        return set()
    model: list[str] = []
    if cell.family == "transformer":
        model += idle_model_keys(cell.model, cell.parts, gives_label=cell.data.layout.form == "label")
    if (bias := part_of(cell, "logit_bias")) and bias.name == "ascender":
        model += _idle_in_ascender(dict(bias.options))

    train = [*task_text.idle_train_keys(cell.data), *(key for key in OPTAX_NAMES if not uses(cell, key))]
    if cell.train.beam == 1:
        train.append("length_penalty")
    if cell.task.threshold is None:
        train.append("stop_when_solved")
    if not cell.train.weight_decay:
        train.append("no_decay")
    sections = {"task": task_text.idle_task_keys(cell.task, cell.data.dataset), "model": model, "train": train}
    return {f"{section}.{key}" for section, keys in sections.items() for key in keys}


def _ascender_terms(options: Mapping[str, Any]) -> list[str]:
    """Lists the terms that can add anything: those that are switched on, unless their beta is fixed at zero."""

    def beta_of(term: str) -> Any:
        return options["beta"] if options[f"beta_{term}"] is None else options[f"beta_{term}"]

    return [term for term in _ASCENDER_TERMS if options[term] and (options["learn_betas"] or beta_of(term) != 0)]


def _idle_in_ascender(options: Mapping[str, Any]) -> Iterator[str]:
    terms = _ascender_terms(options)
    yield from (f"beta_{term}" for term in _ASCENDER_TERMS if not options[term])
    if options["form"] == "positional" or not terms:
        yield from _OF_A_FLOCK
    if options["neighbourhood"] == "knn":
        yield "radius"
    if "alignment" not in terms:
        yield "heading"
    if "separation" not in terms:
        yield from ("delta", "kappa")
    if terms == ["alignment"]:
        yield "tau"
