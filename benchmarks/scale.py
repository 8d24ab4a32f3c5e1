"""Time and peak resident memory of the whole command as the seeds, the steps and the data grow.

Usage: python -m benchmarks.scale [seeds] [steps] [rows]. Run nothing else meanwhile. Linux only.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ENVIRONMENT


def measure(name, *arguments):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "xorjax.sweep", *map(str, arguments), "--out", out, "--quiet"]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    print(f"| {name} | {time.perf_counter() - start:.1f} | {usage.ru_maxrss / 1024:,.0f} |", flush=True)


def seeds():
    for count in (400, 4096):
        measure(f"--all --seeds {count} --memory 2G", "--all", "--seeds", count, "--memory", "2G")


def steps():
    for count in (1000, 10_000):
        measure(f"--all --steps {count}", "--all", "--steps", count)


def rows():
    rng, words = random.Random(0), [f"word{i}" for i in range(5000)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text('seeds = 1\ntask = { name = "classification", train_file = "data.csv" }')
        for count in (100, 30_000, 300_000):
            lines = (f"{' '.join(rng.choices(words, k=rng.randint(5, 35)))},{i % 2}\n" for i in range(count))
            Path(folder, "data.csv").write_text("text,label\n" + "".join(lines))
            measure(f"--dry-run on a CSV of {count:,} rows", Path(folder, "study.toml"), "--dry-run")


if __name__ == "__main__":
    print("| Command | Seconds | Peak resident MiB |\n" + "| --- " * 3 + "|")
    for part in sys.argv[1:] or ("seeds", "steps", "rows"):
        {"seeds": seeds, "steps": steps, "rows": rows}[part]()
