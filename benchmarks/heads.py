"""Rechecks the witnesses that a study of heads has saved, and tries parity and the open six-bit case.

python -m benchmarks.heads recheck FOLDER    # a sweep's smallest models: as loaded, and in 60-digit decimals
python -m benchmarks.heads parity BITS       # parity of 2 to BITS bits, with as many heads and with one fewer
python -m benchmarks.heads six-bit HEADS TRIES
"""

import decimal
import itertools
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import xorjax
from xorjax.analyses.proofs.heads_prover import disjoint_certificates, monomials
from xorjax.tasks.truth_table import all_rows, named_table

SIX_BITS = "table:" + "".join(str((row.bit_count() + (row in (21, 38, 41))) % 2) for row in range(64))


def first_of_class(bits):
    """For each function, the first that permuting its inputs, negating them all or negating its output can give."""
    rows, functions = np.array(all_rows(bits)), np.array(all_rows(2**bits))
    row_places, places = 2 ** np.arange(bits)[::-1], 2 ** np.arange(2**bits)[::-1]
    first = functions @ places
    for order, flip in itertools.product(itertools.permutations(range(bits)), (0, 1)):
        moved = functions[:, (rows[:, order] ^ flip) @ row_places]
        first = np.minimum.reduce([first, moved @ places, (1 - moved) @ places])
    return [f"table:{number:0{2**bits}b}" for number in first]


def bound(task):
    """The least degree for which no certificate is found."""
    table = named_table(task)
    return next(d for d in itertools.count() if not disjoint_certificates(monomials(table.rows, d), table.labels, 1))


def decimal_lead(model, row):
    """The logit of label 1 minus that of label 0, for models like those of `head-count`, in decimal arithmetic."""
    exact = np.vectorize(lambda x: decimal.Decimal(float(x)), otypes=[object])
    params = {name.removeprefix("encoder.").removeprefix("0.self."): exact(x) for name, x in model.params.items()}
    tokens = np.asarray(model.encode(list(row)))
    x = params["embedding"][tokens] * decimal.Decimal(model.config["d_model"]).sqrt() + params["positions"]
    state = x[-1]
    if model.config["layers"]:
        q, k, v = (np.split(x @ params[f"{n}.w"] + params[f"{n}.b"], model.config["heads"], 1) for n in "qkv")
        powers = [np.exp(ks @ qs[-1] / decimal.Decimal(qs.shape[1]).sqrt()) for qs, ks in zip(q, k, strict=True)]
        mixed = np.concatenate([own @ vs / own.sum() for own, vs in zip(powers, v, strict=True)])
        state = state + mixed @ params["o.w"] + params["o.b"]
    return state @ (params["embedding"][5] - params["embedding"][4])


def least_lead(model, task):
    """The least lead of a row's own label, to 60 digits. It is infinite where there is no other label."""
    table = named_table(task)
    if len(model.classes) == 1:
        return np.inf
    with decimal.localcontext(prec=60):
        return min(float(decimal_lead(model, row)) * sign for row, sign in zip(table.rows, table.signs, strict=True))


def recheck(folder):
    cells, outcomes, leads = pd.read_csv(Path(folder) / "cells.csv"), Counter(), []
    for name in cells.query("smallest")["saved_as"]:
        model = xorjax.minimal.load(Path(folder) / "models" / name)
        task = model._spec.task.name
        table, heads = named_table(task), model.config["heads"] * model.config["layers"]
        leads.append(least_lead(model, task))
        is_right = tuple(model.predict(table.rows)) == table.labels and leads[-1] > 0
        outcomes[f"bound {bound(task)}, heads {heads}, {'right' if is_right else 'WRONG'}"] += 1
    print(*(f"{outcome}: {count}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print(f"least lead of any row: {min(leads):.3g}")


def parity(most_bits):
    for bits in range(2, int(most_bits) + 1):
        settings = {"task": f"parity:{bits}", "threshold": 1.0, "heads": [bits - 1, bits], "seeds": 16}
        settings |= {"positions": "learned", "d_model": 12, "d_k": 1, "d_v": 1}
        cells = xorjax.sweep.run("xor-heads", settings=settings, quiet=True).cells
        print(f"{bits} bits:", cells[["heads", "verdict", "solved_seeds"]].to_numpy().tolist(), flush=True)


def six_bit(heads, tries):
    """Gives the table a second try from each of several seeds."""
    start, found = time.process_time(), 0
    for seed in range(int(tries)):
        settings = {"task": SIX_BITS, "heads": int(heads), "layers": 1, "d_model": 12, "seeds": [seed]}
        found += (xorjax.sweep.run("head-count", settings=settings, quiet=True).cells["verdict"] == "solved").any()
    print(f"{heads} heads: {found} of {tries} tries found weights, in {time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    {"recheck": recheck, "parity": parity, "six-bit": six_bit}[sys.argv[1]](*sys.argv[2:])
