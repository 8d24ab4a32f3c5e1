"""Lets Ctrl-C through. Python handles a signal only on its main thread, and only between its own instructions."""

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

_POLL_SECONDS = 0.1

T = TypeVar("T")


def result_of(future: Future[T]) -> T:
    """Waits for a result. It wakes now and then, since not every interrupt ends a wait for a lock."""
    while not wait([future], _POLL_SECONDS).done:
        pass
    return future.result()


def interruptibly(work: Callable[[], T]) -> T:
    """Does work in native code on another thread, and waits for it. After Ctrl-C the work goes on to its end unseen."""
    thread = ThreadPoolExecutor(1, "worker")
    try:
        return result_of(thread.submit(work))
    finally:
        thread.shutdown(wait=False)


@contextmanager
def no_lost_interrupts() -> Iterator[None]:
    """Raises Ctrl-C again if it lands where Python drops exceptions, as in JAX's callback for the garbage collector."""
    usual = sys.unraisablehook

    def on_dropped(dropped: Any) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            threading.Timer(_POLL_SECONDS, _thread.interrupt_main).start()
        else:
            usual(dropped)

    sys.unraisablehook = on_dropped
    try:
        yield
    finally:
        sys.unraisablehook = usual
