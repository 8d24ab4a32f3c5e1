"""A study's findings in plain sentences."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import DIVERGED_NOTE, counted, listed, number
from xorjax.metrics.names import BITS, SOLVED, SOLVED_STEP
from xorjax.report.data import TEXT_TASKS, ReportData, Summary
from xorjax.report.solving_findings import solving_cells, solving_outcome, steps_apart, threshold_text
from xorjax.report.task_view import TaskView, change_text, effect_names, largest, level_text, term_text
from xorjax.stats.censored import STEP_SEEDS
from xorjax.stats.design import ABSENT, Measurements
from xorjax.stats.effects import NEVER_SOLVED, NOT_COMPARABLE, NOT_ESTIMATED, UNSETTLED
from xorjax.stats.paired import DECIDED, EXACT_SEEDS, MIN_SEEDS

_UNDECIDED_WORDS = {
    "tied": "tied",
    "undecided": "undecided",
    "diverged": "diverged",
    "not_finite": "not finite",
    "too_few_seeds": "where too few seeds finished",
    NEVER_SOLVED: "where neither side reached the threshold",
}


def task_findings(task: TaskView) -> list[str]:
    return [*_outcome(task), *task.notes.models, *conclusions(task)]


def conclusions(task: TaskView) -> list[str]:
    """Puts the results of a task's tests into sentences."""
    tested = [] if task.data.seeds < MIN_SEEDS else [*_comparisons(task), *_effects(task)]
    sentences = [*(task.notes.cautions if task.metric == task.notes.metric else ()), *_not_comparable(task), *tested]
    cells = solving_cells(task)
    if cells.empty:
        nothing = f"No run reached {threshold_text(task)}, so nothing shows which learns sooner."
        return [*sentences, nothing] if task.is_censored else sentences
    if task.is_censored:
        return [*solving_outcome(task, cells), *sentences, *_too_few_for_steps(task)]
    return [*sentences, *solving_outcome(task, cells), *_who_learns_sooner(TaskView(task.data, task.name, SOLVED_STEP))]


def _who_learns_sooner(task: TaskView) -> list[str]:
    """The clear findings on how soon the runs reach the threshold, for a report that is about another metric."""
    comparisons, effects = _comparable(task.comparisons), _comparable(task.effects)
    main = effects[effects["kind"] == "main"]
    clear = [*_clear_comparisons(task, comparisons), *_clear_effects(task, main)]
    is_undecided = any((table["conclusion"] == "undecided").any() for table in (comparisons, main))
    return (
        clear
        or _too_few_for_steps(task)
        or ["No difference in how soon the runs reach the threshold is clear."] * is_undecided
    )


def _too_few_for_steps(task: TaskView) -> list[str]:
    is_too_few = MIN_SEEDS <= task.data.seeds < STEP_SEEDS and len(task.rows) > 1
    return [f"It takes at least {STEP_SEEDS} seeds to show which learns sooner."] * is_too_few


def cautions(data: ReportData) -> list[str]:
    """Lists what a reader must know before trusting the findings."""
    sentences = statistical_cautions(data)
    return [*sentences, *(f"Warning: {warning}" for warning in data.summary.warnings if warning not in sentences)]


def statistical_cautions(data: ReportData) -> list[str]:
    """The cautions without the warnings, which a sweep has shown by the time of its closing screen."""
    seeds, diverged, sentences = data.seeds, data.runs.diverged, []
    compares = any(data.summary.design.levels.values())
    if seeds < MIN_SEEDS:
        what = "any conclusion about differences between cells" if compares else "any conclusion about other seeds"
        verb = "is" if seeds == 1 else "are"
        sentences.append(f"{counted(seeds, 'seed')} {verb} too few for {what}. Use at least {EXACT_SEEDS}.")
    elif seeds < EXACT_SEEDS and compares:
        rates = ", and none is possible about two cells' success rates" if SOLVED in data.runs.values else ""
        sentences.append(f"With only {seeds} seeds, conclusions assume that differences are roughly normal{rates}.")
    if diverged.any():
        design, counts = data.summary.design, diverged.sum(1)
        rows = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        cells = [f"{counts[row]:,} in {_spoken(design.name(row)) or design.tasks[row]}" for row in rows]
        sentences.append(
            f"{counts.sum():,} of {counted(diverged.size, 'run')} diverged ({listed(cells, 3)}). {DIVERGED_NOTE} "
            "A finding in favour of its cell must also hold with that run as the worst."
        )
    summary = data.summary
    return [*sentences, *_not_finite(data.runs), *summary.tuning, *_unequal_tuning(summary), *_outdated(summary)]


