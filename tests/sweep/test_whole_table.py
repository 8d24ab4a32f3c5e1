import json

import pandas as pd

import xorjax
from tests.helpers import FIVE_PARAMETERS, XOR_LABELS, XOR_TOKENS
from xorjax.models.block.config import SWITCHES


def test_every_cell_is_decided(xor_all):
    verdicts = xor_all.cells.verdict.value_counts()
    assert verdicts["impossible"] == 166
    # The rarest cell solves about once in a hundred runs, so other hardware may miss it.
    assert verdicts["solved"] >= 89
    assert not xor_all.cells.query("verdict == 'impossible'").solved_seeds.any()


def test_the_five_parameter_cell_solves_for_about_46_percent_of_seeds(xor_all):
    query = " and ".join(f"{key} == {value}" for key, value in FIVE_PARAMETERS.items()) + " and bias"
    for cell in xor_all.cells.query(query).itertuples():
        assert (cell.num_params, cell.success_low < 0.46 < cell.success_high) == (5, True)


def test_the_files_are_the_frames(xor_all):
    for name in ("runs", "cells"):
        frame, path = getattr(xor_all, name), xor_all.out / f"{name}.csv"
        read = pd.read_csv(path, dtype={"first_seed": "Int64"})
        pd.testing.assert_frame_equal(read, frame, check_dtype=False)
        assert "True" not in path.read_text()
    counts = xor_all.runs.groupby(["scoring", "d_k", *SWITCHES], sort=False).solved.agg(["sum", "size"])
    assert counts.to_numpy().tolist() == xor_all.cells[["solved_seeds", "seeds"]].to_numpy().tolist()


def test_the_manifest(xor_all):
    manifest = json.loads((xor_all.out / "manifest.json").read_text())
    assert manifest == xor_all.manifest
    assert (manifest["format_version"], manifest["precision"]["matmul"]) == (1, "highest")
    assert manifest["study"]["train"]["steps"] == 1000
    table = manifest["timings"]["table"]
    assert (table["runs"], table["programs"], table["calls"]) == (256 * 64, 1, 1)


def test_the_minimal_models_are_saved_and_solve_xor(xor_all):
    assert sorted(path.name for path in (xor_all.out / "models").iterdir()) == sorted(xor_all.models)
    assert [model.num_params for model in xor_all.models.values()] == [5, 5, 9]
    for name in xor_all.models:
        model = xorjax.minimal.load(xor_all.out / "models" / name)
        assert (abs(model.predict_proba(XOR_TOKENS) - XOR_LABELS) <= 0.1).all()
        assert model.loss_steps.tolist() == list(range(0, 1000, 50))
        assert model.proved_minimal == (model.num_params == 5)


def test_the_screen_shows_the_reference_cases_on_one_page(xor_all):
    lines = str(xor_all).splitlines()
    assert len(lines) <= 45
    assert max(len(line) for line in lines if not line.startswith("Written")) <= 100
    rows = {tuple(line.split()[:2]): line for line in lines if line[:1].isdigit() and "/64" in line}
    impossible = {key for key, line in rows.items() if line.endswith("impossible")}
    assert len(rows) == 18
    assert impossible == {(case, "dot") for case in ("2-2", "2-3", "3", "4", "5", "6")} | {
        ("2-3", "featurewise"), ("5", "featurewise")
    }  # fmt: skip
