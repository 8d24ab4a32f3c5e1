"""What can be known of a GPU or a TPU without one: its plans, its lowered programs, and what their code computes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.accelerators import lowered, planned, pretended, stage_of
from tests.helpers import all_configs, block_cell, cpu_trainer, module_cells, one_learner, transformer_cells
from tests.models.networks import EVERY_OPTION
from tests.tiers import tiered
from xorjax.core.progress import Progress
from xorjax.core.runs import STEP_LOSS
from xorjax.engine import compiler, mapping, running
from xorjax.engine.cost import accelerator_seconds
from xorjax.engine.loop import burst_steps
from xorjax.engine.precision import scatter_add_as_product
from xorjax.engine.rewriting import call_rewritten
from xorjax.engine.running import CompiledProgram, call_arrays
from xorjax.models import BlockConfig
from xorjax.runner.doctor import RunningMean
from xorjax.runner.options import load_study
from xorjax.training.planning import make_group
from xorjax.training.trainer import Trainer

TARGETS = pytest.mark.parametrize("target", tiered(["cuda", "tpu"], quick=["cuda"]))
LONG_RUN = {"steps": 740}
MODELS = {
    "plain": {"positions": "learned", "dropout": 0.1},
    "every option": EVERY_OPTION | {"kind": "encoder_decoder"},
    "ascender": {"kind": "decoder", "logit_bias": "ascender", "neighbours": 2, "positions": "alibi"},
    "gated_linear": {"kind": "decoder", "attention": "gated_linear"},
    "mixers": {"kind": "decoder", "layers": 4, "mixer": "kda+mamba2+mlstm+gated_conv", "reflections": 2},
}


def trip_counts_around_the_update(program):
    """The trip count, or None, of each loop around Adam's square root from the outside in, as XLA works it out."""
    text = program.compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) .*?\{\n(.*?)^\}", text, re.S | re.M))

    def search(name):
        for line in bodies[name].splitlines():
            if " sqrt(" in line:
                return []
            for inner in (own for own in re.findall(r"%([\w.-]+)", line.partition("(")[2]) if own in bodies):
                if (found := search(inner)) is not None:
                    count = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                    return [count and int(count[1]), *found] if " while(" in line else found
        return None

    return search(re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1])


def loop_limits(text):
    """The constant against which each loop of a StableHLO module compares its counter, or None if it has none."""
    conditions = re.findall(r"cond \{(.*?)\} do", text, re.S)
    limits = (re.search(r"stablehlo.constant dense<(\d+)>", condition) for condition in conditions)
    return [limit and int(limit[1]) for limit in limits]


def assert_runs_alone_and_repeats(text):
    assert not re.search("callback|xorjax_|xla_cpu|infeed|outfeed|stablehlo.(send|recv)", text)
    # Adding floats to one place from several threads is what a GPU does in no fixed order.
    for scatter in re.findall(r'"stablehlo.scatter".*?stablehlo.return', text, re.S):
        assert "unique_indices = true" in scatter or not re.search(r"stablehlo.add .*f32", scatter)


@TARGETS
def test_the_table_is_one_call_in_float32_with_steps_in_bursts(target):
    program, code = lowered([block_cell(config) for config in all_configs()], target, "whole")
    text = code.as_text()
    assert (program.calls, program.is_whole) == (1, True)
    assert loop_limits(text).count(50) == len(program.plans) == 2
    assert_runs_alone_and_repeats(text)
    # The block has no matrix product for an accelerator to round.
    assert not re.search("dot_general|convolution|bf16|xf16", text)


@TARGETS
@pytest.mark.parametrize("name", tiered(MODELS, quick=["plain"], slow=["every option"]))
def test_a_transformers_steps_come_in_bursts_and_need_no_host_and_no_atomic_sums(name, target):
    program, code = lowered(transformer_cells(MODELS[name], LONG_RUN), target)
    assert burst_steps(program.plans[0].group) in loop_limits(code.as_text())
    assert_runs_alone_and_repeats(code.as_text())


