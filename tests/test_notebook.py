import importlib.metadata
import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "xorjax.ipynb"


def executed(source, folder):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells[0].source = notebook.cells[0].source.replace('SOURCE = ""', f"SOURCE = {source!r}")
    try:
        return NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    finally:
        nbformat.write(notebook, folder / "executed.ipynb")


@pytest.mark.skipif("NOTEBOOK_SOURCE" not in os.environ, reason="takes minutes: `make notebook` and CI run it")
def test_the_notebook_runs_from_top_to_bottom_and_leaves_jax_alone(tmp_path):
    before = importlib.metadata.version("jax")
    outputs = [
        out for cell in executed(os.environ["NOTEBOOK_SOURCE"], tmp_path).cells for out in cell.get("outputs", [])
    ]
    printed = "".join(output.get("text", "") for output in outputs)
    pages = (output.get("data", {}).get("text/html", "") for output in outputs)
    table, model, study, best, own, knockouts = (page for page in pages if 'class="xorjax"' in page)
    assert f"jax {before}\nDevice: " in printed
    assert "The smallest successful model has 5 parameters" in table
    assert "Every cell of width up to 4 with fewer than 5 parameters is proved impossible" in model
    assert "The loaded model predicts [0 1 1 0]" in printed
    assert "that solves my-table" in printed
    assert "Worse exact_match: positions = none" in study
    assert "3 1 4 1 5 9 -> 9 5 1 4 1 3" in printed
    assert "<img" in best
    assert "mine" in own
    assert "attention = softmax" in own
    assert "Knock-outs in recall-depth" in knockouts
    assert "k0->v7 k3->v1 k1->v4 k5->v2" in printed


def test_a_bare_name_as_the_source_is_never_looked_up_on_pypi(tmp_path):
    with pytest.raises(CellExecutionError, match="there is no file 'xorjax'"):
        executed("xorjax", tmp_path)