def _not_finite(runs: Measurements) -> list[str]:
    """Counts the runs that finished without a finite value of some metric, as when a perplexity overflows."""
    rows, found = list(range(len(runs.diverged))), []
    for metric, values in runs.values.items():
        is_expected = ~runs.diverged & ~runs.lacks(metric, rows)[:, None]
        if not runs.is_censored(metric) and (count := (is_expected & ~np.isfinite(values)).sum()):
            found.append(f"{metric} in {counted(count, 'run')}")
    return [f"Infinite or undefined, though the run did not diverge: {listed(found)}."] if found else []


def _outdated(summary: Summary) -> list[str]:
    """Warns if the folder is from a release whose statistics or metrics have since been corrected."""
    faults = ["its findings ignore the luck of the tuning"] if summary.tuned else []
    if set(summary.tasks) & set(TEXT_TASKS):
        faults.append("its scores may count unknown tokens as right")
    if summary.has_units or not faults:
        return []
    return [f"xorjax 0.1.1 or earlier ran this study, and {' and '.join(faults)}. Run the sweep again to correct that."]


def _unequal_tuning(summary: Summary) -> list[str]:
    """Warns where a variant and its baseline chose different tuned values, which may score alike and yet act apart."""
    pairs = [pair for task in summary.design.rows for pair in summary.design.pairs(task)]
    unequal = {
        name: sum(len({chosen[row], chosen[base]} - {ABSENT}) > 1 for row, base in pairs)
        for name, chosen in summary.tuned.items()
    }
    return [
        f"In {count:,} of {counted(len(pairs), 'comparison')} the two sides chose a different {name}, so the "
        f"difference includes its effect. To compare at one value, add --set {name}=VALUE."
        for name, count in unequal.items()
        if count
    ]


def _outcome(task: TaskView) -> list[str]:
    cells, sentences = task.cells, []
    if task.notes.goal:
        counts = cells["verdict"].value_counts()
        solved, impossible, undecided = (counts.get(verdict, 0) for verdict in ("solved", "impossible", "not_found"))
        parts = [f"{solved:,} of {counted(len(cells), 'cell')} solved the task"]
        parts += [f"{impossible:,} {'is' if impossible == 1 else 'are'} proved impossible"] if impossible else []
        parts += [f"for {undecided:,} no solution was found, though one may exist"] if undecided else []
        sentences.append(f"{'; '.join(parts)}. Solved means that, for some seed, {task.notes.goal}.")
    means = cells["mean"].dropna().sort_values(kind="stable")
    if task.metric != SOLVED and not task.is_censored and len(means) and task.has_one_unit():
        low, high = (f"{number(means.iloc[end])} ({task.design.name(means.index[end])})" for end in (0, -1))
        extent = f"is {number(means.iloc[0])}" if means.nunique() == 1 else f"ranges from {low} to {high}"
        sentences.append(f"Mean {task.metric}{task.finished_text} {extent}.")
    return sentences


def _comparable(contrasts: pd.DataFrame) -> pd.DataFrame:
    """The contrasts that have a meaning, the clearest and largest first."""
    return largest(contrasts[contrasts["conclusion"] != NOT_COMPARABLE], len(contrasts))


def _not_comparable(task: TaskView) -> list[str]:
    comparisons, effects = (own[own["conclusion"] == NOT_COMPARABLE] for own in (task.comparisons, task.effects))
    names = [f"{_spoken(row.variant)} against {_spoken(row.baseline)}" for row in comparisons.itertuples()]
    names += effect_names(effects[effects["kind"] == "main"])
    if not names:
        return []
    if task.is_censored:
        return [
            f"Not comparable by {task.label}: {listed(names, 3)}. These cells differ in their threshold, "
            "or in the steps at which it was checked."
        ]
    common = task.metric != BITS and BITS in task.data.runs.values and task.has_one_unit(BITS)
    advice = f"{BITS} is their common unit" if common else "to compare them, score them on the same outputs"
    return [
        f"Not comparable by {task.label}: {listed(names, 3)}. These cells are scored on different things, such as "
        f"other tokens, other case, or other test examples, as when rows are dropped; {advice}."
    ]


