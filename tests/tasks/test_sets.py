"""`train_sets` and `test_sets`: one model for several shapes of a task."""

import io

import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.helpers import transformer_cells
from tests.tasks.test_batches import drawn, inputs_of
from xorjax import InputError
from xorjax.study.describing import warnings_of
from xorjax.study.document import parse_assignment

SHAPES = [{"length": 8, "pairs": 1}, {"length": 16, "pairs": 2}, {"length": 16, "pairs": 4}]
MIXTURE = {
    "name": "mqar",
    "symbols": 40,
    "pairs": 4,
    "test_size": 20,
    "train_sets": [shape | {"size": size} for shape, size in zip(SHAPES, (200, 100, 100), strict=True)],
    "test_sets": [shape | {"size": 30} for shape in (SHAPES[1], {"length": 32, "pairs": 8}, {"length": 24})],
}
UNSET = dict.fromkeys(("min_length", "length", "train_size"))
TESTS = ["at_length_16_pairs_2", "at_length_32_pairs_8", "at_24"]


def cells(task=MIXTURE, train=(), **grid):
    return transformer_cells({"kind": "decoder"}, train, UNSET | task, **grid)


def shapes(dataset, split):
    """Each bucket's rows, columns and answers a row."""
    return [(*bucket.tokens.shape, *set((bucket.targets != 0).sum(1).tolist())) for bucket in dataset.splits[split]]


def test_each_set_has_its_size_and_its_shape_and_nothing_is_padded():
    dataset = cells()[0].data.dataset
    assert shapes(dataset, "train") == [(200, 8, 1), (100, 16, 2), (100, 16, 4)]
    assert shapes(dataset, "validation") == shapes(dataset, "test") == [(20, 8, 1), (20, 16, 2), (20, 16, 4)]
    assert [shapes(dataset, test) for test in TESTS] == [[(30, 16, 2)], [(30, 32, 8)], [(30, 24, 4)]]
    assert not dataset.is_padded


def test_a_step_reads_one_set_and_each_set_gets_its_share_of_the_steps():
    # The example's keys are its only tokens that occur twice, apart from the filler.
    batches = [{(len(row), len(set(row))) for row in batch} for batch in drawn(cells()[0], range(200))]
    counts = [batches.count({shape}) for shape in [(8, 3), (16, 5), (16, 9)]]
    np.testing.assert_allclose(counts, [100, 50, 50], atol=2)


@pytest.mark.parametrize(
    "task",
    [
        {"name": "parity", "train_sets": [{"length": 6}, {"min_length": 5, "length": 7}], "test_sets": [{"length": 6}]},
        {"name": "parity", "length": 7, "test_sets": [{"min_length": 6, "length": 8}]},
        {"name": "scan", "train_sets": [{"length": 4}, {"min_length": 4, "length": 6}], "test_sets": [{"length": 5}]},
        {"name": "modular_addition", "modulus": 13, "test_sets": [{"modulus": 13}]},
    ],
    ids=["drawn", "only test sets", "listed", "listed with only test sets"],
)
def test_sets_that_overlap_never_test_on_what_was_trained_or_validated(task):
    sized = {key: [table | {"size": 500} for table in tables] for key, tables in task.items() if key.endswith("_sets")}
    (cell,) = transformer_cells(task=UNSET | task | sized | {"test_size": 5}, model={"kind": "encoder_decoder"})
    inputs = {
        name: [tuple(row[row != 0]) for bucket in split for row in bucket.source]
        for name, split in cell.data.dataset.splits.items()
    }
    assert len(inputs) == 4
    for name, rows in inputs.items():
        assert len(set(rows)) == len(rows) > 0
        assert all(set(rows).isdisjoint(inputs[other]) for other in {"train", "validation"} - {name})


def test_a_set_of_one_length_is_that_test_length_and_the_order_of_keys_does_not_matter():
    def cell_id(**task):
        return cells({"name": "copy", "length": 4, "train_size": 50, "test_size": 20} | task)[0].id

    assert cell_id(test_lengths=[6]) == cell_id(test_sets=[{"size": 20, "length": 6}])
    keys = {"symbols": 5, "size": 20, "length": 6}
    assert cell_id(test_sets=[keys]) == cell_id(test_sets=[dict(reversed(keys.items()))])


