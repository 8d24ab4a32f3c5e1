"""What the command does to an output folder, and what it says when it cannot."""

import re
from pathlib import Path

import pandas as pd
import pytest

import xorjax
from tests.families.own_modules import Attending
from xorjax.core.errors import InputError

pytestmark = pytest.mark.usefixtures("plain_figures")


def page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.usefixtures("no_training")
def test_the_section_outlives_a_new_report_but_not_a_new_sweep(released, command):
    folder = released / "decoder"
    status, screen, errors = command("knockout", folder, "--cells", "0", "--quiet")
    assert (status, errors) == (0, "")
    assert "decoder.0.ff" in screen
    assert "knockouts.csv, head_sets.csv, and the report" in screen
    table = pd.read_csv(folder / "knockouts.csv")
    assert table.seed.tolist() == [0] * 4 + [1] * 4
    assert table.type.tolist()[:4] == ["attention", "head", "head", "feed_forward"]
    assert len(pd.read_csv(folder / "head_sets.csv")) == 2

    written = page(folder)
    assert "<h2>Knock-outs</h2>" in written
    assert command("report", folder, "--quiet")[0] == 0
    assert page(folder) == written

    xorjax.sweep.run(released / "decoder.toml", seeds=1, out=folder, quiet=True)
    assert command("report", folder, "--quiet")[0] == 0
    assert "Knock-outs" not in page(folder)
    assert [path.name for path in folder.rglob("*") if re.search("knockouts|sets", path.name)] == ["knockouts.json"]


@pytest.mark.slow
@pytest.mark.usefixtures("no_training")
def test_results_do_not_write_into_a_folder_that_another_study_has_taken(released, capsys):
    folder = released / "decoder"
    earlier = xorjax.sweep.run(released / "decoder.toml", out=folder, quiet=True)
    xorjax.sweep.run(released / "decoder.toml", seeds=1, out=folder, quiet=True)
    before = files_in(folder)
    found = earlier.knockout(metric="nll", quiet=True)
    assert (found.out, len(found.parts), files_in(folder)) == (None, 8, before)
    assert "another study has been swept into it since" in capsys.readouterr().err


@pytest.mark.slow
def test_what_a_read_only_folder_refuses_goes_to_a_temporary_one(released, command, monkeypatch, tmp_path):
    folder, write = released / "plug_in", Path.write_bytes

    def refuse(path, content):
        # Permissions do not stop root, who may be running the tests.
        if path.is_relative_to(folder):
            raise OSError(30, "Read-only file system")
        return write(path, content)

    before = files_in(folder)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    status, screen, errors = command("knockout", folder, "--files", released, "--quiet")
    (rescue,) = tmp_path.glob("xorjax-knockouts-*")
    assert (status, files_in(folder)) == (0, before)
    assert f"could not all be written to {folder}" in errors
    assert "Read-only file system" in errors
    assert f"Written to {rescue}" in screen
    assert len(pd.read_csv(rescue / "knockouts.csv")) == 8
    assert "<h2>Knock-outs</h2>" in page(rescue)


@pytest.mark.slow
def test_cells_without_their_data_or_with_no_heads_are_named_and_the_others_are_done(tmp_path):
    lines = ["text,label\n", *(f"a{number} b{number % 2},{'xy'[number % 2]}\n" for number in range(30))]
    (tmp_path / "kept.csv").write_text("".join(lines), encoding="utf-8")
    (tmp_path / "lost.csv").write_text("".join(lines[:-1]), encoding="utf-8")
    small = {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 2, "d_ff": 8}
    cases = [
        {"name": "=<b>kept", "train_file": str(tmp_path / "kept.csv"), **small},
        {"name": "lost", "train_file": str(tmp_path / "lost.csv"), **small},
        {"name": "own", "train_file": str(tmp_path / "kept.csv"), "kind": Attending, "layout": "encoder"},
    ]
    study = {"seeds": 1, "task": {"name": "classification", "buckets": 1}, "train": {"steps": 2}, "case": cases}
    xorjax.sweep.run(study, out=tmp_path / "out", quiet=True)
    (tmp_path / "lost.csv").unlink()

    found = xorjax.sweep.load(tmp_path / "out").knockout(quiet=True)
    screen, html = " ".join(str(found).split()), page(tmp_path / "out")
    assert set(found.parts.case) == {"=<b>kept"}
    assert "Left out cell 1: the data file" in screen
    assert "lost.csv is missing" in html
    assert "Left out cell 2: knock-outs are for the built-in Transformers" in screen
    assert "<b>kept" not in html
    assert set(pd.read_csv(tmp_path / "out/knockouts.csv").case) == {"'=<b>kept"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["block"], "intervene"),
        (["plug_in"], "needs its logit bias 'decay.py:decay'"),
        (["decoder", "--cells", "1"], "there is no cell 1: give rows of cells.csv, from 0 to 0"),
        (["decoder", "--cells", "layers=2"], "give rows of cells.csv"),
        (["decoder", "--method", "median"], "choose from zero, mean"),
        (["decoder", "--metric", "acuracy"], "Did you mean 'accuracy'?"),
        (["decoder", "--metric", "validation_nll"], "no test metric 'validation_nll'"),
        (["nowhere"], "no such folder"),
    ],
)
def test_what_cannot_be_done_is_refused_and_nothing_is_written(released, command, arguments, message):
    before = files_in(released)
    status, screen, errors = command("knockout", released / arguments[0], *arguments[1:])
    assert (status, screen, files_in(released)) == (2, "", before)
    assert message in errors


def test_too_large_a_table_is_refused_before_any_work(released, monkeypatch):
    monkeypatch.setattr("xorjax.families.transformer.knockout.tables.MAX_ROWS", 7)
    monkeypatch.setattr("xorjax.families.transformer.knockout.tables.Program", None)
    with pytest.raises(InputError, match="more than 7 parts"):
        xorjax.sweep.load(released / "decoder").knockout()
