"""Cells are compared in one unit, and an unknown target is never right."""

import math
import random

import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.helpers import token_f1, token_losses
from tests.planted import TINY, planted_sweep
from xorjax import InputError
from xorjax.runner.options import load_study

FOODS = ["apple", "berry", "cider", "dough", "elder", "flour", "grape", "honey"]
NUMBERS = {"one": "uno", "two": "dos", "three": "tres", "four": "cuatro", "five": "cinco", "six": "seis"}
SMALL = {"model": {"layers": 1, "d_model": 16, "heads": 2}, "train": {"steps": 30, "warmup": 10, "learning_rate": 0.01}}


def sweep(task, **study):
    return xorjax.sweep.run({"seeds": 3, "task": task, **SMALL, **study}, quiet=True)


def comparison(results, metric):
    return results.comparisons.set_index("metric").loc[metric]


def said(results):
    return " ".join(str(results).split())


@pytest.fixture
def foods(tmp_path):
    """Eight words of five letters at random, so the text holds exactly half a bit a character."""
    (tmp_path / "foods.txt").write_text("".join(f"{word} " for word in random.Random(0).choices(FOODS, k=1500)))
    return {"name": "text", "train_file": tmp_path / "foods.txt", "length": 8}


def pairs_task(folder, rows, **keys):
    (folder / "pairs.tsv").write_text("source\ttarget\n" + "".join(f"{x}\t{y}\n" for x, y in rows), encoding="utf-8")
    return {"name": "pairs", "train_file": folder / "pairs.tsv", **keys}


@pytest.fixture
def counting():
    triples = [(a, b, c) for a in NUMBERS for b in NUMBERS for c in NUMBERS]
    return [(" ".join(words), " ".join(map(NUMBERS.get, words))) for words in triples]


@pytest.mark.slow
def test_words_and_characters_are_compared_in_bits_per_character(foods):
    results = sweep(foods, baseline={"tokens": "words"}, grid={"tokens": ["words", "characters"]})
    means = results.runs.groupby("tokens")[["nll", "bits_per_character"]].mean()
    assert means.nll["characters"] < means.nll["words"]
    assert means.bits_per_character["words"] == pytest.approx(0.5, abs=0.05)
    assert means.bits_per_character["characters"] == pytest.approx(means.nll["characters"] / math.log(2))
    assert comparison(results, "bits_per_character").conclusion == "higher"
    assert {comparison(results, name).conclusion for name in ("nll", "perplexity", "accuracy")} == {"not_comparable"}
    assert "Worse bits_per_character: tokens = characters" in said(results)
    assert "Better" not in said(results)


@pytest.mark.slow
def test_the_outputs_of_pairs_have_bits_per_character_too(tmp_path, counting):
    results = sweep(pairs_task(tmp_path, counting), seeds=1)
    truths = results.predictions.truth
    # Three words and an end token, over the characters and a line end.
    expected = results.runs.nll * 4 * len(truths) / math.log(2) / (truths.str.len() + 1).sum()
    np.testing.assert_allclose(results.runs.bits_per_character, expected, rtol=1e-5)


@pytest.mark.parametrize("grid", [{"tokens": ["words", "subwords"]}, {"kind": ["decoder", "encoder"]}])
def test_whole_outputs_can_be_compared_where_their_tokens_cannot(tmp_path, counting, grid):
    study = {"seeds": 8, "task": pairs_task(tmp_path, counting), **SMALL, "grid": grid}
    conclusions = planted_sweep(study, lambda cell, seeds: (1.0, 0.5)).effects.set_index("metric").conclusion
    assert (conclusions["nll"], conclusions["exact_match"]) == ("not_comparable", "tied")


