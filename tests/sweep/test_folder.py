import csv

import pandas as pd
import pytest

import xorjax
from tests.helpers import FIVE_PARAMETERS
from xorjax import InputError
from xorjax.store.folder import claimed

pytestmark = pytest.mark.usefixtures("plain_figures")

STUDY = {"seeds": 3, "second_try": False, "train": {"steps": 200}, "grid": {"d_k": [2, 3]}}


def run(out, study=STUDY, **options):
    return xorjax.sweep.run(study, out=out, quiet=True, **options)


def trained_and_reused(results):
    table = results.manifest["timings"]["table"]
    return table["runs"], table["reused_runs"]


def test_a_rerun_trains_only_what_is_missing_and_appends(tmp_path):
    first = run(tmp_path)
    shards = {path: path.read_bytes() for path in (tmp_path / "store").glob("*.npz")}
    again, more, changed = run(tmp_path), run(tmp_path, seeds=5), run(tmp_path, settings={"learning_rate": 0.02})
    assert list(map(trained_and_reused, (first, again, more, changed))) == [(6, 0), (0, 6), (4, 6), (6, 0)]
    pd.testing.assert_frame_equal(again.runs, first.runs)
    pd.testing.assert_frame_equal(more.runs, run(None, seeds=5).runs)
    assert again.manifest["reused_from"][0]["device"] == first.manifest["device"]
    assert all(path.read_bytes() == content for path, content in shards.items())


def test_the_saved_model_is_the_best_of_all_runs_whichever_were_stored_first(tmp_path):
    ((name, best),) = run(None).models.items()
    run(tmp_path, seeds=[best.seed])
    assert run(tmp_path).models[name].seed == best.seed


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-40], lambda b: b"", lambda b: b[:700] + bytes([b[700] ^ 1]) + b[701:]]
)
def test_a_damaged_shard_is_reported_and_trained_again(tmp_path, capsys, damage):
    first = run(tmp_path)
    (shard,) = (tmp_path / "store").glob("*.npz")
    shard.write_bytes(damage(shard.read_bytes()))
    pd.testing.assert_frame_equal(run(tmp_path).runs, first.runs)
    assert "is damaged" in capsys.readouterr().err


def test_other_files_in_the_folder_are_kept(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    run(tmp_path)
    assert (tmp_path / "thesis.tex").read_text() == "mine"


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("name", ["runs.csv", "manifest.json", "models/mine.pt", "store/data"])
def test_a_folder_whose_files_would_be_replaced_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match="xorjax did not write"):
        run(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.usefixtures("no_training")
def test_a_second_writer_and_a_newer_folder_are_refused(tmp_path):
    with claimed(tmp_path), pytest.raises(InputError, match="another sweep"):
        run(tmp_path)
    (tmp_path / "store" / "xorjax.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer xorjax"):
        run(tmp_path)


def test_users_text_stays_text(tmp_path):
    names = ["=1+1", "[bold]x", 'a,"b"', "\x1b[31m", "결과", "NA", "null", "007"]
    results = run(tmp_path, STUDY | {"case": [{"name": name} for name in names]})
    with (tmp_path / "cells.csv").open(encoding="utf-8", newline="") as file:
        assert [row["case"] for row in csv.DictReader(file)][: len(names)] == ["'=1+1", *names[1:]]
    for table in (results.cells, xorjax.sweep.load(tmp_path).cells):
        assert table.case.tolist() == 2 * names
    assert "[bold]x" in str(results)
    assert "\x1b" not in str(results)


def test_the_second_try_finds_a_witness_without_touching_the_success_rate(tmp_path):
    results = run(tmp_path, {"seeds": 4, "model": FIVE_PARAMETERS, "train": {"learning_rate": 1e-6}})
    (cell,) = results.cells.itertuples()
    assert (cell.verdict, cell.witness, cell.solved_seeds, len(results.runs)) == ("solved", "search", 0, 4)
    assert xorjax.minimal.load(tmp_path / "models" / cell.saved_as).solved


def test_diverged_runs_are_counted_and_shown():
    results = run(None, settings={"learning_rate": 1e30, "layer_norm": False, "softmax": False})
    assert set(results.runs.status) == {"diverged"}
    assert results.cells.verdict.tolist() == ["not_found"] * 2
    assert "6 runs diverged" in str(results)


@pytest.mark.slow
def test_each_task_gets_its_own_smallest_model():
    grid = {"task": ["and", "xor", "table:0011"], "bias": [True, False], "softmax": [True, False], "d_k": [1]}
    results = run(None, {"seeds": 8, "model": FIVE_PARAMETERS | {"softmax": True}, "grid": grid})
    smallest = results.cells.query("smallest")
    assert dict(zip(smallest["task.name"], smallest.num_params, strict=True)) == {"and": 2, "xor": 5, "table:0011": 2}
