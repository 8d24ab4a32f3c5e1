"""`xorjax minimal`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from xorjax.cli.options import TASK_HELP, Assignments, Device, Label, Quiet, Seeds, Steps
from xorjax.cli.stopping import farewell
from xorjax.core.errors import InputError
from xorjax.core.formatting import printable
from xorjax.core.paths import as_folder
from xorjax.core.platforms import start_only
from xorjax.minimal import fit
from xorjax.study.document import parse_assignment


class Granularity(StrEnum):
    component = "component"
    tensor = "tensor"


def minimal(
    name: Annotated[str | None, Argument(metavar="[TASK]", help=f"{TASK_HELP} Or a study. Default: xor.")] = None,
    task: Annotated[str | None, Option(metavar="T", help="The same as TASK.")] = None,
    granularity: Annotated[
        Granularity, Option(help="Turn off whole components, or freeze single tensors too.")
    ] = Granularity.component,
    label: Label = None,
    seeds: Seeds = None,
    steps: Steps = None,
    assignments: Assignments = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="For a search over a Transformer's sizes, such as 90s. Default: 30m.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Save the model here. A search over sizes keeps its runs here too.")
    ] = None,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Find the smallest model that solves a task, and say what is known of the smaller ones."""
    given = [value for value in (name, task) if value is not None] or ["xor"]
    if len(given) > 1:
        raise InputError("give the task once: as an argument, or with --task")
    start_only(device)
    farewell.advice = "Only a search over a Transformer's sizes with --out keeps its runs, and can go on from them."
    model = fit(
        given[0],
        settings=dict(map(parse_assignment, assignments)) if assignments else None,
        granularity=granularity.value,
        seeds=seeds,
        steps=steps,
        label=label,
        budget=budget,
        out=out,
        device=device,
        quiet=quiet,
    )
    print(model.explain())
    if out is not None:
        print(printable(f"\nSaved to {as_folder(out)}"))
