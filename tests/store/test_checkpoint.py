import dataclasses
import json
import os
import shutil

import numpy as np
import pytest

import xorjax
from tests.helpers import XOR_TOKENS, python
from xorjax import CheckpointError, InputError
from xorjax.minimal import load


@pytest.fixture
def saved(small_model, tmp_path):
    return small_model.save(tmp_path / "model")


@pytest.mark.parametrize("name", ["결과 1/model", "run [1]*?%#"])
def test_a_model_comes_back_whole(small_model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    xorjax.minimal.save(small_model, name)
    loaded = load(name)
    for name in ("params", "losses", "loss_steps", "config", "seed", "solved", "metrics", "note", "proved_minimal"):
        np.testing.assert_equal(getattr(loaded, name), getattr(small_model, name))
    assert loaded._spec == small_model._spec
    assert loaded.explain() == small_model.explain()


@pytest.mark.slow
def test_a_moved_model_predicts_the_same_in_a_fresh_process_with_one_device(small_model, saved, tmp_path):
    moved = shutil.move(saved, tmp_path / "elsewhere")
    script = (
        "import sys, logging, xorjax; model = xorjax.minimal.load(sys.argv[1]);"
        f"print(model.predict_proba({XOR_TOKENS.tolist()}).tolist()); assert not logging.root.handlers"
    )
    result = python("-c", script, moved, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), small_model.predict_proba(XOR_TOKENS), rtol=1e-12)


def test_a_flipped_bit_or_a_lost_file_anywhere_is_noticed(saved):
    files = [path for path in saved.rglob("*") if path.is_file()]
    assert len(files) > 5
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[:-9] + bytes(byte ^ 1 for byte in content[-9:-8] or b"0") + content[-8:])
        with pytest.raises(CheckpointError, match="damaged"):
            load(saved)
        path.unlink()
        with pytest.raises(CheckpointError):
            load(saved)
        path.write_bytes(content)
    (files[-1].parent / ".DS_Store").write_text("left by a file manager")
    assert load(saved).solved


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "newer xorjax"), ({"solved": False}, "digest")]
)
def test_a_changed_index_is_refused(saved, change, message):
    (saved / "model.json").write_text(json.dumps(json.loads((saved / "model.json").read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        load(saved)


def test_a_missing_model_is_named(saved):
    with pytest.raises(CheckpointError, match="no such folder"):
        load(saved / "absent")
    with pytest.raises(CheckpointError, match=r"Did you mean .*model\?"):
        load(saved.parent)


def test_saving_again_replaces_the_model_and_nothing_else(small_model, saved):
    (saved / "notes.txt").write_text("mine")
    dataclasses.replace(small_model, seed=99).save(saved)
    assert (load(saved).seed, (saved / "notes.txt").read_text(), len(list(saved.iterdir()))) == (99, "mine", 3)


def test_someone_elses_index_is_never_replaced(small_model, tmp_path):
    (tmp_path / "model.json").write_text('{"layers": 3}')
    with pytest.raises(InputError, match="refusing to replace"):
        small_model.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"layers": 3}']


def test_a_kill_at_any_step_of_a_save_leaves_the_old_model_or_the_new(small_model, saved, tmp_path, monkeypatch):
    """A copy of the folder before each write, rename and removal is what a kill just then would leave."""
    moments = []

    def copying(function):
        def wrapper(*args, **kwargs):
            moments.append(shutil.copytree(saved, tmp_path / f"moment-{len(moments)}"))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        dataclasses.replace(small_model, seed=99).save(saved)
    seeds = [load(moment).seed for moment in moments]
    assert seeds == sorted(seeds)
    assert set(seeds) == {small_model.seed, 99}
