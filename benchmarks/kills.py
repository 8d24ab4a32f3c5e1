"""Breaks sweeps off, reruns them, and compares their tables with those of an unbroken run.

Usage: python -m benchmarks.kills [signals] [kills]

`signals` sends SIGINT and SIGTERM in every stage of the real command, alone and to one process of a cluster of two,
and times how long the last process takes to exit.

`kills` sends SIGKILL twenty times: half of them inside a save, and the others at a random time after the first call
has begun. A sweep that gets to its end starts afresh in another folder, so that every kill counts.
"""

import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ENVIRONMENT

KILLS = 20
INTERRUPTED = Path(__file__).parents[1] / "tests" / "interrupted.py"
KILLED = {
    "block": (["--all", "--seeds", "16"], "0.015"),
    "Transformer": (["xor-heads", "--seeds", "4", "--set", "positions=learned", "--set", "dropout=0.1"], "1e-9"),
}
# How each stage's line of progress starts, and the longest pause between that line and the signal.
STAGES = {"Compiling": 1.0, "Training": 3.0, "Proving": 0.2, "Writing the tables": 0.1, "Writing the report": 0.5}
BLOCK = ["--all", "--seeds", "1024"]
TRANSFORMER = ["recall-depth", "--seeds", "2", "--steps", "600"]
SIGNALLED = {"block": (BLOCK, 1), "Transformer": (TRANSFORMER, 1), "block, two processes": (BLOCK, 2)}


def tables(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.csv")}


def started(arguments, out, processes):
    flags = [[]]
    if processes > 1:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            cluster = ["--cluster", f"127.0.0.1:{free.getsockname()[1]}", "--processes", str(processes)]
        flags = [[*cluster, "--process-id", str(number)] for number in range(processes)]
    command = [sys.executable, "-m", "xorjax.sweep", *arguments, "--out", out]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*command, *own], env=ENVIRONMENT, **pipes) for own in flags]


def to_its_end(*sweep):
    """Gives the progress of the first process."""
    processes = started(*sweep)
    errors = [process.communicate()[1] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("\n".join(errors))
    return errors[0]


def wait_after(number, stage, rng, *sweep):
    """Sends a signal to one process in that stage, and gives the seconds until all have exited."""
    processes = started(*sweep)
    next(line for line in processes[0].stderr if line.startswith(stage))
    time.sleep(rng.uniform(0, STAGES[stage]))
    sent = time.monotonic()
    rng.choice(processes).send_signal(number)
    errors = [process.communicate()[1] for process in processes]
    seconds = time.monotonic() - sent
    for process, text in zip(processes, errors, strict=True):
        if process.returncode != 128 + number or "Traceback" in text or not text.endswith("again to go on.\n"):
            raise SystemExit(f"{stage}: exit status {process.returncode} after\n{text}")
    return seconds


def signals():
    print("Seconds from the signal to the exit of the last process\n")
    print(f"| Study | Signal | {' | '.join(STAGES)} | Tables after resuming |\n" + "| --- " * (3 + len(STAGES)) + "|")
    for name, (arguments, processes) in SIGNALLED.items():
        with tempfile.TemporaryDirectory() as scratch:
            rng, unbroken = random.Random(0), Path(scratch, "unbroken")
            progress = to_its_end(arguments, unbroken, processes)
            for number in (signal.SIGINT, signal.SIGTERM):
                sweep = arguments, Path(scratch, number.name), processes
                waits = [f"{wait_after(number, own, rng, *sweep):.1f}" if own in progress else "" for own in STAGES]
                to_its_end(*sweep)
                outcome = "equal" if tables(sweep[1]) == tables(unbroken) else "DIFFER"
                print(f"| {name} | {number.name} | {' | '.join(waits)} | {outcome} |", flush=True)


def killed(arguments, seconds, out, rng=None):
    """Runs a sweep with tiny calls, and with an `rng` kills it. Says whether it died before its end."""
    in_save = rng and rng.random() < 0.5
    variables = {"CALL_SECONDS": seconds} | ({"KILL_AT": str(rng.randint(1, 40))} if in_save else {})
    command = [sys.executable, INTERRUPTED, *arguments, "--out", out]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as p:
        if rng and not in_save:
            next((line for line in p.stderr if line.startswith((b"Training", b"Writing"))), None)
            time.sleep(rng.uniform(0, 0.6))
            p.kill()
        errors = p.stderr.read()
    if p.returncode not in (0, -9):
        raise SystemExit(errors.decode())
    return p.returncode != 0


def kills():
    for name, study in KILLED.items():
        with tempfile.TemporaryDirectory() as scratch:
            rng, count, folders = random.Random(0), 0, (Path(scratch, str(i)) for i in itertools.count())
            killed(*study, unbroken := next(folders))
            broken = [next(folders)]
            while count < KILLS:
                if killed(*study, broken[-1], rng):
                    count += 1
                else:
                    broken.append(next(folders))
            killed(*study, broken[-1])
            same = sum(tables(folder) == tables(unbroken) for folder in broken)
            print(f"{name}: {count} kills over {len(broken)} folder(s), of which {same} match the unbroken run")


if __name__ == "__main__":
    parts = {"signals": signals, "kills": kills}
    for part in sys.argv[1:] or parts:
        parts[part]()
