import itertools
import random

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax import InputError
from xorjax.metrics.tokens import MACRO_F1
from xorjax.runner.options import load_study
from xorjax.study import describing
from xorjax.tasks.buckets import bucket_of_each
from xorjax.tasks.tokeniser import Tokeniser
from xorjax.training.batches import batch_shapes, bucket_at, draw_examples

TEXTS = ["Ein Mädchen springt über  den Zaun.", "결과 =1+1 <b>", "springt und springt", "x"]


def cell_of(folder, files, name="classification", model=(), **task):
    for key, content in files.items():
        (folder / f"{key}.csv").write_text(content, encoding="utf-8")
    paths = {f"{key}_file": folder / f"{key}.csv" for key in files}
    return load_study({"task": {"name": name, **paths, **task}, "model": dict(model)}, None).cells[0]


def table(rows):
    return "text,label\n" + "".join(f"{x},{y}\n" for x, y in rows)


ROWS = [(f"w{i} common", "ab"[i % 2]) for i in range(40)]


@pytest.mark.parametrize("unit", ["characters", "words", "subwords"])
def test_tokens_join_back_to_their_text(unit):
    tokeniser = Tokeniser(unit).trained_on(TEXTS, 60)
    for text in [*TEXTS, "unseen ☃ text"]:
        assert tokeniser.join(tokeniser.split(text)) == " ".join(text.split())
    running = Tokeniser(unit, keeps_layout=True).trained_on(TEXTS, 60)
    assert running.join(running.split("springt und\n\nden Zaun\n")) == "springt und\n\nden Zaun\n"


def test_subwords_merge_what_is_common_and_labels_inputs_lose_their_punctuation():
    assert Tokeniser("subwords").trained_on(TEXTS, 60).split("springt") == ("▁springt",)
    assert Tokeniser("words", True, peels_punctuation=True).split("(Don't!) नमस्ते") == ("(", "don't", "!", ")", "नमस्ते")


def test_held_out_inputs_are_apart_from_training_and_have_no_say_in_the_vocabulary(tmp_path):
    data = cell_of(tmp_path, {"train": table(ROWS * 2)}).data.dataset
    assert [data.count(name) for name in ("train", "validation", "test")] == [64, 8, 8]
    assert not {example.input.split()[0] for example in data.origin.shown} & set(data.layout.ids)
    shuffled = cell_of(tmp_path, {"train": table(ROWS[::-1])}).data.dataset
    assert {example.input for example in shuffled.origin.shown} == {example.input for example in data.origin.shown}


def test_lowercase_does_not_change_what_is_held_out(tmp_path):
    files = {"train": table((text.title(), label) for text, label in ROWS)}
    kept, lowered = (cell_of(tmp_path, files, lowercase=flag).data.dataset.origin.shown for flag in (False, True))
    assert [example.line for example in kept] == [example.line for example in lowered]


def test_an_edited_file_is_another_cell_and_a_resaved_one_is_not(tmp_path):
    first = cell_of(tmp_path, {"train": table(ROWS)}).id
    assert cell_of(tmp_path, {"train": "\ufeff" + table(ROWS).replace(",", "; ")}).id == first
    assert cell_of(tmp_path, {"train": table([*ROWS[:-1], (ROWS[-1][0], "a")])}).id != first


@pytest.mark.parametrize(
    ("files", "task", "note"),
    [
        ({"test": table([ROWS[0], ROWS[1], ("new", "a")])}, {"test_size": 1}, "They are left out of train"),
        ({"train": table([*ROWS, (ROWS[0][0], "b")])}, {}, "line 2 and 'b' at"),
        ({"test": table([("new", "c")])}, {}, "never occur in training, such as 'c'"),
        ({"train": table([*ROWS, ("", "a")])}, {}, "have an empty side"),
        ({}, {"max_length": 1, "too_long": "truncate"}, "They are truncated"),
        ({"train": table([*ROWS, ("a b c", "a")])}, {"max_length": 2, "too_long": "drop"}, "They are dropped"),
        ({}, {"vocabulary": 5}, "leaves out the 28 rarest"),
        ({}, {"train_size": 10}, "leaves 22 training inputs unused"),
    ],
)
def test_nothing_misleading_or_lost_goes_untold(tmp_path, files, task, note):
    assert note in "\n".join(list(describing.warnings_of(cell_of(tmp_path, {"train": table(ROWS)} | files, **task))))