def test_an_own_modules_embedding_needs_no_atomic_sums():
    assert_runs_alone_and_repeats(lowered(module_cells(RunningMean), "cuda")[1].as_text())


@pytest.mark.parametrize(
    ("look_up", "is_replaced"),
    [
        (lambda table, tokens: table[tokens], True),
        (lambda table, tokens: jnp.take(table, tokens, axis=1, mode="clip"), True),
        (lambda table, tokens: jnp.take(table, tokens, axis=2, mode="fill", fill_value=0), True),
        (lambda table, tokens: jax.lax.map(lambda row: table[:, 0, 0][row], tokens), True),
        (lambda table, tokens: table[tokens, tokens], False),
        (lambda table, tokens: table[tokens, :2], False),
    ],
)
def test_the_gradient_of_a_lookup_is_the_same_as_a_product(look_up, is_replaced):
    rng = np.random.default_rng(0)
    table, tokens = jnp.asarray(rng.normal(size=(5, 6, 4)), jnp.float32), rng.integers(-2, 8, (3, 7))

    def plain():
        return jax.grad(lambda table: jnp.sin(look_up(table, tokens)).sum())(table)

    def rewritten():
        with jax.default_matmul_precision("highest"):
            return call_rewritten(scatter_add_as_product, plain)

    assert ("scatter-add" not in str(jax.make_jaxpr(rewritten)())) == is_replaced
    np.testing.assert_allclose(jax.jit(rewritten)(), jax.jit(plain)(), atol=1e-5)


def test_the_checks_of_a_program_fail_on_the_cpus_code():
    _, code = lowered(transformer_cells(MODELS["plain"], LONG_RUN), "cpu")
    assert 37 not in loop_limits(code.as_text())
    with pytest.raises(AssertionError):
        assert_runs_alone_and_repeats(code.as_text())


def test_xla_finds_the_trip_count_of_the_loop_that_holds_the_step():
    hardware = pretended()
    (program,) = planned([block_cell(BlockConfig(), **LONG_RUN)], hardware)
    function = stage_of(program, "whole", hardware.devices)
    assert trip_counts_around_the_update(function.lower(*call_arrays(program, 0), None, ()))[-2:] == [None, 37]


@TARGETS
@pytest.mark.parametrize("precision", tiered(["highest", "high", "bfloat16"], quick=["bfloat16"]))
@pytest.mark.parametrize("family", tiered(["transformer", "own"], quick=["transformer"]))
def test_a_step_has_the_precision_asked_for_and_the_evaluation_the_highest(family, precision, target):
    train = {"precision": precision}
    cells = module_cells(RunningMean, train=train) if family == "own" else transformer_cells({}, train)

    def precisions(stage):
        products = re.findall(r"stablehlo.dot_general.*", lowered(cells, target, stage)[1].as_text())
        names = {"bfloat16": r"xbf16>, .*xbf16>\) -> .*xf32>", "high": r"\[HIGH, HIGH]", "highest": r"\[HIGHEST, HIGH"}
        return [next(name for name, mark in names.items() if re.search(mark, product)) for product in products]

    in_training = precisions("advance")
    assert set(precisions("finish")) == {"highest"}
    # The rest are those of the curves, which take no gradient.
    assert set(in_training) == {precision, "highest"}
    assert in_training.count(precision) > len(in_training) / 2


@pytest.mark.release
@TARGETS
def test_more_cells_do_not_make_a_larger_program(target):
    def size(rates):
        cells = transformer_cells({"kind": "encoder_decoder"}, {"beam": 2}, softmax=[True, False], learning_rate=rates)
        return lowered(cells, target, "whole")[1].as_text().count("stablehlo.")

    assert size([0.1]) == size([0.01 * (i + 1) for i in range(16)])


