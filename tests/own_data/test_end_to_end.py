import json
import random

import numpy as np
import pandas as pd
import pytest
import sacrebleu

import xorjax
from xorjax import InputError
from xorjax.minimal import fit, load

SMALL = {"layers": 1, "d_model": 16, "heads": 2, "d_ff": 16, "norm": "pre"}
WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "NA": "=null"}


@pytest.mark.slow
def test_pairs_give_predictions_whose_bleu_is_sacrebleus_and_a_model_that_reads_raw_text(tmp_path, monkeypatch):
    monkeypatch.setattr("xorjax.tasks.buckets._LEAST_SAVED_TOKENS", 1)
    monkeypatch.setattr("xorjax.tasks.encoding._EVALUATION_SAVING", 0.1)
    rng = random.Random(0)
    rows = [rng.choices(list(WORDS), k=rng.choice([2, 3, 6])) for _ in range(400)]
    (tmp_path / "a.en").write_text("".join(" ".join(row) + "\n" for row in rows))
    (tmp_path / "a.de").write_text("".join(" ".join(map(WORDS.get, row)) + "\n" for row in rows), encoding="utf-8")
    task = {"name": "pairs", "train_file": [tmp_path / "a.en", tmp_path / "a.de"], "tokens": "subwords"}
    task |= {"metric": "bleu", "buckets": 2, "max_length": 12, "too_long": "truncate", "vocabulary": 200}
    study = {"seeds": 1, "task": task, "model": SMALL, "train": {"steps": 500, "learning_rate": 0.02, "beam": 2}}
    results = xorjax.sweep.run(study, out=tmp_path / "out", quiet=True)

    said = results.predictions
    assert list(said.input) == [" ".join(rows[line - 1]) for line in said.line]
    bleu = sacrebleu.BLEU()
    assert (
        50 < results.runs.bleu[0] == pytest.approx(bleu.corpus_score(list(said.prediction), [list(said.truth)]).score)
    )
    assert json.loads((tmp_path / "out/manifest.json").read_text())["bleu_signature"] == [str(bleu.get_signature())]
    assert results.runs.exact_match[0] == pytest.approx(np.mean(said.prediction == said.truth))
    written = pd.read_csv(tmp_path / "out/predictions.csv", keep_default_na=False)
    assert not written.truth.str.startswith("=").any()

    for path in tmp_path.glob("a.*"):
        path.unlink()
    model = load(tmp_path / "out/models" / results.cells.saved_as[0])
    with pytest.warns(UserWarning, match="cut to their first 12|read as unknown") as caught:
        answers = model.predict([*said.input, " ", "one ☃", "two " * 20])
    # An answer that never ends gets more room from `predict` than from the test.
    assert all(ours.startswith(theirs) for ours, theirs in zip(answers, said.prediction, strict=False))
    assert np.mean(said.prediction == answers[: len(said)]) > 0.7
    assert answers[len(said)] == ""
    assert len(caught) == 2


def test_fit_takes_text_and_labels_and_predict_takes_files(tmp_path, command):
    rng = random.Random(0)
    labels = [rng.choice(["0011", "NA"]) for _ in range(200)]
    texts = [f"item{i % 7} {i % 10} was {'Good!' if label == 'NA' else 'bad.'}" for i, label in enumerate(labels)]
    model = fit(
        (pd.Series(texts), pd.DataFrame({"label": labels})), config=SMALL | {"lowercase": True}, seeds=1, steps=150
    )
    assert (model.solved, model.classes) == (True, ["0011", "NA"])
    assert model.predict(["item1 8 was GOOD!", "item2 9 was bad."]) == ["NA", "0011"]
    assert model.predict([]) == []

    (tmp_path / "new.csv").write_text("id;Text\n1;zebra 8 was good!\n2;item1 8 was bad.\n", encoding="utf-16")
    (tmp_path / "new.txt").write_text("item1 8 was bad.\n\nitem1 8 was good!\n")
    status, out, err = command("predict", model.save("model"), "new.csv", "new.txt", "item2 3 was good!")
    lines = out.splitlines()
    assert (status, lines[:3], lines[4:]) == (0, ["NA", "0011", "0011"], ["NA", "NA"])
    assert err.startswith("warning: tokens that training never had")
    assert command("predict", "model", "absent.txt")[0] == 2
    assert "are both models" in command("predict", "model", "model", "text")[2]


@pytest.mark.slow
def test_fit_searches_sizes_for_sequences_of_tokens_and_keeps_the_labels_type():
    rng = random.Random(0)
    rows = [[rng.randrange(4) for _ in range(rng.randint(3, 6))] for _ in range(300)]
    model = fit((rows, [10 * (3 in row) for row in rows]), seeds=1, steps=300)
    assert (model.solved, model.config["d_model"]) == (True, 8)
    assert model.predict([[0, 3, 1], [0, 1, 2]]) == [10, 0]


@pytest.mark.slow
def test_a_language_model_continues_its_text(tmp_path):
    (tmp_path / "verse.txt").write_text("abc, de\n" * 300)
    config = SMALL | {"train_file": tmp_path / "verse.txt", "length": 8, "positions": "learned"}
    model = load(fit("text", config=config, seeds=1, steps=200).save(tmp_path / "model"))
    assert model.metrics["nll"] < 0.1
    assert model.predict(["abc, de\n" * 9 + "abc,", "de"]) == [" de\na", "\nabc, d"]
    assert model.classes[model.predict_proba(["ab"]).argmax()] == "c"


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("task", "message"),
    [
        ((["a", "b"], [1]), "X has 2 entries and y has 1"),
        ((["a", None], [1, 0]), "example 1 of X and y"),
        ((["a", "b"], [1, float("nan")]), "example 1 of X and y"),
        (([[5, 6], [7, 8]], [0, 1]), "For sequences of numbers"),
    ],
)
def test_bad_examples_name_the_cause(task, message):
    with pytest.raises(InputError, match=message):
        fit(task)
