import os
import sys

import jax
import pytest

from tests.accelerators import pretended
from tests.helpers import python
from tests.manual.pages import blocks, first_line_not_printed
from xorjax.engine import loop
from xorjax.engine.devices import find_hardware
from xorjax.engine.precision import in_precision
from xorjax.engine.running import CompiledProgram
from xorjax.runner import doctor

BRIEF = doctor.DeviceCheck("block", {"seeds": 16, "train": {"steps": 40}})
LONG = doctor.CHECKS[-1]


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", [BRIEF])
    monkeypatch.setattr(doctor, "all_hardware", lambda: [find_hardware("cpu"), pretended()])


def spoil_gpu_calls(monkeypatch, spoil):
    def call(self, *arguments, usual=CompiledProgram.call):
        result = usual(self, *arguments)
        if self.program.plans[0].group.placement.platform == "gpu":
            for runs in result.runs.values():
                spoil(runs)
        return result

    monkeypatch.setattr(CompiledProgram, "call", call)


@pytest.mark.slow
def test_it_lists_what_a_bug_report_needs_and_checks_every_family(command):
    status, out, _ = command("doctor")
    assert status == 0, out
    assert f"jax {jax.__version__}" in out
    assert "JAX_ENABLE_COMPILATION_CACHE=false" in out
    assert "2 x cpu" in out
    (shown,) = blocks("docs/how-to/gpu.md", "text")
    figures = [r"simd|xla", r"\(\de[-+]\d+\)", r"\d[\d,]*"]
    assert first_line_not_printed(shown.text.partition("\n\n")[2], out, varies=figures) is None
    for name in ("block", "Transformer", "own module"):
        (row,) = (line for line in out.splitlines() if line.startswith("cpu") and name in line)
        assert " agrees " in row
        assert " equal " in row
        assert int(row.split()[-1].replace(",", "")) > 0


@pytest.mark.release
def test_an_accelerator_is_also_checked_on_long_inputs_in_bfloat16(command, with_a_gpu, monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", [LONG])
    monkeypatch.setattr("xorjax.training.sequences.cudnn_fault", lambda width: "too old")
    # The CPU that stands in has no products of bfloat16.
    monkeypatch.setattr(loop, "in_precision", lambda precision, _, step: in_precision(precision, "cpu", step))
    status, out, _ = command("doctor")
    assert status == 0, out
    assert [line[:3] for line in out.splitlines() if " agrees " in line] == ["gpu"]
    assert "do without cuDNN's attention: too old" in out


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine with no GPU")
def test_it_still_lists_the_versions_where_jax_does_not_start():
    result = python("-m", "xorjax", "doctor", env=os.environ | {"JAX_PLATFORMS": "cuda"})
    assert (result.returncode, result.stderr) == (1, "")
    assert f"jax {jax.__version__}" in result.stdout
    assert "FAILED: JAX does not start" in result.stdout


@pytest.mark.slow
def test_a_device_that_computes_wrongly_fails(command, with_a_gpu, monkeypatch):
    def one_lane_off(runs):
        runs["curves"]["loss"][3::8] *= 1.01

    assert command("doctor")[0] == 0
    spoil_gpu_calls(monkeypatch, one_lane_off)
    status, out, _ = command("doctor")
    assert status == 1
    assert out.splitlines()[-1].startswith("FAILED: block on the GPU differs from the CPU by 1.0e-02")


@pytest.mark.slow
def test_a_device_that_does_not_repeat_itself_fails(command, with_a_gpu, monkeypatch):
    changes = iter([0, 1e-6])

    def nudged(runs):
        runs["params"][0, 0] += next(changes)

    spoil_gpu_calls(monkeypatch, nudged)
    status, out, _ = command("doctor")
    assert (status, out.splitlines()[-1]) == (1, "FAILED: block on the GPU does not repeat bit for bit")


@pytest.mark.slow
def test_an_error_on_one_device_is_reported_beside_the_others_results(command, with_a_gpu, monkeypatch):
    spoil_gpu_calls(monkeypatch, lambda runs: 1 / 0)
    status, out, _ = command("doctor")
    assert (status, out.count(" agrees ")) == (1, 1)
    assert "FAILED: block on the GPU: ZeroDivisionError" in out


@pytest.mark.slow
def test_without_a_cpu_backend_only_the_repeat_is_checked(command, with_a_gpu, monkeypatch):
    monkeypatch.setattr(doctor, "all_hardware", lambda: [pretended()])
    status, out, _ = command("doctor")
    assert status == 0
    assert "no CPU to compare  equal" in out


@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() == "gpu", reason="needs Linux with no GPU")
@pytest.mark.parametrize(
    ("variables", "packages", "advice"),
    [
        ({}, {}, f'Install JAX\'s CUDA build: pip install "jax[cuda12]=={jax.__version__}"'),
        ({}, {"jax-cuda13-plugin": "0.1"}, "jax-cuda13-plugin is installed, but does not start"),
        ({"JAX_PLATFORMS": "cpu"}, {}, "JAX_PLATFORMS=cpu leaves it out"),
        ({"CUDA_VISIBLE_DEVICES": ""}, {}, "CUDA_VISIBLE_DEVICES hides it"),
    ],
)
def test_it_says_what_to_do_about_a_gpu_that_jax_does_not_see(
    variables, packages, advice, command, tmp_path, monkeypatch
):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 550.54.15'\n")
    tool.chmod(0o755)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for name, value in (variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(doctor, "accelerator_packages", lambda: packages)
    monkeypatch.setattr(doctor, "CHECKS", [])
    out = command("doctor")[1]
    assert f"This machine has a GPU (Tesla T4), but JAX does not see it. {advice}" in out
