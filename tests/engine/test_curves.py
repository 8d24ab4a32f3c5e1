import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xorjax
from tests.helpers import cpu_trainer, transformer_cells
from xorjax.core.errors import InputError
from xorjax.core.runs import columns_of, curve_steps, make_runs
from xorjax.engine.devices import widest_lanes
from xorjax.engine.plan import Job
from xorjax.runner.options import load_study
from xorjax.store.shards import append_shard, read_shards
from xorjax.study.sequences import solved_steps
from xorjax.training.planning import make_group, make_plan

CLOSELY = {"curve_points": 37, "curve_spacing": "log", "curve_examples": "all"}
ADDING = {
    "seeds": 2,
    "task": {"name": "modular_addition", "modulus": 7, "train_fraction": 0.6, "metric": "accuracy", "threshold": 0.2},
    "model": {"kind": "decoder", "layers": 1, "d_model": 8, "heads": 2, "frozen": ["q"]},
    "train": {"steps": 60, "batch_size": "full", "warmup": 0, "learning_rate": 0.02, "curve_examples": "all"},
}


def among_two(logits, targets):
    """It sorts, which generated code cannot."""
    return (jnp.argsort(-logits, 1)[:, :2] == targets[:, None]).any(1)


@given(st.integers(1, 10**7), st.integers(2, 10_001).filter(lambda n: n != 21), st.sampled_from(["linear", "log"]))
def test_there_are_as_many_points_as_were_asked_for_from_the_first_step_to_the_last(steps, points, spacing):
    at = curve_steps(steps, points, spacing)
    assert (len(at), at[0], at[-1]) == (min(points, steps + 1), 0, steps)
    assert np.diff(at).min() >= 1
    assert spacing == "log" or np.ptp(np.diff(at)) <= 1


def test_logarithmic_points_keep_a_ratio():
    assert curve_steps(10_000, 6, "log").tolist() == [0, 1, 10, 100, 1000, 10_000]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "seeds"),
    [({"checkpoint": "best", "learning_rate": 0.3}, 2), ({"average_last": 3}, 2), ({"steps": 3000}, 32)],
    ids=["the best checkpoint", "an average", "generated code"],
)
def test_watching_more_closely_changes_no_bit_of_the_training(train, seeds):
    trained, train = [], {"steps": 130} | train
    for watching in ({}, CLOSELY | {"metrics": {among_two: "higher"}}):
        (cell,), trainer = transformer_cells({"dropout": 0.1}, train | watching), cpu_trainer()
        runs = trainer.train([cell], range(seeds), "table")[cell.id].runs
        trained.append((runs["params"], runs["metrics"]["nll"], trainer.backends))
    (params, nll, backends), (watched_params, watched_nll, watched_backends) = trained
    assert params.tobytes() == watched_params.tobytes()
    np.testing.assert_allclose(nll, watched_nll, rtol=1e-5)
    assert backends == watched_backends
    assert next(iter(backends)).startswith("simd") == (seeds > 2 and widest_lanes().width > 0)
    assert runs["curves"]["validation_among_two"].shape == (seeds, 37)


@pytest.mark.parametrize("curve_points", [2, 21, 101])
def test_the_average_is_of_the_last_twentieths_of_the_training_whatever_the_curves(curve_points):
    (cell,) = transformer_cells(train={"steps": 100, "average_last": 3, "curve_points": curve_points})
    group = make_group([cell])
    shares = {step: share for step, share in zip(group.loop.points, group.loop.average_shares, strict=True) if share}
    assert shares == pytest.approx(dict.fromkeys([90, 95, 100], 1 / 3))


def test_watching_more_closely_changes_no_plan():
    def planned(watching, seeds):
        (cell,) = transformer_cells(train={"steps": 400} | watching)
        (program,) = make_plan([Job(cell, np.arange(seeds, dtype=np.uint32))], cpu_trainer().hardware)
        return dataclasses.replace(program.plans[0], group=None, jobs=()), program.mesh_rows, program.calls

    for seeds in (1, 4, 16, 200):
        assert planned({}, seeds) == planned(CLOSELY | {"curve_points": 401}, seeds)


@pytest.fixture(scope="module")
def adding():
    watching = {"curve_points": 31, "metrics": {among_two: "higher"}}
    return xorjax.sweep.run(ADDING | {"train": ADDING["train"] | watching}, quiet=True)


