"""Which examples train: `train_fraction`, full batches and curricula."""

import jax
import numpy as np
import pytest

from tests.helpers import one_learner, transformer_cells
from xorjax.core.errors import InputError
from xorjax.runner.options import load_study
from xorjax.study import describing
from xorjax.tasks.encoding import PAD
from xorjax.training.planning import make_group

FULL = {"batch_size": "full"}
WIDE = {"name": "copy", "min_length": 1, "length": 40, "train_size": 3000, "buckets": 4}


def listing(**task):
    (cell,) = load_study({"task": task, "model": {"kind": "encoder"}}, None).cells
    return cell.data.dataset


def inputs_of(data, split):
    return {tuple(row) for bucket in data.splits[split] for row in bucket.tokens.tolist()}


def drawn(cell, steps):
    """The examples that count in each step's batch, as tuples of ids."""
    group = make_group([cell])
    learner, batches = one_learner(group, cell), []
    draws = [jax.jit(lambda step, b=b: learner.batch(step, b).examples) for b in range(group.loop.buckets)]
    for step, bucket in zip(steps, jax.vmap(learner.bucket)(np.array(steps, np.int32)), strict=True):
        _, tokens, targets = jax.device_get(draws[bucket](np.int32(step)))
        batches.append([tuple(row[row != PAD]) for row, own in zip(tokens, targets, strict=True) if own.any()])
    return batches


@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.5, 0.7, 0.95])
@pytest.mark.parametrize(("task", "total"), [({"name": "modular_addition"}, 961), ({"name": "parity:8"}, 256)])
def test_a_fraction_of_all_inputs_trains_and_the_rest_is_held_out(task, total, fraction):
    splits = [inputs_of(listing(**task, train_fraction=fraction), name) for name in ("train", "validation", "test")]
    assert len(splits[0]) == round(fraction * total)
    assert len(set.union(*splits)) == sum(map(len, splits)) == total
    assert abs(len(splits[1]) - len(splits[2])) <= 1


def test_a_larger_fraction_only_adds_training_inputs():
    less, more = (inputs_of(listing(name="modular_addition", train_fraction=share), "train") for share in (0.3, 0.4))
    assert less < more


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"name": "copy", "train_fraction": 0.5}, "does not list them.*Set train_size"),
        ({"name": "modular_addition", "train_fraction": 30}, "less than 1"),
        ({"name": "modular_addition", "train_fraction": 0.5, "train_size": 9}, "no held_out or train_size"),
        ({"name": "xor", "train_fraction": 0.75}, "'validation' is empty.*train_fraction"),
    ],
)
def test_a_fraction_that_cannot_apply_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        listing(**task)


def test_a_full_batch_is_every_example_once_even_where_lengths_have_buckets():
    (bucketed,), (cell,) = (transformer_cells(train={"batch_size": size}, task=WIDE) for size in (8, "full"))
    assert len(bucketed.data.dataset.splits["train"]) > 1
    for batch in drawn(cell, [0, 7]):
        assert len(batch) == len(set(batch)) == 3000


@pytest.mark.parametrize(
    ("task", "batch_size"), [({}, 8), ({}, "full"), (WIDE, 8), pytest.param(WIDE, 700, marks=pytest.mark.slow)]
)
def test_each_stage_draws_all_its_lengths_and_no_longer_ones(task, batch_size):
    train = {"steps": 90, "batch_size": batch_size, "curriculum": [[0, 2], [30, 3], [60, 99]]}
    (cell,) = transformer_cells(train=train, task=task)
    batches = drawn(cell, range(90))
    longest = [max(len(example) for batch in batches[first : first + 30] for example in batch) for first in (0, 30, 60)]
    assert longest[:2] == [2, 3]
    assert longest[2] >= 0.9 * cell.task.length
    assert all(batches)
    (plain,) = transformer_cells(train=train | {"curriculum": []}, task=task)
    assert batches[60:] == drawn(plain, range(60, 90))
    assert plain.data.digest == cell.data.digest
    assert plain.id != cell.id


def test_a_stage_counts_lengths_as_the_task_does():
    task = {"name": "addition", "min_length": 1, "length": 3}
    (cell,) = transformer_cells({"kind": "decoder"}, {"curriculum": [[0, 2]]}, task)
    # Two numbers of two digits, a plus, the mark, and a sum of three digits.
    assert max(len(example) for batch in drawn(cell, range(10)) for example in batch) == 9
    assert describing.trained_lengths(cell) == (1, 2)
    used = sum(len(example) <= 9 for example in drawn(transformer_cells({"kind": "decoder"}, FULL, task)[0], [0])[0])
    assert f"{used} examples of length 1 to 2 for training" in describing.question(cell)[1]
    assert "the curriculum stops at length 2" in next(iter(describing.warnings_of(cell)))


def test_a_curriculum_is_one_value_and_a_list_of_them_is_an_axis():
    stages = [[0, 2], [500, 4]]
    task = {"name": "copy", "min_length": 2, "length": 4, "train_size": 50, "test_size": 10}
    study = {"task": task, "model": {"kind": "encoder"}}
    assert [cell.train.curriculum for cell in load_study(study, {"curriculum": stages}).cells] == [((0, 2), (500, 4))]
    varied = load_study(study | {"baseline": {"curriculum": []}}, {"curriculum": [[], stages]})
    assert [len(cell.train.curriculum) for cell in varied.cells] == [0, 2]
    assert "stage from step 500 never starts" in next(
        iter(describing.warnings_of(load_study(study, {"curriculum": stages, "steps": 500}).cells[0]))
    )


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([0, 3], "pairs of a first step and a longest length"),
        ([[0, 2.5]], "pairs of a first step and a longest length"),
        ([[5, 3]], "must start at step 0"),
        ([[0, 3], [9, 4], [9, 5]], "a later step"),
        ([[0, 0]], "lengths must be from 1"),
        ([[0, 1]], "shortest training example has 2.*min_length"),
    ],
)
def test_a_bad_curriculum_is_named(stages, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(train={"curriculum": stages})


@pytest.mark.parametrize("train", [{"batch_size": "full"}, {"curriculum": [[0, 4]]}])
def test_running_text_has_neither(train, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefg " * 200)
    with pytest.raises(InputError, match="does not apply to running text"):
        load_study({"task": {"name": "text", "train_file": str(tmp_path / "a.txt")}, "train": train}, None)
