"""No command deletes or overwrites what was edited, and a folder never holds files of two studies."""

import dataclasses
import errno
import fcntl
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import xorjax
from tests.planted import TINY, planted_sweep
from tests.tiers import tiered
from xorjax.store.folder import claimed

pytestmark = pytest.mark.usefixtures("plain_figures")

TRANSFORMER = TINY | {"seeds": 3, "grid": {"heads": [1, 2]}, "baseline": {"heads": 1}}
BLOCK = {"seeds": 3, "second_try": False, "train": {"steps": 200}, "grid": {"d_k": [2, 3]}}
REPORT_FILES = ["effects.csv", "report.html", "figures/grid.svg", "tables/cells.tex"]


def transformer_sweep(out, **changes):
    return planted_sweep(TRANSFORMER | changes, lambda cell, seeds: (1 / (1 + seeds), 0.5 + seeds / 100), out)


def block_sweep(out):
    return xorjax.sweep.run(BLOCK, out=out, quiet=True)


def derived(folder):
    """Reads the files outside the store, apart from those that were set aside."""
    paths = (path.relative_to(folder) for path in folder.rglob("[!.]*") if path.is_file())
    return {
        path.as_posix(): (folder / path).read_bytes() for path in paths if path.parts[0] not in ("store", "set-aside")
    }


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def edit(folder, names, text=b"\nmine"):
    for name in names:
        (folder / name).write_bytes((folder / name).read_bytes() + text)
    return {name: (folder / name).read_bytes() for name in names}


def test_a_sweep_sets_every_edited_file_aside_and_each_time_in_a_new_place(tmp_path, capsys):
    (model,) = transformer_sweep(tmp_path).models
    names = ["cells.csv", "runs.csv", "curves.csv", "manifest.json", *REPORT_FILES]
    written, edits = derived(tmp_path), {}
    for number in "12":
        edits[number] = edit(tmp_path, names, number.encode())
        transformer_sweep(tmp_path)
        assert f"set aside in {tmp_path / 'set-aside' / number} " in capsys.readouterr().err
        assert f"set-aside/{number}" in str(xorjax.sweep.load(tmp_path).manifest["warnings"])
    assert {number: derived(tmp_path / "set-aside" / number) for number in "12"} == edits
    assert all((tmp_path / name).read_bytes() == written[name] for name in names if name != "manifest.json")

    transformer_sweep(tmp_path, seeds=4)
    assert (capsys.readouterr().err, names_in(tmp_path / "set-aside")) == ("", ["1", "2"])
    assert xorjax.minimal.load(tmp_path / "models" / model).seed == 3


@pytest.mark.parametrize("name", ["report", "compare"])
def test_a_new_report_sets_aside_only_what_it_replaces(tmp_path, command, name):
    transformer_sweep(tmp_path / "report")
    shutil.copy(tmp_path / "report/runs.csv", "mine.csv")
    arguments = ["report", "report"] if name == "report" else ["compare", "mine.csv", "--metric", "nll", "--out", name]
    assert command(*arguments)[0] == 0
    folder = tmp_path / name
    (folder / "runs.csv").write_text("mine")
    written, edited = derived(folder), edit(folder, REPORT_FILES)
    status, _, errors = command(*arguments, "--quiet")
    assert (status, derived(folder), derived(folder / "set-aside/1")) == (0, written, edited)
    assert f"set aside in {name}/set-aside/1 " in errors


def test_a_damaged_list_of_digests_loses_no_edit_and_leaves_no_old_figure(tmp_path):
    transformer_sweep(tmp_path)
    edited = edit(tmp_path, ["figures/comparisons.svg"])
    (tmp_path / "store/files.json").write_text("{")
    transformer_sweep(tmp_path, baseline={})
    assert not [name for name in derived(tmp_path) if "comparisons" in name]
    assert edited.items() <= derived(tmp_path / "set-aside/1").items()


def test_a_model_that_was_saved_over_a_sweeps_is_set_aside_and_other_models_stay(tmp_path):
    ((name, model),) = transformer_sweep(tmp_path).models.items()
    tuned = dataclasses.replace(model, params={key: tensor + 1 for key, tensor in model.params.items()})
    tuned.save(tmp_path / "models" / name)
    tuned.save(tmp_path / "models/mine")
    (tmp_path / "models" / name / "notes.txt").write_text("mine")
    transformer_sweep(tmp_path)
    for place, expected in {f"models/{name}": model, f"set-aside/1/models/{name}": tuned, "models/mine": tuned}.items():
        np.testing.assert_equal(xorjax.minimal.load(tmp_path / place).params, expected.params)
    assert (tmp_path / "models" / name / "notes.txt").read_text() == "mine"


