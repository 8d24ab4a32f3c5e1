"""What a plug-in computes at the study's shapes is its identity: for stored runs, for caches and for saved models."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.after.untrained import untrained
from tests.helpers import module_cells, transformer_cells
from xorjax import CheckpointError, InputError
from xorjax.core.progress import Progress
from xorjax.minimal import load
from xorjax.plugins import checking, layer_probes
from xorjax.plugins.probing import program_digest
from xorjax.runner.options import load_study
from xorjax.runner.sweeping import _tell_changes

pytestmark = pytest.mark.usefixtures("plain_figures")

X = np.ones((4, 4), np.float32)
ONE_LENGTH = {"min_length": 4}
TASK = {"name": "reverse", "length": 4, "train_size": 60, "test_size": 12}
MODEL = {"kind": "encoder", "layers": 1, "d_model": 16, "heads": 2}
POSITIONS = """
import jax.numpy as jnp
from helper import TABLE
def fixed(x, at):
    return x + jnp.asarray(TABLE)[at, : x.shape[1]]
"""
RENAMED = """
# The same, in other words.
import jax
import jax.numpy as jnp
import helper

@jax.jit
def rows_at(places):
    return jnp.asarray(helper.TABLE)[places, :16]

def other(x, at):
    unused = x * 2
    return x + rows_at(at)
"""
TABLE = "import numpy as np\nTABLE = np.float32(np.random.RandomState(0).normal(size=(32, 16)))\n"


def write_positions(folder, helper=TABLE):
    (folder / "pos.py").write_text(POSITIONS)
    (folder / "helper.py").write_text(helper)
    return f"{folder}/pos.py:fixed"


def cell_id(task=ONE_LENGTH, **model):
    return transformer_cells(model, task=task)[0].id


def in_a_scan(x, table):
    return jax.lax.scan(lambda total, row: (total + row @ table[:4, :4], total), x[0], x)[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, table: x @ jnp.asarray(table)[:4],
        lambda x, table: jax.jit(lambda x: x @ jnp.asarray(table)[:4])(x),
        lambda x, table: jax.lax.cond(x[0, 0] > 0, lambda: jnp.asarray(table).sum(), lambda: 0.0),
        lambda x, table: jax.pure_callback(lambda x: x * table[3, 3], X, x),
        lambda x, table: jax.random.normal(jax.random.key(int(table[3, 3]))),
        in_a_scan,
    ],
)
def test_one_entry_of_a_large_constant_is_part_of_the_identity(function):
    table, edited = np.ones((64, 64), np.float32), np.ones((64, 64), np.float32)
    edited[3, 3] = 2
    first, second, third = (program_digest(lambda x, t=t: function(x, t), X) for t in (table, edited, table.copy()))
    assert first == third != second


def test_programs_that_differ_in_one_respect_have_different_digests():
    functions = [
        lambda x: x - x.T,
        lambda x: x.T - x,
        lambda x: x.sum(0),
        lambda x: x.sum(1),
        lambda x: x * 0.1,
        lambda x: x * 0.1000001,
        lambda x: x @ x,
        lambda x: jnp.matmul(x, x, precision="highest"),
        lambda x: x.astype(jnp.bfloat16),
        lambda x: x.astype(jnp.float16),
        lambda x: jax.lax.top_k(x, 2)[0],
        lambda x: jax.lax.top_k(x, 2)[1],
        lambda x: x.at[jnp.arange(2)].max(1),
        lambda x: x.at[jnp.arange(2)].min(1),
        lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x),
        lambda x: jax.lax.while_loop(lambda x: x.sum() < 8, jnp.exp, x),
    ]
    assert len({program_digest(function, X) for function in functions}) == len(functions)


def test_comments_names_and_moves_keep_a_cell_and_an_edited_table_does_not(tmp_path):
    original = cell_id(d_model=16, positions=write_positions(tmp_path))
    moved = shutil.copytree(tmp_path, tmp_path / "moved")
    (moved / "other.py").write_text(RENAMED)
    assert cell_id(d_model=16, positions=f"{moved}/other.py:other") == original
    assert cell_id(d_model=16, positions=write_positions(tmp_path, TABLE + "TABLE[2, 9] = 0")) != original


def test_a_change_counts_if_it_shows_at_any_of_the_studys_lengths():
    def doubled_at(length):
        return lambda x: jnp.eye(1) * (2 if len(x) == length else 1) + 0 * x @ x.T

    def digest(length):
        part = transformer_cells({"logit_bias": doubled_at(length)}, task=ONE_LENGTH)[0].parts[0]
        sizes = part.sizes._replace(max_length=2000, lengths=((4, 9, 2000),))
        return str(part.bound.part.kind.programs(part.bound, {}, sizes))

    assert digest(5) == digest(6)
    assert len({digest(length) for length in (5, 9, 2000)}) == 3


def weights_of(scores, visible):
    return jax.nn.softmax(jnp.where(visible[None], scores, -1e9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        (
            "attention",
            lambda scores, v, visible, dropout: dropout(weights_of(scores, visible)) @ v,
            lambda scores, v, visible, dropout: weights_of(scores, visible) @ v,
        ),
        ("activation", lambda x, gate: x * gate, lambda x, gate: x * x[:, ::-1]),
        ("activation", lambda x, gate: x, lambda x: x),
        ("activation", lambda x, param: x * param("a", init=1.0), lambda x, param: x * param("a", spread=1.0)),
        ("activation", lambda x, param: x * param("a"), lambda x, param: x * param("b")),
    ],
)
def test_what_only_the_model_acts_on_is_part_of_the_identity(key, one, other):
    assert cell_id(**{key: one}) != cell_id(**{key: other})


def test_a_helper_that_jax_has_traced_before_follows_its_global():
    settings = {"slope": 2.0}
    helper = jax.jit(lambda x: settings["slope"] * x)

    def activation(x):
        return helper(x)

    before = cell_id(activation=activation)
    settings["slope"] = 3.0
    assert before != cell_id(activation=activation) == cell_id(activation=lambda x: 3.0 * x)
    # Training calls it at this shape.
    np.testing.assert_array_equal(helper(jnp.ones((4, 16))), 3)


def test_code_that_draws_new_constants_at_each_call_is_refused():
    with pytest.raises(InputError, match="something else at each call"):
        cell_id(activation=lambda x: x * np.random.default_rng().normal())


@pytest.mark.slow
def test_a_metric_follows_a_global_that_matters_only_past_nine_tokens():
    def asked_early(logits, asked):
        return asked[:first].sum()

    study = {"seeds": 1, "task": TASK | {"name": "copy", "length": 8}, "model": MODEL | {"kind": "decoder"}}
    study["train"] = {"steps": 2, "warmup": 1, "metrics": {asked_early: "higher"}}
    # The eight tokens of the input come first, and nothing is asked there.
    for first in (10, 16):
        assert xorjax.sweep.run(study, quiet=True).runs.asked_early.tolist() == [first - 8]


@pytest.mark.parametrize("statement", ["jnp.DeviceArray", "jnp.ones(2) @ jnp.ones(3)", "import absent", "  indented"])
def test_an_error_on_import_names_the_users_line(tmp_path, statement):
    (tmp_path / "helper.py").write_text(f"import jax.numpy as jnp\n\n{statement}\n")
    (tmp_path / "model.py").write_text("import helper\n")
    with pytest.raises(InputError, match=r"\(helper\.py, line 3\)$"):
        module_cells(f"{tmp_path}/model.py:Net")


@pytest.mark.slow
def test_the_content_is_said_to_differ_only_when_it_does(tmp_path, capsys):
    def told(helper=TABLE, task=TASK, **grid):
        study = {"task": task, "model": MODEL | {"positions": write_positions(tmp_path, helper)}, "grid": grid}
        _tell_changes(load_study(study, None), tmp_path, Progress(quiet=False))
        return capsys.readouterr().err

    told(d_model=[16])
    for message in (told(d_model=[8, 16]), told(kind=["encoder", "decoder"]), told(task=TASK | {"length": 5}), told()):
        assert "Since the last study" in message
        assert "differs" not in message
    message = told(TABLE + "TABLE *= 2", d_model=[8, 16])
    assert ("pos.py:fixed differs" in message, "reverse differs" in message) == (True, False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a plug-in, the checkpoint of a model with it, and that model's logits."""
    folder = tmp_path_factory.mktemp("project")
    model = untrained(model=MODEL | {"positions": write_positions(folder)}, length=4, min_length=4)
    return folder, model.save(folder / "model"), model.logits("1 2 3 4")


