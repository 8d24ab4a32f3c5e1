"""Any run of a finished sweep becomes a model, wherever its folder, data and code have gone since."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.after.test_insides import Linen
from tests.helpers import RELEASED, contents
from tests.tiers import tiered
from xorjax.core.runs import columns_of, make_runs
from xorjax.store import collected
from xorjax.store.shards import append_shard, read_shards

TINY = {"layers": 1, "d_model": 8, "heads": 2, "d_ff": 8}
STUDY = """
seeds = [3, 11]
task = { name = "classification", train_file = "reviews.csv", test_file = "held.csv" }
model = { layers = 1, d_model = 8, heads = 2, d_ff = 8 }
train = { steps = 10, warmup = 2, metrics = { "code.py:top" = "higher" } }
case = [{ name = "007" }, { name = "=none", logit_bias = "code.py:decay", rate = 0.3, batch_size = "full" }]
"""
CODE = """
import jax.numpy as jnp

def decay(x, rate=0.1):
    at = jnp.arange(len(x))
    return -rate * jnp.abs(at[:, None] - at[None])

def top(logits, factor=2.0):
    return factor * logits.max(-1)
"""


def assert_gives_its_row(results, cell, seed):
    rows = results.runs[results.runs.seed == seed]
    model = results.model(cell=cell, seed=seed)
    figures = model.evaluate()
    assert list(figures) == list(model.metrics)
    assert figures == pytest.approx(rows.iloc[cell][list(figures)].to_dict(), rel=1e-4, abs=1e-6)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with data, code and results, what its sweep returned, and a copy from which to restore it."""
    project = tmp_path_factory.mktemp("project")
    header, *lines = (RELEASED / "reviews.csv").read_text().splitlines()
    (project / "reviews.csv").write_text("\n".join([header, *lines[8:]]))
    (project / "held.csv").write_text("\n".join([header, *lines[:8]]))
    (project / "code.py").write_text(CODE)
    (project / "study.toml").write_text(STUDY)
    results = xorjax.sweep.run(project / "study.toml", out=project / "results" / "study", quiet=True)
    return project, results, shutil.copytree(project, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


@pytest.fixture
def project(trained):
    place, _, copy = trained
    yield place
    shutil.copytree(copy, place, dirs_exist_ok=True)


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    "name", tiered(["block", "transformer", "decoder", "encoder_decoder", "plug_in"], quick=["block", "decoder"])
)
def test_every_run_of_a_released_folder_gives_its_row(released, name):
    before = contents(released)
    results = xorjax.sweep.load(released / name, files=released if name == "plug_in" else None)
    for cell in range(len(results.cells)):
        for seed in results.runs.seed.unique():
            assert_gives_its_row(results, cell, seed)
    assert (list(results.models), name in str(results)) == (results.manifest["models"], True)
    assert contents(released) == before


@pytest.mark.slow
def test_a_released_folder_with_tuning_gives_the_chosen_cells_and_corrects_its_wrong_figures(released):
    results = xorjax.sweep.load(released / "text")
    assert_gives_its_row(results, 1, 2)
    words = results.model(0, 1)
    with pytest.warns(UserWarning, match="correct those of the run's own row"):
        figures = words.evaluate()
    assert figures["nll"] > words.metrics["nll"] == pytest.approx(results.runs.nll[1])
    assert figures["loss"] == pytest.approx(words.metrics["loss"], rel=1e-4)


def test_a_released_folder_without_its_data_still_gives_every_model(released):
    intact = xorjax.sweep.load(released / "text").model(1, 1)
    (released / "trees.txt").unlink()
    model = xorjax.sweep.load(released / "text").model(1, 1)
    np.testing.assert_equal(model.params, intact.params)
    assert model.logits("oak").tolist() == intact.logits("oak").tolist()
    with pytest.raises(xorjax.CheckpointError, match=r"the data file trees\.txt is missing"):
        model.evaluate()


def test_a_released_folder_runs_no_code_that_merely_lies_beside_it(released):
    (released / "decay.py").write_text("raise SystemExit")
    results = xorjax.sweep.load(released / "plug_in")
    with pytest.raises(xorjax.CheckpointError, match=r"needs its logit bias 'decay\.py:decay', but .* is gone.*files="):
        results.model(0, 1)
    assert len(results.runs) == 2


