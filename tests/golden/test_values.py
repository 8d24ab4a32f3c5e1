"""Names, initial weights, ids and early losses are those of release 0.1.1."""

import json

import jax
import pytest

from tests.golden import cases
from tests.tiers import tiered

GOLDEN = json.loads((cases.HERE / "values.json").read_text())


def assert_close(found, expected, tolerance):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert jax.tree.leaves(found) == pytest.approx(jax.tree.leaves(expected), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("name", [name for name in cases.CELLS if name != "plug-in"])
def test_a_cell_of_built_in_parts_has_its_released_id(name):
    assert cases.cell_id(name) == GOLDEN["ids"][name]


def test_a_plug_in_does_not_since_its_old_runs_must_train_again():
    assert cases.cell_id("plug-in") != GOLDEN["ids"]["plug-in"]


@pytest.mark.parametrize("name", tiered(cases.CELLS, quick=["block", "encoder"]))
def test_a_cell_starts_and_trains_as_released(name):
    found, expected = cases.training(name), GOLDEN["training"][name]
    assert (found["names"], found["num_params"]) == (expected["names"], expected["num_params"])
    assert_close(found["initial"], expected["initial"], 2e-6)
    assert_close(found["losses"], expected["losses"], 2e-4)
    assert_close(found["metrics"], expected["metrics"], 2e-3)


@pytest.mark.parametrize("name", tiered(cases.modules(), quick=["block", "decoder"]))
def test_a_module_initialises_and_computes_as_released(name):
    assert_close(cases.module_call(name), GOLDEN["modules"][name], 1e-4)
