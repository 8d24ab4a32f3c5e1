"""The public modules are ordinary Linen modules, and are the ones that train."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.errors import InvalidRngError, ScopeParamShapeError

import xorjax
from tests.helpers import XOR_TOKENS
from tests.models.networks import VOCABULARY, random_network
from xorjax import InputError
from xorjax.models import AttentionBlock, BlockConfig, LogitBias, Transformer, TransformerConfig
from xorjax.runner.options import config_settings

SOURCES, TOKENS = np.array([[4, 5, 6], [7, 8, 0]]), np.array([[2, 4, 5, 6], [2, 8, 0, 0]])
TINY = {"layers": 1, "d_model": 8, "heads": 2, "d_ff": 8}


def modules_called_by(action):
    called = set()

    def record(method, args, kwargs, context):
        called.add(type(context.module).__name__)
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        action()
    return called


@pytest.mark.slow
def test_a_sweep_of_the_block_trains_through_the_public_module():
    def silenced(method, args, kwargs, context):
        return 0 * method(*args, **kwargs)

    # Numbers of steps that no other test has, so that these programs are traced here and used nowhere else.
    study = {"seeds": 2, "second_try": False, "train": {"steps": 23}}
    with nn.intercept_methods(silenced):
        model = xorjax.minimal.fit(config={}, seeds=2, steps=29)
    np.testing.assert_allclose(model.losses, np.log(2), rtol=1e-6)
    assert modules_called_by(lambda: xorjax.sweep.run(study, quiet=True)) == {"AttentionBlock"}


@pytest.mark.slow
def test_a_sweep_and_its_model_call_the_transformer_and_its_submodules():
    task = {"name": "reverse", "length": 3, "train_size": 40, "test_size": 4}
    study = {"seeds": 1, "task": task, "model": TINY | {"kind": "decoder"}, "train": {"steps": 3, "warmup": 1}}
    parts = {"Transformer", "Stack", "Layer", "SelfAttention", "FeedForward", "Normalisation", "Dense", "PartModule"}
    found = []
    assert modules_called_by(lambda: found.extend(xorjax.sweep.run(study, quiet=True).models.values())) == parts
    assert modules_called_by(lambda: found[0].predict(["1 2 3"])) == parts

    model = found[0]
    module = Transformer(TransformerConfig(**model.config), len(model.params["embedding"]))
    logits = jax.jit(module.apply)({"params": model.params}, np.array([5, 6, 7, 2]))
    assert model.classes[int(logits[-1, 4:].argmax())] == model.predict([[1, 2, 3]])[0][0]


@pytest.mark.slow
def test_a_batch_gives_the_logits_of_its_examples_and_forward_mode_agrees_with_reverse():
    network = random_network(layers=1, logit_bias="ascender", neighbours=2)
    direction = random_network(1, layers=1, logit_bias="ascender", neighbours=2).params

    def total(params):
        return network.module.apply({"params": params}, TOKENS, SOURCES).sum()

    @jax.jit
    def computed(params):
        batch = network.module.apply({"params": params}, TOKENS, SOURCES)
        alone = network.module.apply({"params": params}, TOKENS[1], SOURCES[1])
        return batch, alone, jax.jvp(total, (params,), (direction,))[1], jax.grad(total)(params)

    batch, alone, slope, grads = jax.device_get(computed(network.params))
    assert batch.shape == (2, 4, VOCABULARY)
    np.testing.assert_allclose(batch[1], alone, atol=1e-4)
    assert slope == pytest.approx(sum((grads[name] * direction[name]).sum() for name in grads), rel=1e-3)
    assert grads["decoder.0.self.bias.beta_alignment"].any()


def test_a_plug_in_is_an_argument_and_a_config_never_runs_a_file():
    def only_itself(x, strength=1.0):
        return strength * np.eye(len(x))

    config = TransformerConfig(kind="encoder", logit_bias="mine.py:f", strength=50.0, **TINY)
    variables = {"params": random_network(kind="encoder", **TINY).params}
    apply = jax.jit(Transformer(config, VOCABULARY, logit_bias=only_itself).apply)
    changed = apply(variables, np.array([[4, 5, 6], [4, 7, 8]]))
    np.testing.assert_allclose(changed[0, 0], changed[1, 0], atol=1e-5)
    with pytest.raises(InputError, match=r"give it as Transformer\(logit_bias"):
        Transformer(config, VOCABULARY).apply(variables, TOKENS)


def test_a_wrong_shape_is_named():
    network = random_network(kind="encoder", layers=1)
    params = network.params | {"encoder.0.ff.in.w": np.zeros((8, 3), np.float32)}
    with pytest.raises(ScopeParamShapeError, match="encoder/0/ff/in"):
        jax.eval_shape(network.module.apply, {"params": params}, TOKENS)


def test_a_missing_parameter_is_an_error_even_where_everything_is_mutable():
    network = random_network(kind="encoder", layers=1)
    lacking = {name: tensor for name, tensor in network.params.items() if name != "encoder.0.self.q.w"}
    for module, params, inputs in ((network.module, lacking, TOKENS), (AttentionBlock(BlockConfig()), {}, XOR_TOKENS)):
        with pytest.raises(InvalidRngError):
            jax.eval_shape(partial(module.apply, mutable=True), {"params": params}, inputs)


def test_dropout_is_the_same_inside_another_module_and_needs_no_key_at_a_rate_of_zero():
    network = random_network(kind="encoder", layers=1, dropout=0.5)

    class Parent(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return Transformer(network.module.config, VOCABULARY, name="body")(tokens, train=True)

    def with_fixed_key(method, args, kwargs, context):
        context.module.scope.make_rng = lambda name: jax.random.key(0)
        return method(*args, **kwargs)

    with nn.intercept_methods(with_fixed_key):
        nested = jax.jit(Parent().apply)({"params": {"body": network.params}}, TOKENS)
        alone = jax.jit(partial(network.module.apply, train=True))({"params": network.params}, TOKENS)
    np.testing.assert_allclose(nested, alone, atol=1e-5)
    plain = random_network(kind="encoder", layers=1).module
    assert jax.eval_shape(partial(plain.apply, train=True), {"params": network.params}, TOKENS).shape == alone.shape


@pytest.mark.parametrize("ids", [range(2, 8, 2), range(2, 50), [2, 3]])
def test_output_ids_that_are_no_slice_of_the_vocabulary_are_refused(ids):
    with pytest.raises(InputError, match="range of adjacent ids"):
        Transformer(TransformerConfig(kind="encoder"), VOCABULARY, output_ids=ids).init(jax.random.key(0), TOKENS)


def test_a_logit_bias_has_flaxs_own_handling_of_parameters():
    def sloped(q, param):
        return param("slope", len(q))[:, None, None]

    def applied(slope):
        heads = np.ones((1, 3, 2, 4), np.float32)
        return LogitBias(sloped).apply({"params": {"slope": slope}}, heads[:, :, 0], heads, heads, heads)

    assert applied(nn.Partitioned(np.float32([1, 2]), (None,)))[0, :, 0, 0].tolist() == [1, 2]
    with pytest.raises(ScopeParamShapeError):
        applied(np.float32([1]))


def test_a_config_object_overrides_only_what_it_states():
    assert config_settings(TransformerConfig(layers=3)) == {"kind": "encoder_decoder", "layers": 3}
    stated = config_settings(TransformerConfig(logit_bias="ascender", neighbours=2))
    assert stated == {"kind": "encoder_decoder", "logit_bias": "ascender", "neighbours": 2}