@pytest.mark.slow
class TestAProject:
    def test_loading_gives_what_the_sweep_returned(self, trained, project):
        ran, loaded = trained[1], xorjax.sweep.load(project / "results/study")
        for name in ("runs", "cells", "curves", "predictions", "effects", "comparisons"):
            ours, theirs = (getattr(results, name) for results in (loaded, ran))
            ours, theirs = ours.where(ours.notna(), np.nan), theirs.where(theirs.notna(), np.nan)
            pd.testing.assert_frame_equal(ours, theirs, check_dtype=name != "predictions")
        assert (loaded.tuning, loaded.cells.case.tolist()) == (None, ["007", "=none"])
        assert loaded.manifest == json.loads(json.dumps(ran.manifest))
        for cell, seed in [(0, 3), (1, 11)]:
            np.testing.assert_equal(loaded.model(cell, seed).params, ran.model(cell, seed).params)
            assert_gives_its_row(loaded, cell, seed)
            assert_gives_its_row(ran, cell, seed)
        for name, model in loaded.models.items():
            assert model.evaluate() == pytest.approx(ran.models[name].metrics, rel=1e-4)

    def test_a_moved_project_finds_its_data_and_runs_its_code_only_when_asked(self, project, tmp_path):
        moved = Path(shutil.move(project, tmp_path / "moved"))
        results = xorjax.sweep.load(moved / "results/study")
        with pytest.warns(UserWarning, match=r"a metric is left out: .*code\.py is gone"):
            assert results.model(0, 3).evaluate().keys() == results.model(0, 3).metrics.keys() - {
                "top",
                "validation_top",
            }
        with pytest.raises(xorjax.CheckpointError, match=r"needs its logit bias .*code\.py is gone"):
            results.model(1, 3).predict(["good"])
        assert_gives_its_row(xorjax.sweep.load(moved / "results/study", files=moved), 1, 3)
        plug_ins = [f"{moved}/code.py:{name}" for name in ("top", "decay")]
        assert_gives_its_row(xorjax.sweep.load(moved / "results/study", plug_ins=plug_ins), 1, 3)

    def test_a_changed_file_is_named_and_the_model_still_predicts(self, trained, project):
        held = project / "held.csv"
        held.write_bytes(held.read_bytes().replace(b"\n", b"\r\n"))
        assert_gives_its_row(xorjax.sweep.load(project / "results/study"), 0, 3)

        held.write_text("\n".join(held.read_text().splitlines()[:-1]))
        model = xorjax.sweep.load(project / "results/study").model(0, 3)
        with pytest.raises(xorjax.CheckpointError, match=rf"^the data file {held} has changed"):
            model.evaluate()
        with pytest.raises(xorjax.CheckpointError, match=rf"^the data file {held} has changed"):
            xorjax.minimal.fit(init=model)
        np.testing.assert_array_equal(model.predict_proba([""]), trained[1].model(0, 3).predict_proba([""]))

    def test_changed_code_is_not_run(self, project):
        (project / "code.py").write_text("raise SystemExit")
        with pytest.raises(xorjax.CheckpointError, match=r"code\.py has changed"):
            xorjax.sweep.load(project / "results/study").model(1, 3).logits(["good"])

    def test_the_catalogue_of_another_study_is_ignored(self, trained, project):
        path = project / "results/study/manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"name": "other"}))
        (project / "results/study/store/cells.jsonl.gz").touch()
        model = xorjax.sweep.load(project / "results/study", files=project).model(1, 11)
        np.testing.assert_equal(model.params, trained[1].model(1, 11).params)

    def test_damage_is_named(self, project):
        folder = project / "results/study"
        results = xorjax.sweep.load(folder)
        (folder / "runs.csv").write_text((folder / "runs.csv").read_text().replace(",", ";"))
        with pytest.raises(xorjax.InputError, match=r"runs\.csv: it is not as the sweep wrote it"):
            _ = results.runs
        for shard in (folder / "store").glob("*.npz"):
            content = bytearray(shard.read_bytes())
            content[len(content) // 2] ^= 1
            shard.write_bytes(content)
        with pytest.raises(xorjax.CheckpointError, match="no undamaged copy of this run"):
            results.model(0, 3)
        (folder / "manifest.json").write_text(json.dumps(results.manifest | {"name": "other"}))
        with pytest.raises(xorjax.InputError, match="written again since it was loaded"):
            _ = results.cells

    def test_a_store_ten_times_as_large_takes_no_more_memory(self, project, tmp_path):
        def peak(copies):
            folder = shutil.copytree(project / "results/study", tmp_path / str(copies))
            cell_ids = results._cell_ids()
            for shard in list(read_shards(folder / "store", cell_ids, [3, 11])):
                shard.path.unlink()
                append_shard(folder / "store", {key: padded(runs, copies) for key, runs in shard.runs.items()}, {})
            tracemalloc.start()
            xorjax.sweep.load(folder).model(1, 11)
            found = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return found

        def padded(runs, copies):
            others = np.tile(runs, copies)
            return np.concatenate([make_runs(columns_of(others) | {"seed": others["seed"] + 100}), runs])

        results = xorjax.sweep.run(project / "study.toml", out=project / "results/study", quiet=True)
        small, large = peak(100), peak(1000)
        assert large < 1.2 * small


@pytest.mark.parametrize("in_memory_bytes", [2**20, 1])
def test_a_sweep_without_a_folder_holds_every_run(monkeypatch, in_memory_bytes):
    monkeypatch.setattr(collected, "_IN_MEMORY_BYTES", in_memory_bytes)
    study = {"seeds": 3, "second_try": False, "train": {"steps": 20}, "grid": {"d_k": [2, 3]}}
    results = pickle.loads(pickle.dumps(xorjax.sweep.run(study, quiet=True)))
    assert results.runs.loss.nunique() == 6
    for cell, seed in np.ndindex(2, 3):
        assert_gives_its_row(results, cell, seed)


STUDIES = {
    "decoded, at other lengths, by the best checkpoint": {
        "task": {
            "name": "reverse",
            "length": 3,
            "min_length": 2,
            "test_lengths": [5],
            "train_size": 60,
            "test_size": 9,
        },
        "model": TINY | {"kind": "decoder", "d_model": 16, "attention": "relu"},
        "train": {"beam": 2, "checkpoint": "best", "diagnostics": True},
    },
    "a regression, by a module of one's own": {
        "task": {"name": "regression", "train_file": "numbers.csv", "input": ["a", "b"], "output": "y"},
        "model": {"kind": Linen},
    },
    "averaged, on a table": {
        "task": {"name": "parity:3"},
        "model": TINY | {"kind": "encoder"},
        "train": {"average_last": 3, "curve_examples": 4},
    },
    "pairs of text": {
        "task": {
            "name": "pairs",
            "train_file": str(RELEASED / "reviews.csv"),
            "metric": "bleu",
            "bleu_tokeniser": "char",
            "buckets": 1,
        },
        "model": TINY,
    },
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("plain_figures")
@pytest.mark.parametrize("name", STUDIES)
def test_evaluating_gives_the_row_of_every_kind_of_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("aby")).to_csv("numbers.csv", index=False)
    run = {"seeds": 2, "steps": 12, "settings": {"warmup": 2}, "quiet": True}
    xorjax.sweep.run(STUDIES[name], out=tmp_path, **run)
    assert_gives_its_row(xorjax.sweep.load(tmp_path, plug_ins=[Linen]), 0, 1)


@pytest.mark.parametrize(
    ("cell", "seed", "message"),
    [(-1, 0, "from 0 to 0"), (True, 0, "a row of cells.csv"), (0, 2, "seeds are 0 to 1"), (0, "0", "seed = '0'")],
)
def test_a_run_that_the_study_lacks_is_refused(cell, seed, message):
    with pytest.raises(xorjax.InputError, match=message):
        xorjax.sweep.load(RELEASED / "plug_in").model(cell, seed)


def test_what_is_no_finished_sweep_is_refused(released):
    with pytest.raises(xorjax.InputError, match=r"nothing to load at .* Did you mean .*block\?"):
        xorjax.sweep.load(released)
    with pytest.raises(xorjax.InputError, match="expected the folder in which the data and the code lie"):
        xorjax.sweep.load(released / "text", files=released / "trees.txt")
    (released / "block/store/xorjax.json").write_text('{"kind": "xorjax output folder", "format_version": 99}')
    with pytest.raises(xorjax.CheckpointError, match="from a newer xorjax"):
        xorjax.sweep.load(released / "block")
