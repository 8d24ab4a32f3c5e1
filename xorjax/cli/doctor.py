"""`xorjax doctor`."""

import typer

from xorjax.cli.options import Quiet
from xorjax.core.formatting import printable
from xorjax.core.progress import Progress


def doctor(quiet: Quiet = False) -> None:
    """List the devices and versions, and check that each device trains correctly, and how fast."""
    from xorjax.runner.doctor import check_up

    screen, has_passed = check_up(Progress(quiet))
    print(printable(screen))
    raise typer.Exit(0 if has_passed else 1)
