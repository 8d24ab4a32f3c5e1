import jax
import numpy as np

from xorjax.models import Transformer, TransformerConfig
from xorjax.models.transformer.architecture import TransformerNetwork
from xorjax.models.transformer.tensors import tensors_of

VOCABULARY = 9
EVERY_OPTION = {"qk_norm": True, "output_gate": True, "sink": True, "kv_heads": 1, "window": 3, "short_conv": 3}
EVERY_OPTION |= {"positions": "rope", "rope_base": 50.0, "init_scale": 0.5, "activation": "swiglu"}


def random_network(seed=0, output_ids=None, **settings):
    """Every tensor is random, so that a misplaced bias or gain shows."""
    config = TransformerConfig(**{"layers": 2, "d_model": 8, "heads": 2, "d_ff": 12} | settings)
    module, rng = Transformer(config, VOCABULARY, 16, output_ids=output_ids), np.random.default_rng(seed)
    tensors = tensors_of(module).items()
    params = {name: (t.centre + 0.4 * rng.normal(size=t.shape)).astype(np.float32) for name, t in tensors}
    return TransformerNetwork(module, params)


def stepwise_logits(network, source, tokens):
    """The logits that decoding gives, one token at a time."""
    memory, empty_cache = network.start_decoding(source, len(tokens))

    def step(cache, pair):
        return network.step(source, memory, len(tokens), cache, *pair)[::-1]

    return jax.lax.scan(step, empty_cache, (tokens, np.arange(len(tokens))))[1]
