from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import block_reference
from tests.helpers import XOR_LABELS, XOR_TOKENS, all_configs
from xorjax.models import AttentionBlock, BlockConfig, ComponentMasks
from xorjax.models.block import float64
from xorjax.models.block.config import NEUTRAL


def loss_and_logits(module, params, masks=None):
    logits = module.apply({"params": params}, XOR_TOKENS, masks)
    return optax.sigmoid_binary_cross_entropy(logits, XOR_LABELS).mean(), logits


def random_params(config, rng):
    return {name: rng.normal(size=config.shape(name)) for name in config.trained}


def narrowed(params, config):
    return {name: params[name][: config.d_k] if name != "head_b" else params[name] for name in config.trained}


@pytest.fixture
def in_float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.release
@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("scoring", ["dot", "featurewise"])
def test_masked_and_static_blocks_match_the_reference_in_every_cell(scoring):
    widest = BlockConfig(scoring=scoring, d_k=4)
    masked = jax.jit(jax.grad(partial(loss_and_logits, AttentionBlock(widest)), has_aux=True))
    rng = np.random.default_rng(0)
    for config in (config for config in all_configs() if config.scoring == scoring):
        wide = random_params(widest, rng)
        own = narrowed(wide, config)
        expected_logits = block_reference.logits(config, own, XOR_TOKENS)
        expected = block_reference.loss_gradient(config, own, XOR_TOKENS, XOR_LABELS)

        wide_grads, wide_logits = masked(wide, jax.tree.map(jnp.asarray, ComponentMasks.of(config)))
        own_grads, own_logits = jax.grad(partial(loss_and_logits, AttentionBlock(config)), has_aux=True)(own)
        for grads, logits in ((narrowed(wide_grads, config), wide_logits), (own_grads, own_logits)):
            np.testing.assert_allclose(logits, expected_logits, rtol=1e-9, atol=1e-9, err_msg=str(config))
            for name in config.trained:
                np.testing.assert_allclose(
                    grads[name], expected[name], rtol=1e-7, atol=1e-9, err_msg=f"{config} {name}"
                )
        for name, grad in wide_grads.items():
            assert not np.ravel(grad)[config.d_k if name in config.trained else 0 :].any(), (config, name)


def test_the_float64_block_matches_the_reference_on_three_inputs():
    rng = np.random.default_rng(1)
    tokens = rng.choice([-1.0, 1.0], (6, 3))
    for config in all_configs():
        own = random_params(config, rng)
        whole = {name: np.full(config.shape(name), NEUTRAL[name]) for name in config.tensors} | own
        expected = block_reference.logits(config, own, tokens)
        np.testing.assert_allclose(float64.logits(config, whole, tokens), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_num_params_is_the_size_of_the_module_built_without_the_parts():
    for config in [*all_configs(), BlockConfig(d_k=3, frozen=("head_b", "w_k", "gain"))]:
        shapes = jax.eval_shape(AttentionBlock(config).init, jax.random.key(0), XOR_TOKENS)["params"]
        assert config.num_params == sum(leaf.size for leaf in shapes.values())


def test_case_7_has_nine_parameters():
    assert BlockConfig(d_k=2, weights=False, softmax=False, layer_norm=False).num_params == 9


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["dot", "featurewise"])
@pytest.mark.parametrize(("name", "value"), [("w_v", [3e38, 3e38]), ("w_v", [1e25, -1e25]), ("w_q", [1e20, -1e20])])
def test_parts_that_are_off_give_no_nan_where_they_would_overflow(scoring, name, value):
    config = BlockConfig(scoring=scoring, d_k=2, positional_encoding=False)
    params = {tensor: jnp.full(config.shape(tensor), 0.5) for tensor in config.trained}
    params |= {name: jnp.array(value), "head_w": jnp.full(2, 1e-37)}
    if value[0] > 1e38:
        params |= {"w_q": jnp.full(2, 0.125), "b_q": jnp.zeros(2), "w_k": jnp.full(2, 2.0), "b_k": jnp.zeros(2)}
    masks = jax.tree.map(jnp.asarray, ComponentMasks(2, True, True, False, False, False))
    grads, logits = jax.grad(partial(loss_and_logits, AttentionBlock(config)), has_aux=True)(params, masks)
    assert np.isfinite(logits).all()
    assert not any(np.isnan(grad).any() for grad in grads.values())
