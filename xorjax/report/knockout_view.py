"""Summarises knock-outs over the seeds, as numbers and as the closing screen.

A head's number means nothing across seeds. So heads are only ever averaged by their rank within a layer.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from xorjax.core.formatting import aligned, counted, number, printable, sentences, span, visible, wrapped
from xorjax.report.data import KnockoutData, ReportData
from xorjax.stats.paired import paired_tests

MAX_SHOWN_CELLS = 6
_MAX_SCREEN_LAYERS = 16
METHODS = {"zero": "zeros", "mean": "its mean over the validation data"}
"""What each puts in the place of a part's output."""
_NEEDS = "The heads that a seed needs keep it solved, or if it was not, keep its score within 1%."
_PART_TYPES = {"head": "Int64", "rank": "Int64", "in_set": "boolean"}
_PART_TYPES |= dict.fromkeys(("intact", "score", "effect", "validation_effect"), "float32")
_SET_TYPES = {"size": "Int64", "intact": "float32", "score": "float32", "intact_solved": "boolean", "solved": "boolean"}


@dataclass(frozen=True, eq=False)
class KnockoutView:
    data: ReportData
    found: KnockoutData

    @cached_property
    def parts(self) -> pd.DataFrame:
        return pd.DataFrame(self.found.parts).astype(_PART_TYPES)

    @cached_property
    def sets(self) -> pd.DataFrame:
        return pd.DataFrame(self.found.sets).astype(_SET_TYPES)

    @cached_property
    def rows(self) -> list[int]:
        """The cells, by their rows in `cells.csv`."""
        return list(dict.fromkeys(self.found.sets["cell"]))

    @cached_property
    def shown_rows(self) -> list[int]:
        """The cells that get figures and sentences: those that solve most often, unless all their runs diverged."""
        solved = self.sets[self.sets["status"] == "ok"].groupby("cell")["intact_solved"].sum()
        return sorted(solved.sort_values(ascending=False, kind="stable").index[:MAX_SHOWN_CELLS].tolist())

    @cached_property
    def effects(self) -> pd.DataFrame:
        """The mean effect, with its interval, of each cell's whole layers and of their heads by rank.

        A whole layer has no `rank`. Runs that diverged are left out.
        """
        frames = []
        for (row, metric), own in self.parts[self.parts["status"] == "ok"].groupby(["cell", "metric"]):
            order = {layer: place for place, layer in enumerate(own["layer"].unique())}
            places = own.assign(place=own["layer"].map(order), rank=own["rank"].fillna(0))
            by_seed = places.pivot(index=["place", "layer", "rank"], columns="seed", values="effect")
            values = by_seed.to_numpy(np.float64)
            tests = paired_tests(values, limit=self.data.runs.largest_difference(str(metric)))
            # A knock-out that ruins a model has no finite effect, and leaving that seed out would hide it.
            is_ruined = ~np.isfinite(values).all(1)
            with np.errstate(invalid="ignore"):
                tests["effect"] = values.mean(1)
            tests["low"][is_ruined] = tests["high"][is_ruined] = np.nan
            names = by_seed.index.to_frame(index=False)
            columns = {"cell": row, "layer": names["layer"], "rank": names["rank"].mask(names["rank"] == 0)}
            figures = {name: tests[name] for name in ("effect", "low", "high")} | {"seeds": values.shape[1]}
            frames.append(pd.DataFrame(columns | {"metric": metric} | figures))
        return pd.concat(frames, ignore_index=True)

    def of_cell(self, table: pd.DataFrame, row: int) -> pd.DataFrame:
        return table[table["cell"] == row]

    def seeds_of(self, row: int) -> int:
        return len(self.of_cell(self.sets, row))

    def cell_name(self, row: int) -> str:
        """Gives a name such as "1 (layers = 2)". It has the task where nothing else would, or several differ."""
        design = self.data.summary.design
        name = design.name(row)
        task = design.tasks[row] if len(design.rows) > 1 or not name else ""
        return visible(f"{row} ({', '.join(filter(None, [task, name]))})")

    @property
    def title(self) -> str:
        size = f"{counted(len(self.rows), 'cell')} x {counted(self.sets['seed'].nunique(), 'seed')}"
        return f"Knock-outs in {self.data.summary.name}: {size}"

    @property
    def method(self) -> str:
        return f"A knock-out replaces a part's output with {METHODS[self.found.method]}."

    @property
    def findings(self) -> list[str]:
        on_sets = [f"In cell {self.cell_name(row)}, {self.set_text(row)}" for row in self.shown_rows]
        return [self.method, _NEEDS, *on_sets, *self.cautions]

    @property
    def cautions(self) -> list[str]:
        cautions = list(self.found.cautions)
        if diverged := int((self.sets["status"] != "ok").sum()):
            cautions.append(f"Left out of the means: {counted(diverged, 'run')} that diverged.")
        if (count := self.effects["cell"].nunique()) > MAX_SHOWN_CELLS:
            cautions.append(f"Capped at {MAX_SHOWN_CELLS} of {count:,} cells; knockouts.csv has them all.")
        if not all(self.data.summary.tasks[self.data.summary.design.tasks[row]].holds_out for row in self.rows):
            cautions.append("A truth table has no data held out, so its heads are chosen and scored on the same rows.")
        return cautions

    def set_text(self, row: int) -> str:
        """Says how many heads a cell's seeds need, and how those do on test data."""
        sets = self.of_cell(self.sets, row).dropna(subset="size")
        sizes, first = sets["size"], sets.iloc[0]
        median = f" (median {sizes.median():g})" if sizes.nunique() > 1 else ""
        size = f"{span(sizes.min(), sizes.max())} of {counted(first['out_of'], 'head')}{median}"
        score, intact = (number(sets[name].to_numpy(np.float64).mean()) or "undefined" for name in ("score", "intact"))
        solving = sets[sets["intact_solved"].fillna(False)]
        solved = f"They solve the task in {solving['solved'].sum()} of the {counted(len(solving), 'seed')} that did."
        return sentences(
            f"a seed needs {size} on validation data.",
            f"With only those, the mean test {first['metric']} is {score}, against {intact} with all.",
            solved if len(solving) else "",
        )

    @property
    def screen(self) -> str:
        lines = [self.title, self.method]
        for row in self.shown_rows:
            lines += ["", *wrapped(f"The change in test {self.metric_of(row)}, in cell {self.cell_name(row)}:")]
            lines += self._effect_lines(row)
            lines += wrapped(f"Here {self.set_text(row)}")
        has_intervals = self.effects["low"].notna().any()
        intervals = "Intervals are 95%, over the seeds." if has_intervals else "There are too few seeds for intervals."
        lines += ["", f"Heads are ranked in each seed on validation data. {intervals}", _NEEDS]
        return printable("\n".join([*lines, *(line for caution in self.cautions for line in wrapped(caution))]))

    def metric_of(self, row: int) -> str:
        return str(self.of_cell(self.effects, row)["metric"].iloc[0])

    def _effect_lines(self, row: int) -> list[str]:
        effects = self.of_cell(self.effects, row)
        whole = effects[effects["rank"].isna()]
        table = [("without", "all of it", "interval", "its top head", "its last head")]
        for layer, effect, low, high in whole[["layer", "effect", "low", "high"]].to_numpy()[:_MAX_SCREEN_LAYERS]:
            heads = effects[(effects["layer"] == layer) & effects["rank"].notna()]["effect"].tolist()
            top, last = (number(heads[i], "+") if heads else "" for i in (0, -1))
            table.append((layer, number(effect, "+"), interval_text(low, high), top, last))
        rest = len(whole) - _MAX_SCREEN_LAYERS
        return [f"  {line}" for line in aligned(table, "<>>>>")] + [f"  and {rest:,} more"] * (rest > 0)


def interval_text(low: float, high: float) -> str:
    return f"{number(low, '+')} to {number(high, '+')}" if np.isfinite(low) else ""
