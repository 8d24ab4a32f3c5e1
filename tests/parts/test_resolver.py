import jax
import numpy as np
import pytest

from tests.helpers import transformer_cells
from tests.models.networks import random_network
from xorjax import InputError
from xorjax.parts.optimisers import SCHEDULES
from xorjax.parts.token_wise import ACTIVATIONS
from xorjax.plugins.finding import PartKind


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("activation", "gelo", "gelu"),
        ("norm_type", "rmss", "rms"),
        ("positions", "rop", "rope"),
        ("score_scale", "logn", "log_n"),
        ("logit_bias", "ascend", "ascender"),
        ("attention", "sigmod", "sigmoid"),
        ("optimiser", "adamw", "adam"),
        ("schedule", "cosin", "cosine"),
    ],
)
def test_an_unknown_name_is_an_error_that_suggests_the_nearest(key, typed, meant):
    with pytest.raises(InputError, match=f"{key}.*'{typed}'.*Did you mean '{meant}'"):
        transformer_cells(**{key: [typed]})


def test_a_name_a_function_and_a_file_resolve_alike(tmp_path):
    def scaled(x, by=2.0):
        return by * x

    (tmp_path / "mine.py").write_text("def scaled(x, by=2.0):\n    return by * x\n")
    kind = PartKind("scaling", {"scaled": scaled}, given=["x"], takes_plug_ins=True)
    parts = [kind.find(name, tmp_path) for name in ("scaled", scaled, "mine.py:scaled")]
    assert [(part.function(3), part.options) for part in parts] == [(6, {"by": (float, 2.0)})] * 3


def test_a_kind_that_takes_no_plug_ins_never_runs_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="unknown schedule"):
        SCHEDULES.find("mine.py:f", tmp_path)


def test_an_entry_in_the_registry_is_all_that_a_new_activation_needs(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS.built_in, "twice", lambda x: 2 * jax.nn.relu(x))
    assert transformer_cells({"activation": "twice"})[0].model.activation == "twice"
    plain, twice = (random_network(kind="encoder", layers=1, activation=name) for name in ("relu", "twice"))
    doubled = plain.params | {"encoder.0.ff.out.w": 2 * plain.params["encoder.0.ff.out.w"]}
    tokens = np.array([4, 5, 6])
    expected = jax.jit(plain.module.apply)({"params": doubled}, tokens)
    np.testing.assert_allclose(jax.jit(twice.module.apply)({"params": twice.params}, tokens), expected, atol=1e-5)
