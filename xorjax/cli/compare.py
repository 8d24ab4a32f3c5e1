"""`xorjax compare`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from xorjax.cli.options import Quiet
from xorjax.core.config import validated
from xorjax.core.formatting import printable, wrapped
from xorjax.core.paths import as_folder
from xorjax.core.progress import Progress
from xorjax.tasks.files.text import FileFormat

Better = StrEnum("Better", ["higher", "lower"])
Decimal = StrEnum("Decimal", ["point", "comma"])
_MARKS: dict[str, Literal[".", ","]] = {"point": ".", "comma": ","}


def compare(
    runs: Annotated[Path, Argument(metavar="RUNS.csv", help="A row for each run, with its seed.")],
    metric: Annotated[str, Option(metavar="COLUMN", help="The column to report on.")],
    out: Annotated[str | None, Option(metavar="DIR", help="Default: results/compare-RUNS.")] = None,
    better: Annotated[Better | None, Option(help="Needed if the metric's name does not say it.")] = None,
    seed: Annotated[str, Option(metavar="COLUMN", help="The column that pairs the runs.")] = "seed",
    factor: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that tells cells apart. Default: they are found.")
    ] = None,
    baseline: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A level to compare with. Default: off, or the first.")
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", min=1, max=2**53, help="How long each run was trained, for solved_step.")
    ] = None,
    finished: Annotated[
        list[str] | None, Option(metavar="STATE", help="A state, such as stopped, whose runs' results are final.")
    ] = None,
    diverged: Annotated[
        list[str] | None, Option(metavar="STATE", help="A state, such as crashed, whose runs count as failures.")
    ] = None,
    decimal: Annotated[Decimal | None, Option(help="The decimal mark, where the numbers do not show it.")] = None,
    encoding: Annotated[str | None, Option(help="The file's encoding, such as cp1252.")] = None,
    delimiter: Annotated[str | None, Option(help="What parts the file's columns: a character, tab or space.")] = None,
    quoting: Annotated[str | None, Option(metavar="true|false", help="Whether quotes follow CSV's rules.")] = None,
    quiet: Quiet = False,
) -> None:
    """Write the statistics and the report for runs that were made elsewhere."""
    keys = validated(FileFormat, {"encoding": encoding, "delimiter": delimiter, "quoting": quoting}, "compare")
    folder = as_folder(f"results/compare-{runs.stem}" if out is None else out)

    from xorjax.analyses.compare import CompareFlags, check_output_folder, read_runs
    from xorjax.runner.writing import write_comparison

    path, progress = runs.expanduser(), Progress(quiet)
    sign, mark = {"higher": 1, "lower": -1, "": 0}[better or ""], _MARKS.get(decimal or "")
    flags = CompareFlags(metric, sign, seed, factor or (), baseline or (), steps, finished or (), diverged or (), mark)
    data = read_runs(path, keys, flags)
    for note in data.summary.warnings:
        progress.warn(note)
    check_output_folder(folder, path)
    findings = write_comparison(folder, data, progress)
    columns = (line for title, text in data.summary.settings for line in wrapped(f"{title}: {text}", "  ", "    "))
    print(printable("\n".join([f"Read {path} as:", *columns, "", findings])))
