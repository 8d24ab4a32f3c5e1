"""The decoders that `benchmarks.device` times are the same models, on the same tasks, in xorjax and in PyTorch."""

import jax
import numpy as np
import optax
import pytest

from benchmarks.decoder import write_study
from benchmarks.shapes import Shape
from tests.programs import peer_library
from xorjax.runner.options import load_study

TINY = Shape(width=8, layers=2, heads=2, length=24, batch=3, symbols=12)


def mixer_weights(mixer, ours):
    """Gives a mixer's weights under PyTorch's names and in its layout. `ours` joins xorjax's along their last axis."""
    if mixer == "attention":
        qkv = {"qkv.weight": ours("q.w", "k.w", "v.w").T, "qkv.bias": ours("q.b", "k.b", "v.b")}
        return qkv | {"o.weight": ours("o.w").T, "o.bias": ours("o.b")}
    shared = {"o.weight": ours("mixer.o").T, "norm.weight": ours("mixer.gain"), "decay.log_rate": ours("mixer.A_log")}
    if mixer == "gated_deltanet":
        return shared | {
            "qkv.weight": ours("mixer.q", "mixer.k", "mixer.v").T,
            "convolution.taps": ours("mixer.q_conv", "mixer.k_conv", "mixer.v_conv")[::-1],
            "write_and_decay.weight": ours("mixer.write_gate", "mixer.scalar_decay").T,
            "decay.offset": ours("mixer.scalar_dt_bias"),
            "read_gate.weight": ours("mixer.read_gate").T,
        }
    read_gate, vkq, step = np.split(ours("mixer.in").T, [len(ours("mixer.gain")), -TINY.heads])
    return shared | {
        "read_gate.weight": read_gate,
        "vkq.weight": vkq,
        "step.weight": step,
        "convolution.taps": ours("mixer.conv")[::-1],
        "convolution_bias": ours("mixer.conv_bias"),
        "decay.offset": ours("mixer.dt_bias"),
        "skip": ours("mixer.D"),
    }


def torch_weights(shape, params):
    def under(prefix):
        return lambda *names: np.concatenate([params[f"{prefix}.{name}"] for name in names], -1)

    def norm(name, ours):
        return {f"{name}.weight": params[f"{ours}.norm.gain"], f"{name}.bias": params[f"{ours}.norm.offset"]}

    weights = {"embedding": params["embedding"], "positions": params["decoder.positions"]} | norm("norm", "decoder")
    for index in range(shape.layers):
        theirs, ours = f"layers.{index}", f"decoder.{index}"
        weights |= norm(f"{theirs}.norm", f"{ours}.self")
        for name, tensor in mixer_weights(shape.mixer, under(f"{ours}.self")).items():
            weights[f"{theirs}.mixer.{name}"] = tensor
        if shape.feed_forward:
            weights |= norm(f"{theirs}.feed_forward.0", f"{ours}.ff")
            for place, name in ((1, "in"), (3, "out")):
                weights[f"{theirs}.feed_forward.{place}.weight"] = params[f"{ours}.ff.{name}.w"].T
                weights[f"{theirs}.feed_forward.{place}.bias"] = params[f"{ours}.ff.{name}.b"]
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "forms"),
    [
        pytest.param(TINY, ("fused", "plain"), id="attention on text"),
        pytest.param(TINY._replace(feed_forward=False, pairs=3), ("fused", "plain"), id="attention on MQAR"),
        pytest.param(TINY._replace(mixer="gated_deltanet"), (4, 8), id="gated_deltanet on text"),
        pytest.param(TINY._replace(mixer="mamba2", feed_forward=False, pairs=3), (4, 8), id="mamba2 on MQAR"),
    ],
)
def test_the_same_weights_give_the_same_loss(shape, forms, tmp_path, monkeypatch):
    torch = peer_library("torch")
    from benchmarks.decoder_torch import RESERVED_IDS, Decoder, examples_for

    (cell,) = load_study(write_study(tmp_path, shape, runs=1, steps=2), None).cells
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.normal(tensor.centre, 0.5, tensor.shape)) for name, tensor in cell.tensors.items()}
    # Slow decays let a state last through several chunks.
    params |= {name: tensor - 2 for name, tensor in params.items() if name.endswith("A_log")}
    torch.manual_seed(0)
    tokens, targets, *asked = (tensor[: shape.batch] for tensor in examples_for(shape))

    module, variables = cell.architecture.to_flax(params)
    logits = jax.jit(module.apply)(variables, tokens.numpy())
    if asked:
        logits = np.take_along_axis(logits, asked[0].numpy()[..., None], 1)
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, targets.numpy() - RESERVED_IDS).mean()

    weights = {name: torch.tensor(array.copy()) for name, array in torch_weights(shape, params).items()}
    for form in forms:
        model = Decoder(shape, form)
        model.load_state_dict(weights)
        assert sum(tensor.numel() for tensor in model.parameters()) == cell.num_params
        assert model(tokens, targets, *asked).item() == pytest.approx(float(expected), rel=1e-5)
        # The convolution has another form for the compiler.
        with monkeypatch.context() as patch:
            patch.setattr("torch.compiler.is_compiling", lambda: True)
            assert model(tokens, targets, *asked).item() == pytest.approx(float(expected), rel=1e-5)
