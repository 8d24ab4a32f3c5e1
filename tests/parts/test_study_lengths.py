"""A plug-in is checked at the lengths that its study has, and is refused for no other."""

import jax
import jax.numpy as jnp
import pytest

import xorjax
from tests.helpers import cpu_trainer, transformer_cells
from tests.tiers import tiered
from xorjax import InputError
from xorjax.plugins.probing import cut_points
from xorjax.runner.options import load_study
from xorjax.tasks.lengths import source_lengths, token_lengths
from xorjax.training.trainer import checks_of

FEW = {"train_size": 40, "test_size": 4}
LABELS = FEW | {"name": "first", "min_length": 4, "length": 4}


def top(count):
    def attention(scores, v, visible):
        masked = jnp.where(visible[None], scores, -1e9)
        least = jax.lax.top_k(masked, count)[0][..., -1:]
        return jax.nn.softmax(jnp.where(masked >= least, masked, -1e9)) @ v

    return attention


def next_token(array, where, axis):
    """Puts the next token in the place of each one at which `where` holds."""
    at = jnp.arange(array.shape[axis])
    return jnp.take(array, jnp.where(where(at), at + 1, at), axis, mode="clip")


LATE_LEAKS = {
    "attention": ("attention", lambda v: next_token(v, lambda at: at >= 256, 1)),
    "one token": ("attention", lambda v: next_token(v, lambda at: at == 201, 1)),
    "bias": ("logit_bias", lambda x: next_token(x, lambda at: at >= 256, 0) @ x.T),
    "activation": ("activation", lambda x: next_token(x, lambda at: at >= 256, 0)),
    "positions": ("positions", lambda x: next_token(x, lambda at: at >= 256, 0)),
}


@pytest.mark.parametrize("name", tiered(LATE_LEAKS, quick=["attention"]))
def test_a_leak_of_the_future_at_a_test_length_is_refused(name):
    key, part = LATE_LEAKS[name]
    with pytest.raises(InputError, match="leaks the future: on 301 tokens"):
        transformer_cells({"kind": "decoder", key: part}, task=LABELS | {"test_lengths": [300]})


@pytest.mark.slow
def test_so_is_one_in_running_text(tmp_path):
    (tmp_path / "text.txt").write_text("abcdefg" * 3000)
    task = {"name": "text", "train_file": str(tmp_path / "text.txt"), "length": 512}
    model = {"kind": "decoder", "d_model": 8, "heads": 1, "attention": LATE_LEAKS["attention"][1]}
    with pytest.raises(InputError, match="leaks the future: on 512 tokens"):
        load_study({"task": task, "model": model}, None)


@pytest.mark.slow
@pytest.mark.parametrize("leaked", [lambda v: v.sum(1, keepdims=True), lambda v: v.shape[1]])
def test_a_late_leak_of_padding_or_of_its_amount_is_refused(leaked):
    def late(v):
        return v + (jnp.arange(v.shape[1]) >= 256)[None, :, None] * leaked(v)

    with pytest.raises(InputError, match="leaks padding: on 301 tokens"):
        transformer_cells({"attention": late}, task=LABELS | {"test_lengths": [300]})


def test_so_is_a_metrics():
    def blocked(logits, asked):
        return asked.sum() / -(-len(asked) // 302)

    with pytest.raises(InputError, match="leaks padding: on 301 tokens"):
        transformer_cells(train={"metrics": {blocked: "higher"}}, task=LABELS | {"test_lengths": [300]})


@pytest.mark.slow
def test_positions_that_go_wrong_late_in_decoding_are_refused():
    def positions(x, at):
        return x + (at % 256 if len(x) == 1 else at)[:, None]

    with pytest.raises(InputError, match="one token at a time"):
        transformer_cells({"kind": "decoder", "positions": positions}, task=LABELS | {"test_lengths": [300]})


@pytest.mark.slow
def test_top_k_trains():
    task = FEW | {"name": "reverse", "length": 8}
    model = {"kind": "encoder", "layers": 1, "d_model": 8, "heads": 2, "attention": top(3)}
    study = {"seeds": 1, "task": task, "model": model, "train": {"steps": 3}}
    assert xorjax.sweep.run(study, quiet=True).runs.status.tolist() == ["ok"]


def test_a_part_is_refused_only_for_a_length_that_the_study_has():
    assert "no leak" in checks_of([transformer_cells({"attention": top(5)}, task=LABELS)[0]])[0]
    with pytest.raises(InputError, match="failed on 3 tokens"):
        transformer_cells({"attention": top(5)}, task=LABELS | {"test_lengths": [2]})


def test_an_encoders_positions_need_not_work_for_one_token():
    (cell,) = transformer_cells({"positions": lambda x: x + jnp.arange(len(x))[:, None]}, task=LABELS)
    assert "no leak" in cell.parts[0].report


def test_a_metric_may_read_late_tokens():
    def late_accuracy(logits, targets, asked):
        return ((logits.argmax(1) == targets) & asked)[12:].sum() / asked[12:].sum()

    task = FEW | {"min_length": 8, "length": 8}
    (cell,) = transformer_cells({"kind": "decoder"}, {"metrics": {late_accuracy: "higher"}}, task)
    assert "finite" in cell.parts[0].report


@pytest.mark.slow
def test_rounding_that_tips_a_choice_on_many_tokens_is_no_leak():
    def near(x):
        # The offset stands for rounding that differs between two lengths.
        return x @ x.T + 1e-3 * (len(x) > 300) > 0.5

    assert checks_of([transformer_cells({"logit_bias": near}, task=LABELS | {"test_lengths": [200, 400]})[0]])


@pytest.mark.release
@pytest.mark.parametrize("kind", ["decoder", "encoder_decoder"])
def test_the_lengths_are_those_at_which_a_sweep_calls_a_part(kind):
    def noting(v, causal):
        seen[causal].add(v.shape[1])
        return v

    seen = {True: set(), False: set()}
    task = {"name": "reverse", "min_length": 1, "length": 12, "train_size": 300, "test_size": 40, "test_lengths": [15]}
    model = {"kind": kind, "layers": 1, "d_model": 8, "heads": 1, "attention": noting}
    (cell,) = transformer_cells(model, {"steps": 2}, task)
    seen = {True: set(), False: set()}
    cpu_trainer().train([cell], [0], "table")
    assert seen[True] == set(token_lengths(cell.data.dataset))
    assert seen[False] <= {*source_lengths(cell.data.dataset), cell.data.longest}


def test_every_cut_is_tried_while_that_is_cheap_and_then_the_likeliest():
    assert sorted(cut_points(300, work=2 * 300**2)) == list(range(1, 300))
    assert {4095, 2048, 256, 64} < set(few := cut_points(4096, work=4 * 4096**2))
    assert (len(few), cut_points(1, work=1)) == (8, [])
