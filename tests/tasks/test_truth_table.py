import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax import InputError
from xorjax.tasks.truth_table import named_table, table_from_arrays


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("xor", "0110"),
        ("XNOR", "1001"),
        ("and", "0001"),
        ("or", "0111"),
        ("nand", "1110"),
        ("parity:3", "01101001"),
        ("majority:3", "00010111"),
        ("majority:2", "0001"),
        ("table:0-1-", "0-1-"),
        ("table:10", "10"),
    ],
)
def test_names(name, code):
    assert named_table(name).code == code


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("xro", "Did you mean 'xor'"),
        ("parity:9", "from 1 to 8"),
        ("parity:0", "from 1 to 8"),
        ("parity:x", "number of inputs"),
        ("table:011", "2, 4, 8"),
        ("table:", "2, 4, 8"),
        ("table:0120", "each 0, 1"),
        ("table:----", "no rows"),
        ("table:" + "01" * 256, "9 inputs"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        named_table(name)


@given(st.text("01-", min_size=8, max_size=8).filter(lambda code: code.strip("-")), st.randoms(), st.booleans())
def test_arrays_in_any_order_and_convention_give_the_same_table(code, random, signed):
    table = named_table(f"table:{code}")
    order = [*range(len(table.rows)), 0]
    random.shuffle(order)
    inputs = table.tokens if signed else np.array(table.rows, bool)
    assert table_from_arrays(inputs[order], np.array(table.labels)[order]) == table


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        ([[0, 1], [1, 1], [0, 1]], [0, 1, 1], r"X\[0\] and X\[2\] contradict"),
        ([[0, 1], [1, 0.5]], [0, 1], r"X\[1, 1\] is 0.5"),
        ([[0, 1], [1, None]], [0, 1], r"X\[1, 1\] is nan"),
        ([[0, 1], [1]], [0, 1], "rectangular"),
        ([[0, 1], [-1, 1]], [0, 1], "both -1 and 0"),
        ([[0, 1], [1, 1]], [0], "shape"),
        ([[0] * 9], [0], "9 inputs"),
    ],
)
def test_bad_arrays(inputs, labels, message):
    with pytest.raises(InputError, match=message):
        table_from_arrays(inputs, labels)
