"""What a regression reads from a study and its files, before any training."""

import json

import numpy as np
import pandas as pd
import pytest

from xorjax import InputError
from xorjax.runner.options import load_study
from xorjax.study import describing
from xorjax.study.document import parse_assignment
from xorjax.tasks.files.in_memory import given_table, in_memory
from xorjax.tasks.files.records import read_number_inputs
from xorjax.tasks.files.text import Source

ROWS = [(30.5 + 7 * i, 1950 + i * 13 % 70, 1200.25 - 90.5 * i) for i in range(40)]
NAMES = ("area", "year", "price")
COLUMNS = {"input": ["area", "year"], "output": "price"}


def table(rows=ROWS, delimiter=",", written=str, names=NAMES):
    lines = [names] * bool(names) + [[cell if isinstance(cell, str) else written(cell) for cell in row] for row in rows]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def cells(tmp_path):
    def build(text, file="a.csv", sections=(), overrides=None, **task):
        (tmp_path / file).write_text(text, encoding="utf-8")
        task = {"name": "regression", "train_file": tmp_path / file} | task
        return load_study({"task": task, **dict(sections)}, overrides).cells

    return build


def all_rows(cell):
    numbers = cell.data.dataset.numbers
    splits = (np.column_stack([numbers.inputs[name], outputs]) for name, outputs in numbers.outputs.items())
    return sorted(map(tuple, np.concatenate(list(splits)).tolist()))


def with_cell(line, column, value):
    rows = [list(row) for row in ROWS]
    rows[line - 2][column] = value
    return rows


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("a.csv", table()),
        ("a.csv", table(delimiter=";", written=german)),
        ("a.csv", table(written=lambda number: f'"{number:,}"')),
        ("a.tsv", "Houses, by area\n\n" + table(delimiter="\t", written=lambda number: f"{number:E}")),
        ("a.csv", table([(i, *row) for i, row in enumerate(ROWS)], names=("", *NAMES))),
        ("a.csv", table([(*row, "checked") for row in ROWS], names=(*NAMES, "Remarks"))),
        ("a.json", pd.DataFrame(ROWS, columns=NAMES).to_json(orient="records")),
        ("a.jsonl", "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS)),
    ],
    ids=["plain", "german", "thousands", "title", "index", "remarks", "json on one line", "json"],
)
def test_however_a_table_is_saved_it_gives_the_same_numbers_and_the_same_cell(cells, file, text):
    (plain,), (cell,) = cells(table(), **COLUMNS), cells(text, file)
    assert all_rows(cell) == ROWS
    assert cell.id == plain.id
    assert "the numbers in 'area', 'year', and the output 'price'" in describing.read_as(cell)


def test_a_table_without_a_header_loses_no_row(cells):
    (cell,) = cells(table(names=(), delimiter=";", written=german), output=3)
    assert all_rows(cell) == ROWS


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, "", "'area' is empty"),
        (2, "", "'price' is empty"),
        (2, "NA", "'price' is 'NA'.*missing = 'drop'"),
        (1, "unknown", "'year' is 'unknown', which is not a number"),
        (2, "inf", "'price' is 'inf'"),
        (2, '"12,5"', "'price' is '12,5', but the column is read with a decimal point"),
        (2, "12,5", "has more columns than 3"),
    ],
)
def test_a_bad_cell_is_an_error_with_its_line(cells, column, value, message):
    with pytest.raises(InputError, match=f"a.csv, line 9.*{message}"):
        cells(table(with_cell(9, column, value)), **COLUMNS)


def test_a_point_that_may_part_thousands_is_not_guessed_between_semicolons(cells):
    text = table([(i, 1000 + 10 * i) for i in range(40)], ";", german, ("x", "y"))
    with pytest.raises(InputError, match=r"line 2: 'y' is '1.000', which may be 1 or 1000"):
        cells(text)
    assert all_rows(cells(text, decimal="comma")[0])[1] == (1, 1010)
    assert all_rows(cells(text, decimal="point")[0])[1] == (1, 1.01)


