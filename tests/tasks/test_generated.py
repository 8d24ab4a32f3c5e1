import collections
import hashlib
import pickle
import re
from random import Random

import numpy as np
import pytest

from tests.helpers import transformer_cells
from xorjax import InputError
from xorjax.tasks.encoding import encode_corpus, layout_for
from xorjax.tasks.examples import Corpus
from xorjax.tasks.generated import TASKS
from xorjax.tasks.generated.basic import FUNCTIONS, _below
from xorjax.tasks.kinds import kind_of

SAMPLED = [task.__name__ for task in FUNCTIONS if task.__name__ not in ("scan", "modular_addition")]


def is_balanced(word):
    text = "".join(word)
    while text != (text := re.sub(r"\(\)|\[\]", "", text)):
        pass
    return int(not text)


def evaluate_listops(tokens):
    text = " ".join(tokens)
    rules = {"MAX": max, "MIN": min, "MED": lambda v: int(np.median(v)), "SM": lambda v: sum(v) % 10}
    while match := re.search(r"\[(\w+) ([\d ]+) \]", text):
        text = text.replace(match[0], str(rules[match[1]](list(map(int, match[2].split())))), 1)
    return int(text)


def add(tokens):
    left, right = "".join(tokens)[::-1].split("+")
    return list(str(int(left) + int(right)).zfill(len(left) + 1)[::-1])


def look_up(tokens):
    return [None if t[0] == "v" or tokens.index(t) == i else tokens[tokens.index(t) + 1] for i, t in enumerate(tokens)]


ORACLES = {
    "parity": lambda x: x.count(1) & 1,
    "first": lambda x: x[0],
    "majority": lambda x: int(x.count(1) > x.count(0)),
    "dyck": is_balanced,
    "copy": list,
    "reverse": lambda x: list(reversed(x)),
    "sort": lambda x: np.sort(x).tolist(),
    "recall": look_up,
    "addition": add,
    "listops": evaluate_listops,
}


@pytest.mark.parametrize("name", SAMPLED)
def test_examples_agree_with_an_independent_solver(name):
    rng, outputs = Random(0), collections.Counter()
    for length in [4, 5, 8, 13, 16] * 60:
        tokens, output = TASKS[name](rng, length)
        assert output == ORACLES[name](tokens)
        assert len(tokens) >= length
        outputs[str(output)] += 1
    assert outputs.most_common(1)[0][1] < 200


@pytest.mark.parametrize("limit", [1, 2, 10, 16, 17, 2**32, 10**30])
def test_the_quick_draw_is_pythons_own(limit):
    ours, pythons = Random(0), Random(0)
    assert [_below(ours, limit) for _ in range(100)] == [pythons.randrange(limit) for _ in range(100)]
    assert ours.getstate() == pythons.getstate()


@pytest.mark.parametrize(
    ("name", "kind", "digest"),
    [
        ("parity", "encoder", "2a21b09080b67f48340a37bd"),
        ("first", "decoder", "9c6e553fce34a65a55b4f7bc"),
        ("majority", "encoder_decoder", "2984e84aefeb0ff783b99963"),
        ("dyck", "encoder", "8733b9c06b4b344ebca18e4f"),
        ("copy", "encoder", "ae59d7bfdfaddc90f982b0b5"),
        ("reverse", "decoder", "892717de1b3502f7312a1786"),
        ("sort", "encoder_decoder", "01e73408fa62b242ddc8518c"),
        ("recall", "decoder", "90ab3611a1309ed1d9eb1251"),
        ("modular_addition", "encoder", "aa707f2d253a2276d9917db0"),
        ("addition", "decoder", "07f59b16c1f46106532170a2"),
        ("listops", "encoder", "dd456a10388ad15057b5a16a"),
        ("scan", "encoder_decoder", "2a9c10a3ff41578f0b1f22d3"),
    ],
)
def test_a_built_in_task_keeps_the_digest_that_is_in_the_ids_of_stored_runs(name, kind, digest):
    lengths = {"min_length": 4, "length": 9, "test_lengths": [12]}
    task = {"name": name} | (lengths if name in SAMPLED else {"min_length": None, "length": None})
    (cell,) = transformer_cells({"kind": kind}, task=task)
    assert cell.data.digest == digest


def test_tokens_from_numpy_give_the_same_data_as_plain_ones():
    def digest(convert):
        def task(rng, length):
            tokens = [convert(rng.randrange(9)) for _ in range(length)]
            return tokens, [None, *tokens[1:]]

        return transformer_cells(task={"name": task})[0].data.digest

    assert digest(np.int64) == digest(int)


def scan_lines():
    return sorted(f"IN: {' '.join(words)} OUT: {' '.join(actions)}" for words, actions in TASKS["scan"]())


def test_scan_has_the_digest_of_the_published_set():
    assert len(set(scan_lines())) == 20_910
    assert (
        hashlib.sha256("\n".join(scan_lines()).encode()).hexdigest()
        == "345bff3c25864652f326ba1960aa515d156b63f45067ea57268f71d7362a2440"
    )


def inputs_of(split):
    return [tuple(token for token in row if token) for row in split.source.tolist()]


