"""Runs the manual's examples as a reader would, and checks its links.

A page's blocks run in order, in one scratch folder that holds a copy of `examples/`:

- `sh` and `python` blocks are executed.
- A block whose first line is a comment that names a file, such as `# order.toml`, is saved as that file.
- `toml` blocks are whole studies, and are checked with `--dry-run`.
- `console` blocks are too slow to run, or need something absent. Their sweeps of bundled studies get a `--dry-run`.
- `text` blocks show output or data.
"""

import itertools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)

TUTORIAL = "docs/tutorial.md"
OWN_DATA = "docs/how-to/own-data.md"
OWN_PART = "docs/how-to/own-part.md"
OWN_MODEL = "docs/how-to/own-model.md"
CIRCUITS = "docs/how-to/circuits.md"
PAGES_WITH_OWN_TEST = [CIRCUITS, TUTORIAL, OWN_DATA, OWN_PART]


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        comment = re.match(r"# ([\w-]+\.\w+)\n", self.text)
        return comment[1] if comment else None


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    found = [Block(*match) for match in FENCE.findall(read(page))]
    return [block for block in found if not languages or block.language in languages]


def links(page):
    """Each relative link of a page, as the path of its target and its anchor."""
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page))
    return [(((ROOT / page).parent / file).resolve() if file else ROOT / page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def console_sweeps():
    """The arguments of each sweep in a `console` block, except the lists and those with a placeholder."""
    text = "".join(block.text for page in PAGES for block in blocks(page, "console")).replace("\\\n", "")
    sweeps = [shlex.split(line, comments=True) for line in re.findall(r"^xorjax sweep (.*)", text, re.M)]
    return [arguments for arguments in sweeps if arguments[0] not in ("--list", "STUDY")]


def run_shell(script):
    script = f'xorjax() {{ "{sys.executable}" -m xorjax "$@"; }}\n{script}'
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_page(page):
    """Runs a page's examples in the current folder, and returns what its shell commands printed."""
    printed, names = "", {}
    for block in blocks(page, "sh", "python", "toml"):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
        if block.language == "sh":
            printed += run_shell(block.text)
        elif block.language == "python":
            exec(block.text, names)
            assert len(names) > 1
    return printed


def accuracy_comparisons(folder):
    return pd.read_csv(Path(folder, "comparisons.csv")).query("metric == 'accuracy'").set_index("variant")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dry_run(scratch, monkeypatch, capsys):
    """Checks a sweep and returns its number of cells. It runs in this process, so that JAX loads only once."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["xorjax", "sweep", *arguments, "--dry-run"])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("xorjax", run_name="__main__")
        printed, errors = capsys.readouterr()
        assert stop.value.code == 0, errors
        return int(re.search(r"([\d,]+) cells? x", printed)[1].replace(",", ""))

    return run


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_the_tutorial_leads_to_its_conclusion():
    printed = run_page(TUTORIAL)
    assert "166 proved impossible" in printed
    assert "Smallest successful model: 5 parameters" in printed
    assert "Worse accuracy: positions = none" in printed
    assert printed.splitlines()[-1] == "9 5 1 4 1 3"

    comparisons = accuracy_comparisons("results/order")
    assert comparisons.conclusion["positions = none"] == "lower"
    assert comparisons.effect["positions = none"] == pytest.approx(-0.65, abs=0.05)
    assert comparisons.effect["positions = learned"] == pytest.approx(0, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_the_csv_leads_to_the_conclusion_that_the_page_draws():
    assert run_page(OWN_DATA).splitlines()[-1] == "positive"
    comparisons = accuracy_comparisons("results/reviews")
    assert comparisons.conclusion["no positions"] == "lower"
    assert comparisons["mean"].min() < 0.65 < 0.85 < comparisons["baseline_mean"].min()


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_the_circuit_is_in_nearly_every_seed(capsys):
    assert "Knock-outs in recall-depth: 1 cell x 16 seeds" in run_page(CIRCUITS)
    assert int(capsys.readouterr().out.split()[-1]) >= 14


@pytest.mark.parametrize("name", ["my_attention", "deltanet", "my_bias", "my_optimiser", "my_model"])
def test_a_worked_example_is_its_file(name):
    assert read(f"examples/{name}.py") in [block.text for page in (OWN_PART, OWN_MODEL) for block in blocks(page)]


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_the_worked_parts_pass_their_checks_and_reach_a_comparison():
    printed = run_page(OWN_PART)
    assert blocks(OWN_PART, "text")[0].text in run_shell("xorjax sweep squared.toml --dry-run")
    assert printed.count("no leak of the future or of padding") == 2
    assert accuracy_comparisons("results/squared")[["low", "high"]].shape == (2, 2)
    assert "positive" in Path("results/squared/figures/attention.svg").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh", "python") and p not in PAGES_WITH_OWN_TEST])
def test_examples_run(page):
    run_page(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_study_files_are_valid(page, dry_run):
    for block in blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
    # A page may make its study's data first.
    for block in itertools.takewhile(lambda block: block.language == "python", blocks(page)):
        exec(block.text, {})
    for study in blocks(page, "toml"):
        Path("study.toml").write_text(study.text, encoding="utf-8")
        cells = dry_run("study.toml")
        assert cells > 1 or "[grid]" not in study.text


@pytest.mark.slow
@pytest.mark.parametrize("arguments", console_sweeps(), ids=" ".join)
def test_long_sweeps_are_valid(arguments, dry_run):
    assert dry_run(*arguments) > 1 or arguments == ["examples/adder/adder.toml"]


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests_by_its_fence(page):
    assert {block.language for block in blocks(page)} <= {"sh", "python", "toml", "console", "text"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), anchor


def test_the_tables_of_keys_are_those_of_the_config_classes():
    generated = runpy.run_path(ROOT / "docs/generate_keys.py")["page"]()
    assert read("docs/reference/keys.md") == generated, "run `make docs`"


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in listed] == []
