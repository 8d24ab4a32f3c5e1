"""The figures in tests/data are those of github.com/HayeonJeong/XORTransformer's cases, and of three of
them again with `dot` scoring in PyTorch float64."""

import json
from pathlib import Path

import numpy as np
import pytest

import xorjax
from tests.helpers import XOR_TOKENS
from tests.tiers import tiered

DATA = Path(__file__).parents[1] / "data"
RUNS = [run for name in ("xor_runs.json", "xor_runs_dot.json") for run in json.loads((DATA / name).read_text())]


@pytest.mark.parametrize(
    "run", tiered(RUNS, quick=RUNS[:1], slow=RUNS[1::3]), ids=lambda run: f"{run['config']['scoring']}-{run['case']}"
)
def test_a_reference_run_is_reproduced(run):
    model = xorjax.minimal.fit("xor", config=run["config"], init=run["initial"])
    for step, loss in run["loss_before_step"].items():
        assert model.losses[int(step)] == pytest.approx(loss, abs=1e-3), f"before step {step}"
    np.testing.assert_allclose(model.predict_proba(XOR_TOKENS), run["final_probabilities"], atol=1e-3)
    assert len(model.losses) == 1000