@pytest.mark.parametrize(
    ("files", "task", "message"),
    [
        ({"train": table([*ROWS, ("a " * 600, "a")])}, {}, "line 42 has at least 600 tokens.*Raise that"),
        ({"train": table([*ROWS, ("a! " * 300, "a")])}, {}, "line 42 has 600 tokens, and task.max_length is 512"),
        ({"train": table([*ROWS, ("a " * 5000, "a")])}, {}, "the limit of 4,096, so set task.too_long"),
        ({"train": table([*ROWS, ("a", "")])}, {}, "line 42: the label is empty"),
        ({"train": table([(x, "a") for x, _ in ROWS])}, {}, "nothing to tell apart"),
        ({"train": table(ROWS[:2])}, {}, "too few to hold out"),
        ({}, {}, "needs a train_file"),
        ({"train": table(ROWS)}, {"name": "copy"}, "must say what to learn"),
        ({"train": table(ROWS)}, {"length": 9}, "max_length limits"),
        ({"train": table(ROWS)}, {"metric": "bleu"}, "choose from"),
        ({"train": "short"}, {"name": "text"}, "needs at least 65"),
        ({"train": table(ROWS)}, {"name": "text", "model": {"kind": "encoder"}}, "needs kind = 'decoder'"),
    ],
)
def test_bad_data_names_the_cause(tmp_path, files, task, message):
    with pytest.raises(InputError, match=message):
        cell_of(tmp_path, files, **task)


def test_running_text_trains_on_windows_of_its_start_and_is_tested_on_all_of_its_end(tmp_path):
    text = "".join(random.Random(0).choices("abc \n", k=1000))
    data = cell_of(tmp_path, {"train": text}, "text", length=8).data.dataset

    def spelt(ids):
        return "".join(data.layout.names(i for i in np.ravel(ids).tolist() if i))

    assert [spelt(data.splits[name][0].targets) for name in ("validation", "test")] == [text[801:900], text[901:]]
    _, tokens, targets = draw_examples(data.splits["train"][0], 50, 8, np.uint32(1))
    assert all(spelt(x) + spelt(y[-1]) in text[:800] for x, y in zip(tokens, targets, strict=True))
    np.testing.assert_array_equal(tokens[:, 1:], targets[:, :-1])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.integers(1, 3))
def test_buckets_pad_as_little_as_any_cut(lengths, most):
    lengths = np.array(lengths)

    def padded(homes):
        return sum((homes == home).sum() * lengths[homes == home].max() for home in set(homes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("xorjax.tasks.buckets._LEAST_SAVED_TOKENS", 1)
        ours = bucket_of_each(lengths, lengths[:, None], most, saving=0)
    cuts = itertools.combinations(range(13), most - 1)
    assert padded(ours) == min(padded(np.searchsorted(cut, lengths)) for cut in cuts)


def test_skewed_lengths_waste_little_and_every_example_is_as_likely(tmp_path):
    lengths = np.random.default_rng(0).lognormal(3, 0.6, 6000).astype(int) + 1
    data = cell_of(tmp_path, {"train": table((f"w{i} " + "a " * n, i % 2) for i, n in enumerate(lengths))}).data.dataset
    train = data.splits["train"]
    assert sum((b.tokens > 0).sum() for b in train) / sum(b.tokens.size for b in train) > 0.7
    steps = np.bincount(jax.vmap(lambda step: bucket_at(data, 4, step))(np.arange(2000)))
    drawn = steps * [rows for rows, *_ in batch_shapes(data, 4)]
    np.testing.assert_allclose(drawn / drawn.sum(), [len(b.tokens) / data.count("train") for b in train], atol=0.002)


def test_macro_f1():
    assert MACRO_F1.of_text(list("aabc"), list("abbb"), None) == pytest.approx((2 / 3 + 2 / 4 + 0) / 3)
