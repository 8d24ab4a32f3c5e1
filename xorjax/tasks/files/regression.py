"""Makes the corpus of a regression, whose input is text or columns of numbers."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted
from xorjax.tasks.examples import Corpus, Origin, Shown, Truths, check_token_count
from xorjax.tasks.files import checks
from xorjax.tasks.files.columns import Reading, Record, Records, data_columns
from xorjax.tasks.files.examples import HELD_OUT, hold_out, record_corpus, split_paths
from xorjax.tasks.files.in_memory import InMemory, row_text
from xorjax.tasks.files.numbers import LARGEST, are_mostly_numbers, read_numbers, shown_mark
from xorjax.tasks.files.records import RecordFile, read_records
from xorjax.tasks.files.settings import RegressionTask
from xorjax.tasks.files.table import SAMPLE_ROWS, cell_at, column_index, folded
from xorjax.tasks.files.text import IS_LENIENT, refuse_guess
from xorjax.tasks.scaling import BINS, VALUE, Mark, Numbers, Scale, Scaling, Table

_FEW_ROWS = 20  # among fewer rows, no value stands out
_FAR = 5  # an outlier lies this many times the range of all the other values away from them
_MISSING_CODES = [sign * (10**digits - 1) for sign in (1, -1) for digits in range(2, 10)]  # 99, -999 and the like


def regression_corpus(task: RegressionTask, folder: Path, given: InMemory | None) -> Corpus:
    paths, reading = split_paths(task, folder, given), Reading(task)
    files = {"train": RecordFile(_given_records(given, reading))} if given else {}
    files |= {name: read_records(split, reading) for name, split in paths.items()}
    sample = files["train"].records[:SAMPLE_ROWS]
    is_numeric = bool(given.columns) if given else _has_numeric_inputs(sample, task)
    mark = task.decimal or shown_mark([cell for record in sample for cell in _number_cells(record, is_numeric)])
    records = {name: _with_numbers(file, is_numeric, reading, task.decimal, mark) for name, file in files.items()}
    *inputs, output = map(repr, reading.names)
    if is_numeric:
        corpus = _column_corpus(_without_leaks(records, files, reading), _row_groups(files, given), reading)
        origin = replace(corpus.origin, number_columns=reading.columns[:-1])
        source = f"the numbers in {', '.join(inputs)[:300]}"
    else:
        corpus = _text_corpus(records, reading)
        origin = replace(corpus.origin, input_column=next(iter(reading.columns), None))
        source = f"the text in {inputs[0]}"
    read_as = "" if given else f"In the training data the input is {source}, and the output {output}."
    return replace(corpus, origin=replace(origin, decimal=mark, read_as=read_as))


def binned(corpus: Corpus) -> Corpus:
    """Turns numeric inputs into tokens, for a model that reads nothing else."""
    numbers = corpus.numbers
    if numbers is None or not numbers.scaling.inputs:
        return corpus
    numbers = replace(numbers, scaling=numbers.scaling.binned(numbers.inputs["train"]))
    note = (
        f"a module of your own takes token ids, so it reads each numeric column as one of up to {BINS} bins, "
        "cut at the training data's quantiles. A Transformer reads the numbers themselves"
    )
    return _corpus_of(numbers, replace(corpus.origin, notes=[*corpus.origin.notes, note]))


def scaled_as(corpus: Corpus, trained: Scaling | None) -> Corpus:
    """Gives a regression the means, spreads and bins of a trained model, in the place of its own training data's."""
    if corpus.numbers is None or trained is None:
        return corpus
    fitted = corpus.numbers.scaling
    if fitted.names != trained.names:
        ours, theirs = (", ".join(scaling.names) or "text" for scaling in (fitted, trained))
        raise InputError(f"its inputs are {ours}, but those of the model are {theirs}")
    scaling = replace(trained, output=trained.output._replace(name=fitted.output.name))
    numbers = replace(corpus.numbers, scaling=scaling)
    return _corpus_of(numbers, corpus.origin) if scaling.inputs else replace(corpus, numbers=numbers)


def _given_records(given: InMemory, reading: Reading) -> list[Record]:
    """Keeps the columns of X that `task.input` names, and names them as a file's header would."""
    if not given.columns:
        return list(given.records)
    chosen = [column_index(given.columns, key, "X") for key in reading.wanted()[:-1] if key]
    chosen = chosen or list(range(len(given.columns)))
    reading.columns = (*(given.columns[i] for i in chosen), given.output)
    return [record._replace(input=tuple(record.input[i] for i in chosen)) for record in given.records]


def _has_numeric_inputs(sample: Sequence[Record], task: RegressionTask) -> bool:
    """A list of columns holds numbers. One column does if it looks so, unless the task cuts it into smaller tokens."""
    if isinstance(task.input, tuple) or isinstance(sample[0].input, tuple):
        return True
    return task.tokens == "words" and are_mostly_numbers([record.input for record in sample])


