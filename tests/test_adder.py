"""The adder of examples/adder, against AdderBoard's rules and against the study that trains it."""

import json
import random
import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import xorjax

FOLDER = Path(__file__).parents[1] / "examples" / "adder"
LARGEST = 9_999_999_999
BOARD_EDGE_CASES = [
    (0, 0),
    (0, 1),
    (LARGEST, 0),
    (LARGEST, 1),
    (LARGEST, LARGEST),
    (5_000_000_000, 5_000_000_000),
    (1_111_111_111, 8_888_888_889),
    (1_234_567_890, 9_876_543_210),
    (LARGEST, LARGEST),
    (1, LARGEST),
]

submission, training, task, export = (
    SimpleNamespace(**runpy.run_path(FOLDER / f"{name}.py")) for name in ("submission", "model", "task", "export")
)
MODEL, METADATA = submission.build_model()


def study(name):
    return tomllib.loads((FOLDER / name).read_text(encoding="utf-8"))


def module_of(*settings):
    fields = {key: value for own in settings for key, value in own.items() if key not in ("kind", "name")}
    return training.Adder(vocabulary=training.SPECIAL_IDS + 10, **fields)


def parameter_count(module):
    variables = jax.eval_shape(module.init, jax.random.key(0), np.ones(33, np.int32))
    return sum(leaf.size for leaf in jax.tree.leaves(variables))


def random_pairs(seed, count):
    rng = random.Random(seed)
    return [(rng.randint(0, LARGEST), rng.randint(0, LARGEST)) for _ in range(count)]


def mistakes(model, pairs):
    return [(a, b) for a, b in pairs if submission.add(model, a, b) != a + b]


def test_it_has_seven_parameters_by_every_count():
    numbers_in_the_file = []
    json.loads((FOLDER / "weights.json").read_text(encoding="utf-8"), parse_float=numbers_in_the_file.append)
    assert METADATA["params"] == len(numbers_in_the_file) == 7
    assert parameter_count(module_of(study("adder.toml")["model"])) == 7


def test_the_study_of_sizes_has_those_of_the_manual():
    sizes = study("sizes.toml")
    counts = [parameter_count(module_of(sizes["model"], case)) for case in sizes["case"]]
    assert counts == [24, 14, 9, 8, 7, 6, 6, 6]


@pytest.mark.release
def test_it_passes_the_boards_test():
    assert mistakes(MODEL, BOARD_EDGE_CASES + random_pairs(2025, 10_000)) == []


def test_it_adds_fresh_pairs_short_numbers_and_chains_of_carries():
    fresh = random_pairs(1, 300)
    short = [(a // 10 ** (b % 10), b // 10 ** (a % 10)) for a, b in fresh]
    chains = [(a, LARGEST + 1 - a) for a, _ in fresh]
    assert mistakes(MODEL, BOARD_EDGE_CASES + fresh + short + chains) == []


@pytest.mark.parametrize("name", MODEL.weights)
def test_the_weights_do_the_work(name):
    shrunk = submission.Decoder(MODEL.weights | {name: MODEL.weights[name] / 100})
    assert len(mistakes(shrunk, random_pairs(2, 20))) == 20


def test_it_is_causal():
    tokens = np.random.default_rng(0).integers(10, size=33)
    for length in range(1, len(tokens)):
        np.testing.assert_allclose(MODEL(tokens[:length]), MODEL(tokens)[:length], rtol=1e-12)


def test_decoding_only_feeds_the_model_its_own_tokens():
    seen = []

    def counting(tokens):
        seen.append(list(tokens))
        return np.eye(10)[(np.array(tokens) + 1) % 10]

    assert submission.add(counting, 12, 345) == 10_987_654_321
    prompt = [0, 2, 1, *[0] * 9, 5, 4, 3, *[0] * 8]
    assert seen == [prompt + [1, 2, 3, 4, 5, 6, 7, 8, 9, 0][:count] for count in range(11)]


@pytest.mark.parametrize("pair", [(-1, 0), (0, LARGEST + 1)])
def test_a_number_out_of_range_is_refused(pair):
    with pytest.raises(ValueError, match="from 0 to 9,999,999,999"):
        submission.add(MODEL, *pair)


@pytest.mark.parametrize("first_query", [0, 22])
def test_it_equals_the_module_that_trained(first_query):
    rng = np.random.default_rng(0)
    # The trained keys hardly depend on the tokens, so random weights are compared too.
    random_weights = {name: rng.normal(size=weight.shape) for name, weight in MODEL.weights.items()}
    module, tokens = module_of(study("adder.toml")["model"], {"first_query": first_query}), rng.integers(10, size=33)
    for weights in (MODEL.weights, random_weights):
        params = {name: weight.astype(np.float32) for name, weight in weights.items()}
        logits = jax.jit(module.apply)({"params": params}, tokens + training.SPECIAL_IDS)
        expected = log_softmax(submission.Decoder(weights)(tokens)[first_query:], axis=-1)
        found = log_softmax(logits[first_query:, training.SPECIAL_IDS :], axis=-1)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=0.01)


def test_the_task_asks_for_each_digit_of_the_sum_before_it_shows_it():
    tokens, asked = task.padded_addition(random.Random(0))
    a, b, total = (int("".join(map(str, digits[::-1]))) for digits in (tokens[1:12], tokens[12:23], asked[22:]))
    assert a + b == total
    assert asked[:-1] == [None] * 22 + tokens[23:]


@pytest.mark.release
def test_a_short_form_of_the_study_trains_an_adder_from_scratch(tmp_path):
    short = study("adder.toml") | {"seeds": 32}
    short["task"] |= {"name": str(FOLDER / short["task"]["name"]), "test_size": 200}
    short["model"]["kind"] = str(FOLDER / short["model"]["kind"])
    short["train"]["steps"] = 6000
    xorjax.sweep.run(short, out=tmp_path)
    model = submission.Decoder(export.best_weights(tmp_path)["weights"])
    assert len(mistakes(model, random_pairs(3, 200))) <= 10
