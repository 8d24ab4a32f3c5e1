"""A model's logits and activations, and what replacing those does."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax, softmax

import xorjax
from tests.after.untrained import SIZES, untrained
from tests.tiers import tiered

A, B = "3 1 2", "0 2 4"
MODELS = {
    "decoder": {"kind": "decoder", "norm": "pre", "positions": "rope"},
    "encoder": {"kind": "encoder", "output_gate": True, "kv_heads": 1, "sink": True},
    "both": {"kind": "encoder_decoder", "layers": 1},
    "linear": {"kind": "decoder", "attention": "linear", "short_conv": 2, "layers": 1},
}
close = functools.partial(np.testing.assert_allclose, atol=2e-5)


@functools.cache
def model_of(name):
    return untrained(model=MODELS[name])


@pytest.fixture(params=tiered(MODELS, quick=["decoder"], slow=["both", "linear"]))
def model(request):
    return model_of(request.param)


def applied(model, encoded):
    module, variables = model.to_flax()
    return module.apply(variables, **encoded) if isinstance(encoded, dict) else module.apply(variables, encoded)


def test_every_way_to_the_logits_agrees(model):
    logits = model.logits(A)
    close(applied(model, model.encode(A)), logits)
    close(model.activations(A)["logits"], logits)
    close(model.logits(model.encode(A)), logits)
    together = model.logits([[3, 1, 2], "4"])
    close(together[0], logits)
    alone = model.logits([model.encode("4")])[0]
    close(together[1, : len(alone)], alone)
    assert np.isnan(together[1, len(alone) :]).all()


def test_the_names_are_the_documented_ones():
    attention = ["q", "k", "v", "weights", "heads", "output", "residual"]

    def stack(name, attentions):
        layer = ["residual", *(f"{kind}.{own}" for kind in attentions for own in attention)]
        layer += ["ff.hidden", "ff.output", "ff.residual"]
        return [f"{name}.embedding", *(f"{name}.0.{own}" for own in layer), f"{name}.output"]

    assert list(model_of("both").activations(A)) == [
        *stack("encoder", ["self"]),
        *stack("decoder", ["self", "cross"]),
        "logits",
    ]
    attention.insert(3, "state")
    assert list(model_of("linear").activations(A)) == [*stack("decoder", ["self"]), "logits"]


def test_each_activation_follows_from_those_before_it():
    model = model_of("decoder")
    found, params, ids = model.activations(A, "2 1 3"), model.params, np.asarray(model.encode(A, "2 1 3"))
    assert len(ids) == 7
    close(found["decoder.embedding"], params["embedding"][ids] * SIZES["d_model"] ** 0.5)
    for layer in ("decoder.0", "decoder.1"):
        own = {name.removeprefix(f"{layer}."): array for name, array in (found | params).items()}
        scores = own["self.q"] @ own["self.k"].swapaxes(1, 2) / own["self.q"].shape[2] ** 0.5
        close(own["self.weights"], softmax(np.where(np.tri(len(ids), dtype=bool), scores, -np.inf), -1))
        close(own["self.heads"], own["self.weights"] @ own["self.v"])
        close(own["self.output"], np.hstack(own["self.heads"]) @ own["self.o.w"] + own["self.o.b"])
        close(own["ff.output"], own["ff.hidden"] @ own["ff.out.w"] + own["ff.out.b"])
        close(own["self.residual"], own["residual"] + own["self.output"])
        close(own["ff.residual"], own["self.residual"] + own["ff.output"])
    close(found["decoder.1.residual"], found["decoder.0.ff.residual"])


@pytest.mark.slow
def test_an_identity_intervention_changes_nothing(model):
    names = [name for name in model.activations(A) if "attention" not in model.config or "weights" not in name]
    same = model.intervene(dict.fromkeys(names, lambda x: x))
    close(same.logits([A, "4"]), model.logits([A, "4"]))
    assert same.predict([A, "4"]) == model.predict([A, "4"])
    assert same.evaluate() == pytest.approx(model.evaluate(), rel=1e-5)


@pytest.mark.slow
def test_every_activation_that_is_replaced_reaches_the_logits():
    model = model_of("both")
    found = model.activations(A, B)

    @jax.jit
    def logits(shifts):
        changed = model.intervene({name: functools.partial(jnp.add, shift) for name, shift in shifts.items()})
        return changed._network.logits(*(jnp.asarray(model.encode(A, B)[key]) for key in ("source", "tokens")))

    zeros, rng = {name: np.zeros_like(array) for name, array in found.items()}, np.random.default_rng(0)
    for name, array in found.items():
        moved = logits(zeros | {name: rng.normal(size=array.shape).astype(np.float32)})
        assert np.abs(moved - found["logits"]).max() > 1e-3, name


@pytest.mark.parametrize("place", ["embedding", "0.residual", "0.self.residual", "0.ff.residual"])
def test_patching_the_whole_residual_stream_gives_the_other_inputs_logits(place):
    model, name = model_of("decoder"), f"decoder.{place}"
    before, other = model.logits(A), model.activations(B)
    patched = model.intervene({name: lambda _: other[name]})
    close(patched.logits([A])[0], other["logits"])
    assert np.abs(before - other["logits"]).max() > 0.1
    np.testing.assert_array_equal(model.logits(A), before)


@pytest.mark.slow
def test_zeroing_a_head_equals_zeroing_its_output_weights(model):
    place = f"{'encoder' if model.config['kind'] == 'encoder' else 'decoder'}.0.self"
    weights = model.params[f"{place}.o.w"].copy()
    weights[len(weights) // 2 :] = 0
    by_hand = dataclasses.replace(model, params=model.params | {f"{place}.o.w": weights})
    without = model.intervene({f"{place}.heads": lambda heads: heads.at[1].set(0)})
    close(without.logits([A]), by_hand.logits([A]))
    close(without.attention(A)[place].weights, by_hand.attention(A)[place].weights)
    assert without.evaluate() == pytest.approx(by_hand.evaluate(), rel=1e-5)
    assert without.evaluate()["nll"] != pytest.approx(model.evaluate()["nll"], rel=1e-3)


def test_interventions_add_up_in_their_order():
    model = model_of("decoder")
    changed = model.intervene({"logits": 2}).intervene({"logits": lambda x: x + 1})
    assert (changed.logits(A) == 3).all()
    assert "with replaced activations" in repr(changed)


def test_in_decoding_a_function_sees_every_position():
    model = model_of("decoder")
    # The answer starts at position 3. Column 0 is the end, and column c + 1 is the class c.
    script = {"logits": lambda x: jnp.zeros_like(x).at[jnp.arange(3, 6), jnp.array([3, 1, 0])].set(9)}
    assert model.intervene(script).predict([A]) == [[model.classes[2], model.classes[0]]]


@pytest.mark.slow
def test_a_long_input_shows_all_its_weights():
    model, text = untrained(model={"kind": "decoder", "layers": 1}), [1, 2, 3] * 200
    found = model.activations(text)
    assert found["decoder.0.self.weights"].shape == (2, 601, 601)
    close(found["logits"], model.logits([text])[0], atol=1e-4)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"decoder.0.self.head": 0}, "Did you mean 'decoder.0.self.heads'"),
        ({"decoder.0.self.heads[1]": 0}, r"Replace 'decoder.0.self.heads', as with `x.at\[1\].set\(0\)`"),
        (["logits"], "takes a dict"),
        ({"decoder.0.residual": np.zeros((2, 8))}, r"has the shape \(4, 8\) here, but its replacement has \(2, 8\)"),
        ({"logits": lambda x: np.asarray(x)}, r"'logits'.*test_insides.py, line \d+\). Use jax.numpy"),
        ({"logits": lambda x: None}, "replacing 'logits'"),
    ],
)
def test_a_bad_intervention_is_named(replacements, message):
    with pytest.raises(xorjax.InputError, match=message):
        model_of("decoder").intervene(replacements).logits(A)


def test_what_cannot_hold_an_intervention_refuses_it(tmp_path):
    changed = model_of("decoder").intervene({"logits": 0})
    for use in (
        changed.to_flax,
        changed.to_numpy,
        lambda: changed.save(tmp_path),
        lambda: xorjax.minimal.fit(init=changed),
    ):
        with pytest.raises(xorjax.InputError, match="would lose the interventions"):
            use()
    with pytest.raises(xorjax.InputError, match="can be read but not replaced"):
        model_of("linear").intervene({"decoder.0.self.weights": 0})


def test_another_models_ids_are_refused():
    with pytest.raises(xorjax.InputError, match="input 1 is not one that this model's `encode` gives"):
        model_of("both").logits(model_of("decoder").encode(A))


def test_a_run_that_diverged_has_no_figures():
    model = model_of("decoder")
    diverged = dataclasses.replace(model, metrics=dict.fromkeys(model.metrics, np.nan))
    assert np.isnan(list(diverged.evaluate().values())).all()
    with pytest.warns(UserWarning, match="this run diverged"):
        diverged.logits(A)


class TestGivenExamples:
    def test_sequences_are_scored_as_by_hand(self):
        model, X, y = model_of("decoder"), [A, "4 0"], ["2 1 3", [0, 4]]
        answers = [[2, 1, 3], [0, 4]]
        losses = []
        for x, answer in zip(X, answers, strict=True):
            shares = log_softmax(model.logits(model.encode(x, answer)), -1)[-len(answer) - 1 :]
            columns = [*(1 + model.classes.index(token) for token in answer), 0]
            losses += list(-shares[np.arange(len(columns)), columns])
        figures = model.evaluate(X, y)
        assert list(figures) == ["accuracy", "exact_match", "token_f1", "nll", "perplexity"]
        assert figures["nll"] == pytest.approx(np.mean(losses), rel=1e-5)
        assert figures == model.evaluate((X, y)) == model.evaluate(list(zip(X, y, strict=True)))

    def test_labels_are_scored_as_by_hand(self):
        texts, labels = [f"word{i % 7} and word{i % 5} {i}" for i in range(40)], ["yes", "no"] * 20
        model = untrained((texts, labels), {"kind": "encoder"})
        X, y = ["word1 and", "and", "word2 word3 word4"], ["yes", " no", "no"]
        shares = softmax(model.logits(X), -1)
        close(shares, model.predict_proba(X))
        columns = [model.classes.index(label.strip()) for label in y]
        figures = model.evaluate(X, y)
        assert figures["nll"] == pytest.approx(-np.log(shares[range(3), columns]).mean(), rel=1e-5)
        assert figures["accuracy"] == pytest.approx(np.mean(shares.argmax(1) == columns))
        assert model.evaluate(X, model.predict(X))["macro_f1"] == 1

    @pytest.mark.slow
    @pytest.mark.parametrize("kind", ["encoder", "encoder_decoder"])
    def test_numbers_are_scored_as_by_hand(self, kind):
        X = np.random.default_rng(0).normal(size=(40, 2))
        model = untrained((X, X.sum(1)), {"kind": kind})
        errors = model.predict(X[:5]) - X[:5].sum(1)
        assert model.evaluate(X[:5], X[:5].sum(1))["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
        close(applied(model, model.encode(X[0]))[0], model.logits(X[:1])[0])
        close(model.logits([model.encode(X[0])]), model.logits(X[:1]))

    @pytest.mark.slow
    def test_running_text_is_scored_as_its_test_data_is(self, tmp_path):
        (tmp_path / "train.txt").write_text("the cat sat on the mat. " * 9)
        (tmp_path / "test.txt").write_text(text := "the mat sat on a zebra")
        files = {f"{name}_file": str(tmp_path / f"{name}.txt") for name in ("train", "test")}
        model = untrained("text", {"kind": "decoder"}, **files, length=5)
        with pytest.warns(UserWarning, match=r"read as unknown: \['b', 'r', 'z'\]"):
            figures, own = model.evaluate(text), model.evaluate()
        assert len(model.encode("e cat")) == 5
        with pytest.raises(xorjax.InputError, match="reads 5 tokens at once"):
            model.logits("the cat")
        assert figures == pytest.approx(
            {name: own[name] for name in ("nll", "perplexity", "accuracy", "bits_per_character")}
        )

    @pytest.mark.parametrize(
        ("examples", "message"),
        [
            (([A, B], ["1"]), "X has 2 entries and y has 1"),
            ((A, B), "takes a list of inputs and a list of their outputs"),
            (([A, B], ["1", "1 x"]), "example 2: the model cannot give 'x'"),
            (([A], [1]), "example 1: this model gives a list of tokens"),
        ],
    )
    def test_bad_examples_are_refused(self, examples, message):
        with pytest.raises(xorjax.InputError, match=message):
            model_of("decoder").evaluate(*examples)


class TestTheBlock:
    def test_its_logits_and_figures_agree(self, small_model):
        rows = [[0, 0], [0, 1], [1, 0], [1, 1]]
        logits = small_model.logits(rows)
        close(applied(small_model, small_model.encode("0 1")), logits[1:2], atol=1e-4)
        found = small_model.activations([0, 1])
        close(found["block.output"], (found["block.weights"] * found["block.v"]).sum(0))
        close(found["logits"], logits[1])
        assert small_model.evaluate() == pytest.approx(small_model.metrics)
        assert small_model.evaluate(rows, 1 - small_model.predict(rows))["accuracy"] == 0

    def test_patching_gives_the_other_rows_logit(self, small_model):
        other = small_model.activations([1, 1])
        patched = small_model.intervene({"block.embedding": other["block.embedding"]})
        close(patched.logits([[0, 1], [1, 0]]), [other["logits"]] * 2)
        close(patched.attention([0, 1])["block"].weights, small_model.attention([1, 1])["block"].weights)
        assert patched.evaluate()["accuracy"] == 0.5


class Linen(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        shared, x = nn.Dense(4, name="shared"), nn.Embed(self.vocabulary, 4, name="embed")(tokens)
        x = nn.RNN(nn.SimpleCell(4, name="cell"), name="rnn")(shared(jnp.tanh(shared(x)))[None])[0]
        return nn.Dense(self.vocabulary, name="logits")(x)


def nnx_class():
    class Nnx(nnx.Module):
        def __init__(self, vocabulary, rngs):
            self.embed = nnx.Embed(vocabulary, 4, rngs=rngs)
            self.layers = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, vocabulary, rngs=rngs))

        def __call__(self, tokens):
            return self.layers(self.embed(tokens))

    return Nnx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (lambda: Linen, ["embed", "shared", "shared#2", "rnn", "logits#2", "logits"]),
        (nnx_class, ["embed", "layers.layers.0", "layers.layers.1", "layers", "logits"]),
    ],
)
def test_a_module_of_ones_own_gives_its_submodules_outputs(kind, names):
    model = untrained(model={"kind": kind()})
    other, ids = model.activations(B), model.encode(B)
    assert list(other) == names
    close(other["embed"], model.params["embed.embedding"][ids])
    close(model.intervene({names[1]: other[names[1]]}).logits(A), other["logits"])
    assert model.intervene(dict.fromkeys(names, lambda x: x)).evaluate() == pytest.approx(model.evaluate())
    module, variables = model.to_flax()
    logits = module.apply(variables, ids) if isinstance(module, nn.Module) else module(ids)
    close(logits[:, 3:], other["logits"])
