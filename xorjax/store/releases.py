"""Tells which stored results an earlier release may have got wrong."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xorjax import __version__
from xorjax.core.errors import InputError
from xorjax.core.solving import counted_ties
from xorjax.store.folder import read_manifest
from xorjax.store.snapshot import read_snapshot

WRONG_SUMS = "xorjax 0.1.5 or earlier trained them on a CPU with jaxlib 0.10.2, which gets some large sums wrong"
TIES = "xorjax 0.1.6 or earlier scored them, and may have counted a tie between logits as a right answer"
_WITHOUT_WORKAROUND = [f"0.1.{patch}" for patch in range(6)]


def has_wrong_sums(provenance: Mapping[str, Any]) -> bool:
    """Whether JAX's issue 39103 may have touched the gradients or the scores of the runs that were trained there."""
    versions, platform = provenance.get("versions", {}), provenance.get("device", {}).get("platform")
    return versions.get("xorjax") in _WITHOUT_WORKAROUND and versions.get("jaxlib") == "0.10.2" and platform == "cpu"


def may_have_ties(provenance: Mapping[str, Any]) -> bool:
    return counted_ties(provenance.get("versions", {}).get("xorjax", __version__))


def release_warnings(folder: Path) -> list[str]:
    """Says why the tables of a folder's study cannot be trusted until its sweep has run again."""
    reasons = []
    with suppress(InputError):
        manifest = read_manifest(folder)
        if any(map(has_wrong_sums, [manifest, *manifest.get("reused_from", ())])):
            reasons.append(WRONG_SUMS)
        # The block, which has no curves, was always judged in float64.
        if may_have_ties(manifest) and "curves.csv" in manifest["tables"] and has_truth_table(folder):
            reasons.append(TIES)
    return [f"The figures of these runs may be wrong: {why}. Run the sweep again to correct them." for why in reasons]


def has_truth_table(folder: Path) -> bool:
    """Whether a folder's study has such a task. Training drives the rows that a model cannot tell apart to a tie."""
    tasks = read_snapshot(folder)[0]["summary"]["tasks"]
    return not all(notes.get("holds_out", True) for notes in tasks.values())
