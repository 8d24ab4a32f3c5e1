"""How each metric responds to a logit bias's betas."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

from xorjax.metrics.names import SOLVED
from xorjax.stats.design import Design, Measurements, numbered
from xorjax.stats.paired import paired_tests
from xorjax.study.spec import CASE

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
        others = [design.factors[other] for other in levels if other != factor]
        settings = np.array(numbered([tuple(own[row] for own in others) for row in rows]))
        for case in list(dict.fromkeys(cases.tolist()))[:_MAX_CASES]:
            tried = np.unique(betas[(cases == case) & np.isfinite(betas)])
            if len(tried) < 2:
                continue
            # A setting of the other factors that lacks some beta would lend its own effect to the others.
            common = reduce(np.intersect1d, [settings[(cases == case) & (betas == beta)] for beta in tried])
            cells = [np.isin(settings, common) & (betas == beta) for beta in tried]
            term = ", ".join(filter(None, (case, factor if len(factors) > 1 or not case else "")))
            for metric in runs.values if len(common) else ():
                values = runs.scored(metric, rows)
                with np.errstate(invalid="ignore"):
                    means = np.array([values[own].mean(0) for own in cells])
                    changes = means - means[np.abs(tried).argmin()]
                if metric != SOLVED and not runs.is_censored(metric) and np.isfinite(changes).any():
                    tests = paired_tests(changes, limit=runs.largest_difference(metric))
                    ends = (np.where(np.isfinite(tests[end]), tests[end], tests["effect"]) for end in ("low", "high"))
                    yield Response(task, term, metric, tried.tolist(), tests["effect"].tolist(), *map(list, ends))
