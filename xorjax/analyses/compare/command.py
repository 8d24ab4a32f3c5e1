"""Compares the runs of a file, and writes the results to a folder."""

from pathlib import Path

from xorjax.analyses.compare.reading import Question, report_data
from xorjax.analyses.compare.table import read_run_table
from xorjax.core.errors import InputError
from xorjax.core.formatting import printable, wrapped
from xorjax.core.progress import Progress
from xorjax.runner.writing import write_comparison
from xorjax.store.folder import FIGURES, REPORT, STORE, TABLES, check_folder
from xorjax.tasks.files.numbers import Mark
from xorjax.tasks.files.text import FileFormat

_WRITTEN = ("effects.csv", "comparisons.csv", REPORT, FIGURES, TABLES, STORE)
_STORED = {"xorjax.json", "latest.snapshot", "files.json", "statistics.json", "report.json"}
"""All that a comparison keeps in the folder's store. Anything else there is a sweep's."""


def compare_runs(
    path: Path, question: Question, keys: FileFormat, decimal: Mark | None, folder: Path, progress: Progress
) -> str:
    """Gives the closing screen. Nothing is written until the whole file has been read."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file of runs, or for a sweep's folder use xorjax report")
    table = read_run_table(path, keys, decimal, question.seed)
    data = report_data(path, table, question)
    for note in data.summary.warnings:
        progress.warn(note)
    _check_folder(folder, path)
    findings = write_comparison(folder, data, progress)
    readings = (line for title, text in data.summary.settings for line in wrapped(f"{title}: {text}", "  ", "    "))
    return printable("\n".join([f"Read {path} as:", *readings, "", findings]))


def _check_folder(folder: Path, path: Path) -> None:
    """Refuses a sweep's folder, and one in which the results would replace the file of runs."""
    stored = {file.name for file in (folder / STORE).glob("[!.]*")}
    if "xorjax.json" in stored and (stored - _STORED or (folder / "manifest.json").exists()):
        raise InputError(f"{folder} is a sweep's folder, whose results would be replaced; choose another with --out")
    if any(path.resolve().is_relative_to((folder / name).resolve()) for name in _WRITTEN):
        raise InputError(f"the results in {folder} would replace {path}; choose another folder with --out")
    check_folder(folder)
