"""The flags with which `xorjax sweep` joins other hosts, and the life of a process among them."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from xorjax.cli.stopping import exit_lock, farewell, stop
from xorjax.core.errors import InputError
from xorjax.core.formatting import printable
from xorjax.core.progress import Progress


def check_cluster(address: str | None, processes: int | None, process_id: int | None) -> None:
    if address in (None, "auto"):
        if (processes, process_id) != (None, None):
            raise InputError("--processes and --process-id go with --cluster HOST:PORT")
    elif not ((port := re.fullmatch(r"[\w.:\[\]-]+:(\d{1,5})", str(address))) and 0 < int(port[1]) < 2**16):
        raise InputError(f"--cluster {address!r}: expected HOST:PORT, or auto")
    elif processes is None or process_id is None or process_id >= processes:
        raise InputError("--cluster HOST:PORT needs --processes N, and a --process-id from 0 to N-1")


@contextmanager
def in_cluster(address: str, processes: int | None, process_id: int | None, quiet: bool) -> Iterator[bool]:
    """Yields whether this process leads. It joins before the study is read, since checking a plug-in starts JAX."""
    from xorjax.engine import cluster

    with Progress(quiet).stage(f"Waiting for the other processes ({address})"):
        cluster.join(address, processes, process_id)
    farewell.tell_others = cluster.stop_all
    try:
        with cluster.output_to_stderr(), cluster.until_the_leader_ends(on_stop=stop):
            yield cluster.is_leader()
    except Exception as error:
        # If the cluster is being stopped, the error comes from that, and this waits for the end.
        exit_lock.acquire()
        if isinstance(error, InputError | OSError):
            print(printable(f"error: {error}"), file=sys.stderr, flush=True)
        else:
            traceback.print_exc()
            print(
                "error: the cluster failed. Finished work is kept: run the command again", file=sys.stderr, flush=True
            )
        # An orderly exit would wait for the others, which are waiting for this process.
        os._exit(2 if isinstance(error, InputError) else 1)
