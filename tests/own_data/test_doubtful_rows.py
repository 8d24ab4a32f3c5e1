"""Totals, labels in two spellings, empty outputs and rows in two splits: what is trained on, and what is refused."""

import random

import numpy as np
import pytest

from xorjax import CheckpointError, InputError
from xorjax.plugins.locator import FileLocator
from xorjax.runner.options import load_study
from xorjax.store.catalogue import Entry
from xorjax.store.descriptions import read_spec
from xorjax.store.legacy import older_readings
from xorjax.study.restoring import found_dataset
from xorjax.tasks import examples
from xorjax.tasks.files.text import lenient_reading
from xorjax.tasks.source import find_task

ROWS = [(f"note {i}", ["keep", "bin"][i % 2]) for i in range(40)]
BITS = [(text, i % 2) for i, (text, _) in enumerate(ROWS)]
HOUSES = [(30.5 + 7 * i, 1950 + i * 13 % 70, 1200.25 + 90.5 * i) for i in range(40)]
SUMS = np.sum(HOUSES, 0).tolist()
NAMED = [(f"house {i}", *row) for i, row in enumerate(HOUSES)]
NUMBERS = {"name": "regression", "input": ["area", "year"], "output": "price"}
LINES = [" ".join(random.Random(i).choices(["oak", "elm", "ash", "yew"], k=14)) + "\n" for i in range(60)]


def table(rows, header="text,label"):
    return "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)])


def houses(rows):
    return table(rows, "name,area,year,price" if len(rows[0]) == 4 else "area,year,price")


@pytest.fixture
def task_of(tmp_path):
    def write(train, validation=None, test=None, **keys):
        task = {"name": "classification"} | keys
        for name, content in {"train": train, "validation": validation, "test": test}.items():
            if content is not None:
                (tmp_path / f"{name}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
                task[f"{name}_file"] = str(tmp_path / f"{name}.csv")
        return task

    return write


@pytest.fixture
def corpus(task_of, tmp_path):
    def make(*files, **keys):
        task = task_of(*files, **keys)
        source = find_task(task["name"], tmp_path)
        return source.make(source.config_class.model_validate(task))

    return make


def everything(corpus):
    """All the examples, whatever their split."""
    if numbers := corpus.numbers:
        tables = (np.column_stack([numbers.inputs[name], outputs]) for name, outputs in numbers.outputs.items())
        return sorted(map(tuple, np.concatenate(list(tables)).tolist()))
    return sorted((" ".join(x), y) for split in corpus.splits.values() for x, y in split)


def inputs(corpus, split):
    return {" ".join(x) for x, _ in corpus.splits[split]}


@pytest.mark.parametrize(
    ("content", "keys", "rows"),
    [
        (table([*ROWS, ("Total", 40)]), {}, ROWS),
        (table([("TOTAL:", 40), *ROWS]), {}, ROWS),
        (table([*BITS, ("Grand Total", 20)]), {}, [(x, str(y)) for x, y in BITS]),
        (houses([*NAMED, ("Total", *SUMS)]), NUMBERS, HOUSES),
        (houses([*NAMED, ("Sum", "", "", round(SUMS[2]))]), NUMBERS, HOUSES),
        (houses([*HOUSES, ("Total", "", SUMS[2])]), NUMBERS, HOUSES),
    ],
)
def test_a_total_that_is_named_and_adds_up_is_left_out(corpus, content, keys, rows):
    assert everything(corpus(content, **keys)) == sorted(rows)


@pytest.mark.parametrize(
    ("content", "keys", "line"),
    [
        (table([*ROWS, ("Total", 38)]), {}, 42),
        (table([*ROWS, ("Yhteensä", 40)]), {}, 42),
        (houses([*HOUSES, SUMS]), NUMBERS, 42),
        (houses([*NAMED, ("Total", *SUMS), ("Average", *np.mean(HOUSES, 0).tolist())]), NUMBERS, 43),
        (houses([*NAMED[:9], ("East Total", *np.sum(HOUSES[:9], 0).tolist()), *NAMED[9:]]), NUMBERS, 11),
    ],
)
def test_a_row_that_may_be_a_total_asks_for_the_key(corpus, content, keys, line):
    with pytest.raises(InputError, match=f"line {line} looks like a total.*totals = 'drop'"):
        corpus(content, **keys)
    assert len(everything(corpus(content, **keys, totals="drop"))) == 40
    assert len(everything(corpus(content, **keys, totals="keep"))) == content.count("\n") - 1


@pytest.mark.parametrize("last", [("total", 1), ("average", 0), ("total disaster", 0)])
def test_a_text_that_only_sounds_like_a_total_is_an_example(corpus, last):
    assert (last[0], str(last[1])) in everything(corpus(table([*BITS, last])))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [("keep", "Keep"), ("keep", "keep."), ("keep", "keep\u200b"), ("to do", "todo"), ("to do", "To_Do"), ("1", "1.0")],
)
@pytest.mark.parametrize("is_in_test", [False, True])
def test_a_label_in_two_spellings_is_not_two_classes_unasked(corpus, usual, odd, is_in_test):
    rows = [(x, usual if y == "keep" else y) for x, y in ROWS]
    files = (table(rows), None, table([("new", odd)])) if is_in_test else (table([("new", odd), *rows]),)
    with pytest.raises(InputError, match=r"line 2\) is nearly.*similar_labels = 'merge'"):
        corpus(*files)
    assert everything(corpus(*files, similar_labels="merge")) == sorted([("new", usual), *rows])
    assert ("new", odd) in everything(corpus(*files, similar_labels="keep"))


