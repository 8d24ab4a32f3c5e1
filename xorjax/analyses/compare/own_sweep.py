"""What a sweep's folder knows of its `runs.csv`, and the file alone does not say."""

import dataclasses
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from xorjax.analyses.compare.table import RunTable
from xorjax.core.errors import InputError
from xorjax.report.data import ReportData
from xorjax.stats.design import Design, Measurements
from xorjax.store.snapshot import read_snapshot


def sweep_of(path: Path, table: RunTable) -> ReportData | None:
    """Gives the sweep in whose folder the file lies, if the file still holds that sweep's runs, in their order."""
    if not (path.parent / "manifest.json").is_file():
        return None  # an earlier comparison leaves a snapshot too, but no manifest
    try:
        description, arrays = read_snapshot(path.parent)
        sweep = ReportData.restored(description["summary"], arrays)
        if (
            len(table.lines) != sweep.runs.diverged.size
            or not sweep.summary.design.factors.keys() <= table.columns.keys()
        ):
            return None
        pairs = [(table.numbers(name), values.ravel()) for name, values in sweep.runs.values.items()]
    except (InputError, KeyError, ValidationError):
        return None
    is_same = all(np.allclose(read[np.isfinite(own)], own[np.isfinite(own)]) for read, own in pairs)
    return sweep if is_same else None


def with_sweep(design: Design, runs: Measurements, sweep: ReportData) -> tuple[Design, Measurements]:
    """Adds which cells can be compared, which of them lack a metric, and the tuned values that are in doubt."""
    known = {name: values for name, values in sweep.runs.values.items() if name in runs.values}
    design = dataclasses.replace(design, units=sweep.summary.design.units)
    return design, dataclasses.replace(runs, values=runs.values | known, rivals=sweep.runs.rivals)
