"""The field's tasks, against solvers that see only the input."""

import collections
import itertools
import re
from random import Random

import numpy as np
import pytest

import xorjax
from tests.helpers import transformer_cells
from xorjax import InputError
from xorjax.tasks.generated import TASKS

DECODER = {"kind": "decoder"}


def examples(name, count=200, /, **settings):
    rng = Random(0)
    return [TASKS[name](rng, **settings) for _ in range(count)]


def solve_mqar(tokens, pairs=4, **_):
    values = dict(zip(tokens[: 2 * pairs : 2], tokens[1 : 2 * pairs : 2], strict=True))
    return [None] * (2 * pairs) + [values.get(token) for token in tokens[2 * pairs :]]


def solve_word_problem(tokens, group, **_):
    """Multiplies matrices: turns of the plane for a cyclic group, and else those that permute the axes."""
    n = int(group[1:])
    if group[0] == "Z":
        matrices = [np.exp([[2j * np.pi * turn / n]]) for turn in range(n)]
    else:
        matrices = [np.eye(n)[:, list(order)] for order in sorted(itertools.permutations(range(n)))]
        matrices = np.array([matrix for matrix in matrices if group[0] == "S" or np.linalg.det(matrix) > 0])
    products = itertools.accumulate((matrices[token] for token in tokens), np.matmul)
    return [abs(matrices - product).sum((1, 2)).argmin() for product in products]


def solve_arithmetic(tokens, modulus=5, **_):
    return eval(" ".join(map(str, tokens))) % modulus


def solve_flip_flop(tokens, **_):
    text = "".join(map(str, tokens))
    return [int(text[text.rindex("w", 0, at) + 1]) if token == "r" else None for at, token in enumerate(text)]


def solve_selective_copy(tokens, **_):
    waiting = collections.deque(token for token in tokens if isinstance(token, int))
    return [waiting.popleft() if token == "?" else None for token in tokens]


def solve_induction(tokens, **_):
    assert (tokens.count("?"), tokens[-1]) == (2, "?")
    return [None] * (len(tokens) - 1) + [tokens[tokens.index("?") + 1]]


def solve_fuzzy_recall(tokens, **_):
    runs = [tuple(run) for _, run in itertools.groupby(tokens, lambda token: token[0])]
    values = {key: value for key, value in zip(runs[::2], runs[1::2], strict=True) if "?" not in value}
    answers = (values[runs[at - 1]] if "?" in run else [None] * len(run) for at, run in enumerate(runs))
    return list(itertools.chain(*answers))


def solve_noisy_recall(tokens, **_):
    is_query = [token[0] == "k" and token in tokens[:at] for at, token in enumerate(tokens)]
    return [tokens[tokens.index(token) + 1] if asked else None for token, asked in zip(tokens, is_query, strict=True)]


# Each has a solver, settings, and the chance level that the task states for them.
CASES = [
    ("mqar", solve_mqar, {"length": 64, "symbols": 40}, 2 / 40),
    ("mqar", solve_mqar, {"length": 33, "pairs": 8, "symbols": 18, "filler": "random"}, 2 / 18),
    *(("word_problem", solve_word_problem, {"group": group}, 1 / size) for group, size in [("Z2", 2), ("Z60", 60)]),
    *(("word_problem", solve_word_problem, {"group": group}, 1 / size) for group, size in [("S3", 6), ("A5", 60)]),
    ("word_problem", solve_word_problem, {"group": "S5"}, 1 / 120),
    ("modular_arithmetic", solve_arithmetic, {"length": 40}, 1 / 5),
    ("modular_arithmetic", solve_arithmetic, {"modulus": 12}, 1 / 12),
    *(("flip_flop", solve_flip_flop, {"length": 31, "ignore": share}, 1 / 2) for share in (0.0, 0.8, 1.0)),
    ("selective_copy", solve_selective_copy, {}, 1 / 8),
    ("selective_copy", solve_selective_copy, {"length": 6, "count": 3, "symbols": 2}, 1 / 2),
    *(("induction", solve_induction, {"length": length}, 1 / 16) for length in (3, 32)),
    ("fuzzy_recall", solve_fuzzy_recall, {}, 1 / 8),
    ("fuzzy_recall", solve_fuzzy_recall, {"length": 6, "symbols": 2, "span": 2, "queries": 9}, 1 / 2),
    *(("noisy_recall", solve_noisy_recall, {"noise": noise}, 1 / 16) for noise in (0, 4)),
]


@pytest.mark.parametrize(("name", "solve", "settings", "chance"), CASES)
def test_a_solver_agrees_and_no_constant_answer_beats_the_stated_chance(name, solve, settings, chance):
    answers = collections.Counter()
    for tokens, output in examples(name, 500, **settings):
        expected = solve(tokens, **settings)
        assert (list(output) if isinstance(expected, list) else output) == expected
        answers.update(np.ravel(expected).tolist())
    del answers[None]
    assert len(answers) == round(1 / chance)
    assert max(answers.values()) / answers.total() < chance + 4 * (chance / answers.total()) ** 0.5


