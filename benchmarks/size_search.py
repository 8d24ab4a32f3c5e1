"""Times the size search against training every one of its cells.

Usage: python -m benchmarks.size_search [TASK ...]. It takes 20 to 25 minutes a task. Run nothing else meanwhile.

Both have the search's default cells up to width 8, and call a cell solved if a seed meets the threshold on validation
data. Each is a fresh process without a compile cache. The grid only trains, and makes no tables or report.
"""

import json
import sys

from benchmarks.processes import module, timed

SETTINGS = {"d_model": [2, 4, 6, 8]}


def by_search(task):
    from xorjax.minimal import fit

    model = fit(task, settings=SETTINGS)
    return {"cells": int((model.searched.seeds > 0).sum()), "params": model.num_params, "passes_test": model.solved}


def by_grid(task):
    from xorjax.core.progress import Progress
    from xorjax.engine.devices import find_hardware
    from xorjax.runner.options import search_request
    from xorjax.training.trainer import MAIN_RUNS, Trainer

    study = search_request(task, SETTINGS, {}).study
    trained = Trainer(find_hardware(None), Progress(quiet=True)).train(study.cells, study.seeds, MAIN_RUNS)
    solved = []
    for variant in study.variants:
        scores = trained[variant.cell.id].runs["metrics"]["validation_exact_match"]
        if seeds := int(variant.cell.goal.is_met_by(scores).sum()):
            solved.append({"params": variant.cell.num_params, "solved_seeds": seeds, **variant.labels})
    solved.sort(key=lambda cell: cell["params"])
    return {"cells": len(trained), "params": solved[0]["params"], "smallest_cells": solved[:3]}


CONTESTANTS = {"search": by_search, "grid": by_grid}


def compare(task):
    seconds = {}
    for name in CONTESTANTS:
        output, seconds[name], _ = timed(*module("size_search"), "--contestant", name, task)
        print(f"{task}, {name}: {seconds[name]:.0f} s, {output.strip()}", flush=True)
    print(f"{task}: the search takes {seconds['search'] / seconds['grid']:.0%} of the grid's time", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--contestant", name, task]:
            print(json.dumps(CONTESTANTS[name](task)))
        case tasks:
            for task in tasks or ["reverse", "recall"]:
                compare(task)