def test_rows_with_gaps_are_dropped_on_request_and_odd_values_are_pointed_out(cells):
    (cell,) = cells(table(with_cell(9, 0, "n/a")), missing="drop")
    assert all_rows(cell) == ROWS[:7] + ROWS[8:]
    assert "line 9" in next(iter(describing.warnings_of(cell)))
    (cell,) = cells(table(with_cell(9, 1, 19500)))
    assert "line 9: 'year' is 19500" in next(iter(describing.warnings_of(cell)))
    assert list(describing.warnings_of(cells(table())[0])) == []


def test_a_code_for_no_value_is_not_taken_for_an_amount(cells):
    rows = [(area, -999 if i in (7, 8) else year, price) for i, (area, year, price) in enumerate(ROWS)]
    with pytest.raises(InputError, match=r"line 9: 'year' is -999, which may stand for no value.*missing = 'keep'"):
        cells(table(rows))
    assert all_rows(cells(table(rows), missing="drop")[0]) == ROWS[:7] + ROWS[9:]
    assert all_rows(cells(table(rows), missing="keep")[0]) == rows
    assert all_rows(cells(table(with_cell(9, 2, -999)))[0])[7][2] == -999


@pytest.mark.parametrize("keys", [{}, {"input": ["first", "second"]}])
def test_two_texts_are_told_the_limit_at_once(cells, keys):
    text = table(
        [(f"box {i} is red", f"box {i} is blue", i / 2) for i in range(40)], names=("first", "second", "score")
    )
    with pytest.raises(InputError, match=r"text in 'first' and 'second'. A regression reads one column of text, or"):
        cells(text, output="score", **keys)
    assert "the text in 'first'" in describing.read_as(cells(text, output="score", input="first")[0])


def test_numbers_are_not_left_unused_for_a_column_that_only_has_a_usual_name(cells):
    text = table([("agent", *row) for row in ROWS], names=("source", *NAMES))
    with pytest.raises(InputError, match=r"set task\.input to say whether the input is 'source'"):
        cells(text)


def test_spaces_and_then_a_tab_part_four_columns(cells):
    text = "".join(f'{price}   {area}   {year}\t"model a"\n' for area, year, price in ROWS)
    assert all_rows(cells(text, "cars.data", delimiter="space", input=[2, 3], output=1)[0]) == ROWS


def test_numbers_in_one_column_are_not_read_as_words(cells):
    with pytest.raises(InputError, match=r"read as words.*delimiter = 'space'"):
        cells("".join(f"{area} {year}\t{price}\n" for area, year, price in ROWS))


def test_whole_numbers_that_may_be_amounts_need_the_task():
    texts = [f"house {i}" for i in range(60)]
    with pytest.raises(InputError, match="amounts or labels"):
        in_memory(texts, [1000 * (i % 20) for i in range(60)], None)
    assert in_memory(texts, [i % 20 for i in range(60)], None).__name__ == "classification"


def test_null_in_json_is_a_gap(cells):
    text = pd.DataFrame(with_cell(9, 0, None), columns=NAMES).to_json(orient="records", lines=True)
    with pytest.raises(InputError, match="line 8: 'area' is empty"):
        cells(text, "a.jsonl")
    assert all_rows(cells(text, "a.jsonl", missing="drop")[0]) == ROWS[:7] + ROWS[8:]


def test_only_the_training_rows_decide_the_scaling(cells):
    (cell,) = cells(table())
    numbers, tested = cell.data.dataset.numbers, {shown.line - 2 for shown in cell.data.dataset.origin.shown}
    held_out = {tuple(row) for row in numbers.inputs["validation"].tolist()} | {ROWS[i][:2] for i in tested}
    trained = np.array([row for row in ROWS if row[:2] not in held_out])
    scales = (*numbers.scaling.inputs, numbers.scaling.output)
    np.testing.assert_allclose([scale[1:] for scale in scales], np.transpose([trained.mean(0), trained.std(0)]))

    (other,) = cells(table([np.multiply(row, 1000).tolist() if row[:2] in held_out else row for row in ROWS]))
    assert other.data.dataset.numbers.scaling == numbers.scaling
    np.testing.assert_equal(other.data.dataset.splits["train"], cell.data.dataset.splits["train"])
    assert other.id != cell.id


