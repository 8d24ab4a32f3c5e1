"""Tells which stored results an earlier release may have got wrong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xorjax.core.errors import InputError
from xorjax.store.folder import read_manifest

WRONG_SUMS = "xorjax 0.1.5 or earlier trained them on a CPU with jaxlib 0.10.2, which gets some large sums wrong"
_WITHOUT_WORKAROUND = [f"0.1.{patch}" for patch in range(6)]


def has_wrong_sums(provenance: Mapping[str, Any]) -> bool:
    """Whether JAX's issue 39103 may have touched the gradients or the scores of the runs that were trained there."""
    versions, platform = provenance.get("versions", {}), provenance.get("device", {}).get("platform")
    return versions.get("xorjax") in _WITHOUT_WORKAROUND and versions.get("jaxlib") == "0.10.2" and platform == "cpu"


def release_warnings(folder: Path) -> list[str]:
    """Says why the tables of a folder's study cannot be trusted until its sweep has run again."""
    try:
        manifest = read_manifest(folder)
    except InputError:
        return []
    if not any(map(has_wrong_sums, [manifest, *manifest.get("reused_from", ())])):
        return []
    return [f"The figures of these runs may be wrong: {WRONG_SUMS}. Run the sweep again to correct them."]
