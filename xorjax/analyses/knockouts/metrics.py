"""Which figures of a knocked-out model are read, on test data and on validation data, and which are good enough."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError, suggestion
from xorjax.core.solving import meets
from xorjax.metrics.names import BITS, direction
from xorjax.metrics.own_metrics import DIAGNOSTICS, column_of
from xorjax.metrics.text_metrics import text_metrics
from xorjax.plugins.binding import Bound
from xorjax.study.train_config import DIRECTIONS
from xorjax.trained.transformer import TransformerModel
from xorjax.training.curves import scores_of

TOLERANCE = 0.01
"""Where no threshold applies, the share of its validation score that a set of heads may lose."""
_OF_TEXT = ("macro_f1", "exact_match", "bleu")
# Validation data is kept only as ids, and these need its text.
_STAND_INS = {"macro_f1": "accuracy", "bleu": "accuracy", BITS: "nll"}

Figures = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Judging:
    """How one cell's knock-outs are judged. `model` is any of its runs."""

    model: TransformerModel
    asked_metric: str | None

    def __post_init__(self) -> None:
        others = ("loss", "best_step", *DIAGNOSTICS)
        known = [name for name in self.model.metrics if name not in others and not name.startswith("validation_")]
        if self.metric not in known:
            raise InputError(f"it has no test metric {self.metric!r}. {suggestion(self.metric, known)}")

    @property
    def metric(self) -> str:
        """What each part is scored by."""
        return self.asked_metric or self.goal

    @property
    def goal(self) -> str:
        """The task's own metric, by which sets of heads are chosen and scored."""
        return str(self._settings["metric"])

    @property
    def loss(self) -> str:
        """What breaks ties on validation data."""
        return scores_of(self.model._dataset).validation[0]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return dict(self.model._task["settings"])

    @cached_property
    def plug_ins(self) -> dict[str, int]:
        """The direction of each metric of the study's own."""
        metrics = dict(self.model._description["train"].get("metrics", ()))
        return {column_of(name): DIRECTIONS[better] for name, better in metrics.items()}

    def metric_parts(self, names: Iterable[str]) -> tuple[Bound, ...]:
        """Finds the code of those of these metrics that are the study's own."""
        wanted = sorted(self.plug_ins.keys() & names)
        found = {column_of(bound.name): bound for bound in self.model._metric_parts} if wanted else {}
        if missing := [name for name in wanted if name not in found]:
            raise InputError(f"the code of its metric {missing[0]!r} was not found")
        return tuple(found[name] for name in wanted)

    def sign(self, metric: str) -> int:
        """Gives 1 where higher is better, and -1 where lower is."""
        return self.plug_ins.get(self._at_any_length(metric)) or direction(metric)

    def _at_any_length(self, metric: str) -> str:
        return metric if metric in self.plug_ins else metric.rpartition("_at_")[0] or metric

    def on_validation(self, metric: str) -> str:
        """Names what stands for a test metric on validation data, which has only the trained lengths."""
        return _STAND_INS.get(metric, self._at_any_length(metric))

    def on_device(self, metric: str) -> str:
        """Names the figure of the device from which a test metric follows."""
        if metric in _OF_TEXT and self.model._dataset.origin.shown:
            return "answers"
        return "nll" if metric == BITS else metric

    def test_scores(self, metric: str, figures: Figures) -> NDArray[np.float32]:
        """Gives a test metric for each of a run's trials."""
        dataset, source = self.model._dataset, self.on_device(metric)
        if source == "answers":
            return text_metrics(dataset, self._settings, [metric], figures[source])[metric]
        return figures[source] * np.float32(dataset.tokens_per_character / np.log(2) if metric == BITS else 1)

    def solves(self, score: float) -> bool | None:
        """Whether a value of the task's metric meets its threshold. It is None if the task has none."""
        threshold = self._settings["threshold"]
        return None if threshold is None else bool(meets(np.float32(score), threshold, self.sign(self.goal)))

    def is_enough(self, trials: Figures, whole: Figures) -> NDArray[np.bool_]:
        """Marks the trials that are good enough on validation data. The first trial of `whole` is the whole model.

        They must meet the threshold if the whole model does, and otherwise come close to its score.
        """
        name = self.on_validation(self.goal)
        intact = float(whole[name][0])
        bar = intact - self.sign(self.goal) * TOLERANCE * abs(intact)
        if self.goal not in _STAND_INS and self.solves(intact):
            bar = self._settings["threshold"]
        return np.isfinite(trials[self.loss]) & meets(trials[name], bar, self.sign(self.goal))
