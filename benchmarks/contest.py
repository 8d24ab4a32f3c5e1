"""What the benchmarks of `benchmarks.device` have in common, and their rows in its table."""

import statistics
from typing import NamedTuple

from benchmarks.ratios import median_and_range

RATIOS = ("Training", "With compiling", "Whole command")
COLUMNS = ("Benchmark", "Way", "Steps a second", "Of the best product", "Compile, s", *RATIOS, "Notes")
# A peer trains for this long, and not for all the steps, which could take it minutes.
PEER_SECONDS = 3
TRIAL_SECONDS = 1


class Result(NamedTuple):
    """One round of one way."""

    speed: float
    """Training steps a second, over all the runs."""
    compile_seconds: float
    note: str
    whole_seconds: float | None = None
    """The process's time from start to exit, if it is one that compares."""

    def seconds_for(self, steps):
        """The time to compile, and to train that many steps."""
        return self.compile_seconds + steps / self.speed


def row(*cells):
    """A row of the table. Its last columns may be left out."""
    return f"| {' | '.join(cells + ('',) * (len(COLUMNS) - len(cells)))} |"


def ratios(ours, theirs, steps):
    """xorjax's speed over a peer's: in training, with compiling, and for the whole command."""
    rounds = list(zip(ours, theirs, strict=True))
    training = [our.speed / their.speed for our, their in rounds]
    with_compiling = [their.seconds_for(steps) / our.seconds_for(steps) for our, their in rounds]
    whole = [their.whole_seconds / our.whole_seconds for our, their in rounds if their.whole_seconds]
    return [median_and_range(own) if own else "" for own in (training, with_compiling, whole)]


def rows(contest, rounds, why_no_torch, most_operations):
    """Times the ways of a contest in turns, and gives a row for each.

    A contest has a `title`, the `steps` of all its runs together, and a method for each way that gives a `Result`.
    Its `in_vmap` may be None. So may the useful `operations` of its step, and the `most_operations` that all the
    devices together can do in a second.
    """
    ways = {"xorjax": contest.in_xorjax}
    if contest.in_vmap:
        ways["`jax.vmap`"] = contest.in_vmap
    if not why_no_torch:
        ways["PyTorch"] = contest.in_torch
    results = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            results[name].append(way())

    for name, own in results.items():
        speed = statistics.median(result.speed for result in own)
        compiling = statistics.median(result.compile_seconds for result in own)
        is_peer = name != "xorjax"
        title = "" if is_peer else contest.title
        gains = ratios(results["xorjax"], own, contest.steps) if is_peer else ["", "", ""]
        notes = [own[0].note]
        if own[0].whole_seconds:
            notes.append(f"{statistics.median(result.whole_seconds for result in own):.1f} s in all")
        share = f"{speed * contest.operations / most_operations:.0%}" if contest.operations and most_operations else ""
        steps = f"{speed:,.0f}" if speed >= 100 else f"{speed:#.3g}"
        yield row(title, name, steps, share, f"{compiling:.1f}", *gains, ", ".join(filter(None, notes)))
    if why_no_torch:
        yield row("", "PyTorch", why_no_torch)
