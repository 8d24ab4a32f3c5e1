"""A validated study in, results and an output folder out."""

import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.analysis.minimality import by_task
from xorjax.analysis.paired import EXACT_SEEDS
from xorjax.engine.devices import find_hardware
from xorjax.engine.plan import Job, make_plan
from xorjax.minimal.model import Model
from xorjax.minimal.selection import chosen_model
from xorjax.report.block_screen import block_lines
from xorjax.report.frames import cells_frame, curves_frame, labelled, runs_frame, tuning_frame
from xorjax.report.gather import edge_warnings, gather
from xorjax.report.progress import Progress
from xorjax.report.screen import conclusion_lines, file_lines, sweep_screen
from xorjax.report.transformer_screen import transformer_lines
from xorjax.report.words import counted, listed, printable
from xorjax.store.checkpoint import INDEX, set_damaged_index_aside
from xorjax.store.files import FORMAT_VERSION, write_json
from xorjax.store.folder import MODELS, STORE, check_folder, claimed
from xorjax.store.history import changes_since_last, remember
from xorjax.store.shards import adopt_fresh_runs, fresh_store
from xorjax.store.snapshot import remove_snapshot
from xorjax.store.tables import write_csv
from xorjax.study.block_cell import BlockCell, BlockTrain, TableTask
from xorjax.study.kinds import Cell
from xorjax.study.study import Study
from xorjax.study.transformer_cell import TransformerCell
from xorjax.sweep.diagnostic_tables import diagnostic_tables
from xorjax.sweep.examine import examine_study, first_runs
from xorjax.sweep.reporting import REPORT_NAMES, finish_report, statistics_tables, write_tables
from xorjax.sweep.results import Results
from xorjax.sweep.trainer import Trainer, bias_reports, outdated_warnings
from xorjax.tasks.bleu import bleu_signature
from xorjax.tasks.truth_table import is_table_name

_NAME_PARTS = {"positional_encoding": "position", "layer_norm": "norm"}


def run_study(
    study: Study, out: Path | None, device: str | None, memory: int | None, quiet: bool, fresh: bool = False
) -> Results:
    start, progress = time.perf_counter(), Progress(quiet)
    trainer = Trainer(find_hardware(device, memory), progress, out and _store_to_train_in(out, fresh))
    # Planning refuses a run that cannot fit in memory, and should do so before the folder is made.
    make_plan([Job(cell, np.zeros(1, np.uint32)) for cell in study.cells], trainer.hardware)
    with claimed(out, progress.warn) if out else nullcontext():
        if out:
            _tell_changes(study, out / STORE, progress)
        with _replacing_stored_runs(out / STORE, trainer) if out and fresh else nullcontext():
            study, findings, choices = examine_study(study, trainer)
        for warning in edge_warnings(choices):
            progress.warn(warning)
        tasks = by_task(findings.values())
        names = {finding.cell.id: _model_name(finding.cell) for task in tasks for finding in task.models}
        models = {names[f.cell.id]: chosen_model(f, task) for task in tasks for f in task.models}
        is_block = isinstance(study.cells[0], BlockCell)
        tables = {"cells.csv": cells_frame(study, findings, tasks, names), "runs.csv": runs_frame(study, findings)}
        # The block's curves stay in the store: as a table they would be twenty times the size of runs.csv.
        tables |= {} if is_block else {"curves.csv": curves_frame(study, findings)}
        tuning = {"tuning.csv": tuning_frame(choices)} if choices else {}
        diagnostics = {} if is_block else diagnostic_tables(study, findings, tasks, trainer, out and out / STORE, fresh)
        occasional = tuning | {name: labelled(study, table) for name, table in diagnostics.items()}
        if out:
            with progress.stage(f"Writing the tables and {counted(len(models), 'model')}"):
                # It describes the study whose tables are about to be replaced.
                remove_snapshot(out)
                for name, table in tables.items():
                    write_csv(out / name, table)
                write_tables(out, "occasional", occasional, progress)
                for name, model in models.items():
                    _save_model(model, out / MODELS / name, progress)
        signatures = _bleu_signatures(study)
        provenance = trainer.provenance | signatures
        evidence = gather(study, findings, tasks, tables["cells.csv"], choices, provenance, diagnostics)
        statistics = statistics_tables(evidence)
        tables |= statistics | occasional
        manifest = _manifest(study, trainer, time.perf_counter() - start) | signatures
        manifest |= {"tables": [*tables], "models": [*models]}
        written = [*tables, "manifest.json"]
        if out:
            write_tables(out, "statistics", statistics, progress)
            write_json(out / "manifest.json", manifest)
            with progress.stage("Writing the report"):
                written = [*REPORT_NAMES * finish_report(out, evidence, models, progress), *written]
    body = block_lines(study, findings, tasks) if is_block else transformer_lines(study, findings, tasks, evidence)
    body += conclusion_lines(evidence)
    return Results(
        runs=tables["runs.csv"],
        cells=tables["cells.csv"],
        curves=tables.get("curves.csv"),
        effects=evidence.effects,
        comparisons=evidence.comparisons,
        tuning=tables.get("tuning.csv"),
        predictions=tables.get("predictions.csv"),
        models=models,
        manifest=manifest,
        out=out,
        _screen=sweep_screen(study, findings, body, manifest, out, written),
        _evidence=evidence,
    )


