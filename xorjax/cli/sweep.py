"""`xorjax sweep`."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from xorjax.cli.cluster import check_cluster, in_cluster
from xorjax.cli.options import TASK_HELP, Assignments, Device, Label, Quiet, Seeds, Steps
from xorjax.cli.stopping import farewell
from xorjax.core.errors import InputError
from xorjax.core.formatting import aligned
from xorjax.core.paths import as_folder
from xorjax.core.platforms import allocate_as_needed, start_only
from xorjax.runner.options import load_study, parse_memory
from xorjax.study.document import bundled_studies, parse_assignment, read_document


def sweep(
    study: Annotated[str | None, Argument(help="A bundled study's name, or the path of a TOML file.")] = None,
    everything: Annotated[bool, Option("--all", help="The 256-cell table of the block: the study xor-all.")] = False,
    list_studies: Annotated[bool, Option("--list", help="List the bundled studies.")] = False,
    task: Annotated[str | None, Option(metavar="T", help=TASK_HELP)] = None,
    label: Label = None,
    seeds: Seeds = None,
    steps: Steps = None,
    assignments: Assignments = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The output folder. Default: results/STUDY.")] = None,
    device: Device = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The memory budget, such as 2G.")] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="HOST:PORT|auto", help="Join other hosts: the first one's address, or auto on Slurm or a pod."),
    ] = None,
    processes: Annotated[int | None, Option(metavar="N", min=1, help="How many processes the cluster has.")] = None,
    process_id: Annotated[int | None, Option(metavar="I", min=0, help="This process's number, from 0.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Train again, whatever the folder holds.")] = False,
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

    check_cluster(cluster, processes, process_id)
    start_only(device)
    if budget := parse_memory(memory):
        allocate_as_needed()
    joined = nullcontext(True) if cluster is None or dry_run else in_cluster(cluster, processes, process_id, quiet)
    with joined as leads:
        settings = dict(map(parse_assignment, assignments or []))
        checked = load_study(
            "xor-all" if study is None else study, settings, seeds=seeds, steps=steps, task=task, label=label
        )
        name = checked.name if task is None else checked.name + "-" + re.sub(r"[^\w-]+", "", Path(task).stem)[:40]
        folder = Path("results", name) if out is None else as_folder(out)
        if not dry_run:
            place = folder if leads else "the first process's folder"
            farewell.advice = f"Finished runs are kept in {place}. Run the same command again to go on."

        from xorjax.runner.sweeping import describe_plan, run_study

        if dry_run:
            screen = describe_plan(checked, folder, device, budget, fresh)
        else:
            screen = str(run_study(checked, folder if leads else None, device, budget, quiet or not leads, fresh))
    if leads:
        print(screen)
