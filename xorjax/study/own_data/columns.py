"""Which columns of a file hold the input and the output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xorjax.errors import InputError, suggestion
from xorjax.study.own_data.settings import OwnTask

USUAL_NAMES = {
    "input": ("input", "text", "source", "src", "sentence", "review", "message", "question", "prompt", "x"),
    "output": ("label", "output", "target", "tgt", "class", "category", "sentiment", "answer", "completion", "y"),
}
_ROW_NUMBERS = ("", "id", "index", "idx", "#", "no.", "unnamed: 0")


class Record(NamedTuple):
    source: str
    line: int
    input: Any
    """Text from a file. From Python, it may be a tuple of tokens."""
    output: Any

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}" if self.source != "X" else f"X[{self.line}]"


@dataclass
class Reading:
    """What reading a task's files has found so far."""

    notes: list[str] = field(default_factory=list)
    columns: tuple[str | int, ...] = ()
    """The input's and the output's in the first file: their names, or with no header their numbers."""
    read_as: str = ""
    """A sentence for the screen, on which columns became the input and the output."""

    def guided(self, task: OwnTask, rows: Iterable[Sequence[str]]) -> OwnTask:
        """A later file that has the first one's names is read by them, whatever their order."""
        names = {folded(name) for name in self.columns if isinstance(name, str)}
        if len(names) < 2 or not any(names <= set(map(folded, row)) for row in rows):
            return task
        return task.model_copy(update={"input": self.columns[0], "output": self.columns[1], "label": None})

    def choose(self, names: Sequence[str], has_header: bool, task: OwnTask, place: str) -> tuple[int, int]:
        chosen = chosen_columns(names, task, place)
        is_named = has_header and all(names[i] and names.count(names[i]) == 1 for i in chosen)
        self.columns = self.columns or tuple(names[i] if is_named else i + 1 for i in chosen)
        unused = [name for i, name in enumerate(names) if i not in chosen and folded(name) not in _ROW_NUMBERS]
        if unused and None in wanted_columns(task).values():
            self.notes.append(
                f"{place}: the input is {names[chosen[0]]!r} and the output {names[chosen[1]]!r}; "
                f"{', '.join(map(repr, unused))[:200]} unused. To choose, set task.input and task.output"
            )
        return chosen


def folded(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def wanted_columns(task: OwnTask) -> dict[str, str | int | None]:
    return {"input": task.input, "output": task.label if task.output is None else task.output}


def chosen_columns(names: Sequence[str], task: OwnTask, place: str) -> tuple[int, int]:
    """Those that the task names; else those with the usual names; else the only ones left."""
    chosen: dict[str, int] = {}
    wanted, keys = wanted_columns(task), [folded(name) for name in names]
    for role, name in wanted.items():
        if name is not None:
            chosen[role] = _column(names, name, place)
    for role in [role for role in wanted if role not in chosen]:
        usual = [i for i, key in enumerate(keys) if key in USUAL_NAMES[role] and i not in chosen.values()]
        # `source` may as well say where a text is from, so the plainest names go first.
        plainest = ("output", "target") if (role, task.name) == ("output", "pairs") else USUAL_NAMES[role][:2]
        usual = [i for i in usual if keys[i] in plainest] or usual
        if len(usual) == 1:
            chosen[role] = usual[0]
    rest = [i for i, key in enumerate(keys) if i not in chosen.values() and key not in _ROW_NUMBERS]
    missing = [role for role in wanted if role not in chosen]
    if missing and len(rest) != len(missing):
        output = "label" if task.name == "classification" else "output"
        raise InputError(
            f"{place}: cannot tell which column holds the {' and the '.join(missing).replace('output', output)}. "
            f"Name them with task.input and task.{output}. The columns are: {', '.join(names)[:300]}"
        )
    chosen |= dict(zip(missing, rest, strict=False))
    if chosen["input"] == chosen["output"]:
        raise InputError(f"{place}: the input and the output are the same column, {names[chosen['input']]!r}")
    return chosen["input"], chosen["output"]


def input_column(names: Sequence[str], trained_on: str | int | None) -> int | None:
    """In the header of a file to predict from: the name that training had, or else a usual one."""
    keys = [folded(name) for name in names]
    # Where training had no header, this row may be data too, and "question" one of its labels.
    usual = USUAL_NAMES["input"][: 2 if isinstance(trained_on, int) else -1]
    wanted = (folded(trained_on), *usual) if isinstance(trained_on, str) else usual
    return next((keys.index(name) for name in wanted if name in keys), None)


def _column(names: Sequence[str], name: str | int, place: str) -> int:
    if isinstance(name, int):
        if name > len(names):
            raise InputError(f"{place} has {len(names)} columns, so there is no column {name}")
        return name - 1
    matches = [i for i, own in enumerate(names) if own == name]
    matches = matches or [i for i, own in enumerate(names) if folded(own) == folded(name)]
    if not matches:
        raise InputError(f"{place} has no column {name!r}. {suggestion(name, names)[:300]}")
    if len(matches) > 1:
        raise InputError(f"{place} has {len(matches)} columns named {name!r}; give the column's number")
    return matches[0]
