"""The `xorjax` command, and `python -m xorjax.sweep`. Both load the rest only once they can be stopped cleanly."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from xorjax.cli.stopping import report_error, stopping_on_signals
from xorjax.core.errors import InputError, NoModelFound, SoundnessError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    with _as_a_command():
        from xorjax.cli.commands import app

        app(prog_name="xorjax")


def sweep_main() -> None:
    with _as_a_command():
        from xorjax.cli.commands import sweep_app

        sweep_app(prog_name="python -m xorjax.sweep")


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Sets the process up for a command, and turns the errors that it expects into a line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Finished work must not end in an error because the terminal cannot show a task's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing and tracing make millions of objects that all stay, so looking for garbage among them is wasted time.
    usual_threshold = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    with stopping_on_signals():
        try:
            yield
        except (InputError, NoModelFound, SoundnessError, OSError) as error:
            sys.exit(report_error(error))
        finally:
            gc.set_threshold(*usual_threshold)
