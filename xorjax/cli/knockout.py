"""`xorjax knockout`."""

import re
from typing import Annotated, Any, cast

from typer import Argument, Option

from xorjax.cli.options import Device, Quiet
from xorjax.core.errors import InputError
from xorjax.core.platforms import start_only


def knockout(
    folder: Annotated[str, Argument(metavar="DIR", help="The output folder of a sweep.")],
    cells: Annotated[
        str | None, Option(metavar="ROWS", help="Rows of cells.csv, from 0, such as 1,3. Default: all.")
    ] = None,
    method: Annotated[str, Option(metavar="zero|mean", help="What takes a part's place.")] = "zero",
    metric: Annotated[str | None, Option(metavar="NAME", help="A test metric. Default: the task's own.")] = None,
    files: Annotated[
        str | None, Option(metavar="DIR", help="Where the study's data and code lie, if they have moved.")
    ] = None,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Score every seed's Transformer without each of its heads and layers."""
    if cells is not None and not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", cells):
        raise InputError(f"--cells {cells!r}: give rows of cells.csv, from 0, such as 1,3")
    rows = None if cells is None else [int(row) for row in cells.split(",")]
    start_only(device)

    from xorjax.runner.knocking import rescued
    from xorjax.sweep import load

    results = load(folder, files=files)
    knockouts = results.knockout(rows, method=cast(Any, method), metric=metric, device=device, quiet=quiet)
    print(knockouts if knockouts.out else rescued(knockouts, quiet))
