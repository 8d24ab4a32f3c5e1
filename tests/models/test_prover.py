import collections
import itertools

import numpy as np
import pytest

from tests import block_reference
from tests.helpers import FIVE_PARAMETERS, all_configs, block_cell, cpu_trainer
from xorjax.analyses.proofs import block_prover as prover
from xorjax.core.tensors import unflatten
from xorjax.models import BlockConfig
from xorjax.models.block import float64
from xorjax.models.block.config import NEUTRAL
from xorjax.tasks.truth_table import TruthTable, all_rows, named_table

MARGIN = 1e-6


def table_computed_by(config, params, num_inputs):
    """Read off by the independent reference. Rows without a clear margin are left open."""
    rows = all_rows(num_inputs)
    logits = block_reference.logits(config, {name: params[name] for name in config.trained}, 2 * np.array(rows) - 1)
    clear = [i for i, logit in enumerate(logits) if abs(logit) > MARGIN]
    return TruthTable(tuple(rows[i] for i in clear), tuple(int(logits[i] > 0) for i in clear))


def random_witnesses(config, num_inputs, rng, most):
    """One set of weights for each table that turns up, the rarest first, since most draws give a constant."""
    draws, tokens = 300, 2 * np.array(all_rows(num_inputs)) - 1
    params = {name: np.full((draws, *config.shape(name)), NEUTRAL[name]) for name in config.tensors}
    for name in config.trained:
        params[name] = rng.normal(size=params[name].shape) * rng.choice([0.1, 1, 3], params[name].shape)
    if "head_b" in config.trained:
        # The threshold goes between two rows' logits, where it makes a difference.
        pairs = rng.permuted(float64.logits(config, params, tokens), axis=1)[:, :2]
        params["head_b"] -= pairs.mean(1) + 1e-4
    codes = [row.tobytes() for row in float64.logits(config, params, tokens) > 0]
    for code, _ in collections.Counter(codes).most_common()[::-1][:most]:
        yield {name: tensor[codes.index(code)] for name, tensor in params.items()}


@pytest.fixture(scope="module")
def witnessed():
    """Pairs of a cell and a table that the cell is known to compute."""
    rng, pairs = np.random.default_rng(0), []
    configs = all_configs()
    for config, (num_inputs, most) in itertools.product(configs, [(2, 16), (3, 4), (4, 1)]):
        pairs += [(config, params, num_inputs) for params in random_witnesses(config, num_inputs, rng, most)]
    for index in rng.integers(len(configs), size=500):
        whole, num_inputs = configs[index], rng.choice([2, 2, 3])
        whole = whole.model_copy(update={"d_k": int(rng.choice([1, 1, whole.d_k]))})
        config = whole.training_only(tuple(rng.choice(whole.tensors, rng.integers(0, 5), replace=False)))
        pairs += [(config, params, num_inputs) for params in random_witnesses(config, num_inputs, rng, 2)]

    for task, num_inputs in (("xor", 2), ("majority:3", 3)):
        cells = [block_cell(config, task, learning_rate=0.03, init_noise=0.5, steps=400) for config in configs]
        for trained in cpu_trainer().train(cells, range(8), "table").values():
            pairs.append((trained.cell.model, unflatten(trained.cell.tensors, trained.best["params"][0]), num_inputs))
    tables = [(config, table_computed_by(config, params, num_inputs)) for config, params, num_inputs in pairs]
    return [(config, table) for config, table in dict.fromkeys(tables) if table.rows]


def first_false_proof(witnessed):
    return next(((config, table.code) for config, table in witnessed if prover.prove(config, table)), None)


@pytest.mark.slow
def test_the_prover_never_refutes_a_table_that_the_cell_computes(witnessed):
    codes = collections.Counter(table.code for _, table in witnessed)
    assert all(codes["".join(bits)] >= 20 for bits in itertools.product("01", repeat=4))
    assert sum(len(code) == 8 and "-" not in code for code in codes) >= 100
    assert first_false_proof(witnessed) is None


def is_mean_with_positions(model):
    return model.softmax and model.scoring == "dot" and model.positional_encoding


def with_extra(applies, fits, *options):
    sound, extra = prover.structural_relaxations, prover.Relaxation("unsound", fits, options)
    return "structural_relaxations", lambda model: [*sound(model), extra] if applies(model) else sound(model)


@pytest.mark.release
@pytest.mark.parametrize(
    "unsound",
    [
        with_extra(lambda model: not model.bias, prover._odd),
        with_extra(lambda model: True, prover._order_blind),
        with_extra(lambda model: model.d_k == 3, prover._additive, True),
        with_extra(is_mean_with_positions, prover._one_number, "mean", True, True),
        ("_softmax", lambda unknowns, scores, key: [unknowns.number(1) / len(scores)] * len(scores)),
    ],
    ids=["odd despite positions", "order despite positions", "norm ignored", "norm always monotone", "uniform softmax"],
)  # fmt: skip
def test_an_unsound_relaxation_is_caught(witnessed, monkeypatch, unsound):
    monkeypatch.setattr(prover, *unsound)
    is_algebra = unsound[0] == "_softmax"
    monkeypatch.setattr(prover, "refute", prover.refute.__wrapped__ if is_algebra else prover.refute)
    suspects = [(c, t) for c, t in witnessed if not is_algebra or (c.softmax and c.frozen)]
    assert first_false_proof(suspects) is not None


def test_a_reason_names_the_argument_and_the_rows():
    case_5 = BlockConfig(d_k=2, bias=False, positional_encoding=False, layer_norm=False)
    assert prover.prove(case_5, named_table("xor")).reason == (
        "with no bias or position the logit is a constant plus an odd function of x; "
        "no such function gives 0 on 00 and 11 but 1 on 01 and 10"
    )


def test_a_row_left_open_is_no_constraint():
    config = BlockConfig(**FIVE_PARAMETERS, bias=False)
    assert prover.prove(config, named_table("table:01--"))
    assert not prover.prove(config, named_table("table:0-1-"))


def test_running_out_of_resources_proves_nothing(monkeypatch):
    model = BlockConfig(**FIVE_PARAMETERS).training_only(("b_v",))
    algebra = prover.Relaxation("equations", prover._equations, (model,), "QF_NRA")
    assert prover.refute.__wrapped__(algebra, named_table("xor"))
    monkeypatch.setitem(prover.RESOURCE_LIMITS, "QF_NRA", 1)
    assert prover.refute.__wrapped__(algebra, named_table("xor")) is None


def test_eight_inputs():
    assert prover.prove(BlockConfig(scoring="featurewise", layer_norm=False), named_table("parity:8"))
    assert not prover.prove(BlockConfig(scoring="featurewise", layer_norm=False), named_table("majority:8"))