def test_labels_with_other_signs_or_digits_are_apart(corpus):
    labels = ["1", "-1", "10", "1.5", "15", "B", "B+", "B-", ".", "...", "_"]
    assert {y for _, y in everything(corpus(table((f"n {i}", y) for i, y in enumerate(labels * 4))))} == set(labels)


def test_an_empty_output_is_not_learnt_unasked(corpus):
    content = table([*ROWS, ("Source: my notes", "")])
    with pytest.raises(InputError, match=r"line 42: the output is empty.*missing = 'keep'"):
        corpus(content, name="pairs")
    assert ("Source: my notes", ()) in everything(corpus(content, name="pairs", missing="keep"))
    assert everything(corpus(content, missing="drop")) == sorted(ROWS)


def test_rows_that_are_tested_on_are_left_out_of_training_and_validation(corpus):
    shouted = [(x.upper(), y) for x, y in ROWS[:2]]
    files = table(ROWS[:30]), table(ROWS[28:36]), table([*shouted, *ROWS[35:]])
    found = corpus(*files)
    assert inputs(found, "train") == {x for x, _ in ROWS[2:28]}
    assert inputs(found, "validation") == {x for x, _ in ROWS[28:35]}
    assert len(found.splits["test"]) == 7
    assert "4 of the 30 train examples" in found.origin.notes[0]
    assert len(corpus(*files, split_overlap="keep").splits["train"]) == 30


def test_they_are_not_cut_into_the_validation_data_either(corpus):
    found = corpus(table(ROWS), None, table(ROWS[:15]))
    assert inputs(found, "train") | inputs(found, "validation") == {x for x, _ in ROWS[15:]}


def test_inputs_that_truncation_makes_equal_are_in_one_split_only(corpus):
    test = table([("note 3 and more", "bin"), ("note 99", "bin")])
    found = corpus(table(ROWS[:30]), table(ROWS[30:]), test, max_length=2, too_long="truncate")
    assert inputs(found, "train") == {x for x, _ in ROWS[:30]} - {"note 3"}


def test_inputs_that_only_a_small_vocabulary_makes_alike_are_kept_and_told(corpus):
    found = corpus(table(ROWS), vocabulary=2)
    assert len(everything(found)) == 40
    assert "4 of the 4 test inputs look the same as one in train" in "".join(found.origin.notes)


def test_splits_that_share_most_of_their_rows_ask_for_the_key(corpus):
    with pytest.raises(InputError, match=r"30 of the 40 train examples.*split_overlap = 'drop'"):
        corpus(table(ROWS), None, table(ROWS[:30]))
    assert len(corpus(table(ROWS), None, table(ROWS[:30]), split_overlap="drop").splits["train"]) == 9
    with pytest.raises(InputError, match=r"10 of the 10 validation examples.*split_overlap = 'keep'"):
        corpus(table(ROWS[:30]), table(ROWS[30:]), table(ROWS[30:]))


