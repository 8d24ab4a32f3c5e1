"""The presets and Gated DeltaNet against Hugging Face Transformers, with the same random weights."""

import jax
import numpy as np
import pytest

from tests.models.networks import VOCABULARY, random_network
from tests.programs import peer_library

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(1, VOCABULARY, (3, 75))


def loaded(model, weights):
    torch = peer_library("torch")
    model.load_state_dict({name: torch.tensor(np.array(tensor)) for name, tensor in weights.items()})
    return model.eval()


def assert_same_logits(network, theirs, tokens):
    expected = theirs(peer_library("torch").tensor(tokens)).logits.detach().numpy()
    ours = jax.jit(network.module.apply)({"params": network.params}, tokens)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def as_conv1d(filters):
    return filters[::-1].T[:, None]


def test_the_preset_mamba2_gives_the_logits_of_mamba2():
    transformers, network = peer_library("transformers"), random_network(preset="mamba2", d_model=16, head_size=8)
    ours = dict(network.params)
    weights = dict.fromkeys(["backbone.embeddings.weight", "lm_head.weight"], ours.pop("embedding"))
    weights["backbone.norm_f.weight"] = ours.pop("decoder.norm.gain")
    for layer in range(2):
        weights[f"backbone.layers.{layer}.norm.weight"] = ours.pop(f"decoder.{layer}.self.norm.gain")
        own = {name.rpartition(".")[2]: ours.pop(name) for name in list(ours) if name.startswith(f"decoder.{layer}.")}
        own |= {"in_proj.weight": own.pop("in").T, "out_proj.weight": own.pop("o").T, "norm.weight": own.pop("gain")}
        own |= {"conv1d.weight": as_conv1d(own.pop("conv")), "conv1d.bias": own.pop("conv_bias")}
        weights |= {f"backbone.layers.{layer}.mixer.{name}": tensor for name, tensor in own.items()}
    assert not ours

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 8, "state_size": 16, "n_groups": 1}
    config = transformers.Mamba2Config(vocab_size=VOCABULARY, **sizes, chunk_size=16, tie_word_embeddings=True)
    assert_same_logits(network, loaded(transformers.Mamba2ForCausalLM(config), weights), TOKENS)


def test_the_preset_gpt2_gives_the_logits_of_gpt2():
    transformers, network = peer_library("transformers"), random_network(preset="gpt2")
    ours = dict(network.params)
    weights = {"wte.weight": ours.pop("embedding"), "wpe.weight": ours.pop("decoder.positions")}
    norms, projections = {"ln_f": "norm"}, {}
    for i in range(2):
        norms |= {f"h.{i}.ln_1": f"{i}.self.norm", f"h.{i}.ln_2": f"{i}.ff.norm"}
        projections |= {f"h.{i}.attn.c_attn": [f"{i}.self.{x}" for x in "qkv"], f"h.{i}.attn.c_proj": [f"{i}.self.o"]}
        projections |= {f"h.{i}.mlp.c_fc": [f"{i}.ff.in"], f"h.{i}.mlp.c_proj": [f"{i}.ff.out"]}
    for theirs, in_norm, in_projection in [("weight", "gain", "w"), ("bias", "offset", "b")]:
        weights |= {f"{name}.{theirs}": ours.pop(f"decoder.{own}.{in_norm}") for name, own in norms.items()}
        for name, places in projections.items():
            weights[f"{name}.{theirs}"] = np.hstack([ours.pop(f"decoder.{own}.{in_projection}") for own in places])
    assert not ours

    weights = {f"transformer.{name}": x for name, x in weights.items()} | {"lm_head.weight": weights["wte.weight"]}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=16, n_embd=8, n_layer=2, n_head=2, n_inner=12)
    assert_same_logits(network, loaded(transformers.GPT2LMHeadModel(config), weights), TOKENS[:, :16])


def test_gated_deltanet_gives_the_output_of_the_layer_of_qwen3_next():
    torch, qwen = peer_library("torch"), peer_library("transformers.models.qwen3_next.modeling_qwen3_next")
    bare = {
        "kind": "decoder",
        "layers": 1,
        "norm": "none",
        "feed_forward": False,
        "residual": False,
        "positions": "none",
    }
    network = random_network(**bare, scale_embeddings=False, mixer="gated_deltanet", d_k=6, d_v=5)
    table = network.params["embedding"]
    own = {name.rpartition(".")[2]: tensor for name, tensor in network.params.items()}

    def head_by_head(*names):
        return np.concatenate([own[name].reshape(8, 2, -1) for name in names], -1).reshape(8, -1).T

    weights = {
        "in_proj_qkvz.weight": head_by_head("q", "k", "v", "read_gate"),
        "in_proj_ba.weight": head_by_head("write_gate", "scalar_decay"),
        "conv1d.weight": as_conv1d(np.hstack([own[f"{name}_conv"] for name in "qkv"])),
        "dt_bias": own["scalar_dt_bias"],
        "A_log": own["A_log"],
        "norm.weight": own["gain"],
        "out_proj.weight": own["o"].T,
    }
    sizes = {
        "linear_key_head_dim": 6,
        "linear_value_head_dim": 5,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    config = qwen.Qwen3NextConfig(hidden_size=8, num_hidden_layers=4, rms_norm_eps=1e-5, **sizes)
    expected = loaded(qwen.Qwen3NextGatedDeltaNet(config, 0), weights)(torch.tensor(table[TOKENS])).detach().numpy()
    # The logits are a linear map of the layer's output, of full rank.
    logits = jax.jit(network.module.apply)({"params": network.params}, TOKENS)
    np.testing.assert_allclose(np.float64(logits) @ np.linalg.pinv(np.float64(table.T)), expected, atol=1e-4, rtol=0)