def describe_plan(study: Study, out: Path, device: str | None, memory: int | None, fresh: bool = False) -> str:
    """What `run_study` would train, without training or writing anything."""
    check_folder(out)
    trainer = Trainer(find_hardware(device, memory), Progress(quiet=True), _store_to_train_in(out, fresh))
    cells, seeds = first_runs(study)
    trainer.warn_about(cells)
    plan = trainer.plan(list({cell.id: cell for cell in cells}.values()), seeds)
    programs = [program for program, _ in plan.programs]
    peak = max((program.bytes_per_call for program in programs), default=0)
    lines = [
        f"{study.name}: {counted(len(study.variants), 'cell')} x {counted(len(seeds), 'seed')}",
        *file_lines(study),
        f"{counted(plan.missing, 'run')} to train, {len(plan.stored):,} already in {out}",
        f"{counted(len(programs), 'program')}, {counted(sum(len(calls) for _, calls in plan.programs), 'call')}, "
        f"on {trainer.hardware.description}",
        f"memory: about {peak / 2**20:,.1f} MiB of arrays in a call and {plan.held_bytes >> 20:,} MiB for the rest, "
        f"of {trainer.hardware.memory / 2**20:,.1f} MiB allowed",
    ]
    lines += [*outdated_warnings(plan.stored, cells), *bias_reports(study.cells)]
    if study.tuning_seeds:
        own_seeds = counted(len(study.seeds), "seed")
        left = "that it does not rule out" if len(seeds) >= EXACT_SEEDS else "(so few seeds rule none out)"
        lines.append(f"That is the tuning. Each value {left} then trains on {own_seeds}.")
    return printable("\n".join(lines))


def _store_to_train_in(out: Path, fresh: bool) -> Path:
    return fresh_store(out / STORE) if fresh else out / STORE


@contextmanager
def _replacing_stored_runs(store: Path, trainer: Trainer) -> Iterator[None]:
    """The runs that are trained inside take the place of the stored ones, but only once all have finished."""
    if (folder := fresh_store(store)).is_dir():
        trainer.progress.warn(f"going on with the fresh sweep that was interrupted; to start again, delete {folder}")
    folder.mkdir(exist_ok=True)
    yield
    adopt_fresh_runs(store, trainer.cell_ids)


def _save_model(model: Model, folder: Path, progress: Progress) -> None:
    if aside := set_damaged_index_aside(folder):
        progress.warn(f"{folder / INDEX} was damaged, so the model is written again; the old file is now {aside.name}")
    model.save(folder)


def _tell_changes(study: Study, store: Path, progress: Progress) -> None:
    contents: dict[str, set[str]] = defaultdict(set)
    for cell in study.cells:
        files = getattr(cell.task, "train_file", ())
        contents[f"content of {'the data' if files else cell.task_name}"].add(cell.data_digest)
        if isinstance(cell, TransformerCell) and cell.bias:
            contents[f"content of {cell.model.logit_bias}"].add(cell.bias.bias.digest)
    description = {**study.resolved, **{name: sorted(digests) for name, digests in contents.items()}}
    if changes := changes_since_last(store, description):
        progress.note(f"Since the last study in this folder, {listed(changes, 8)}. Only unchanged runs are reused.")
    remember(store, description)


def _bleu_signatures(study: Study) -> dict[str, list[str]]:
    tasks: list[Any] = [cell.task for cell in study.cells if getattr(cell.task, "metric", None) == "bleu"]
    settings = {(task.bleu_tokeniser, task.lowercase) for task in tasks}
    return {"bleu_signature": sorted(bleu_signature(*setting) for setting in settings)} if settings else {}


def _model_name(cell: Cell) -> str:
    """Different cells get different names, so a later study in the same folder replaces no other's model."""
    task = re.sub(r"[^a-z0-9_-]+", "", cell.task_name.rpartition(".py:")[2].lower())[:24]
    if not isinstance(cell, BlockCell):
        return f"{task}-{cell.model.kind}-{cell.num_params}-{cell.id[:8]}"
    model = cell.model
    parts = "-".join(_NAME_PARTS.get(name, name) for name in model.switches_on) or "bare"
    is_told_by_name = (
        is_table_name(cell.task.name)
        and len(task) < 24
        and not model.frozen
        and (cell.train, cell.task.confidence) == (BlockTrain(), TableTask().confidence)
    )
    return f"{task}-{model.scoring}-d{model.d_k}-{parts}" + ("" if is_told_by_name else f"-{cell.id[:8]}")


def _manifest(study: Study, trainer: Trainer, seconds: float) -> dict[str, Any]:
    data = dict.fromkeys((cell.task_name, cell.data_digest) for cell in study.cells)
    timings = {purpose: dataclasses.asdict(spent) for purpose, spent in trainer.timings.items()}
    return {
        "format_version": FORMAT_VERSION,
        "name": study.name,
        "study": study.resolved,
        "data": [{"task": task, "digest": digest} for task, digest in data],
        **trainer.provenance,
        "reused_from": trainer.reused_from,
        "timings": {**timings, "total_seconds": seconds},
    }
