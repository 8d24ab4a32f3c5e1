"""A Flax module of the user's own as a family."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from examples.my_model import GatedConvolution
from tests.families import own_modules
from tests.families.own_modules import Attending, Summing
from tests.helpers import cpu_trainer, module_cells, one_learner
from tests.models.networks import stepwise_logits
from xorjax import CheckpointError, InputError
from xorjax.core.tensors import unflatten
from xorjax.minimal import fit, load
from xorjax.training.planning import make_group


def around(body):
    """A module that embeds the tokens, and hands them to `body`."""

    class Mine(nn.Module):
        vocabulary: int

        @nn.compact
        def __call__(self, tokens, train):
            return body(nn.Embed(self.vocabulary, self.vocabulary)(tokens), train)

    return Mine


@dataclasses.dataclass
class Options:
    width: int


class Configured(nn.Module):
    options: Options


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (
            around(lambda x, _: x[-1]),
            {},
            r"shape \(tokens, vocabulary\), here \(9, 14\), but gives float32 of shape \(14,\)",
        ),
        (around(lambda x, _: (x, x)), {}, "but gives tuple"),
        (around(lambda x, _: x[:, :, 0]), {}, r"with no batch axis: IndexError.*test_custom.py, line"),
        (around(lambda x, train: nn.BatchNorm(not train)(x)), {}, "mutable state: a call changes 'batch_stats"),
        (Summing, {"batch_norm": True}, r"mutable state: a call changes 'norm.mean'.*own_modules.py, line"),
        (around(lambda x, _: nn.Conv(14, 3)(x)), {}, "leaks the future"),
        (around(lambda x, _: x + nn.Dense(14, kernel_init=nn.initializers.zeros)(x[::-1])), {}, "leaks the future"),
        (around(lambda x, train: x - train * x.mean(0, keepdims=True)), {}, "leaks the future"),
        (around(lambda x, _: x.cumsum(0) / len(x)), {}, "leaks padding"),
        (Attending, {"layout": "encoder", "minds_padding": False}, "leaks padding"),
        (around(lambda x, _: jnp.sqrt(x)), {}, "not finite"),
        (GatedConvolution(14), {}, "a class, and not an instance"),
        (len, {}, "extends flax.linen.Module"),
        (Configured, {}, "its field `options` is a Options"),
        (GatedConvolution, {"widht": 8}, "Did you mean 'model.width'"),
        (GatedConvolution, {"width": "wide"}, "model.width = 'wide'"),
        (GatedConvolution, {"d_model": 8}, "no cell of this study takes 'model.d_model'"),
    ],
)
def test_a_module_that_cannot_work_is_refused_before_training(module, settings, message):
    with pytest.raises(InputError, match=message):
        module_cells(module, settings)


@pytest.mark.slow
def test_fields_are_factors_and_floats_share_a_program():
    cells = module_cells(Attending, widths=[[4], [4, 6]], scale=[0.0, 1.0])
    assert [cell.settings["kind.widths"] for cell in cells] == [(4,), (4,), (4, 6), (4, 6)]
    assert (len({cell.id for cell in cells}), len({cell.static_key for cell in cells})) == (4, 2)
    variables = jax.eval_shape(lambda: Attending(14, 9, widths=(4,)).init(jax.random.key(0), jnp.ones(9, int), True))
    assert cells[0].num_params == sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))

    shapes = {name: tensor.shape for name, tensor in cells[0].tensors.items()}
    kinds = dict(cells[0].architecture.tensor_roles(shapes)["kinds"])
    assert {name for name, kind in kinds.items() if kind == "embedding"} == {
        "Embed_0.embedding",
        "at",
        "Dense_1.kernel",
    }
    assert [kinds[name] for name in ("LayerNorm_0.bias", "Dense_1.bias", "SelfAttention_0.key.kernel")] == [
        "norm",
        "bias",
        "matrix",
    ]


@pytest.mark.slow
def test_an_initialiser_alone_tells_two_modules_apart():
    def starting(at):
        return around(lambda x, _: nn.Dense(14, bias_init=nn.initializers.constant(at))(x))

    assert len({module_cells(starting(at))[0].id for at in (0.0, 1.0, 0.0)}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("module", [Attending, Summing])
def test_dropout_acts_in_training_alone_and_decoding_equals_the_full_pass(module):
    (cell,) = module_cells(module)
    group = make_group([cell])
    learner, tokens = one_learner(group, cell), jnp.array([5, 9, 4, 7])

    @jax.jit
    def outcomes(params):
        batches = (learner.batch(jnp.int32(step)) for step in (0, 1))
        trained = [learner.network(params, batch).logits(None, jnp.stack([tokens] * 8)) for batch in batches]
        network = learner.network(params)
        return trained, network.logits(None, tokens), stepwise_logits(network, None, tokens)

    (first, second), whole, stepped = outcomes(group.layout.split(learner.run.initial))
    np.testing.assert_allclose(stepped, whole, atol=1e-5)
    assert not any(np.allclose(first[0], other) for other in (first[1], second[0], whole))


@pytest.mark.slow
def test_training_equals_a_plain_flax_loop():
    train = {
        "batch_size": 64,
        "schedule": "constant",
        "warmup": 0,
        "steps": 10,
        "optimiser": "sgd",
        "learning_rate": 0.1,
    }
    (cell,) = module_cells(GatedConvolution, {"width": 8}, train, {"train_size": 30})
    ours = unflatten(cell.tensors, cpu_trainer().train([cell], [2, 3], "table")[cell.id].best["params"][0])

    (_, tokens, targets), ids = cell.data.dataset.splits["train"][0], cell.data.layout.output_ids
    module, optimiser = GatedConvolution(14, width=8), optax.sgd(0.1, 0.9)

    def loss(params):
        logits = jax.vmap(lambda row: module.apply(params, row))(tokens)[..., ids.start :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, (targets - ids.start).clip(0)).mean(
            where=targets > 0
        )

    @jax.jit
    def step(params, state):
        updates, state = optimiser.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    distances = []
    for seed in (2, 3):
        params = jax.jit(module.init)(jax.random.key(seed), tokens[0])
        state = optimiser.init(params)
        for _ in range(10):
            params, state = step(params, state)
        distances.append(np.abs(params["params"]["Conv_1"]["kernel"] - ours["Conv_1.kernel"]).max())
    assert min(distances) < 1e-5 < 0.01 < max(distances)


@pytest.mark.slow
def test_modules_and_a_transformer_meet_in_one_tuned_study_that_resumes(tmp_path, command):
    shutil.copy(own_modules.__file__, tmp_path / "mine.py")
    (tmp_path / "study.toml").write_text("""
        seeds = 2
        tuned = ["learning_rate"]
        task = { name = "copy", length = 2, symbols = 6, metric = "accuracy", threshold = 0.01 }
        model = { d_model = 16, layers = 1, width = 4 }
        train = { steps = 20, warmup = 2, optimiser = "muon", diagnostics = true }
        grid = { kind = ["decoder", "mine.py:Attending", "mine.py:Summing"], learning_rate = [0.001, 0.03] }
    """)
    assert command("sweep", "study.toml", "--out", "out")[0] == 0
    runs, cells = (tmp_path / "out/runs.csv").read_bytes(), pd.read_csv(tmp_path / "out/cells.csv")
    assert list(cells["kind"]) == ["decoder", "mine.py:Attending", "mine.py:Summing"]
    assert "Attending" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Training" not in command("sweep", "study.toml", "--out", "out")[2]
    assert (tmp_path / "out/runs.csv").read_bytes() == runs

    saved = next((tmp_path / "out/models").glob("copy-summing-*"))
    status, answer, _ = command("predict", saved, "1 2")
    assert status == 0
    (tmp_path / "mine.py").rename(tmp_path / "moved.py")
    assert "needs its module" in command("predict", saved, "1 2")[2]
    assert command("predict", saved, "1 2", "--kind", "moved.py:Summing")[1] == answer


@pytest.mark.slow
def test_an_encoder_learns_own_data_and_its_checkpoint_needs_its_class(tmp_path):
    texts = [f"{'very ' * (i % 3)}{word} film {i}" for i in range(40) for word in ("good", "bad")]
    config = {"kind": Attending, "layout": "encoder", "widths": [8], "warmup": 10}
    model = fit((texts, ["yes", "no"] * 40), config=config, seeds=2, steps=200, learning_rate=0.02)
    inputs = ["good film", "very very bad film"]
    assert model.predict(inputs) == ["yes", "no"]

    saved = model.save(tmp_path)
    np.testing.assert_allclose(
        load(saved, kind=Attending).predict_proba(inputs[:1]), model.predict_proba(inputs)[:1], atol=1e-6
    )
    with pytest.raises(CheckpointError, match=r"needs its module 'Attending'.*kind=\.\.\."):
        load(saved).predict(inputs)
    with pytest.raises(InputError, match="lacks the model's options"):
        load(saved, kind=GatedConvolution).predict(inputs)


@pytest.mark.slow
def test_an_encoder_that_never_met_padding_is_given_none():
    config = {"kind": Attending, "layout": "encoder", "minds_padding": False, "length": 9, "train_size": 50}
    model = fit("majority", config=config, seeds=1, steps=2)
    np.testing.assert_allclose(model.predict_proba(["1 0", "1 1 0 1"])[:1], model.predict_proba(["1 0"]), atol=1e-6)
