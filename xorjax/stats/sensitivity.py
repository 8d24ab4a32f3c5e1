"""How each metric responds to a logit bias's betas."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xorjax.core.family import CASE
from xorjax.core.metrics import SOLVED
from xorjax.stats.design import Design, Measurements
from xorjax.stats.paired import paired_tests

# Adam's beta1 and beta2 are no such betas.
_BETA = re.compile(r"(model\.)?beta(_\w+)?")
_MAX_CASES = 12


@dataclass(frozen=True)
class Response:
    """The change from the beta nearest to zero, paired by seed and averaged over the other factors."""

    task: str
    term: str
    metric: str
    betas: list[float]
    changes: list[float]
    lows: list[float]
    highs: list[float]


def responses(design: Design, runs: Measurements, task: str) -> Iterator[Response]:
    """A term is a case of the study, or where there are none, the beta's own name."""
    rows, levels = design.rows[task], design.levels[task]
    factors = [factor for factor in levels if _BETA.fullmatch(factor)]
    cases = np.array([design.factors[CASE][row] if CASE in levels else "" for row in rows])
    for factor in factors:
        labels = pd.Series([design.factors[factor][row] for row in rows])
        betas = pd.to_numeric(labels, errors="coerce").to_numpy(float)
        for case in list(dict.fromkeys(cases.tolist()))[:_MAX_CASES]:
            tried = np.unique(betas[(cases == case) & np.isfinite(betas)])
            term = ", ".join(filter(None, (case, factor if len(factors) > 1 or not case else "")))
            for metric in runs.values if len(tried) > 1 else ():
                values = runs.scored(metric, rows)
                means = np.array([values[(cases == case) & (betas == beta)].mean(0) for beta in tried])
                if metric != SOLVED and not runs.is_censored(metric) and np.isfinite(means).any():
                    tests = paired_tests(means - means[np.abs(tried).argmin()])
                    ends = (np.where(np.isfinite(tests[end]), tests[end], tests["effect"]) for end in ("low", "high"))
                    yield Response(task, term, metric, tried.tolist(), tests["effect"].tolist(), *map(list, ends))