@pytest.mark.slow
class TestASavedModel:
    def test_it_refuses_a_changed_helper_however_it_is_named(self, trained):
        folder, path, expected = trained
        name = write_positions(folder, TABLE + "TABLE[2, 9] += 1e-3")
        for how in ({}, {"files": folder}, {"positions": name}, {"plug_ins": [name]}):
            with pytest.raises(CheckpointError, match=r"not the code that trained.*allow_changed_code=True"):
                load(path, **how).logits("1 2 3 4")
        write_positions(folder, TABLE + "TABLE *= 0")
        assert not np.allclose(load(path, allow_changed_code=True).logits("1 2 3 4"), expected, atol=1e-3)

    @pytest.mark.parametrize("has_other_libraries", [False, True])
    def test_it_goes_by_what_the_code_computes(self, trained, monkeypatch, has_other_libraries):
        folder, path, expected = trained
        if has_other_libraries:
            monkeypatch.setattr(checking, "environment", lambda: "another")
            monkeypatch.setattr(layer_probes, "program_digest", lambda *traced: program_digest(*traced)[::-1])
        (folder / "other.py").write_text(RENAMED)
        for name in (write_positions(folder), f"{folder}/other.py:other"):
            np.testing.assert_allclose(load(path, positions=name).logits("1 2 3 4"), expected, atol=1e-5)
        write_positions(folder, TABLE + "TABLE[2] = 0")
        with pytest.raises(CheckpointError, match="not the code that trained"):
            load(path).logits("1 2 3 4")

    def test_one_in_memory_refuses_a_global_that_has_changed_since(self):
        slope = 2.0
        model = untrained(model=MODEL | {"activation": lambda x: slope * x})
        slope = 3.0
        with pytest.raises(CheckpointError, match="not the code that trained"):
            model.predict(["1 2 3 4"])


@pytest.mark.slow
def test_an_old_checkpoint_or_folder_refuses_changed_code_and_takes_a_comment(released):
    file, (path,) = released / "decay.py", (released / "plug_in/models").iterdir()
    source, expected = file.read_text(), load(path, files=released).predict_proba(["1 0 1"])
    file.write_text(f"# A comment.\n{source}")
    np.testing.assert_array_equal(load(path, files=released).predict_proba(["1 0 1"]), expected)
    file.write_text(source.replace("return -", "return -1.01 * "))
    with pytest.raises(CheckpointError, match="not the code that trained"):
        load(path, files=released).predict(["1 0 1"])
    with pytest.raises(CheckpointError, match="not the code that trained"):
        xorjax.sweep.load(released / "plug_in", files=released).model(0, 1).predict(["1 0 1"])
