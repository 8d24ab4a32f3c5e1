"""The revision of each built-in part. It enters the ids of the cells that use the part.

Raise a number whenever a change makes that part compute or train differently, so that stores do not hand back runs of
the old code. tests/test_revisions.py pins what each revision computes, and fails until you do.
"""

_ATTENTIONS = {"sigmoid": 1, "relu": 1, "softpick": 1, "differential": 1, "linear": 1, "gated_linear": 1}
REVISIONS = {"block": 1, "transformer": 1, "custom": 2, "ascender": 1, "muon": 2} | _ATTENTIONS


def revised(*parts: str) -> dict[str, int]:
    """Gives the entries that these parts add to a cell's id: none for a first revision, or for a plug-in."""
    return {f"revision of {part}": REVISIONS[part] for part in parts if REVISIONS.get(part, 1) > 1}
