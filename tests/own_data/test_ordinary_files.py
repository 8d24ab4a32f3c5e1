"""Files that are plainly fine, though they come close to what is refused."""

import csv

import pytest

from xorjax.runner.options import load_study

ROWS = [(f"note number {i}", ["ham", "spam"][i % 2]) for i in range(60)]
FILES = {
    "a header with empty columns": [("v1", "v2", "", ""), *((label, text, "", "") for text, label in ROWS)],
    "a letter": [("text", "label"), ("Dear Bob,\nthanks a lot,\nAlice", "ham"), *ROWS[1:]],
    "dates": [("text", "label", "date"), *((*row, f"Mon Apr 06 22:19:{i:02} PDT 2009") for i, row in enumerate(ROWS))],
    "labels in words": [("text", "label", "meaning"), *((*row, f"this is {row[1]}") for row in ROWS)],
}


def dataset(folder, task, rows):
    with (folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    (cell,) = load_study({"task": {"name": task, "train_file": str(folder / "data.csv")}}, None).cells
    return cell.data


@pytest.mark.parametrize("name", FILES)
def test_every_row_is_an_example_of_one_of_two_labels(name, tmp_path):
    data = dataset(tmp_path, "classification", FILES[name])
    assert (sum(map(data.count, data.splits)), len(data.layout.output_ids)) == (60, 2)


def test_the_last_power_of_two_is_no_total(tmp_path):
    data = dataset(tmp_path, "regression", [("n", "y"), *((n, 2**n) for n in range(30))])
    assert sum(map(data.count, data.splits)) == 30
