"""Ends a command within seconds of Ctrl-C or SIGTERM, with one line that says how to go on.

The main thread may be deep in a compiler, so another thread ends the process. That is safe at any time, since every
file is written whole or not at all. If the main thread is waiting for a call, it first gets a moment to save.
"""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from xorjax.core import interrupts
from xorjax.core.errors import InputError
from xorjax.core.formatting import printable

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 2.5
# Ends the line of "^C" or of the spinner, and shows the cursor that the spinner hides.
_TERMINAL_RESET = "\n\x1b[?25h"


@dataclass
class ShutdownHooks:
    """What the command has to say and to do if it is stopped."""

    advice: str = "Run the same command again to go on."
    tell_others: Callable[[int], None] | None = None
    """In a cluster, this stops the other processes. It is given the signal's number."""


shutdown_hooks = ShutdownHooks()
_exit_lock = threading.Lock()
"""The thread that ends the process holds this, so that only one has the last word."""
_has_unwound = threading.Event()


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Surrounds a command. After a signal it never returns."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def watch() -> None:
        # Python writes each signal's number here as it comes, whatever the main thread is doing.
        while number := reader.recv(1):
            if number[0] in _SIGNALS:
                stop(number[0])

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    _has_unwound.clear()
    usual_file = signal.set_wakeup_fd(writer.fileno())
    # A shell has a background job ignore Ctrl-C.
    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    usual_handlers = {number: signal.signal(number, _interrupt_once) for number in heeded}
    try:
        yield
    finally:
        _has_unwound.set()
        for number, handler in usual_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(usual_file)
        writer.close()
        watcher.join()
        reader.close()


def stop(number: int) -> None:
    """Ends the process for that signal, with 128 plus its number as the exit status."""
    _exit_lock.acquire()
    try:
        # Ctrl-C may have ended the program that reads the output, too.
        with suppress(OSError):
            _say_last(f"Stopped by {'Ctrl-C' if number == signal.SIGINT else 'SIGTERM'}. {shutdown_hooks.advice}")
        if shutdown_hooks.tell_others:
            shutdown_hooks.tell_others(number)
        else:
            _has_unwound.wait(_GRACE_SECONDS)
    finally:
        # An orderly exit would wait for every compile and every call that is under way.
        os._exit(128 + number)


def _interrupt_once(*_: Any) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    if interrupts.state.is_waiting:
        raise KeyboardInterrupt
    # Elsewhere there is nothing to save, and an exception can crash a library that is still loading.
    _has_unwound.set()
    threading.Event().wait()


def _say_last(line: str) -> None:
    """Writes to standard error, and then shuts it: libraries that are cut short complain, from Python and from C++."""
    errors = os.dup(2)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    # While a cluster connects, standard output leads to standard error too.
    os.dup2(nowhere, 1)
    reset = _TERMINAL_RESET if os.isatty(errors) else ""
    os.write(errors, f"{reset}{printable(line)}\n".encode())


def report_error(error: Exception) -> int:
    """Prints an error that needs no traceback, and gives the exit status for it."""
    print(printable(f"error: {error}"), file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


@contextmanager
def in_cluster(address: str, processes: int | None, process_id: int | None, quiet: bool) -> Iterator[bool]:
    """Yields whether this process leads. It joins before the study is read, since checking a plug-in starts JAX."""
    from xorjax.core.progress import Progress
    from xorjax.engine import cluster

    with Progress(quiet).stage(f"Waiting for the other processes ({address})"):
        cluster.join(address, processes, process_id)
    shutdown_hooks.tell_others = cluster.stop_all
    try:
        with cluster.output_to_stderr(), cluster.until_the_leader_ends(on_stop=stop):
            yield cluster.is_leader()
    except Exception as error:
        # If the cluster is being stopped, the error comes from that, and this waits for the end.
        _exit_lock.acquire()
        if not isinstance(error, InputError | OSError):
            traceback.print_exc()
            error = RuntimeError("the cluster failed. Finished work is kept: run the command again")
        # An orderly exit would wait for the others, which are waiting for this process.
        os._exit(report_error(error))
