"""The sweep command with its calls and saves made tiny, so that a kill can land anywhere in a short test.

With KILL_AT=N the process kills itself at its Nth sync or rename of a file, which is in the middle of a save.
"""

import itertools
import os
import signal

from xorjax.cli import sweep_main
from xorjax.engine import plan, running


def killing(function, counter):
    def wrapped(*arguments, **options):
        if next(counter) == int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    return wrapped


if __name__ == "__main__":
    plan._CALL_SECONDS = float(os.environ["CALL_SECONDS"])
    running._SAVE_SECONDS = 0
    running._STRETCH_SECONDS = 0.002
    if "KILL_AT" in os.environ:
        counter = itertools.count(1)
        os.fsync, os.replace = killing(os.fsync, counter), killing(os.replace, counter)
    sweep_main()