def _comparisons(task: TaskView) -> list[str]:
    table = _comparable(task.comparisons)
    if table.empty:
        return []
    baselines = table["baseline"].unique()
    against = ", ".join([*(f"{factor} = {level}" for factor, level in task.design.baseline.items()), "all else equal"])
    if len(baselines) == 1:
        row = next(row for row in task.rows if task.design.name(row) == baselines[0])
        level = "" if task.is_censored else level_text(task.metric, task.cells["mean"][row])
        against = _spoken(baselines[0]) + (f", {task.label} {level}" if level else "")
    groups = _clear_groups(task, table)
    groups |= {words: table[table["conclusion"] == conclusion] for conclusion, words in _UNDECIDED_WORDS.items()}
    tally = ", ".join(f"{len(group):,} {word}" for word, group in groups.items() if len(group))
    corrected = f", corrected for {len(table):,} comparisons" if len(table) > 1 else ""
    sentences = [f"Against the baseline ({against}){corrected}: {tally}."]
    sentences += _clear_comparisons(task, table)
    undecided = groups["undecided"]
    return sentences + _undecided(task, undecided, list(map(_spoken, undecided["variant"])), "difference")


def _clear_groups(task: TaskView, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The comparisons that came out higher and lower, by the word for each."""
    if task.is_censored:
        words = {"sooner": "lower", "later": "higher"}
    else:
        own = {1: ("better", "worse"), -1: ("worse", "better"), 0: DECIDED}[task.direction]
        words = dict(zip(own, DECIDED, strict=True))
    return {word: table[table["conclusion"] == side] for word, side in words.items()}


def _clear_comparisons(task: TaskView, table: pd.DataFrame) -> list[str]:
    baselines, sentences = table["baseline"].unique(), []
    baseline = f"the baseline ({_spoken(baselines[0])})" if len(baselines) == 1 else "its baseline"
    for word, group in _clear_groups(task, table).items():
        lead = f"Learns {word} than {baseline}" if task.is_censored else f"{word.capitalize()} {task.label}"
        found = [f"{_spoken(row.variant)}, by {_size(task, row)}" for row in group.itertuples()]
        sentences += [f"{lead}: {listed(found, 3)}."] if found else []
    return sentences


def _clear_effects(task: TaskView, main: pd.DataFrame) -> list[str]:
    """Describes the largest clear effect of each of the first factors. `main` is in order of size."""
    levels = task.design.levels[task.name]
    averaged = ", averaged over the other factors" if len(levels) > 1 else ""
    if len(task.design.places[task.name]) < math.prod(map(len, levels.values())):
        averaged = ", between the cells that differ in that alone"
    decided = main[main["conclusion"].isin(DECIDED)]
    sentences: list[str] = []
    for row in decided.drop_duplicates("factor")[:3].itertuples():
        if task.is_censored:
            outcome = f"makes runs learn {'later' if row.conclusion == 'higher' else 'sooner'},"
        else:
            verb = "raises" if row.conclusion == "higher" else "lowers"
            outcome = f"{verb} {'the ' * (task.metric == SOLVED)}{task.label}"
        change = _changing(row.factor, row.level, row.reference)
        sentences.append(f"{change} {outcome} by {_size(task, row)}{'' if sentences else averaged}.")
    return sentences


def _effects(task: TaskView) -> list[str]:
    effects = _comparable(task.effects)
    main, is_decided = effects[effects["kind"] == "main"], effects["conclusion"].isin(DECIDED)
    if main.empty:
        return []
    interactions = effects[is_decided & (effects["kind"] == "interaction")]
    sentences = [*(_clear_effects(task, main) or _no_clear_effect(task, main)), *_untested_effects(task, main)]
    for row in interactions[:1].itertuples():
        first = _changing(row.factor, row.level, row.reference)
        second = _changing(row.factor_2, row.level_2, row.reference_2)
        verb = "raises" if row.conclusion == "higher" else "lowers"
        others = f" It is the largest of {len(interactions):,} clear interactions." if len(interactions) > 1 else ""
        sentences.append(
            f"The factors interact: {second[0].lower()}{second[1:]} {verb} the effect of "
            f"{first[0].lower()}{first[1:]} by {_size(task, row)}.{others}"
        )
    undecided = main[main["conclusion"] == "undecided"]
    return sentences + _undecided(task, undecided, effect_names(undecided), "main effect")


def _no_clear_effect(task: TaskView, main: pd.DataFrame) -> list[str]:
    """Denies a main effect only of the factors that were tested."""
    tested = main[main["conclusion"].isin(("tied", "undecided"))]
    if len(tested) < len(main):
        return [f"No clear main effect on {task.label}: {listed(effect_names(tested))}."] if len(tested) else []
    is_tied = (main["conclusion"] == "tied").all()
    other = " other" if (task.effects["conclusion"] == NOT_COMPARABLE).any() else ""
    return [f"No{other} factor has {'any' if is_tied else 'a clear'} main effect on {task.label}."]


def _untested_effects(task: TaskView, main: pd.DataFrame) -> list[str]:
    """Names the main effects that the runs do not give, and says why."""
    advice = "" if task.data.is_sweep else " If a column only follows from others, name the factors with --factor."
    reasons = {
        (NOT_ESTIMATED,): f"Of the cells with this metric, no two differ in that factor alone.{advice}",
        ("diverged", "not_finite", "too_few_seeds"): f"Too few seeds have a finite {task.label} in all their cells.",
        (NEVER_SOLVED,): "No run of their cells reached the threshold.",
    }
    # A factor of two levels has one effect, which goes by the factor's name.
    names = main["factor"].where(~main["factor"].duplicated(keep=False), effect_names(main))
    untested = {reason: names[main["conclusion"].isin(own)].tolist() for own, reason in reasons.items()}
    return [f"Not estimated: {listed(own, 8)}. {reason}" for reason, own in untested.items() if own]


def _undecided(task: TaskView, contrasts: pd.DataFrame, names: list[str], noun: str) -> list[str]:
    """Describes the largest undecided contrast, and those that rest on tuning. `contrasts` are in order of size."""
    sentences, is_in_doubt = [], bool(task.data.runs.rivals) and not any(contrasts.get(UNSETTLED, ()))
    for row in contrasts[:1].to_dict("records"):
        low, high = (change_text(task.metric, row[side]) for side in ("low", "high"))
        aside = ", but not clear after the correction" if row["low"] * row["high"] > 0 else ""
        aside = _finite_seeds(task, row["seeds"]) or aside
        interval = f" (95% interval {low} to {high}{aside})" if low else ""
        seeds = row["seeds_needed"]
        unranked = " More seeds would rank the tuned values, and may settle it." if is_in_doubt else ""
        needed = unranked if pd.isna(seeds) else f" If it is real, about {seeds:,} seeds would show it."
        lead = "Undecided" if len(contrasts) == 1 else f"The largest undecided {noun}"
        change = change_text(task.metric, row["effect"])
        sentences.append(f"{lead}: {names[0]}, at {change}{_unit(task)}{interval}.{needed}")
    if unsettled := list(itertools.compress(names, contrasts.get(UNSETTLED, ()))):
        fields = list(task.data.summary.tuned)
        sentences.append(
            f"Clear at the chosen {' and '.join(fields)}, but not at every value that is still in doubt: "
            f"{listed(unsettled, 3)}. To settle it, rank the values with more tuning_seeds or seeds, "
            f"or compare at one value with --set {fields[0]}=VALUE."
        )
    return sentences


def _spoken(name: Any) -> str:
    """Puts "case" before a name such as "2", which in a sentence would be read as a number."""
    return f"case {name}" if name[:1].isdigit() else str(name)


def _changing(factor: Any, level: Any, reference: Any) -> str:
    if {level, reference} == {"true", "false"}:
        return f"Turning {term_text(factor, level, reference)}"
    return f"Changing {factor} from {reference} to {level}"


def _size(task: TaskView, row: Any) -> str:
    if task.is_censored:
        return steps_apart(task, row)
    low, high = sorted(np.sign(row.effect) * np.array([row.low, row.high]))
    ends = [change_text(task.metric, end, "") for end in (low, high)]
    spread = f"95% interval {ends[0]} to {ends[1]}" if ends[0] else "the same for every seed"
    diverged = f", counting {counted(row.diverged_runs, 'diverged run')}" if row.diverged_runs else ""
    size = change_text(task.metric, abs(row.effect), "")
    return f"{size}{_unit(task)} ({spread}{_finite_seeds(task, row.seeds) or diverged})"


def _finite_seeds(task: TaskView, seeds: int) -> str:
    """Says how many seeds a contrast rests on, unless that is all of them."""
    total = task.data.seeds
    return f", in the {seeds:,} of {total:,} seeds that have a finite value on both sides" if seeds < total else ""


def _unit(task: TaskView) -> str:
    return " points" if task.metric == SOLVED else " steps" if task.is_censored else ""
