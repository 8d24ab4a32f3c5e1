"""Mixers in a study: patterns, options, presets, plug-ins, what is refused, and the sizes in cells.csv."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xorjax
from tests.accelerators import lowered
from tests.engine.test_accelerators import loop_limits
from tests.helpers import all_configs, block_cell, loss_and_gradient, module_cells, one_learner, one_run
from tests.helpers import transformer_cells as cells_with
from tests.models.networks import random_network, stepwise_logits
from tests.parts import own_parts
from tests.parts.own_parts import GatedSum, leaky_sum, running_mean, shifted_sum
from tests.test_revisions import Tiny
from tests.tiers import tiered
from xorjax import InputError
from xorjax.models import AttentionBlock, Hybrid, Transformer, TransformerConfig
from xorjax.parts import mixers
from xorjax.plugins.patterns import pattern_of
from xorjax.recurrence import causal_conv, linear_recurrence
from xorjax.runner.options import load_study
from xorjax.study.sequences import trained_tensors
from xorjax.study.spec import part_of
from xorjax.training.cost import count_flops
from xorjax.training.footprint import footprint
from xorjax.training.planning import make_group

DECODER = {"kind": "decoder", "layers": 2}


def cells_of(mixer=None, train=(), task=(), grid=(), **settings):
    return cells_with(DECODER | ({"mixer": mixer} if mixer else {}) | settings, train, task, **dict(grid))


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("kda", ["kda"]),
        ("kda + kda+attention", ["kda", "kda", "attention"]),
        ("a.py:f+b/c.py:g+lstm", ["a.py:f", "b/c.py:g", "lstm"]),
        ("lstm+/home/c++/a.py:f+./c++/b.py:g", ["lstm", "/home/c++/a.py:f", "./c++/b.py:g"]),
        ("kda+", ["kda+"]),
    ],
)
def test_a_pattern_is_cut_at_the_plus_signs_between_its_mixers(text, pattern):
    assert list(pattern_of(text)) == pattern


def test_a_pattern_repeats_over_the_layers_and_attentions_keys_act_on_its_own():
    (cell,) = cells_of("gated_conv+attention", layers=3, sink=True)
    layers = [[name.split(".")[1] for name in cell.tensors if name.endswith(end)] for end in ("mixer.conv", "sink")]
    assert layers == [["0", "2"], ["1"]]


def test_one_grid_holds_all_mixers_and_a_cell_lacks_what_it_has_no_use_for():
    grid = {"mixer": ["attention", "gated_conv", "gated_conv+attention"], "heads": [1, 2], "window": [0, 3]}
    study = load_study({"task": {"train_size": 20}, "model": DECODER | {"positions": "rope"}, "grid": grid}, None)
    (alone,) = (variant for variant in study.variants if variant.labels["mixer"] == "gated_conv")
    assert (len(study.variants), alone.lacks, alone.cell.model.positions) == (9, {"heads", "window"}, "none")
    (plain,) = load_study(
        {"task": {"train_size": 20}, "model": DECODER | {"positions": "rope", "heads": 1}}, None
    ).cells
    assert (study.cells[0].id, study.cells[0].parts) == (plain.id, ())


def test_the_named_forms_and_every_switch_share_a_program():
    named = cells_of(layers=1, grid={"mixer": ["deltanet", "gated_deltanet", "kda", "gla"]})
    others = cells_of("recurrent", layers=1, decay="fixed", negative_eigenvalues=True, grid={"qkv_conv": [0, 2]})
    assert len({cell.static_key for cell in (*named, *others)}) == 1
    assert len({cell.id for cell in (*named, *others)}) == 6


@pytest.mark.slow
def test_a_cell_trains_in_a_group_as_it_does_alone():
    cells = cells_of(grid={"mixer": ["deltanet+gla", "kda+deltanet"]})
    cells += cells_of("gla+kda", decay="fixed", negative_eigenvalues=True, grid={"qkv_conv": [0, 2]})
    assert len({cell.static_key for cell in cells}) == 1
    for cell in cells:
        (loss, grads, count), alone = (
            loss_and_gradient(make_group(cells), cell),
            loss_and_gradient(make_group([cell]), cell),
        )
        assert (loss, count) == (pytest.approx(float(alone[0]), rel=1e-5), cell.num_params)
        for name, gradient in alone[1].items():
            np.testing.assert_allclose(grads[name][: len(gradient)], gradient, atol=1e-4, err_msg=name)


def quick(x, param, scan, keep=0.1):
    return leaky_sum(x, param, scan, keep)


def test_two_parts_keep_their_own_defaults_of_one_option(monkeypatch):
    (cell,) = cells_of(Hybrid(leaky_sum, quick))
    assert [part.bound.select(one_run(make_group([cell]), cell).settings["options"]) for part in cell.parts] == [
        {"keep": pytest.approx(0.9)},
        {"keep": pytest.approx(0.1)},
    ]
    assert cell.model.mixer == "leaky_sum+quick"
    assert "mixer.keep" not in cell.settings
    monkeypatch.setattr(quick, "__defaults__", (0.2,))
    assert cells_of(Hybrid(leaky_sum, quick))[0].id != cell.id


def test_two_metrics_keep_their_own_defaults_of_one_option():
    def low(logits, level=1.0):
        return level + 0 * logits[:, 0]

    def high(logits, level=2.0):
        return level + 0 * logits[:, 0]

    (cell,) = cells_with(train={"metrics": {low: "higher", high: "higher"}})
    group = make_group([cell])
    learner, columns = one_learner(group, cell), ("validation_low", "validation_high")
    point = jax.jit(lambda: learner.observe(group.layout.split(learner.run.initial), columns))()
    assert [point[column] for column in columns] == [1, 2]


def wrong_parallel(x, scan):
    return scan(lambda state, token: (state + token,) * 2, jnp.zeros_like(x[0]), x, parallel=lambda x: x)


def heads_first(x, scan):
    return scan(lambda state, token: (state, token), 0.0, x[None])[0]


def peeks(x):
    return x + x.mean(0, keepdims=True)


def init_from_outside(x, param):
    rates = jnp.arange(x.shape[1]) + x[0]
    return x * param("rates", x.shape[1], lambda key, shape: rates)[None]


def summed(scan, x, step=lambda state, token: (state + token,) * 2):
    return scan(step, jnp.zeros_like(x[0]), x)


def one_name_twice(x, param):
    return x * param("w", init=1.0) * param("w", init=1.0)


def starts_at_zero(x, param, d_model):
    return x @ param("in", (d_model, d_model)) @ param("out", (d_model, d_model))


def keeps_an_array(x, layer, kept={}):  # noqa: B006
    return x + kept.setdefault(len(x), x)


def unpacks(x, scan):
    _, y = summed(scan, x)
    return y


def tokens_first(x, scan):
    return linear_recurrence(scan, *[x[:, None]] * 3)[:, 0]


def erases(x, erase=1.0):
    return x * erase


class WithStatistics(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 2}, "window = 2 acts on attention, which mixer = 'gated_conv' replaces"),
        ({"attention": own_parts.tempered}, "attention = 'tempered' acts on attention"),
        ({"logit_bias": "ascender"}, "logit_bias = 'ascender' acts on attention"),
        ({"qk_norm": True}, "qk_norm = true acts on attention"),
        ({"positions": "rope"}, "positions = 'rope' acts on attention"),
        ({"frozen": ["v"]}, r"frozen = \['v'\] acts on attention"),
        ({"positions": own_parts.stretched}, "no queries and keys"),
        ({"kind": "encoder"}, "reads the tokens in one direction.*kind = 'decoder'"),
        ({"kind": "encoder_decoder", "mixer": "attention+mamba2"}, "'mamba2' reads the tokens in one direction"),
        ({"kind": "encoder_decoder", "mixer": running_mean, "short_conv": 2}, "short_conv = 2 acts on attention"),
        ({"mixer": "mamba+attention"}, "Did you mean 'mamba2'"),
        ({"mixer": "mamba2+"}, "Did you mean 'mamba2'"),
        ({"mixer": "lstm+lstm+attention"}, "needs at least 3 layers"),
        ({"mixer": "kda", "heads": 3}, "heads = 3 does not divide"),
        ({"mixer": "kda", "decay": "fast"}, "decay = 'fast': should be 'none', 'fixed'"),
        ({"mixer": "kda", "reflections": 0}, "reflections = 0"),
        ({"mixer": "kda", "d_state": 4}, "'model.d_state', which is for mixer = 'mamba2'"),
        (
            {"mixer": "attention+gated_conv+mamba2", "layers": 3, "head_size": 5},
            "'mamba2'.*head_size = 5 does not divide",
        ),
        ({"mixer": wrong_parallel}, "`parallel` form of a scan differs from its steps"),
        ({"mixer": heads_first}, "tokens on their first axis"),
        ({"mixer": peeks}, "leaks the future.*through `scan`"),
        ({"mixer": init_from_outside}, "reads an array from outside"),
        ({"mixer": one_name_twice}, "'w' is created twice"),
        ({"mixer": starts_at_zero}, "would never learn; give its matrices a `spread`"),
        ({"mixer": keeps_an_array}, "each call must stand alone"),
        ({"mixer": unpacks}, "`scan` returns only the outputs"),
        ({"mixer": lambda x, scan: scan(lambda s, t: (s + t, t), jnp.zeros(1), x)}, r"differ: .*float32\[1\]"),
        ({"mixer": lambda x, scan, tap: summed(scan, x, lambda s, t: (s, tap("g", t)))}, "'g' lies inside a step"),
        ({"mixer": lambda x, tap: tap("heads", x[:, None])[:, 0]}, r"expected \(heads, \d+ tokens, width\)"),
        ({"mixer": tokens_first}, "linear_recurrence on their second"),
        ({"mixer": lambda x, scan: linear_recurrence(scan, *[x[None]] * 3, x.T[:1])}, r"as \(heads, tokens, width\)"),
        ({"mixer": lambda x, scan: causal_conv(scan, x, jnp.ones((8, 4)))}, r"weights \(taps, width\)"),
        ({"mixer": Hybrid(erases, "kda"), "erase": 0.5}, "for mixer 'kda'. An option sets every mixer"),
        ({"mixer": lambda x, q, k: x}, "takes k, q, as only an attention function does"),
        ({"mixer": "attention", "attention": "kda"}, "write mixer = 'kda'"),
        ({"mixer": lambda tokens, scan: tokens}, "by the name `x`"),
        ({"mixer": WithStatistics}, "'batch_stats.BatchNorm_0.mean' is no parameter"),
        ({"mixer": GatedSum(2)}, "not an instance"),
    ],
)
def test_what_means_nothing_with_a_mixer_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        cells_of(**{"mixer": "gated_conv"} | settings)


def test_a_mixer_may_start_with_its_last_matrix_at_zero_and_is_told_if_it_does_without_scan():
    def mixer(x, param, d_model):
        return x.cumsum(0) @ param("in", (d_model, d_model), spread=0.1) @ param("out", (d_model, d_model))

    assert part_of(cells_of(mixer)[0], "mixer").report.endswith("so decoding rereads them all)")


def test_a_preset_gives_way_to_the_study_and_keeps_its_sizes_and_training():
    task, sizes = {"task": {"train_size": 20}}, {"layers": 1, "d_model": 8}
    gpt2, qwen3, mamba2 = load_study(
        task | {"model": sizes, "grid": {"preset": ["gpt2", "qwen3", "mamba2"]}}, None
    ).cells
    assert [cell.model.positions for cell in (gpt2, qwen3, mamba2)] == ["learned", "rope", "none"]
    assert (mamba2.settings["mixer.d_state"], mamba2.model.d_model, mamba2.train.beam) == (16, 8, 1)
    (cell,) = load_study(task | {"model": sizes | {"preset": "qwen3", "mixer": "gated_conv"}}, None).cells
    assert (cell.model.positions, cell.model.qk_norm, cell.model.activation) == ("none", False, "swiglu")
    assert TransformerConfig(preset="qwen3", positions="alibi").rope_base == 10_000


def test_weight_decay_spares_the_rates_of_any_cell_in_a_group():
    cells = cells_of(layers=1, train={"weight_decay": 0.1}, grid={"mixer": ["deltanet", "gated_deltanet"]})
    trained = make_group(cells).optimiser[1]
    spared = [name.rpartition(".")[2] for name, decays in trained.decay_mask.items() if not decays]
    assert spared == ["A_log", "scalar_dt_bias"]
    kinds = {name.rpartition(".")[2]: kind for name, kind in trained.kinds if ".mixer." in name}
    assert [kinds[name] for name in ("read_gate", "q_conv", "gain", "A_log")] == ["matrix", "other", "norm", "other"]


def test_only_a_plug_ins_matrices_are_matrices_to_an_optimiser():
    for mixer, tensor, kind in [(leaky_sum, "w", "matrix"), (running_mean, "scales", "other")]:
        (cell,) = cells_of(mixer)
        assert dict(trained_tensors(cell, cell.tensors).kinds)[f"decoder.0.self.mixer.{tensor}"] == kind


@pytest.mark.slow
def test_a_linen_module_starts_as_its_own_initialisers_say():
    (cell,) = cells_of(GatedSum, sharpness=2.0)
    group, place = make_group([cell]), "decoder.{}.self.mixer.{}".format
    first, again, second = (group.layout.split(one_run(group, cell, seed).initial) for seed in (0, 0, 1))
    assert first[place(0, "Dense_0.bias")].tolist() == [2, 2]
    kernel = first[place(0, "Dense_1.kernel")]
    assert (kernel == again[place(0, "Dense_1.kernel")]).all()
    assert (kernel != second[place(0, "Dense_1.kernel")]).all()
    assert (kernel != first[place(1, "Dense_1.kernel")]).all()
    kinds = dict(group.optimiser[1].kinds)
    names = ["Dense_1.kernel", "Dense_0.bias", "LayerNorm_0.scale", "start"]
    assert [kinds[place(0, name)] for name in names] == ["matrix", "bias", "norm", "other"]


def test_a_size_is_filled_in_unless_the_plug_in_has_a_default_for_it():
    def filled(x, param, heads):
        return x * param("w", heads, init=1.0).mean()

    def own(x, param, heads=3):
        return filled(x, param, heads)

    study = {"task": {"train_size": 20}, "model": DECODER | {"model.heads": 2}, "grid": {"mixer": [filled, own]}}
    shapes = [cell.tensors["decoder.0.self.mixer.w"].shape for cell in load_study(study, None).cells]
    assert shapes == [(2,), (3,)]


@pytest.mark.parametrize("name", tiered(["mamba2", "mlstm", "lstm", "gated_conv"], quick=["gated_conv"]))
def test_a_copy_of_a_mixers_file_is_a_plug_in_that_passes_the_checks(name, tmp_path):
    file = shutil.copy(f"{mixers.__path__[0]}/{name}.py", tmp_path / "mine.py")
    assert {line.split()[1] for line in file.read_text().splitlines() if "xorjax" in line} <= {"xorjax.recurrence"}
    (built_in,), (copy,) = cells_of(name), cells_of(f"{file}:{name}")
    assert part_of(copy, "mixer").report.endswith("no leak of the future or of padding")
    assert footprint(copy) == footprint(built_in)
    runs = [one_run(make_group([cell]), cell) for cell in (copy, built_in)]
    np.testing.assert_array_equal(runs[0].initial, runs[1].initial)


def test_the_module_takes_padding_anywhere():
    config = TransformerConfig(kind="decoder", d_model=6, positions="none", mixer=Hybrid(leaky_sum, "gated_conv"))
    tokens = np.array([[0, 4, 0, 5, 6], [4, 5, 6, 0, 0]])
    logits, _ = jax.jit(Transformer(config, 9).init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(logits[0][tokens[0] > 0], logits[1][:3], atol=1e-5)


def counted_tokens(x, scan):
    return scan(lambda state, token: (state + token,) * 2, jnp.zeros_like(x[0]), x) / jnp.arange(1, len(x) + 1)[:, None]


def scan_for_each_feature(x, scan):
    return jax.vmap(lambda column: scan(lambda state, token: (state + token,) * 2, 0.0, column), 1, 1)(x)


def with_conv(x, param, scan):
    return leaky_sum(causal_conv(scan, x, param("filter", (3, x.shape[1]), spread=1.0)), param, scan)


# The examples have 9 tokens. A layer has a width of 8, in 2 heads of 4.
STATE_OF_A_LAYER = {
    "attention": ({}, 2 * 9 * 8),
    "shared heads in a window": ({"kv_heads": 1, "window": 3, "short_conv": 2}, 2 * 3 * 4 + 2 * 8),
    "linear": ({"attention": "linear"}, 2 * 4 * 5),
    "gated_deltanet": ({"mixer": "gated_deltanet"}, 2 * 4 * 4 + 3 * 3 * 8),
    "no convolution": ({"mixer": "deltaproduct", "qkv_conv": 0, "d_v": 3}, 2 * 4 * 3),
    "mamba2": ({"mixer": "mamba2", "d_state": 5}, 16 * 5 + 3 * (16 + 2 * 5)),
    "mlstm": ({"mixer": "mlstm"}, 2 * (4 * 4 + 4 + 1)),
    "hybrid": ({"mixer": "lstm+attention"}, (2 * 8 + 2 * 9 * 8) / 2),
    "plug-in": ({"mixer": with_conv}, 8 + 2 * 8),
    "module": ({"mixer": GatedSum}, 8),
    "a faint shift outside scan": ({"mixer": shifted_sum, "share": 1e-7}, 9 * 8),
    "positions outside scan": ({"mixer": counted_tokens}, 9 * 8),
    "scan inside vmap": ({"mixer": scan_for_each_feature}, 9 * 8),
    "encoder-decoder": ({"kind": "encoder_decoder"}, 2 * (5 + 5) * 8),
}


@pytest.mark.parametrize("name", tiered(STATE_OF_A_LAYER, quick=["attention", "gated_deltanet", "plug-in"]))
def test_state_size_counts_what_decoding_holds(name):
    model, size = STATE_OF_A_LAYER[name]
    (cell,) = cells_of(task={"test_lengths": [6]}, **model)
    assert footprint(cell).state_size == 2 * size
    assert ("outside `scan`" in "".join(part.report for part in cell.parts)) == ("scan" in name)


@pytest.mark.parametrize(
    "model",
    tiered([{"positions": "alibi", "score_scale": "log_n"}, {"attention": "sigmoid", "positions": "rope"}]),
    ids=str,
)
def test_a_cache_of_only_the_window_and_the_shared_heads_decodes_as_the_full_pass(model):
    network, tokens = random_network(kind="decoder", window=3, kv_heads=1, short_conv=2, **model), np.arange(1, 9)
    stepwise, whole = jax.jit(lambda: (stepwise_logits(network, None, tokens), network.logits(None, tokens)))()
    np.testing.assert_allclose(stepwise, whole, atol=2e-4)


def test_a_decoder_of_numeric_columns_has_a_state_size(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,y\n" + "".join(f"{i},{i * 7 % 11},{i / 3}\n" for i in range(40)))
    task = {"name": "regression", "train_file": str(tmp_path / "rows.csv"), "input": ["a", "b"], "output": "y"}
    (cell,) = load_study({"task": task, "model": DECODER | {"mixer": "lstm", "d_model": 8}}, None).cells
    assert footprint(cell).state_size == 2 * 2 * 8


def test_flops_are_those_of_one_example_of_the_tasks_length():
    bare = {"layers": 1, "norm": "none", "feed_forward": False, "positions": "none"}
    (cell,) = cells_of(leaky_sum, **bare)
    scaling, projection, recurrence, residual, logits = 8, 2 * 8 * 8, 2 * 8, 8, 2 * 8 * cell.data.num_logits
    assert footprint(cell).flops == 9 * (scaling + projection + recurrence + residual + logits)
    assert np.isnan(footprint(*cells_with()).state_size)
    assert footprint(*module_cells(Tiny)) == (9, 9 * cell.data.layout.vocabulary_size)


@pytest.mark.parametrize("inputs", [2, 3])
def test_the_flops_of_a_block_are_those_of_its_trace(inputs):
    for config in (c for c in all_configs() if c.weights and c.bias and c.d_k == inputs):
        params = {name: np.zeros(config.shape(name), np.float32) for name in config.tensors}
        traced = jax.make_jaxpr(AttentionBlock(config, True).apply)(
            {"params": params}, np.ones((1, inputs), np.float32)
        )
        assert footprint(block_cell(config, f"parity:{inputs}")).flops == count_flops(traced.jaxpr), config


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda", "tpu"])
def test_on_an_accelerator_no_loop_goes_token_by_token(target):
    task = {"name": "first", "min_length": 255, "length": 255, "train_size": 8, "test_size": 2}
    cells = cells_of("gated_deltanet+kda+mamba2+mlstm+gated_conv", {"steps": 3}, task, layers=5)
    limits = set(filter(None, loop_limits(lowered(cells, target)[1].as_text())))
    assert {8, 16} <= limits
    assert max(limits) == 16


@pytest.mark.slow
def test_a_study_trains_and_reports_a_hybrid_with_a_plug_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(own_parts.__file__, "mine.py")
    study = {
        "seeds": 2,
        "task": {"name": "copy", "length": 2, "train_size": 60, "test_size": 12},
        "model": {"kind": "decoder", "layers": 2, "d_model": 8, "heads": 2},
        "train": {"steps": 60, "warmup": 5, "learning_rate": 0.02, "diagnostics": True},
    }
    settings = {"mixer": "gated_conv+mine.py:leaky_sum", "mixer.keep": 0.5}
    results = xorjax.sweep.run(study, settings=settings, out="out", quiet=True)
    assert results.cells.state_size.tolist() == [2 * 8 + 8]
    assert results.runs.attention_entropy.notna().all()
    assert "decoder.1.self" in (tmp_path / "out" / "figures" / "attention.csv").read_text()

    model = xorjax.sweep.load("out").model(cell=0, seed=0)
    assert model.config["keep"] == 0.5
    assert model.losses[-1] < 0.8 * model.losses[0]
    assert model.evaluate()["nll"] == pytest.approx(results.runs.nll[0], rel=1e-4)
    tuned = xorjax.minimal.fit(init=model, steps=2, config={"diagnostics": False}, frozen=["decoder.1"], quiet=True)
    assert (tuned.params["decoder.1.self.mixer.w"] == model.params["decoder.1.self.mixer.w"]).all()
    moved = xorjax.minimal.load(model.save("saved"), mixer=leaky_sum)
    assert moved.predict(["1 2"]) == model.predict(["1 2"])
