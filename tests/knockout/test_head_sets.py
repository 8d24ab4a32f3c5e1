"""The search for a small set of heads, against rules whose answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax.analyses.knockouts.tables import small_sets


def searched(rules, heads):
    """Each rule says whether its run can do with these heads. The loss is that of missing the earlier ones."""
    calls = []

    def judge(trials):
        calls.append(trials.shape[1])
        is_enough = [[rule(frozenset(np.flatnonzero(kept))) for kept in trials[run]] for run, rule in enumerate(rules)]
        return np.array(is_enough), ~trials @ np.linspace(2, 1, heads)

    kept = small_sets(judge, judge(np.broadcast_to(~np.eye(heads, dtype=bool), (len(rules), heads, heads))))
    return [set(np.flatnonzero(own)) for own in kept], calls


def test_each_run_keeps_what_it_needs_and_one_of_two_heads_that_stand_in_for_each_other():
    rules = [
        lambda kept: {1, 4} <= kept,
        lambda kept: 5 in kept and bool(kept & {0, 3}),
        lambda kept: True,
        lambda kept: len(kept) == 6,
    ]
    assert searched(rules, 6)[0] == [{1, 4}, {0, 5}, set(), set(range(6))]


@pytest.mark.parametrize("needed", [set(), {7, 90}])
def test_many_idle_heads_go_in_one_round(needed):
    kept, calls = searched([lambda kept: needed <= kept], 100)
    assert kept == [needed]
    assert len(calls) <= 3


@given(st.lists(st.sets(st.frozensets(st.integers(0, 4)), max_size=24), min_size=1, max_size=3))
def test_whatever_is_enough_the_set_is_enough_and_has_no_spare_head(families):
    rules = [lambda kept, good=good: len(kept) == 5 or kept in good for good in families]
    for rule, kept in zip(rules, searched(rules, 5)[0], strict=True):
        assert rule(frozenset(kept))
        assert not any(rule(frozenset(kept - {head})) for head in kept)