@pytest.mark.parametrize("grid", [{"lowercase": [False, True]}, {"data_seed": [0, 1]}])
def test_cells_that_are_scored_on_other_outputs_get_no_finding(tmp_path, counting, grid):
    task = pairs_task(tmp_path, [(x, y.title()) for x, y in counting])
    study = {"seeds": 8, "task": task, **SMALL, "grid": grid}
    results = planted_sweep(study, lambda cell, seeds: (1.0, (cell.task.lowercase + cell.task.data_seed) / 2))
    assert set(results.effects.query("metric == 'exact_match'").conclusion) == {"not_comparable"}
    assert "Not comparable by exact_match" in said(results)


@pytest.mark.slow
def test_a_smaller_vocabulary_buys_no_better_score_or_likelihood(foods):
    task = foods | {"tokens": "words", "metric": "accuracy", "threshold": 0.6}
    results = sweep(task, baseline={"vocabulary": 100}, grid={"vocabulary": [100, 2]})
    assert not results.runs.solved.any()
    assert results.runs.accuracy.max() < 0.2
    assert {comparison(results, name).conclusion for name in ("nll", "bits_per_character")} == {"higher"}


@pytest.mark.slow
def test_an_output_with_an_unknown_word_is_never_right(tmp_path):
    """Each output is one word of its own, so all a model can learn is to say the unknown token."""
    task = pairs_task(tmp_path, [(f"say the word {i}", f"w{i} " * 4) for i in range(200)], vocabulary=2, metric="bleu")
    results = sweep(task, seeds=1, model=SMALL["model"] | {"kind": "encoder"})
    assert set(results.predictions.prediction) == {"<unk> <unk> <unk> <unk>"}
    assert results.runs[["accuracy", "exact_match", "token_f1", "bleu"]].to_numpy().max() == 0


def test_an_unknown_target_costs_its_spelling_and_matches_nothing():
    ids, rare = range(4, 8), 7
    losses = token_losses(jnp.zeros((2, 4)), jnp.array([5, -3]), ids, rare_id=rare)
    np.testing.assert_allclose(losses, [math.log(4), math.log(4) + 3 * math.log(256)], rtol=1e-6)
    assert token_f1(jnp.array([5, rare]), jnp.array([5, -3]), ids) == 0.5


@pytest.mark.parametrize(("vocabulary", "can_score"), [(100, True), (3, False)])
def test_an_unknown_token_that_the_data_writes_out_is_no_prize_for_a_small_vocabulary(tmp_path, vocabulary, can_score):
    (tmp_path / "a.txt").write_text(" ".join(random.Random(0).choices([*FOODS, "<unk>", "<unk>"], k=600)))
    task = {"name": "text", "train_file": tmp_path / "a.txt", "tokens": "words", "vocabulary": vocabulary}
    data = load_study({"task": task}, None).cells[0].data.dataset
    assert any((bucket.targets == data.layout.ids["<unk>"]).any() for bucket in data.splits["test"]) == can_score


def test_success_under_two_thresholds_is_not_compared():
    results = planted_sweep(TINY | {"seeds": 12, "grid": {"threshold": [0.1, 0.9]}}, lambda cell, seeds: (1.0, 0.5))
    assert results.effects.set_index("metric").conclusion["solved"] == "not_comparable"


def bleu_cells(folder, rows, **keys):
    return load_study({"task": pairs_task(folder, rows, metric="bleu", **keys)}, None).cells


def test_references_too_short_for_bleu_are_refused(tmp_path, counting):
    with pytest.raises(InputError, match=r"task\.metric = 'exact_match'"):
        bleu_cells(tmp_path, counting)
    assert bleu_cells(tmp_path, [(x, f"{y} {y}") for x, y in counting])


def test_references_in_a_script_that_bleu_does_not_split_are_refused(tmp_path):
    rng = random.Random(0)
    rows = [(f"line {i}", "".join(rng.choices("天地山川日月水火", k=9))) for i in range(50)]
    with pytest.raises(InputError, match=r"Set task\.bleu_tokeniser to 'zh'"):
        bleu_cells(tmp_path, rows, tokens="characters")
    assert bleu_cells(tmp_path, rows, tokens="characters", bleu_tokeniser="zh")
