import jax
import numpy as np
import pytest

from tests.models.networks import VOCABULARY, random_network
from tests.programs import peer_library

pytestmark = pytest.mark.slow

SETTINGS = {"preset": "qwen3", "d_model": 16, "heads": 4, "kv_heads": 2, "d_k": 6, "d_v": 6, "d_ff": 20}
SETTINGS |= {"tie_embeddings": False}
IN_A_LAYER = {
    **{f"self_attn.{name}_proj": f"self.{name}.w" for name in "qkvo"},
    **{f"self_attn.{name}_norm": f"self.{name}_norm.gain" for name in "qk"},
    "mlp.gate_proj": "ff.gate.w",
    "mlp.up_proj": "ff.in.w",
    "mlp.down_proj": "ff.out.w",
    "input_layernorm": "self.norm.gain",
    "post_attention_layernorm": "ff.norm.gain",
}


def test_the_preset_qwen3_gives_the_logits_of_qwen3():
    torch, transformers = peer_library("torch"), peer_library("transformers")
    network = random_network(**SETTINGS)
    ours = network.params
    weights = {
        "model.embed_tokens": ours["embedding"],
        "lm_head": ours["output"],
        "model.norm": ours["decoder.norm.gain"],
    }
    for layer in range(2):
        weights |= {f"model.layers.{layer}.{a}": ours[f"decoder.{layer}.{b}"].T for a, b in IN_A_LAYER.items()}
    assert len(weights) == len(ours)

    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=20,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=6,
        rms_norm_eps=1e-5,
        rope_theta=1_000_000.0,
        tie_word_embeddings=False,
    )
    theirs = transformers.Qwen3ForCausalLM(config).eval()
    theirs.load_state_dict({f"{name}.weight": torch.tensor(tensor) for name, tensor in weights.items()})
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, (3, 14))
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(jax.jit(network.module.apply)({"params": ours}, tokens), expected, atol=1e-4, rtol=0)
