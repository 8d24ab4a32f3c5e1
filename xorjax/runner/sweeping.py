"""A sweep from start to end: claims its folder, executes the study, and writes the results."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from xorjax.core.formatting import counted, listed, printable
from xorjax.core.progress import Progress
from xorjax.engine.devices import find_hardware
from xorjax.engine.plan import Job, make_plan
from xorjax.engine.running import expected_backends
from xorjax.report.screen import file_lines
from xorjax.runner.examine import first_runs
from xorjax.runner.execute import execute
from xorjax.runner.knocking import adopt_older_knockouts
from xorjax.runner.results import Results
from xorjax.runner.writing import write
from xorjax.stats.paired import EXACT_SEEDS
from xorjax.store.folder import STORE, check_folder, claimed
from xorjax.store.history import changes_since_last, contents_of, remember
from xorjax.study.study import Study
from xorjax.training.trainer import Trainer, checks_of, outdated_warnings


def run_study(
    study: Study, out: Path | None, device: str | None, memory: int | None, quiet: bool, fresh: bool = False
) -> Results:
    progress = Progress(quiet)
    trainer = Trainer(find_hardware(device, memory), progress, out and out / STORE, fresh=fresh, holds_runs=True)
    # Planning refuses a run that cannot fit in memory, and should do so before the folder is made.
    make_plan([Job(cell, np.zeros(1, np.uint32)) for cell in study.cells], trainer.hardware)
    if out is None:
        manifest, made = execute(study, trainer)
        return Results(manifest, None, made)
    with claimed(out, partial(progress.warn, in_report=False)):
        adopt_older_knockouts(out)
        _tell_changes(study, out / STORE, progress)
        return write(*execute(study, trainer), out, progress)


def describe_plan(study: Study, out: Path, device: str | None, memory: int | None, fresh: bool = False) -> str:
    """Says what `run_study` would train, without training or writing anything."""
    check_folder(out)
    trainer = Trainer(find_hardware(device, memory), Progress(quiet=True), out / STORE, fresh=fresh)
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
    backends = Counter(backend.description for program in programs for backend in expected_backends(program))
    lines += [f"backend of {counted(count, 'group')}, {description}" for description, count in backends.items()]
    lines += [*outdated_warnings(plan.stored), *checks_of(cells)]
    if study.tuning_seeds:
        own_seeds = counted(len(study.seeds), "seed")
        left = "that it does not rule out" if len(seeds) >= EXACT_SEEDS else "(so few seeds rule none out)"
        lines.append(f"That is the tuning. Each value {left} then trains on {own_seeds}.")
    return printable("\n".join(lines))


def _tell_changes(study: Study, store: Path, progress: Progress) -> None:
    description = {**study.resolved, **contents_of(study.cells)}
    if changes := changes_since_last(store, description):
        progress.note(f"Since the last study in this folder, {listed(changes, 8)}. Only unchanged runs are reused.")
    remember(store, description)