def test_a_large_offset_costs_no_precision_and_a_constant_column_is_zero(cells):
    (plain,) = cells(table())
    (moved,) = cells(table([(1e9 + area, 0.1, 1e12 + price) for area, _, price in ROWS]))
    (ours,), (theirs,) = moved.data.dataset.splits["train"], plain.data.dataset.splits["train"]
    np.testing.assert_allclose(ours.source[:, 0], theirs.source[:, 0], atol=1e-6)
    np.testing.assert_allclose(ours.targets, theirs.targets, atol=1e-6)
    assert not ours.source[:, 1].any()
    assert "ignores 'year'" in next(iter(describing.warnings_of(moved)))


def test_an_output_that_equals_the_mean_is_still_asked_for(cells, tmp_path):
    text = table([(i, i % 3 - 1) for i in range(30)], names=("x", "y"))
    (cell,) = cells(text, validation_file=tmp_path / "a.csv", test_file=tmp_path / "a.csv", split_overlap="keep")
    assert np.count_nonzero(cell.data.dataset.splits["train"][0].targets) == 30


def test_copies_of_a_row_stay_in_one_split(cells):
    (cell,) = cells(table([(i, *row) for i, row in enumerate(ROWS * 2)], names=("id", *NAMES)))
    areas = {name: set(inputs[:, 0]) for name, inputs in cell.data.dataset.numbers.inputs.items()}
    assert sum(map(len, areas.values())) == len(ROWS)


def test_a_list_of_columns_is_one_setting_and_every_choice_of_them_has_the_same_test(cells):
    assert len(cells(table(), overrides=dict([parse_assignment("input=area,year")]))) == 1
    for levels in (["area", "year"], [["area"], ["area", "year"]], ["area", ["year", "area"]]):
        one, other = cells(table(), sections={"grid": {"input": levels}})
        assert one.id != other.id
        assert one.goal == other.goal
        assert (
            describing.unit_of(one, "rmse")
            == describing.unit_of(other, "rmse")
            != describing.unit_of(cells(table(), data_seed=1)[0], "rmse")
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"input": ["area", "yaer"]}, "no column 'yaer'.*year"),
        ({"input": ["area", "price"], "output": "price"}, "'price' is named twice"),
        ({"input": []}, "at least one column"),
        ({"input": ["area"], "lowercase": True}, "lowercase applies to text"),
        ({"metric": "accuracy"}, "choose from rmse, mae, r2"),
        ({"metric": "r2", "threshold": 1.5}, "r2 is at most 1"),
        ({"threshold": -1.0}, "rmse is at least 0"),
        ({"label_smoothing": 0.1}, "label_smoothing does not apply"),
        ({"beam": 2}, "beam does not apply"),
    ],
)
def test_settings_that_cannot_apply_are_refused(cells, overrides, message):
    with pytest.raises(InputError, match=message):
        cells(table(), overrides=overrides)


def test_thresholds_keep_to_the_direction_and_the_size_of_their_metric(cells):
    (r2,), (rmse,) = cells(table(), metric="r2", threshold=-0.5), cells(table(), threshold=1e-9)
    assert r2.goal.is_met_by(np.float32([-0.4, -0.6])).tolist() == [True, False]
    assert rmse.goal.is_met_by(np.float32([5e-10, 2e-9])).tolist() == [True, False]


def test_a_constant_output_is_refused(cells):
    with pytest.raises(InputError, match=r"'price' is 0\.1 in every training example"):
        cells(table([(*row[:2], 0.1) for row in ROWS]))