def test_a_test_set_leaves_the_other_examples_as_they_were():
    both, one = (cells(MIXTURE | {"test_sets": MIXTURE["test_sets"][first:]})[0].data.dataset for first in (0, 2))
    assert all(inputs_of(both, split) == inputs_of(one, split) for split in one.splits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_sets": {"length": 8, "size": 9}}, "should be a list of tables"),
        ({"train_sets": [{"length": 8}]}, "each set needs a size"),
        ({"test_sets": [{"length": 8, "size": True}]}, "each set needs a size"),
        ({"train_sets": [{"pair": 2, "size": 9}]}, "a set of train_sets takes no 'pair'. Did you mean 'pairs'"),
        ({"test_sets": [{"length": 16, "data_seed": 2, "size": 9}]}, "takes no 'data_seed'"),
        ({"length": 16, "test_sets": [{"pairs": "two", "size": 9}]}, "task.test_sets.pairs = 'two'"),
        ({"test_sets": [{"length": 8, "size": 9}]}, "4 pairs and their queries need a length of at least 16, not 8"),
        ({"test_sets": [{"size": 9}]}, "needs one beside its size"),
        ({"test_lengths": [24]}, "two test sets are the same, at_24"),
        ({"train_sets": [{"size": 9}, {"size": 8}]}, "two training sets have the same keys"),
        ({"train_sets": [{"length": 16 + n, "size": 9} for n in range(17)]}, "past the limit of 16"),
        ({"train_sets": [{"size": 900}, {"length": 4096, "size": 20_000}]}, "past the limit of 50,000,000"),
        ({"train_size": 100}, "do not go with train_sets"),
        ({"buckets": 2}, "do not go with train_sets"),
        ({"pairs": 2, "test_sets": []}, "pairs = 2 would have no effect, since every set replaces it"),
        ({"min_length": 16}, "min_length = 16 would have no effect"),
    ],
)
def test_sets_that_cannot_be_made_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        cells(MIXTURE | changes)


def test_a_set_with_no_input_of_its_own_and_a_full_batch_are_refused():
    sets = [{"min_length": 1, "length": 5, "size": 500}, {"length": 5, "size": 500}]
    with pytest.raises(InputError, match="training set 2 has too few new inputs"):
        cells({"name": "parity", "train_sets": sets})
    with pytest.raises(InputError, match="a step reads only one of them"):
        cells(train={"batch_size": "full"})


def test_a_test_set_never_takes_a_default_in_which_the_training_sets_differ():
    with pytest.raises(InputError, match="every training set has its own pairs, so the test at_24 needs one too"):
        cells({key: value for key, value in MIXTURE.items() if key != "pairs"})


def test_a_set_that_contradicts_another_is_named_and_one_with_untrained_answers_is_warned_of():
    with pytest.raises(InputError, match=r"has two outputs: .* in the set at_group_Z6"):
        cells({"name": "word_problem", "length": 3, "test_sets": [{"group": "Z6", "size": 50}]})
    (cell,) = cells(MIXTURE | {"test_sets": [{"length": 16, "symbols": symbols, "size": 9} for symbols in (40, 80)]})
    assert list(warnings_of(cell)) == [
        "100% of the answers in the test set at_length_16_symbols_80 are tokens that are never an answer in training"
    ]


def test_settings_that_belong_together_are_one_axis():
    _, axis = parse_assignment("train_sets=[[{length=8,pairs=1,size=50}],[{length=16,pairs=4,size=50}]]")
    found = cells({"name": "mqar", "symbols": 40, "test_size": 20}, train_sets=axis)
    assert [shapes(cell.data.dataset, "train") for cell in found] == [[(50, 8, 1)], [(50, 16, 4)]]


@pytest.mark.slow
def test_each_test_set_is_a_column_and_in_a_plot_and_a_saved_model_scores_it_again(tmp_path):
    study = {
        "seeds": 3,
        "task": MIXTURE | {"train_sets": MIXTURE["train_sets"][::2], "metric": f"accuracy_{TESTS[0]}"},
        "model": {"kind": "decoder", "layers": 1, "d_model": 8, "heads": 1, "feed_forward": False},
        "train": {"epochs": 2, "batch_size": 16},
    }
    results = xorjax.sweep.run(study, out=tmp_path, quiet=True)
    columns = [f"accuracy_{test}" for test in TESTS]
    assert all(column in str(results) for column in columns)
    plotted = pd.read_csv(io.StringIO((tmp_path / "figures" / "test-sets.csv").read_text()))
    assert plotted.test_set.tolist() == ["length 16 pairs 2", "length 32 pairs 8"]
    np.testing.assert_allclose(plotted["mean"], results.runs[columns[:2]].mean(), atol=1e-5)

    (folder,) = (tmp_path / "models").iterdir()
    model = xorjax.minimal.load(folder)
    scores = model.evaluate()
    assert [scores[column] for column in columns] == pytest.approx([model.metrics[column] for column in columns])
    assert (
        xorjax.sweep.run(results.manifest["study"], out=tmp_path, quiet=True).manifest["timings"]["table"]["runs"] == 0
    )
