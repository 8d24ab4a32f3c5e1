"""A stored run is reused only while the code that made it is the same, and a folder can always be written again."""

import os
import sys

import jax
import pandas as pd
import pytest

import xorjax
from tests.helpers import transformer_cells
from tests.tiers import tiered
from xorjax import InputError
from xorjax.minimal import load
from xorjax.runner.options import load_study
from xorjax.training.block import BlockGroup
from xorjax.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("plain_figures")

SLOPED = """
import jax.numpy as jnp
from helper import SLOPE
def f(q):
    at = jnp.arange(q.shape[1])
    return SLOPE * jnp.abs(at[:, None] - at[None, :])
"""
LEARNT = """
import jax.numpy as jnp
from helper import LEARN, prepare
def f(q, param):
    at = jnp.arange(q.shape[1])
    return -prepare(param("slope", init=0.5, trains=LEARN)) * jnp.abs(at[:, None] - at[None, :])
"""
HELPER = "import jax\nLEARN = True\ndef prepare(x):\n    return x\n"
DOUBLED_GRADIENT = HELPER.replace("def", "@jax.custom_jvp\ndef") + "prepare.defjvp(lambda x, dx: (x[0], 2 * dx[0]))\n"
TASK = """
def f(rng):
    from shelf.helper import LABEL
    return rng.choices(range(9), k=4), LABEL + rng.choice("01")
"""
STUDY = {"seeds": 3, "second_try": False, "train": {"steps": 400}, "grid": {"d_k": [2, 3]}}


def plug_in(folder, source, helper, helper_file="helper.py"):
    (folder / helper_file).parent.mkdir(exist_ok=True, parents=True)
    (folder / "part.py").write_text(source)
    (folder / helper_file).write_text(helper)
    # As an edit within the same second would leave it, which Python's cached bytecode does not notice.
    os.utime(folder / helper_file, (0, 0))
    return f"{folder}/part.py:f"


def bias_id(bias):
    return transformer_cells({"logit_bias": bias})[0].id


@pytest.mark.slow
def test_two_biases_each_get_the_helper_beside_them(tmp_path):
    flat, steep = (plug_in(tmp_path / name, SLOPED, f"SLOPE = {slope}") for name, slope in (("a", 0.0), ("b", -50.0)))
    task = {"name": "first", "length": 8, "train_size": 100, "test_size": 20}
    model = {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 1}
    study = {"seeds": 1, "task": task, "model": model, "train": {"steps": 5, "warmup": 1}}
    plain, zero, other = xorjax.sweep.run(study | {"grid": {"logit_bias": ["none", flat, steep]}}, quiet=True).runs.nll
    assert zero == pytest.approx(plain, rel=1e-5)
    assert other != pytest.approx(plain, rel=1e-3)
    assert "helper" not in sys.modules


def test_an_edited_helper_is_read_again_in_the_same_process(tmp_path):
    first, edited, restored = (bias_id(plug_in(tmp_path, SLOPED, f"SLOPE = {slope}")) for slope in (1.0, 2.0, 1.0))
    assert first == restored != edited


def test_tasks_get_their_own_helpers_and_see_edits_even_when_they_import_late(tmp_path):
    def task(name, label):
        return plug_in(tmp_path / name, TASK, f"LABEL = {label!r}", "shelf/helper.py")

    def labels(*tasks):
        study = {"task": {"train_size": 20, "test_size": 5}, "model": {"kind": "encoder"}, "grid": {"task": tasks}}
        return [sorted(cell.data.layout.outputs) for cell in load_study(study, None).cells]

    assert labels(task("a", "p"), task("b", "q")) == [["p0", "p1"], ["q0", "q1"]]
    assert labels(task("a", "r")) == [["r0", "r1"]]


def test_a_task_that_yields_its_examples_can_import_its_helper_late(tmp_path):
    source = "def f():\n    from helper import LABEL\n    yield from (([i], LABEL) for i in range(20))\n"
    study = {"task": {"name": plug_in(tmp_path, source, "LABEL = 'p'")}, "model": {"kind": "encoder"}}
    assert load_study(study, None).cells[0].data.layout.outputs == ("p",)


def test_a_module_of_the_callers_own_is_neither_taken_for_a_helper_nor_lost(tmp_path, monkeypatch):
    expected = bias_id(bias := plug_in(tmp_path, SLOPED, "SLOPE = 1.0"))
    mine = type(sys)("helper")
    monkeypatch.setitem(sys.modules, "helper", mine)
    assert (bias_id(bias), sys.modules["helper"]) == (expected, mine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edited",
    [HELPER.replace("True", "False"), HELPER.replace("return x", "return jax.lax.stop_gradient(x)"), DOUBLED_GRADIENT],
)
def test_an_edit_that_changes_only_the_gradient_changes_the_cell(tmp_path, edited):
    first, changed, again = (bias_id(plug_in(tmp_path, LEARNT, helper)) for helper in (HELPER, edited, HELPER))
    assert first == again != changed