def test_saving_sets_an_edited_model_aside(small_model, tmp_path, capsys):
    small_model.save(tmp_path)
    index = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(index | {"note": "mine"}))
    edited = derived(tmp_path)
    small_model.save(tmp_path)
    assert derived(tmp_path / "set-aside/1") == edited
    assert str(tmp_path / "set-aside/1") in capsys.readouterr().err
    assert xorjax.minimal.load(tmp_path).note == small_model.note


def test_fit_sets_another_model_aside_with_its_search_but_not_the_same_one(small_model, tmp_path, capsys):
    small_model.save(tmp_path)
    (tmp_path / "search").mkdir()
    (tmp_path / "search/searched.csv").write_text("outcome\nsolved\n")
    earlier = derived(tmp_path)
    for _ in range(2):
        config = {"d_k": 2, "softmax": False, "layer_norm": False}
        xorjax.minimal.fit(config=config, seeds=[5, 6], steps=300, out=tmp_path)
    assert (names_in(tmp_path / "set-aside"), derived(tmp_path / "set-aside/1")) == (["1"], earlier)
    assert str(tmp_path / "set-aside/1") in capsys.readouterr().err
    assert xorjax.minimal.load(tmp_path).seed in (5, 6)


@pytest.fixture
def studies(tmp_path):
    """The files of a Transformer study in `out`, and those that a block study has in a folder of its own."""
    transformer_sweep(tmp_path / "out")
    block_sweep(tmp_path / "alone")
    return derived(tmp_path / "out"), derived(tmp_path / "alone")


def tables(files):
    return {name: content for name, content in files.items() if name.endswith((".csv", ".tex", ".md", ".html"))}


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_files_of_one_study(tmp_path, studies, monkeypatch):
    """What the folder holds before each write, rename and removal is what a kill just then would leave."""
    (old, new), folder, moments = studies, tmp_path / "out", []

    def watching(function):
        def watched(*arguments, **options):
            if str(folder) in str(arguments):
                moments.append((derived(folder), (folder / "store/latest.snapshot").exists()))
            return function(*arguments, **options)

        return watched

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, watching(getattr(os, name)))
        results = block_sweep(folder)
    assert "curves.csv" in old.keys() - new.keys()
    assert tables(derived(folder)) == tables(new)
    assert names_in(folder / "models") == sorted(results.models)
    assert derived(folder / "set-aside/1") == {name: old[name] for name in old if name.startswith("models/")}
    assert len(moments) > len(old)
    for files, is_finished in moments:
        assert files.items() <= old.items() or not (files.items() - new.items()) & old.items()
        assert tables(files).items() <= tables(old).items() or tables(files).items() <= tables(new).items()
        assert not is_finished or {"cells.csv", "runs.csv", "manifest.json"} <= files.keys()


@pytest.mark.parametrize(
    "name", tiered(["runs.csv", "model.json", "latest.snapshot", "report.html"], slow=["model.json", "report.html"])
)
def test_a_full_disk_is_named_and_leaves_one_studys_tables(tmp_path, studies, monkeypatch, capsys, name):
    (old, new), folder = studies, tmp_path / "out"

    def sync(descriptor):
        if any(folder.rglob(f".{name}.*.partial")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        if name == "report.html":
            block_sweep(folder)
            assert "report.html" in capsys.readouterr().err
            assert tables(derived(folder)) == {key: new[key] for key in ("cells.csv", "runs.csv", "effects.csv")}
        else:
            with pytest.raises(OSError, match=f"No space left on device: '{folder}/.*{name}'"):
                block_sweep(folder)
            assert derived(folder) == old
    block_sweep(folder)
    assert tables(derived(folder)) == tables(new)


def test_sorting_cells_csv_does_not_change_which_cell_a_row_names(tmp_path):
    transformer_sweep(tmp_path)
    pd.read_csv(tmp_path / "cells.csv")[::-1].to_csv(tmp_path / "cells.csv", index=False)
    assert xorjax.sweep.load(tmp_path).cells.heads.tolist() == [1, 2]


def test_a_file_system_without_locks_works_and_still_keeps_a_second_writer_out(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with claimed(tmp_path), pytest.raises(xorjax.InputError, match=r"another sweep .* delete .*\.in-use"):
        transformer_sweep(tmp_path)
    assert len(transformer_sweep(tmp_path).runs) == 6