@pytest.mark.parametrize("filler", ["zeros", "random"])
def test_mqar_is_laid_out_as_zoologys(filler):
    fillers = set()
    for tokens, targets in examples("mqar", length=48, pairs=5, symbols=64, filler=filler):
        keys, values = tokens[:10:2], tokens[1:10:2]
        assert len(tokens) == 48
        assert len({*keys, *values}) == 10
        assert 0 < min(keys) <= max(keys) < 32 <= min(values) <= max(values) < 64
        asked = [at for at, target in enumerate(targets) if target is not None]
        assert sorted(tokens[at] for at in asked) == sorted(keys)
        assert not any(at % 2 for at in asked)
        fillers.update(token for at, token in enumerate(tokens) if at >= 10 and at not in asked)
    assert fillers == ({0} if filler == "zeros" else set(range(64)))


def test_mqar_draws_its_places_as_numpy_does_without_replacement():
    weights, rng = np.arange(1, 11) ** -0.99, np.random.default_rng(0)
    theirs = np.array([rng.choice(10, 3, replace=False, p=weights / weights.sum()) for _ in range(4000)])
    drawn = examples("mqar", 4000, length=26, pairs=3)
    ours = np.array([[tokens.index(key, 6) // 2 - 3 for key in tokens[:6:2]] for tokens, _ in drawn])
    for key in range(3):
        np.testing.assert_allclose(*(np.bincount(gaps[:, key]) / 4000 for gaps in (ours, theirs)), atol=0.03)


def test_flip_flop_has_its_share_of_each_instruction_and_repeats_the_bit_that_is_read():
    texts = ["".join(map(str, tokens)) for tokens, _ in examples("flip_flop", length=104, ignore=0.6)]
    assert all(re.fullmatch(r"w[01]([wri][01]){50}r[01]", text) for text in texts)
    assert not any(re.search(r"[wr]0(i.)*r1|[wr]1(i.)*r0", text) for text in texts)
    between = "".join(text[2:-2:2] for text in texts)
    assert [between.count(letter) / len(between) for letter in "wri"] == pytest.approx([0.2, 0.2, 0.6], abs=0.02)


def test_noise_lies_only_between_the_pairs_and_fills_every_example_alike():
    forms = {"".join(token[0] for token in tokens) for tokens, _ in examples("noisy_recall", length=5, noise=3)}
    assert all(re.fullmatch(r"(kvn*){5}k{4}", form) and form.count("n") == 15 for form in forms)
    assert len(forms) > 100


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"name": "mqar", "length": 15}, "4 pairs and their queries need a length of at least 16, not 15"),
        ({"name": "mqar", "symbols": 9}, "task 'mqar': 4 pairs need at least 10 symbols, not 9$"),
        ({"name": "mqar", "pairs": 0}, "task.pairs = 0: should be greater than or equal to 1"),
        ({"name": "mqar", "filler": "ones"}, "should be 'zeros' or 'random'"),
        *(({"name": "word_problem", "group": group}, "should be cyclic") for group in ("Z1", "S7", "A2", "D4", "s3")),
        ({"name": "modular_arithmetic", "modulus": 1}, "greater than or equal to 2"),
        ({"name": "flip_flop", "ignore": 80}, "less than or equal to 1"),
        ({"name": "flip_flop", "length": 2}, "a length of at least 3"),
        ({"name": "selective_copy", "length": 7}, "a length of at least 8"),
        ({"name": "induction", "length": 2}, "a length of at least 3"),
        ({"name": "fuzzy_recall", "symbols": 2, "span": 2, "length": 7}, "only 6 keys"),
        ({"name": "noisy_recall", "length": 17}, "17 pairs need at least as many symbols"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(task, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(DECODER, task={"min_length": None, "length": None} | task)


@pytest.mark.parametrize("kind", ["encoder", "encoder_decoder"])
def test_a_model_that_could_read_the_answers_of_flip_flop_is_refused(kind):
    with pytest.raises(InputError, match="needs a decoder"):
        transformer_cells({"kind": kind}, task={"name": "flip_flop", "min_length": 8, "length": 8})


def running_sums(wrap):
    def task(rng, length):
        bits = [rng.getrandbits(1) for _ in range(length + 6)]
        return bits, wrap(itertools.accumulate(bits))

    return task


@pytest.mark.parametrize(
    ("wrap", "kind", "form"),
    [
        (list, "decoder", "sequence"),
        (xorjax.PerToken, "decoder", "tags"),
        (xorjax.PerToken, "encoder", "tags"),
        (xorjax.PerToken, "encoder_decoder", "sequence"),
    ],
)
def test_a_decoder_answers_at_every_position_only_if_the_task_asks(wrap, kind, form):
    (cell,) = transformer_cells({"kind": kind}, task={"name": running_sums(wrap), "min_length": 4})
    assert cell.data.layout.form == form
    if form == "tags":
        _, tokens, targets = cell.data.dataset.splits["train"][0]
        bits, sums = (np.array(cell.data.layout.names(ids.ravel()), int).reshape(-1, 10) for ids in (tokens, targets))
        np.testing.assert_array_equal(bits.cumsum(1), sums)


@pytest.mark.parametrize("output", [[], [1], [1, 2, 3]])
def test_an_output_per_token_needs_an_entry_for_each(output):
    with pytest.raises(InputError, match=f"each of the 2 input tokens, and has {len(output)}"):
        transformer_cells(DECODER, task={"name": lambda rng, length: ([1, 2], xorjax.PerToken(output))})