@pytest.mark.slow
def test_so_does_one_in_a_file_that_numpy_reads(tmp_path):
    reads = f"import numpy\nLEARN, prepare = bool(numpy.loadtxt({str(tmp_path / 'flag.txt')!r})), jnp.asarray"
    source = LEARNT.replace("from helper import LEARN, prepare", reads)
    assert len({bias_id(plug_in(tmp_path, source, flag, "flag.txt")) for flag in "01"}) == 2


def test_so_does_one_in_what_a_function_closes_over():
    def made_with(prepare):
        return lambda x: prepare(x) @ x.T

    assert bias_id(made_with(lambda x: x)) != bias_id(made_with(jax.lax.stop_gradient))


def run(out, **options):
    return xorjax.sweep.run(STUDY, out=out, quiet=True, **options)


def trained(results):
    return results.manifest["timings"]["table"]["runs"]


@pytest.fixture
def spoilt(tmp_path, monkeypatch):
    """A folder whose runs were made by code that has since changed, and so have twice the loss."""

    def doubled(*arguments):
        runs = records(*arguments)
        runs["metrics"]["loss"] *= 2
        return runs

    records = BlockGroup.records
    with monkeypatch.context() as patch:
        patch.setattr(BlockGroup, "records", doubled)
        return run(tmp_path).runs


def test_fresh_trains_again_and_its_runs_are_the_ones_that_stay(tmp_path, spoilt):
    fresh, later = run(tmp_path, fresh=True), run(tmp_path)
    assert (trained(fresh), trained(later)) == (6, 0)
    assert later.runs.loss.tolist() == fresh.runs.loss.tolist() == (spoilt.loss / 2).tolist()
    assert trained(run(tmp_path, fresh=True)) == 6


def test_no_run_that_fresh_replaced_comes_back(tmp_path, spoilt):
    run(tmp_path, seeds=2, fresh=True)
    assert trained(run(tmp_path)) == 2
    (shard,) = tmp_path.glob("store/fresh-*/*.npz")
    shard.write_bytes(b"")
    assert run(tmp_path).runs.loss.tolist() == pytest.approx((spoilt.loss / 2).tolist(), rel=0.01)


def test_an_interrupted_fresh_sweep_keeps_the_old_runs_and_can_go_on(tmp_path, spoilt, monkeypatch):
    def interrupted(trainer, cells, *arguments):
        train(trainer, cells[:1], *arguments)
        raise KeyboardInterrupt

    train = Trainer.train
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, fresh=True)
    pd.testing.assert_frame_equal(run(tmp_path).runs, spoilt)
    resumed = run(tmp_path, fresh=True)
    assert trained(resumed) == 3
    assert resumed.runs.loss.tolist() == pytest.approx((spoilt.loss / 2).tolist(), rel=0.01)


@pytest.mark.slow
def test_the_flag_reaches_the_plan(command):
    arguments = ("sweep", "xor-reference", "--seeds", 1, "--steps", 5, "--set", "second_try=false", "--quiet")
    assert command(*arguments)[0] == 0
    assert "0 runs to train" in command(*arguments, "--dry-run")[1]
    assert " 0 already in" in command(*arguments, "--dry-run", "--fresh")[1]


@pytest.mark.parametrize("content", tiered([b"", b'{"kind": "xorjax mod', b"[1]", b"\xff\x00"], quick=[b""]))
def test_a_damaged_model_is_written_again_with_a_warning(tmp_path, capsys, content):
    name = run(tmp_path).manifest["models"][0]
    before = load(tmp_path / "models" / name).predict_proba([[0, 1]])
    (tmp_path / "models" / name / "model.json").write_bytes(content)
    assert trained(run(tmp_path)) == 0
    assert "set aside in" in capsys.readouterr().err
    assert load(tmp_path / "models" / name).predict_proba([[0, 1]]) == before
    assert (tmp_path / "set-aside/1/models" / name / "model.json").read_bytes() == content


def test_a_damaged_marker_is_written_again_but_a_later_releases_is_respected(tmp_path, capsys):
    run(tmp_path)
    (tmp_path / "store/xorjax.json").write_text("{")
    assert trained(run(tmp_path)) == 0
    assert "xorjax.json was damaged" in capsys.readouterr().err
    (tmp_path / "store/xorjax.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="from a newer xorjax"):
        run(tmp_path)
