"""`xorjax sweep`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from xorjax.cli.options import TASK_HELP, Device, Label, Quiet, Seeds, Steps
from xorjax.errors import InputError
from xorjax.report.words import aligned
from xorjax.study.document import bundled_studies, parse_assignment, read_document
from xorjax.sweep.options import as_folder, load_study, parse_memory


def sweep(
    study: Annotated[str | None, Argument(help="A bundled study's name, or the path of a TOML file.")] = None,
    everything: Annotated[bool, Option("--all", help="The 256-cell table of the block: the study xor-all.")] = False,
    list_studies: Annotated[bool, Option("--list", help="List the bundled studies.")] = False,
    task: Annotated[str | None, Option(metavar="T", help=TASK_HELP)] = None,
    label: Label = None,
    seeds: Seeds = None,
    steps: Steps = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. A list makes it an axis.")
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The output folder. Default: results/STUDY.")] = None,
    device: Device = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Budget for the arrays of one call, such as 2G.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the study and print the plan.")] = False,
    quiet: Quiet = False,
) -> None:
    """Train every cell of a study over many seeds, and give each a verdict."""
    if everything + list_studies + (study is not None) != 1:
        raise InputError("give exactly one of --all, --list and a study's name or path (see --help)")
    if list_studies:
        rows = [(name, read_document(name).content["description"]) for name in bundled_studies()]
        print("\n".join(aligned(rows, "<<")))
        return

    settings = dict(map(parse_assignment, assignments or []))
    checked = load_study(
        "xor-all" if study is None else study, settings, seeds=seeds, steps=steps, task=task, label=label
    )
    name = checked.name if task is None else checked.name + "-" + re.sub(r"[^\w-]+", "", Path(task).stem)[:40]
    folder, budget = Path("results", name) if out is None else as_folder(out), parse_memory(memory)

    from xorjax.sweep.pipeline import describe_plan, run_study

    print(
        describe_plan(checked, folder, device, budget) if dry_run else run_study(checked, folder, device, budget, quiet)
    )