def _number_cells(record: Record, is_numeric: bool) -> tuple[str, ...]:
    inputs = record.input if isinstance(record.input, tuple) else (record.input,)
    return (*inputs, record.output) if is_numeric else (record.output,)


def _with_numbers(
    file: RecordFile, is_numeric: bool, reading: Reading, decimal: Mark | None, trained_mark: Mark | None
) -> list[Record]:
    """Reads one file's numbers, and refuses or drops the rows that lack one."""
    records, missing = file.records, reading.task.missing
    names = reading.names if is_numeric else reading.names[-1:]
    cells = [_number_cells(record, is_numeric) for record in records]
    columns = dict(zip(names, zip(*cells, strict=True), strict=True))
    usual_mark = trained_mark or (file.table.usual_mark if file.table else ".")
    table = read_numbers(columns, lambda row: records[row].place, decimal, usual_mark)
    if missing != "keep" and not IS_LENIENT.get() and (is_code := _is_missing_code(table)).any():
        row, column = np.argwhere(is_code)[0]
        if missing == "error":
            raise InputError(
                f"{records[row].place}: {names[column]!r} is {table[row, column]:.0f}, which may stand for no value. "
                "Set missing = 'drop' to leave such rows out, or missing = 'keep' if it is an amount"
            )
        table[is_code] = np.nan
    if (has_gap := np.isnan(table).any(1)).any():
        row, column = np.argwhere(np.isnan(table))[0]
        cell = cells[row][column]
        found = f"{records[row].place}: {names[column]!r} is {repr(cell) if cell.strip() else 'empty'}"
        if has_gap.all():
            raise InputError(f"{found}, and no row has all its numbers")
        found += f", and a number is missing in {counted(int(has_gap.sum()), 'row')}"
        if missing != "drop":
            raise InputError(f"{found}. Fill in the gaps, or set missing = 'drop' to leave such rows out")
        reading.notes.append(f"{found}. Such rows are dropped")
        records, table = [records[row] for row in np.flatnonzero(~has_gap).tolist()], table[~has_gap]
    reading.notes += _outlier_warnings(table, names, records) if len(table) >= _FEW_ROWS else ()
    return [
        record._replace(input=tuple(inputs) if is_numeric else record.input, output=output)
        for record, (*inputs, output) in zip(records, table.tolist(), strict=True)
    ]


def _is_missing_code(table: Table) -> NDArray[np.bool_]:
    """Marks the numbers such as -999 that lie further from the rest of their column than its whole range."""
    marks = np.zeros(table.shape, bool)
    for column, values in enumerate(table.T):
        is_code = np.isin(values, _MISSING_CODES)
        others = values[~is_code & ~np.isnan(values)]
        if len(table) >= _FEW_ROWS and len(others) and (width := np.ptp(others)):
            marks[:, column] = is_code & ((values < others.min() - width) | (values > others.max() + width))
    return marks


def _outlier_warnings(table: Table, names: Sequence[str], records: Sequence[Record]) -> Iterator[str]:
    for name, values in zip(names, table.T, strict=True):
        row = int(np.abs(values - np.median(values)).argmax())
        others = np.delete(values, row)
        if 0 < _FAR * np.ptp(others) < np.abs(others - values[row]).min():
            usual = f"all the others lie from {others.min():.12g} to {others.max():.12g}"
            yield f"{records[row].place}: {name!r} is {values[row]:.12g}, and {usual}. It is kept"


def _without_leaks(records: Records, files: Mapping[str, RecordFile], reading: Reading) -> Records:
    """Leaves out the rows that a later split has too. Unused columns count, since a few are often equal by chance."""
    unused = {split: _unused_columns(file) for split, file in files.items()}
    shared = set.intersection(*map(set, unused.values()))
    # A column with one value in each file, such as the split's name, says nothing of a row.
    names = [name for name in shared if any(len(set(columns[name].values())) > 1 for columns in unused.values())]
    inputs = {
        split: [(record.input, *(unused[split][name][record.line] for name in names)) for record in records[split]]
        for split in records
    }
    rows = {split: [(x, r.output) for x, r in zip(inputs[split], records[split], strict=True)] for split in records}
    masks = checks.leak_free_masks(records, rows, reading)
    for split, kept in checks.masked(inputs, masks).items():
        # To drop a row while its inputs stay with another output would teach the wrong answer.
        staying = set(kept)
        for record, x, stays in zip(records[split], inputs[split], masks[split], strict=True):
            if not stays and x in staying and reading.task.split_overlap is None:
                raise InputError(
                    f"{record.place} is in the held-out data too. Its inputs recur with other outputs, so that may be "
                    "chance. Set split_overlap = 'keep' if it is, or split_overlap = 'drop' if such rows are copies"
                )
    return checks.masked(records, masks)


