import math

import jax
import numpy as np
import pytest

from tests.models.networks import VOCABULARY, random_network
from tests.programs import peer_library
from xorjax.core.tensors import count_params
from xorjax.models import Transformer, TransformerConfig
from xorjax.models.transformer.tensors import tensors_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:enable_nested_tensor")]

SOURCES = np.array([[4, 5, 6, 7, 8], [8, 4, 3, 0, 0], [5, 0, 0, 0, 0]])
TOKENS = np.array([[2, 7, 0, 0], [2, 5, 5, 6], [2, 4, 8, 0]])
PROBE = np.random.default_rng(1).normal(size=(*TOKENS.shape, VOCABULARY)).astype(np.float32) * (TOKENS > 0)[..., None]


def torch_weights(p):
    """`torch.nn.Transformer`'s parameters as functions of ours, so that its gradients flow back to ours."""
    torch, weights = peer_library("torch"), {}
    for stack, sublayers in (("encoder", ["self", "ff"]), ("decoder", ["self", "cross", "ff"])):
        if f"{stack}.norm.gain" in p:
            weights |= {
                f"{stack}.norm.weight": p[f"{stack}.norm.gain"],
                f"{stack}.norm.bias": p[f"{stack}.norm.offset"],
            }
        for layer, (number, sublayer) in ((layer, pair) for layer in (0, 1) for pair in enumerate(sublayers, 1)):
            ours, theirs = f"{stack}.{layer}.{sublayer}", f"{stack}.layers.{layer}"
            weights[f"{theirs}.norm{number}.weight"] = p[f"{ours}.norm.gain"]
            weights[f"{theirs}.norm{number}.bias"] = p[f"{ours}.norm.offset"]
            dense = {"linear1": "in", "linear2": "out"}
            if sublayer != "ff":
                name = "self_attn" if sublayer == "self" else "multihead_attn"
                weights[f"{theirs}.{name}.in_proj_weight"] = torch.cat([p[f"{ours}.{part}.w"].T for part in "qkv"])
                weights[f"{theirs}.{name}.in_proj_bias"] = torch.cat([p[f"{ours}.{part}.b"] for part in "qkv"])
                dense = {f"{name}.out_proj": "o"}
            for name, part in dense.items():
                weights |= {
                    f"{theirs}.{name}.weight": p[f"{ours}.{part}.w"].T,
                    f"{theirs}.{name}.bias": p[f"{ours}.{part}.b"],
                }
    return weights


def without_final_norms(model):
    """PyTorch ends each stack with a norm. The paper's post-norm model has none."""
    model.encoder.norm = model.decoder.norm = None
    return model


@pytest.mark.parametrize(("norm", "activation"), [("post", "relu"), ("pre", "gelu")])
def test_logits_and_gradients_match_pytorch(norm, activation):
    torch, network = peer_library("torch"), random_network(norm=norm, activation=activation)

    def probed(params):
        logits = network.module.apply({"params": params}, TOKENS, SOURCES)
        return (logits * PROBE).sum(), logits

    grads, logits = jax.jit(jax.grad(probed, has_aux=True))(network.params)

    p = {name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in network.params.items()}
    peer = torch.nn.Transformer(8, 2, 2, 2, 12, 0.0, activation, batch_first=True, norm_first=norm == "pre").double()
    peer = without_final_norms(peer) if norm == "post" else peer

    def embed(ids):
        angles = [[t / 10_000 ** (2 * (i // 2) / 8) for i in range(8)] for t in range(ids.shape[1])]
        waves = [[math.cos(angle) if i % 2 else math.sin(angle) for i, angle in enumerate(row)] for row in angles]
        return p["embedding"][torch.tensor(ids)] * math.sqrt(8) + torch.tensor(waves)

    masks = {
        "tgt_mask": torch.ones(4, 4, dtype=torch.bool).triu(1),
        "src_key_padding_mask": torch.tensor(SOURCES == 0),
        "memory_key_padding_mask": torch.tensor(SOURCES == 0),
        "tgt_key_padding_mask": torch.tensor(TOKENS == 0),
    }
    states = torch.func.functional_call(peer, torch_weights(p), (embed(SOURCES), embed(TOKENS)), masks, strict=True)
    expected = states @ p["embedding"].T
    (expected * torch.tensor(PROBE)).sum().backward()

    np.testing.assert_allclose(logits, expected.detach().numpy(), atol=1e-4)
    for name, tensor in p.items():
        np.testing.assert_allclose(grads[name], tensor.grad.numpy(), atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("preset", "width", "heads", "count"), [("base", 512, 8, 63_082_496), ("big", 1024, 16, 214_245_376)]
)
def test_the_presets_count_as_pytorchs_do(preset, width, heads, count):
    torch, config = peer_library("torch"), TransformerConfig(preset=preset)
    peer = without_final_norms(torch.nn.Transformer(width, heads, 6, 6, 4 * width, device="meta"))
    expected = sum(tensor.numel() for tensor in peer.parameters()) + 37_000 * width
    assert count_params(tensors_of(Transformer(config, 37_000, 1))) == expected == count
