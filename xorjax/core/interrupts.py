"""Lets Ctrl-C through. Python handles a signal only on its main thread, and only between its own instructions."""

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

_POLL_SECONDS = 0.1

T = TypeVar("T")

state = SimpleNamespace(is_waiting=False)
"""Whether `result_of` waits, which is where an exception can do no harm. Ctrl-C could leave an Event's lock held."""


def result_of(future: Future[T]) -> T:
    """Waits for a result. It wakes now and then, since not every interrupt ends a wait for a lock."""
    try:
        state.is_waiting = True
        while not wait([future], _POLL_SECONDS).done:
            pass
    finally:
        state.is_waiting = False
    return future.result()


def interruptibly(work: Callable[[], T]) -> T:
    """Does work in native code on another thread, and waits for it. After Ctrl-C the work goes on to its end unseen."""
    thread = ThreadPoolExecutor(1, "worker")
    try:
        return result_of(thread.submit(work))
    finally:
        thread.shutdown(wait=False)


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Makes Ctrl-C a `KeyboardInterrupt` with a short traceback, wherever it lands.

    Python drops it in some places, such as JAX's callback for the garbage collector. And a notebook takes many seconds
    to print a traceback from deep in JAX.
    """
    usual = sys.unraisablehook

    def on_dropped(dropped: Any) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            threading.Timer(_POLL_SECONDS, _thread.interrupt_main).start()
        else:
            usual(dropped)

    sys.unraisablehook = on_dropped
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt from None
    finally:
        sys.unraisablehook = usual
