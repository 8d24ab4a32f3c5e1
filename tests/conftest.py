import jax
import pytest
from hypothesis import settings

import xorjax

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def small_model():
    return xorjax.minimal.fit(config={"d_k": 2, "softmax": False, "layer_norm": False}, seeds=2, steps=300)


@pytest.fixture
def no_training(monkeypatch):
    def refuse(*args):
        raise AssertionError("training started")

    monkeypatch.setattr("xorjax.engine.running.compile_training", refuse)
