import gc
import os
import shutil
import signal
import sys

import jax
import pytest
from hypothesis import settings

import xorjax
from tests.compiling import compile_as_usual, compile_fast
from tests.helpers import RELEASED
from xorjax.cli import main

# Subprocesses too: the tests count compiles, and must not fill the developer's cache.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Noting a traceback for each operation takes time, and the tests' are long.
jax.config.update("jax_traceback_in_locations_limit", 0)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Importing and tracing make millions of objects that all stay, so looking for garbage among them is wasted time.
gc.set_threshold(100_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="Let XLA optimise every program, as it does for users.")


@pytest.fixture(scope="session", autouse=True)
def fast_compiles(request):
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("optimise"):
            compile_fast(patch)
        # Diagnostics time a step for some seconds, and no test depends on how well.
        patch.setattr("xorjax.engine.running._TIMING_SECONDS", 0.001)
        yield


@pytest.fixture
def optimised(monkeypatch):
    """For tests of what XLA itself computes."""
    compile_as_usual(monkeypatch)


@pytest.fixture(scope="session")
def small_model():
    return xorjax.minimal.fit(config={"d_k": 2, "softmax": False, "layer_norm": False}, seeds=2, steps=300)


@pytest.fixture(scope="session")
def xor_all(tmp_path_factory):
    return xorjax.sweep.run("xor-all", out=tmp_path_factory.mktemp("xor-all"), quiet=True)


@pytest.fixture
def released(tmp_path):
    """A copy of the folders that releases up to 0.1.1 wrote, with their studies' files."""
    return shutil.copytree(RELEASED, tmp_path / "released")


@pytest.fixture
def no_training(monkeypatch):
    def refuse(*args):
        raise AssertionError("training started")

    monkeypatch.setattr("xorjax.engine.running.CompiledProgram.call", refuse)


@pytest.fixture
def plain_figures(monkeypatch):
    """For tests of the folder, in which drawing would only take time."""
    monkeypatch.setattr("xorjax.report.page.rendered", lambda draw, kinds: dict.fromkeys(kinds, b'<svg width="9pt">'))
    monkeypatch.setattr("xorjax.trained.sequences.SequenceModel._shown_attention", lambda model: {})


@pytest.fixture
def heeding_ctrl_c():
    """A shell has tests that run in the background ignore it, and their children would too."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["xorjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
