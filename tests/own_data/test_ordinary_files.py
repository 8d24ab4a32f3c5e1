"""Files that are plainly fine, though they come close to what is refused."""

import csv
import random

import pytest

from xorjax import InputError
from xorjax.runner.options import load_study

ROWS = [(f"note number {i}", ["ham", "spam"][i % 2]) for i in range(60)]
FILES = {
    "a header with empty columns": [("v1", "v2", "", ""), *((label, text, "", "") for text, label in ROWS)],
    "a letter": [("text", "label"), ("Dear Bob,\nthanks a lot,\nAlice", "ham"), *ROWS[1:]],
    "dates": [("text", "label", "date"), *((*row, f"Mon Apr 06 22:19:{i:02} PDT 2009") for i, row in enumerate(ROWS))],
    "labels in words": [("text", "label", "meaning"), *((*row, f"this is {row[1]}") for row in ROWS)],
}


def saved(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def dataset(folder, task, rows, **keys):
    (cell,) = load_study({"task": {"name": task, "train_file": saved(folder / "data.csv", rows)} | keys}, None).cells
    return cell.data.dataset


@pytest.mark.parametrize("name", FILES)
def test_every_row_is_an_example_of_one_of_two_labels(name, tmp_path):
    data = dataset(tmp_path, "classification", FILES[name])
    assert (sum(map(data.count, data.splits)), len(data.layout.output_ids)) == (60, 2)


def test_the_last_power_of_two_is_no_total(tmp_path):
    data = dataset(tmp_path, "regression", [("n", "y"), *((n, 2**n) for n in range(30))])
    assert sum(map(data.count, data.splits)) == 30


def test_a_word_list_may_end_in_the_word_total(tmp_path):
    words = [("input", "output"), *((f"word{i}", f"Wort{i}") for i in range(29)), ("total", "gesamt")]
    data = dataset(tmp_path, "pairs", words)
    assert sum(map(data.count, data.splits)) == 30


def test_rows_that_are_equal_by_chance_are_not_dropped_unasked(tmp_path):
    rng = random.Random(0)
    rows = [(rng.randrange(10), rng.randrange(10), rng.choice([0, 10])) for _ in range(1020)]
    train, test = [("a", "b", "y"), *rows[20:]], saved(tmp_path / "test.csv", [("a", "b", "y"), *rows[:20]])
    with pytest.raises(InputError, match=r"may be chance\. Set split_overlap"):
        dataset(tmp_path, "regression", train, test_file=test)
    data = dataset(tmp_path, "regression", train, test_file=test, split_overlap="keep")
    assert data.count("train") + data.count("validation") == 1000


def test_a_test_row_of_few_values_has_its_like_in_training_as_often_as_chance_has_it(tmp_path):
    rng = random.Random(0)
    rows = [(rng.randrange(4), rng.randrange(4), rng.choice([0, 10])) for _ in range(1000)]
    numbers = dataset(tmp_path, "regression", [("a", "b", "y"), *rows]).numbers
    train, test = (
        {(*given, output) for given, output in zip(numbers.inputs[name], numbers.outputs[name], strict=True)}
        for name in ("train", "test")
    )
    assert test <= train