@pytest.mark.parametrize(
    "task",
    [
        {"name": "parity", "min_length": 3, "length": 7, "test_lengths": [7, 9]},
        {"name": "scan", "min_length": 1, "length": 22, "test_lengths": [8, 24]},
        {"name": "modular_addition", "modulus": 13},
        *({"name": name, "min_length": 4, "length": 6, "test_lengths": [10]} for name in SAMPLED),
    ],
    ids=lambda task: task["name"],
)
def test_held_out_inputs_are_never_trained_on(task):
    (cell,) = transformer_cells({"kind": "encoder_decoder"}, task={"train_size": 2000, "test_size": 100} | task)
    splits = {name: inputs_of(split) for name, (split,) in cell.data.dataset.splits.items()}
    assert set(splits) == {"train", "validation", "test", *(f"at_{n}" for n in task.get("test_lengths", []))}
    for name, inputs in splits.items():
        assert len(set(inputs)) == len(inputs) > 0
        assert all(not set(inputs) & set(splits[other]) for other in ("train", "validation") if other != name)
    if task.get("min_length") == 3:
        assert sum(len(splits[name]) for name in ("train", "validation", "test")) == 2**8 - 2**3
        assert {len(tokens) for tokens in splits["at_9"]} == {9 + 1}


@pytest.mark.parametrize(
    ("kind", "output", "expected"),
    [
        ("encoder", "y", ([], [2, 5, 6], [4, 0, 0])),
        ("decoder", "y", ([], [5, 6, 2], [0, 0, 4])),
        ("encoder_decoder", "y", ([5, 6, 3], [2], [4])),
        ("encoder", ("b", "a"), ([], [4, 5], [5, 4])),
        ("decoder", ("b", "a"), ([], [4, 5, 2, 5, 4], [0, 0, 5, 4, 3])),
        ("encoder_decoder", ("b", "a"), ([4, 5, 3], [2, 5, 4], [5, 4, 3])),
        ("decoder", (None, "a"), ([], [4, 5], [0, 4])),
        ("encoder_decoder", (None, "a"), ([4, 5, 3], [2, 4], [4, 3])),
    ],
)
def test_layouts(kind, output, expected):
    corpus = Corpus({"train": [(("a", "b"), output)]})
    task_kind = kind_of(corpus, None, kind)
    layout = layout_for(corpus, task_kind.form, kind, mark_first=True)
    (arrays,) = encode_corpus(corpus, layout, task_kind.encode, buckets=1).splits["train"]
    assert tuple(array[0].tolist() for array in arrays) == expected
    assert pickle.loads(pickle.dumps(layout)).prompt(("a", "b")) == layout.prompt(("a", "b"))


def test_a_users_file_gives_options_that_are_factors_and_an_edit_changes_the_id(tmp_path):
    def cells(body):
        (tmp_path / "mine.py").write_text(f"def count(rng, length, top=3):\n    {body}\n")
        return transformer_cells(task={"name": f"{tmp_path}/mine.py:count"}, top=[4, 5])

    body = "x = [rng.randrange(top) for _ in range(length)]; return x, x.count(0)"
    first, again, edited = cells(body), cells(body), cells(body.replace("count(0)", "count(1)"))
    assert [cell.task.top for cell in first] == [4, 5]
    assert [cell.id for cell in first] == [cell.id for cell in again]
    assert len({cell.id for cell in first + edited}) == 4
    with pytest.raises(InputError, match=r"ZeroDivisionError.*mine.py, line 2"):
        cells("return 1 / 0")


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ({"name": lambda rng, length: [1, 2, 3]}, {}, "must be a pair"),
        ({"name": lambda rng, length: ([rng.random()], 1)}, {}, "text or a whole number"),
        ({"name": lambda rng, length: ([1], [1.0])}, {}, "text or a whole number"),
        ({"name": lambda rng, length: ([1], [None])}, {}, "not all None"),
        ({"name": lambda rng, length: ([1], [None, 1])}, {}, "an entry for each input token"),
        ({"name": lambda rng, length: ([1], rng.randrange(2))}, {}, "two outputs"),
        ({"name": lambda rng, length: ([1], 1)}, {}, "too few different inputs"),
        ({"name": "addition"}, {}, "differ in length"),
        ({"name": "revers"}, {}, "Did you mean 'reverse'"),
        ({"name": "absent.py:f"}, {}, "no such file"),
        ({"name": "xor"}, {}, "takes no lengths"),
        ({"symbol": 3}, {}, "Did you mean 'task.symbols'"),
        ({"symbols": "many"}, {}, "valid integer"),
        ({"symbols": 0}, {}, "empty range"),
        ({"min_length": 9}, {}, "above length"),
        ({"metric": "accuracy_at_9"}, {}, "choose from"),
        ({"metric": "nll"}, {}, "needs a threshold"),
        ({}, {"heads": 3}, "does not divide"),
        ({}, {"kind": "encodr"}, "Did you mean 'encoder'"),
        ({}, {"frozen": ["query"]}, "unknown part"),
    ],
)
def test_bad_tasks_and_models_name_the_cause(task, model, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(model, task=task)
