"""Sums up what is proved in a study of more tasks than a screen or a page can take one by one."""

from collections import Counter
from collections.abc import Mapping, Sequence

from xorjax.core.formatting import counted, listed, visible
from xorjax.report.data import MAX_TASKS
from xorjax.stats.minimality import Minimality
from xorjax.study.describing import task_name

_MOST_NAMED = 100


def overview_sentences(goals: Sequence[Minimality], names: Mapping[str, str]) -> list[str]:
    """Counts the tasks by their smallest model, and lists those left open. `names` are the cells', by id."""
    if len(goals) <= MAX_TASKS or not any(goal.smaller.impossible for goal in goals):
        return []
    decided = [goal for goal in goals if not goal.smaller.not_found]
    smallest = [goal.smallest.cell for goal in decided if goal.smallest]
    counts = Counter(names[cell.id] for cell in sorted(smallest, key=lambda cell: cell.num_params))
    left = [visible(task_name(goal.cells[0].cell)) for goal in goals if goal.smaller.not_found]

    sentences = [
        f"For {len(smallest):,} of {counted(len(goals), 'task')}, a model was found and every cell with fewer "
        "parameters is proved impossible."
    ]
    if counts:
        tally = [f"{name} for {count:,}" for name, count in counts.items()]
        sentences.append(f"That smallest model is: {listed(tally, MAX_TASKS)}.")
    if hopeless := len(decided) - len(smallest):
        sentences.append(f"For {hopeless:,}, every cell is proved impossible.")
    if not left:
        return [*sentences, "No task is left open."]
    return [*sentences, f"Left open, with a cell that is only not found: {listed(left, _MOST_NAMED)}."]