def test_the_last_point_describes_the_saved_model(adding):
    (model,), (cell,) = adding.models.values(), load_study(ADDING, None).cells
    last = adding.curves[adding.curves.seed == model.seed].iloc[-1]
    squares = sum(
        (tensor.astype(float) ** 2).sum() for name, tensor in model.params.items() if cell.tensors[name].trains
    )
    assert not all(tensor.trains for tensor in cell.tensors.values())
    assert last.weight_norm == pytest.approx(np.sqrt(squares), rel=1e-5)

    def ranks_of_the_truth(split):
        pairs = [list(map(int, cell.data.layout.names(row[:2]))) for row in cell.data.dataset.splits[split][0].tokens]
        shares = model.predict_proba(pairs)
        return np.array([(own > own[sum(pair) % 7]).sum() for own, pair in zip(shares, pairs, strict=True)])

    assert last.train_accuracy == pytest.approx((ranks_of_the_truth("train") == 0).mean())
    assert last.validation_among_two == pytest.approx((ranks_of_the_truth("validation") < 2).mean())


def test_solved_step_is_the_first_point_at_the_threshold(adding):
    assert adding.curves.step.tolist() == 2 * list(range(0, 61, 2))
    firsts = adding.curves[adding.curves.validation_accuracy >= 0.1999].groupby("seed").step.min()
    assert len(firsts)
    np.testing.assert_array_equal(adding.runs.solved_step, firsts.reindex([0, 1]))


def runs_with(**curves):
    points = {name: np.array(values, np.float32) for name, values in curves.items()}
    return make_runs({"curves": {"loss": np.ones((3, 3), np.float32)} | points})


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"metric": "nll", "threshold": 1.0}, [10, np.inf, 0]),
        ({"metric": "perplexity", "threshold": 8.0}, [0, 20, 0]),
        ({"metric": "accuracy", "threshold": 0.99}, [20, np.inf, np.inf]),
        ({"metric": "token_f1"}, None),
        ({"metric": "accuracy_at_6", "test_lengths": [6]}, None),
    ],
)
def test_solved_step_follows_the_tasks_metric(task, expected):
    (cell,) = transformer_cells(train={"curve_points": 3}, task=task)
    # The last run diverges, after which its answers may be right by chance.
    runs = runs_with(
        loss=[[1, 1, 1], [1, 1, 1], [1, np.nan, np.nan]],
        validation_nll=[[2, 1, 3], [3, 3, 2], [0.5, np.nan, np.nan]],
        validation_accuracy=[[0, 0.5, 0.99], [0, 0.98, 0.98], [0, 1, 1]],
    )
    np.testing.assert_array_equal(solved_steps(cell, runs), expected)


def without(runs, field, name):
    return make_runs(columns_of(runs) | {field: {key: x for key, x in columns_of(runs[field]).items() if key != name}})


@pytest.mark.slow
def test_a_metric_that_stored_runs_lack_is_measured_on_their_weights(tmp_path):
    (cell,) = transformer_cells({"kind": "decoder"})
    trained = cpu_trainer().train([cell], [0, 1, 2], "table")[cell.id].runs
    cpu_trainer(store=tmp_path).train([cell], [0, 1], "table")
    (shard,) = read_shards(tmp_path, [cell.id], [0, 1])
    shard.path.unlink()
    append_shard(tmp_path, {cell.id: without(shard.runs[cell.id], "metrics", "token_f1")}, {})

    trainer = cpu_trainer(store=tmp_path)
    again = trainer.train([cell], [0, 1, 2], "table")[cell.id].runs
    assert (trainer.timings["table"].reused_runs, trainer.timings["table"].runs) == (2, 1)
    assert again.dtype == trained.dtype
    assert trained["metrics"]["token_f1"].all()
    np.testing.assert_allclose(again["metrics"]["token_f1"], trained["metrics"]["token_f1"], rtol=1e-5)


@pytest.mark.slow
def test_runs_that_were_stored_without_a_curve_are_not_reused(tmp_path):
    (cell,) = transformer_cells()
    new = cpu_trainer().train([cell], [0], "table")[cell.id].kept
    append_shard(tmp_path, {cell.id: without(new, "curves", "weight_norm")}, {})
    stored = cpu_trainer(store=tmp_path).plan([cell], [0]).stored
    assert (len(stored), stored.retraining_reasons) == (0, {"they were stored without weight_norm": 1})
    append_shard(tmp_path, {cell.id: new}, {})
    assert len(cpu_trainer(store=tmp_path).plan([cell], [0]).stored) == 1


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"curve_points": 1}, "curve_points = 1: should be greater than or equal to 2"),
        ({"curve_points": 10**6}, "less than or equal to 10001"),
        ({"curve_spacing": "geometric"}, "should be 'linear' or 'log'"),
        ({"curve_examples": "full"}, 'whole number from 1 to 1,000,000, or "all"'),
        ({"batch_size": "all"}, 'whole number from 1 to 1,000,000, or "full"'),
        ({"batch_size": True}, 'or "full"'),
    ],
)
def test_bad_values_are_named(train, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(train=train)
