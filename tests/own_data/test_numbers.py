import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax import InputError
from xorjax.tasks.files.numbers import read_numbers


def read(cells, beside=None, **options):
    columns = {"price": cells} | ({"other": beside} if beside else {})
    return read_numbers(columns, lambda index: f"line {index + 2}", **options)[:, 0].tolist()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "-2", "+.25", "3.", "1e-3", "2E+2"], [1.5, -2, 0.25, 3, 0.001, 200]),
        (["1,234", "2,5", "1,5E3"], [1.234, 2.5, 1500]),
        (["1,234", "1,234,567", "12,34,567"], [1234, 1234567, 1234567]),
        (["1.234", "1.234,5"], [1234, 1234.5]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1.234", "12.500"], [1.234, 12.5]),
        (["1 234,5", "2\N{NO-BREAK SPACE}000", " 7 "], [1234.5, 2000, 7]),
        (["1'234.5", "\N{MINUS SIGN}3"], [1234.5, -3]),
        (["12.5%", "-3 %"], [12.5, -3]),
        (["$1,200.50", "-$3", "$-4", "($5.00)", "6"], [1200.5, -3, -4, -5, 6]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
    ],
)
def test_a_column_is_read_by_the_one_convention_that_fits_it(cells, numbers):
    assert read(cells) == numbers


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_come_back_however_they_are_grouped(cents, marks):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents]
    assert read(cells) == [value / 100 for value in cents]


@pytest.mark.parametrize("word", ["abc", "12 kg", "inf", "1_000", "1 2", "1,2,3", "10²", "1/2", "2024-01-02", "1e999"])
def test_a_stray_word_is_an_error_with_its_line(word):
    with pytest.raises(InputError, match=f"line 3: 'price' is '{word}'"):
        read(["1", word, "2"])


@pytest.mark.parametrize("cells", [["1.5", "2,5"], ["1,5", "2.5"], ["50%", "0.5"], ["$1", "€1"], ["7", "1,234"]])
def test_mixed_or_ambiguous_conventions_are_an_error_with_the_line(cells):
    with pytest.raises(InputError, match=f"line 3: 'price' is '{cells[1]}'"):
        read(cells)


def test_an_ambiguous_column_follows_the_key_or_else_the_other_columns():
    assert read(["1,234"], decimal=".") == read(["1,234"], beside=["0.5"]) == [1234]
    assert read(["1,234"], decimal=",") == read(["1,234"], beside=["0,5"]) == [1.234]
    with pytest.raises(InputError, match=r"may be 1\.234 or 1234"):
        read(["1.234"], usual=None)


def test_what_is_missing_is_nan():
    assert np.isnan(read(["", " ", "NA", "n/a", "NaN", "null", "-", "?"])).all()
