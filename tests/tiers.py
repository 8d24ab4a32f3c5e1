"""Shares the cases of a parametrised test among the three tiers, which docs/testing.md describes."""

import pytest


def tiered(cases, *, quick=(), slow=None):
    """`make test` runs the `quick` cases, and `.ci/run` the others.

    Where `slow` lists cases, `.ci/run` adds only those, and leaves the rest to `make test-release`.
    Each case is the value of one argument.
    """
    cases = list(cases)
    unknown = [case for case in (*quick, *(slow or ())) if case not in cases]
    assert not unknown, f"there is no such case: {unknown}"

    def marks(case):
        if case in quick:
            return ()
        return pytest.mark.slow if slow is None or case in slow else pytest.mark.release

    return [pytest.param(case, marks=marks(case)) for case in cases]