def test_one_column_is_text_unless_it_holds_numbers(cells):
    texts = table([(f"house {i}", row[2]) for i, row in enumerate(ROWS)], names=("what", "worth"))
    assert "the text in 'what', and the output 'worth'" in describing.read_as(cells(texts)[0])
    with pytest.raises(InputError, match="line 2: 'what' is 'house 0', which is not a number"):
        cells(texts, input=["what"])
    bits = table([(f"{i:06b}", i) for i in range(40)], names=("x", "y"))
    assert "the numbers in 'x'" in describing.read_as(cells(bits)[0])
    assert "the text in 'x'" in describing.read_as(cells(bits, tokens="characters")[0])


@pytest.mark.parametrize(
    ("labels", "is_hinted"),
    [("1.5 2.25 3", True), ("1 2 3 4 5", True), ("0 1", False), ("0.0 1.0 2.0", False), ("01 02 03 04 05", False)],
)
def test_classification_hints_at_regression_where_labels_look_like_amounts(cells, labels, is_hinted):
    rows = [(f"text {i}", label) for i, label in enumerate(labels.split() * 20)]
    (cell,) = cells(table(rows, names=("text", "label")), name="classification")
    assert any("'regression'" in note for note in list(describing.warnings_of(cell))) == is_hinted


def test_arrays_and_frames_are_checked_as_files_are():
    frame = pd.DataFrame(ROWS, columns=NAMES)
    given = in_memory(frame[["area", "year"]], frame.price, None)
    (cell,) = load_study({"task": {"name": given, "input": ["year"]}}, None).cells
    assert all_rows(cell) == sorted(row[1:] for row in ROWS)
    frame.loc[7, "area"] = np.nan
    with pytest.raises(InputError, match=r"X\[7\]: 'x1' is 'nan'"):
        load_study({"task": {"name": in_memory(frame.to_numpy()[:, :2], frame.price, None)}}, None)


@pytest.mark.parametrize(
    "X",
    [
        [[1.5, -2]],
        np.float32([[1.5, -2]]),
        pd.DataFrame({"other": ["a"], "b": [-2], "a": [1.5]}),
        [{"b": -2, "a": 1.5}],
        [pd.Series({"b": -2, "a": 1.5})],
        *(["1.5,-2"], ["1,5; -2"], ["1,5 -2"], ["a=1.5, b=-2"], ["b = -2,a=1.5"]),
    ],
)
def test_rows_to_predict_from_are_read_by_name_or_else_in_order(X):
    assert given_table(X, ("a", "b"), None, None).tolist() == [[1.5, -2]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([[1, 2], [1, 2, 3]], "input 2 has 3 value.*takes 2: a, b"),
        ([[1, np.nan]], "input 1: 'b' is 'nan'"),
        (pd.DataFrame({"a": [1], "c": [2]}), "no column 'b'"),
        ("1,2", r"write \[row\]"),
    ],
)
def test_bad_rows_to_predict_from_are_refused(X, message):
    with pytest.raises(InputError, match=message):
        given_table(X, ("a", "b"), None, None)


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("y;b;a\n0;-2;1,5\n", ("a", "b"), [[1.5, -2]]),
        ("b,a\n-2,1.5\n", ("a", "b"), [[1.5, -2]]),
        ("1.5,-2\n3,4\n", ("a", "b"), [[1.5, -2], [3, 4]]),
        ("9,1.5,-2\n", (2, 3), [[1.5, -2]]),
        ('{"b": -2, "a": 1.5}\n', ("a", "b"), [[1.5, -2]]),
        ("a\n1,5\n2,5\n", ("a",), [[1.5], [2.5]]),
        ("1,5\n2,5\n", ("a",), [[1.5], [2.5]]),
        ("a,b\n", ("a", "b"), []),
    ],
)
def test_files_to_predict_from_need_no_output_and_no_header(text, columns, rows):
    names = tuple(map(str, columns))
    assert read_number_inputs(text, Source("a.txt", is_data=True), names, columns, None, None).tolist() == rows
