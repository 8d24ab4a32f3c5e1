"""Puts the commands together, and runs the one that is asked for."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from xorjax import __version__
from xorjax.cli.compare import compare
from xorjax.cli.doctor import doctor
from xorjax.cli.knockout import knockout
from xorjax.cli.minimal import minimal
from xorjax.cli.predict import predict
from xorjax.cli.report import report
from xorjax.cli.sweep import sweep
from xorjax.core.errors import InputError, NoModelFound, SoundnessError
from xorjax.core.formatting import printable

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_STYLE: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"xorjax {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An ablation laboratory for attention."""


def run_any() -> None:
    app = typer.Typer(no_args_is_help=True, callback=_root, **_STYLE)
    app.command()(sweep)
    app.command()(minimal)
    app.command()(report)
    app.command()(knockout)
    app.command()(compare)
    app.command()(doctor)
    # A row such as -1,1 looks like an option.
    app.command(context_settings={"ignore_unknown_options": True})(predict)
    _run(app, "xorjax")


def run_sweep() -> None:
    app = typer.Typer(**_STYLE)
    app.command(context_settings=_STYLE["context_settings"])(sweep)
    _run(app, "python -m xorjax.sweep")


def _run(app: typer.Typer, name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Finished work must not end in an error because the terminal cannot show a task's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _collecting_seldom():
            app(prog_name=name)
    except (InputError, NoModelFound, SoundnessError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Has Python look for garbage less often, and not at its exit.

    Importing and tracing make millions of objects that all stay, so going through them is wasted time.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
