import os
import signal
import sys

import jax
import pytest
from hypothesis import settings

import xorjax

# Subprocesses too: the tests count compiles, and must not fill the developer's cache.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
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

    monkeypatch.setattr("xorjax.engine.running.CompiledProgram.call", refuse)


@pytest.fixture
def plain_figures(monkeypatch):
    """For tests of the folder, in which drawing would only take time."""
    monkeypatch.setattr("xorjax.report.page.rendered", lambda draw, kinds: dict.fromkeys(kinds, b'<svg width="9pt">'))
    monkeypatch.setattr("xorjax.families.transformer.model.TransformerModel._shown_attention", lambda model: {})


@pytest.fixture
def heeding_ctrl_c():
    """A shell has tests that run in the background ignore it, and their children would too."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    # Not at the top: the notebook's test starts before xorjax's own libraries are installed.
    from xorjax.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["xorjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
