"""Several hosts as one machine. Every process runs the same sweep, and the first owns the output folder."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from xorjax.core.errors import InputError
from xorjax.core.platforms import use_every_core

_JOIN_SECONDS = 300
_HEARTBEAT_SECONDS = 30
_LISTEN_SECONDS = 0.2
# A process that leaves breaks the others' connections, so each stays until all have heard that they are to stop.
_LINGER_SECONDS = 1.0
_NEWS = "xorjax/news/"
_ENDED = "ended"

T = TypeVar("T")
_joined = threading.Event()


def is_joined() -> bool:
    """Whether xorjax joined a cluster. One that the caller joined for other work does not count."""
    return _joined.is_set()


def is_leader() -> bool:
    """Whether this is process 0. On a TPU pod `jax.process_index()` is another number, which follows the topology."""
    return not is_joined() or _distributed().process_id == 0


def join(address: str, processes: int | None, process_id: int | None) -> None:
    """Joins the other processes. `address` is the first one's HOST:PORT, or "auto" for what Slurm or a TPU pod says."""
    settings: dict[str, Any] = {
        "initialization_timeout": _JOIN_SECONDS,
        "heartbeat_timeout_seconds": _HEARTBEAT_SECONDS,
    }
    if address != "auto":
        settings |= {"coordinator_address": address, "num_processes": processes, "process_id": process_id}
        settings |= {"cluster_detection_method": "deactivate"}
        # JAX would listen on every interface, which a cluster on one machine has no need of.
        if address.startswith(("127.", "localhost:")):
            settings["coordinator_bind_address"] = address
    use_every_core()
    try:
        jax.distributed.initialize(**settings)
    except ValueError as error:
        raise InputError(f"--cluster {address}: {error} Give HOST:PORT, --processes and --process-id.") from None
    # JAX has taken SIGTERM for its preemption service, which only waits to be asked. This gives it back to Python.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    if address == "auto" and owns_visible_gpus(os.environ):
        for vendor in ("cuda", "rocm"):
            jax.config.update(f"jax_{vendor}_visible_devices", "all")
    _joined.set()


def owns_visible_gpus(environment: Mapping[str, str]) -> bool:
    """Whether no other process shares this one's GPUs. Under Slurm and Open MPI, JAX would still take only one."""
    tasks, hosts = environment.get("SLURM_NTASKS"), environment.get("SLURM_STEP_NUM_NODES")
    is_alone = (tasks is not None and tasks == hosts) or environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    return (is_alone or "SLURM_GPUS_PER_TASK" in environment) and "JAX_LOCAL_DEVICE_IDS" not in environment


def stop_all(signal_number: int) -> None:
    """Tells every process to stop, and returns when this one may exit. The leader relays the news, so it goes last."""
    _announce(str(signal_number))
    time.sleep(_LINGER_SECONDS * (2 if is_leader() else 1))


@contextmanager
def until_the_leader_ends(on_stop: Callable[[int], None]) -> Iterator[None]:
    """Listens for `stop_all`, and gives its signal to `on_stop`. The others listen on while the leader writes."""

    def listen() -> None:
        while not (news := _distributed().client.key_value_dir_get(_NEWS)):
            time.sleep(_LISTEN_SECONDS)
        if numbers := [int(value) for _, value in news if value != _ENDED]:
            on_stop(numbers[0])

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    yield
    if is_leader():
        _announce(_ENDED)
    while listener.is_alive():
        listener.join(_LISTEN_SECONDS)


def _distributed() -> Any:
    """Gives JAX's private state of a cluster. Its store of keys reaches a busy process, as a collective would not."""
    from jax._src.distributed import global_state

    return global_state


def _announce(news: str) -> None:
    _distributed().client.key_value_set(f"{_NEWS}{_distributed().process_id}", news, allow_overwrite=True)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error, since Gloo greets there and it is for results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def from_leader(value: T) -> T:
    """Gives every process the first one's value."""
    if not is_joined():
        return value
    payload = np.frombuffer(pickle.dumps(value) if is_leader() else b"", np.uint8)
    size = multihost_utils.broadcast_one_to_all(np.array(divmod(len(payload), 2**30), np.int32), is_leader())
    size = int(size[0]) * 2**30 + int(size[1])
    # Each new size would be another compile, and narrow integers are widened on the way.
    padded = np.pad(payload, (0, max(1 << size.bit_length(), 1024) - len(payload))).view(np.uint32)
    return pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded, is_leader()), np.uint32).tobytes())


def check_same(digest: str) -> None:
    if is_joined():
        digests = multihost_utils.process_allgather(np.frombuffer(digest.encode(), np.uint8).astype(np.int32))
        if (digests != digests[0]).any():
            raise InputError("the processes differ in their study, data, flags or release; give each the same command")


def to_host(tree: T) -> T:
    """Gathers arrays that may lie on other hosts into whole NumPy arrays."""
    return multihost_utils.process_allgather(tree, tiled=True) if is_joined() else jax.device_get(tree)