def test_a_row_of_numbers_is_in_two_splits_only_if_all_its_columns_are(corpus):
    rows = [(area, i % 2, i % 3) for i, (area, _, _) in enumerate(HOUSES)]
    files = houses(rows[:30]), houses(rows[30:35]), houses([*rows[:2], *rows[35:]])
    assert corpus(*files, **NUMBERS).numbers.inputs["train"][:, 0].tolist() == [row[0] for row in rows[2:30]]
    assert len(corpus(*files, **NUMBERS | {"input": ["year"]}).splits["train"]) == 28


def test_a_test_text_is_cut_out_of_the_training_text(corpus):
    found = corpus("".join(LINES[:50]), "".join(LINES[50:]), "".join(LINES[20:30]), name="text")
    ((tokens, _),) = found.splits["train"]
    assert "".join(tokens).split() == "".join(LINES[:20] + LINES[30:50]).split()


def test_running_text_that_is_partly_copied_asks_for_the_key_and_a_refrain_does_not(corpus):
    files = "".join(LINES[:50]), None, "".join(LINES[:3] + LINES[53:]).upper()
    with pytest.raises(InputError, match=r"3 of the 10 long lines of the test text.*split_overlap = 'keep'"):
        corpus(*files, name="text", lowercase=True)
    assert "3 of the 10" in corpus(*files, name="text", lowercase=True, split_overlap="keep").origin.notes[0]
    assert corpus(LINES[0] * 50, name="text").splits["test"]


# The digests are those that 0.1.6 gave these files.
@pytest.mark.parametrize(
    ("files", "keys", "digest"),
    [
        ((table(ROWS), None, table(ROWS[:5])), {}, "dc9dd106226edef7b6d2c23b"),
        ((table([*ROWS, ("new", "Keep"), ("Text", "Label"), ("Total", 42)]),), {}, "955b479fa2f9a7acf5dc0aee"),
        ((table([('"Come in', "keep"), ('said he"', "bin"), *ROWS]),), {}, "81187afb72261cf56ecd9f69"),
        ((table([("café", "keep"), *ROWS]).encode() + b"it\x92s,bin\n",), {}, "a92830317d15f52126725269"),
        ((table(ROWS).encode("utf-16-le"),), {}, "c353f63b954f2d973c3fdd2d"),
        ((table([*ROWS, ("new", "")]),), {"name": "pairs"}, "a14be27a60e099ff0bcb5201"),
        (
            (houses([(1, -9999, 1), *HOUSES, SUMS]), None, houses(HOUSES[:5])),
            NUMBERS | {"missing": "drop"},
            "65855e595856b1cd1224651f",
        ),
        (("".join(LINES), None, "".join(LINES[20:30])), {"name": "text"}, "3a2a59fc48840b587acb3149"),
    ],
)
def test_a_model_of_an_earlier_release_still_finds_the_data_that_it_was_trained_on(task_of, files, keys, digest):
    task = task_of(*files, **keys)
    encoding = {"encoding": "cp1252" if b"\x92" in files[0] else "utf-16-le"} if isinstance(files[0], bytes) else {}
    with lenient_reading():
        (cell,) = load_study({"task": task | encoding}, None).cells
    description = Entry.of(cell).description
    description["task"]["settings"]["encoding"] = None
    assert found_dataset(read_spec(description), FileLocator(), older_readings).digest == digest
    description["task"]["digest"] = "another"
    with pytest.raises(CheckpointError, match="has changed"):
        found_dataset(read_spec(description), FileLocator(), older_readings)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"length": 3000}, "about 63,000,000 tokens, past the limit of 50,000,000. Lower train_size"),
        ({"length": 200, "test_lengths": [4000], "test_size": 20_000}, "past the limit of 50,000,000"),
        ({"length": 1000, "test_lengths": [4096], "extra": 1}, "4,097 tokens is past the limit of 4,096"),
    ],
)
def test_a_generated_task_past_a_limit_is_refused_after_few_examples(tmp_path, keys, message):
    calls = []

    def zeros(rng, length, extra=0):
        calls.append(length)
        return [rng.getrandbits(60), *[0] * (length + extra - 1)], 0

    source = find_task(zeros, tmp_path)
    with pytest.raises(InputError, match=message):
        source.make(source.config_class.model_validate(keys))
    assert len(calls) < 500


def test_a_task_with_few_long_inputs_is_not_refused_for_those_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "MAX_TOKENS", 20_000)
    source = find_task(lambda rng: ([rng.randrange(1000), *[0] * 9], 0), tmp_path)
    assert sum(map(len, source.make(source.config_class()).splits.values())) > 990
