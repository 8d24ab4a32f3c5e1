"""The revision of each built-in model, part, kind of task and metric. It enters the ids of the cells that use it.

Raise a number whenever a change makes its owner compute or train differently, so that stores do not hand back runs of
the old code. tests/test_revisions.py pins what the models and their parts compute, and fails until you do.
"""

REVISIONS = {"custom": 2, "muon": 2}
"""Whatever is not listed has its first revision."""


def revised(*parts: str) -> dict[str, int]:
    """Gives the entries that these parts add to a cell's id: none for a first revision, or for a plug-in."""
    return {f"revision of {part}": REVISIONS[part] for part in parts if REVISIONS.get(part, 1) > 1}