def _unused_columns(file: RecordFile) -> dict[str, dict[int, str]]:
    """Gives the cells, by name and line, of each column that is neither read nor row numbers."""
    if (table := file.table) is None:
        return {}
    unused = [i for i in data_columns(table.names) if i not in file.columns]
    return {folded(table.names[i]): {line: cell_at(cells, i) for line, cells in table.rows} for i in unused}


def _row_groups(files: Mapping[str, RecordFile], given: InMemory | None) -> dict[int, int]:
    """Numbers the training rows, by line. Copies, which are equal in all but their row number, share a number.

    Where the same cells have several outputs, equal rows are chance. To keep those together would leave only the other
    outputs to learn from.
    """
    rows: dict[int, tuple[Hashable, Hashable]] = {}
    if given:
        rows = {record.line: (record.input, record.output) for record in given.records}
    elif table := files["train"].table:
        *inputs, output = files["train"].columns
        others = sorted({*data_columns(table.names), *inputs} - {output})
        rows = {line: (tuple(cell_at(row, i) for i in others), cell_at(row, output)) for line, row in table.rows}
    output_counts = Counter(cells for cells, _ in set(rows.values()))
    keys = {line: row if output_counts[row[0]] == 1 or IS_LENIENT.get() else line for line, row in rows.items()}
    groups: dict[Hashable, int] = {}
    return {line: groups.setdefault(key, len(groups)) for line, key in keys.items()}


def _text_corpus(records: Records, reading: Reading) -> Corpus:
    corpus = record_corpus(records, reading)
    words = [str(word) for tokens, _ in corpus.splits["train"][:SAMPLE_ROWS] for word in tokens]
    if reading.task.tokens == "words" and are_mostly_numbers(words) and any("." in word for word in words):
        refuse_guess(
            "the input's numbers would be read as words. Give each a column, with delimiter = 'space' if spaces part "
            "them, or set tokens = 'characters' to read them as text"
        )
    outputs = {name: np.array([output for _, output in split]) for name, split in corpus.splits.items()}
    inputs = {name: np.zeros((len(split), 0)) for name, split in corpus.splits.items()}
    splits = {name: [(tokens, VALUE) for tokens, _ in split] for name, split in corpus.splits.items()}
    return replace(corpus, splits=splits, numbers=_scaled(inputs, outputs, reading))  # type: ignore[arg-type]


def _column_corpus(files: Records, groups: Mapping[int, int], reading: Reading) -> Corpus:
    names, limit = reading.names[:-1], reading.task.max_length
    if len(names) > limit:
        raise InputError(f"its {len(names):,} input columns are more than max_length = {limit}. Raise that")
    check_token_count(len(names) * sum(map(len, files.values())))
    # A row's split follows from its place in the file, so that every choice of columns is tested on the same rows.
    records = hold_out(files, reading, lambda record: (groups.get(record.line, record.line),))
    if len(files) > 1:
        rows = {name: [(record.input, record.output) for record in split] for name, split in records.items()}
        reading.notes += checks.lookalike_warnings(records, rows)
    inputs = {name: np.array([record.input for record in split]) for name, split in records.items()}
    outputs = {name: np.array([record.output for record in split]) for name, split in records.items()}
    shown = [Shown(record.line, row_text(names, record.input), str(record.output)) for record in records["test"]]
    truths = {name: Truths(digest([[r.line for r in records[name]], outputs[name].tolist()]), 0) for name in HELD_OUT}
    return _corpus_of(_scaled(inputs, outputs, reading), Origin(None, shown, truths, reading.notes))


def _scaled(inputs: Mapping[str, Table], outputs: Mapping[str, Table], reading: Reading) -> Numbers:
    output = Scale.of(reading.names[-1], outputs["train"])
    if output.spread < 1 / LARGEST:
        raise InputError(f"{output.name!r} is {output.mean:g} in every training example, so there is nothing to learn")
    scales = tuple(map(Scale.of, reading.names, inputs["train"].T))
    if constant := [repr(scale.name) for scale in scales if not scale.spread]:
        reading.notes.append(f"the model ignores {', '.join(constant)[:200]}, with one value in all the training data")
    for name in (name for name in HELD_OUT if not np.ptp(outputs[name])):
        found = f"{output.name!r} has one value in all the {name} data, so its r2 is undefined"
        if reading.task.metric == "r2":
            refuse_guess(f"{found}. Set metric = 'rmse', or raise test_size")
        reading.notes.append(f"{found}, and shows 0")
    return Numbers(Scaling(output, scales), inputs, outputs)


def _corpus_of(numbers: Numbers, origin: Origin) -> Corpus:
    splits = {name: [(row, VALUE) for row in numbers.scaling.tokens(table)] for name, table in numbers.inputs.items()}
    return Corpus(splits, origin=origin, numbers=numbers)  # type: ignore[arg-type]