def test_a_gpus_compiler_is_asked_for_equal_bits_and_to_tune_alone(monkeypatch):
    asked = []
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self, options: asked.append(options))
    monkeypatch.setattr(compiler, "accepted", lambda options, platform: options)
    CompiledProgram(*planned([block_cell(BlockConfig(), steps=7)], pretended()), pretended()).wait()
    mapping.compile_stage.cache_clear()
    assert asked == [{"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_shard_autotuning": False}]


@pytest.mark.parametrize(
    "cell",
    [
        block_cell(BlockConfig(), steps=47),
        pytest.param(transformer_cells(MODELS["plain"], {"steps": 47})[0], marks=pytest.mark.slow),
    ],
    ids=type,
)
def test_bursts_train_as_single_steps_do_wherever_the_stretches_end(cell, monkeypatch):
    def trained(trainer):
        return trainer.train([cell], [0], "table")[cell.id].best

    def on_gpu():
        return trained(Trainer(pretended(), Progress(quiet=True), every_step=True))

    assert burst_steps(make_group([cell], "gpu")) == 3
    monkeypatch.setattr("xorjax.engine.plan._CALL_SECONDS", 1e-9)
    ours, theirs = on_gpu(), trained(cpu_trainer(every_step=True))
    for curve in ("loss", STEP_LOSS):
        np.testing.assert_allclose(ours["curves"][curve], theirs["curves"][curve], rtol=1e-3)
    monkeypatch.setattr(running, "_STRETCH_SECONDS", 0)
    assert on_gpu().tobytes() == ours.tobytes()


def longest_wait(program):
    """The planned seconds between two chances to save."""
    (plan,) = program.plans
    cost, lanes = plan.group.cost, plan.lanes / plan.group.placement.data_parallel_size
    training, evaluation = accelerator_seconds(cost, lanes)
    if program.is_whole:
        return plan.chunks * (training + evaluation)
    return max(evaluation / plan.group.placement.slices, training * burst_steps(plan.group) / plan.group.loop.steps)


@pytest.mark.release
def test_no_call_of_ascenders_whole_factorial_is_planned_to_take_long():
    # These three keys take a minute to plan, and change no estimate.
    study = load_study("ascender-full", {"neighbourhood": "hybrid", "heading": "key", "distance": "latent"})
    for hardware in (pretended("gpu"), pretended("tpu", devices=8, memory=2**36)):
        assert max(map(longest_wait, planned(study.cells, hardware, len(study.seeds)))) <= 30


def test_sequential_steps_take_time_however_small_they_are():
    (short,), (long,) = (planned([block_cell(BlockConfig(), steps=n)], pretended(), 1) for n in (1000, 1_000_000))
    assert short.is_whole
    assert long.plans[0].is_long
    assert longest_wait(long) < 1


@pytest.mark.parametrize("steps", [100, 4000, 200_000])
def test_many_runs_are_stored_in_many_calls_each_wide_enough_to_hide_the_launches(steps):
    (program,) = planned(transformer_cells({"d_model": 64}, {"steps": steps}), pretended(memory=2**42), 40_000)
    cost, lanes = program.plans[0].group.cost, program.plans[0].lanes
    assert longest_wait(program) <= 30
    assert program.calls > 1 or steps == 100
    assert accelerator_seconds(cost, lanes)[0] > 3 * accelerator_seconds(cost, 0)[0]


def test_an_accelerator_evaluates_larger_batches_and_shares_only_larger_steps_between_devices():
    def data_parallel_size(hardware, batch_size):
        cells = transformer_cells({"d_model": 128}, {"batch_size": batch_size}, {"length": 32, "train_size": 4000})
        return planned(cells, hardware, 1)[0].plans[0].group.placement.data_parallel_size

    cpus, gpus = pretended("cpu", devices=4), pretended(devices=4)
    assert (data_parallel_size(cpus, 16), data_parallel_size(gpus, 16), data_parallel_size(gpus, 2048)) == (4, 1, 4)

    def at_once(hardware):
        (cell,) = transformer_cells()
        return one_learner(make_group([cell], hardware.platform), cell).network({}).examples_at_once(8)

    assert at_once(gpus) >= 8 * at_once(cpus)
