"""From the user's records to the data set of a regression, whose input is text or columns of numbers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted
from xorjax.tasks.corpus import Corpus, Origin, Shown, Truths
from xorjax.tasks.files.checks import codes_for_no_value, outliers
from xorjax.tasks.files.columns import Record
from xorjax.tasks.files.doubts import doubt
from xorjax.tasks.files.examples import HELD_OUT, check_size, files_of, held_out, record_corpus
from xorjax.tasks.files.in_memory import InMemory
from xorjax.tasks.files.number_columns import NumberReading, first_copies
from xorjax.tasks.files.number_rows import row_text
from xorjax.tasks.files.numbers import LARGEST, Mark, are_mostly_numbers, read_numbers, shown_mark
from xorjax.tasks.files.overlap import check_copies, kept, lookalikes, unshared
from xorjax.tasks.files.records import read_records
from xorjax.tasks.files.settings import RegressionTask
from xorjax.tasks.files.table import SAMPLE_ROWS, named_column
from xorjax.tasks.scaling import BINS, VALUE, Numbers, Scale, Scaling, Table


def regression_corpus(task: RegressionTask, folder: Path, given: InMemory | None) -> Corpus:
    reading = NumberReading(task)
    records = {"train": _given_records(given, reading)} if given else {}
    unused = {"train": reading.unused}
    for name, paths in files_of(task, folder, given).items():
        reading.unused = {}
        records[name] = read_records(paths, reading)
        unused[name] = reading.unused
    is_numeric = bool(given.columns) if given else _are_numbers(records["train"], task)
    names = reading.names if is_numeric else reading.names[-1:]
    training_cells = [cell for record in records["train"][:SAMPLE_ROWS] for cell in _cells(record, is_numeric)]
    decimal = task.decimal or shown_mark(training_cells)
    read = {name: _with_numbers(split, names, is_numeric, reading, decimal) for name, split in records.items()}
    if is_numeric:
        rows = _whole_rows(read, unused)
        stay = unshared(read, rows, task, reading.notes)
        check_copies(read, {name: [given for given, _ in own] for name, own in rows.items()}, stay, task)
        read = kept(read, stay)
    corpus = _of_columns(read, reading) if is_numeric else _of_text(read, reading)

    *inputs, output = map(repr, reading.names)
    source = f"the numbers in {', '.join(inputs)[:300]}" if is_numeric else f"the text in {inputs[0]}"
    origin = dataclasses.replace(
        corpus.origin,
        input_column=None if is_numeric else next(iter(reading.columns), None),
        number_columns=reading.columns[:-1] if is_numeric else (),
        decimal=decimal,
        read_as="" if given else f"In the training data the input is {source}, and the output {output}.",
    )
    return dataclasses.replace(corpus, origin=origin)


def binned(corpus: Corpus) -> Corpus:
    """Turns numeric inputs into tokens, for a model that reads nothing else."""
    numbers = corpus.numbers
    if numbers is None or not numbers.scaling.inputs:
        return corpus
    numbers = dataclasses.replace(numbers, scaling=numbers.scaling.binned(numbers.inputs["train"]))
    note = (
        f"a module of your own takes token ids, so it reads each numeric column as one of up to {BINS} bins, "
        "cut at the training data's quantiles. A Transformer reads the numbers themselves"
    )
    return _corpus_of(numbers, dataclasses.replace(corpus.origin, notes=[*corpus.origin.notes, note]))


def scaled_as(corpus: Corpus, trained: Scaling | None) -> Corpus:
    """Gives a regression the means, spreads and bins of a trained model, in the place of its own training data's."""
    if corpus.numbers is None or trained is None:
        return corpus
    own = corpus.numbers.scaling
    if own.names != trained.names:
        ours, theirs = (", ".join(scaling.names) or "text" for scaling in (own, trained))
        raise InputError(f"its inputs are {ours}, but those of the model are {theirs}")
    scaling = dataclasses.replace(trained, output=trained.output._replace(name=own.output.name))
    numbers = dataclasses.replace(corpus.numbers, scaling=scaling)
    return _corpus_of(numbers, corpus.origin) if scaling.inputs else dataclasses.replace(corpus, numbers=numbers)


def _given_records(given: InMemory, reading: NumberReading) -> list[Record]:
    """Keeps the columns of X that `task.input` names, and names them as a file's header would."""
    if not given.columns:
        return list(given.records)
    *wanted, _ = reading.wanted(())
    chosen = [named_column(given.columns, name, "X") for name in wanted if name] or range(len(given.columns))
    reading.columns = reading.names = (*(given.columns[i] for i in chosen), given.output)
    reading.first_copies = first_copies({record.line: (record.input, record.output) for record in given.records})
    return [record._replace(input=tuple(record.input[i] for i in chosen)) for record in given.records]


def _whole_rows(
    records: Mapping[str, list[Record]], unused: Mapping[str, Mapping[str, Mapping[int, str]]]
) -> dict[str, list[tuple[object, object]]]:
    """Pairs each record's inputs and other cells with its output. A few columns alone are often equal by chance."""
    shared = set.intersection(*map(set, unused.values()))
    # A column with one value in a file, such as the split's name, says nothing of a row.
    names = [name for name in shared if any(len(set(columns[name].values())) > 1 for columns in unused.values())]
    return {
        split: [((row.input, *(unused[split][name][row.line] for name in names)), row.output) for row in own]
        for split, own in records.items()
    }


def _are_numbers(records: Sequence[Record], task: RegressionTask) -> bool:
    """A list of columns holds numbers. One column does if it looks so, unless the task cuts it into smaller tokens."""
    if isinstance(task.input, tuple) or isinstance(records[0].input, tuple):
        return True
    return task.tokens == "words" and are_mostly_numbers([record.input for record in records[:SAMPLE_ROWS]])


def _cells(record: Record, is_numeric: bool) -> tuple[str, ...]:
    """The cells of a record that hold numbers, with the output last."""
    inputs = record.input if isinstance(record.input, tuple) else (record.input,)
    return (*inputs, record.output) if is_numeric else (record.output,)


def _with_numbers(
    records: Sequence[Record], names: Sequence[str], is_numeric: bool, reading: NumberReading, trained: Mark | None
) -> list[Record]:
    """Reads one file's numbers. `trained` is the decimal mark that the training data showed."""
    task, source = reading.task, records[0].source
    assert isinstance(task, RegressionTask)
    columns = dict(zip(names, zip(*(_cells(record, is_numeric) for record in records), strict=True), strict=True))
    usual = trained or (None if source in reading.with_semicolons else ".")
    table = read_numbers(columns, lambda index: records[index].place, task.decimal, usual)

    if task.missing != "keep" and (codes := codes_for_no_value(table)).any():
        row, column = np.argwhere(codes)[0]
        if task.missing == "error":
            doubt(
                f"{records[row].place}: {names[column]!r} is {table[row, column]:.0f}, which may stand for no value. "
                "Set missing = 'drop' to leave such rows out, or missing = 'keep' if it is an amount"
            )
        table = np.where(codes, np.nan, table)
    if (gaps := np.isnan(table).any(1)).any():
        row, column = np.argwhere(np.isnan(table))[0]
        cell = columns[names[column]][row]
        found = f"{records[row].place}: {names[column]!r} is {repr(cell) if cell.strip() else 'empty'}"
        if gaps.all():
            raise InputError(f"{found}, and no row has all its numbers")
        found += f", and a number is missing in {counted(int(gaps.sum()), 'row')}"
        if task.missing != "drop":
            raise InputError(f"{found}. Fill in the gaps, or set missing = 'drop' to leave such rows out")
        reading.notes.append(f"{found}. Such rows are dropped")
    records, table = [records[row] for row in np.flatnonzero(~gaps).tolist()], table[~gaps]
    reading.notes += outliers(table, names, records)
    return [
        record._replace(input=tuple(inputs) if is_numeric else record.input, output=output)
        for record, (*inputs, output) in zip(records, table.tolist(), strict=True)
    ]


def _of_text(records: dict[str, list[Record]], reading: NumberReading) -> Corpus:
    corpus = record_corpus(records, reading.task, reading.notes)
    words = [str(word) for tokens, _ in corpus.splits["train"][:SAMPLE_ROWS] for word in tokens]
    if reading.task.tokens == "words" and are_mostly_numbers(words) and any("." in word for word in words):
        doubt(
            "the input's numbers would be read as words. Give each a column, with delimiter = 'space' if spaces part "
            "them, or set tokens = 'characters' to read them as text"
        )
    outputs = {name: np.array([output for _, output in split]) for name, split in corpus.splits.items()}
    inputs = {name: np.zeros((len(split), 0)) for name, split in corpus.splits.items()}
    splits = {name: [(tokens, VALUE) for tokens, _ in split] for name, split in corpus.splits.items()}
    return dataclasses.replace(corpus, splits=splits, numbers=_scaled(inputs, outputs, reading))  # type: ignore[arg-type]


def _of_columns(records: dict[str, list[Record]], reading: NumberReading) -> Corpus:
    task, names = reading.task, reading.names[:-1]
    if len(names) > task.max_length:
        raise InputError(f"its {len(names):,} input columns are more than max_length = {task.max_length}. Raise that")
    check_size(len(names) * sum(map(len, records.values())))
    has_files = len(records) > 1
    # A row's split follows from its place in the file, so that every choice of columns is tested on the same rows.
    records = held_out(
        records, task, reading.notes, lambda record: (reading.first_copies.get(record.line, record.line),)
    )
    if has_files:
        reading.notes += lookalikes(
            records, {name: [record[2:] for record in split] for name, split in records.items()}
        )

    inputs = {name: np.array([record.input for record in split]) for name, split in records.items()}
    outputs = {name: np.array([record.output for record in split]) for name, split in records.items()}
    shown = [Shown(record.line, row_text(names, record.input), str(record.output)) for record in records["test"]]
    truths = {name: Truths(digest([[r.line for r in records[name]], outputs[name].tolist()]), 0) for name in HELD_OUT}
    return _corpus_of(_scaled(inputs, outputs, reading), Origin(None, shown, truths, reading.notes))


def _scaled(inputs: Mapping[str, Table], outputs: Mapping[str, Table], reading: NumberReading) -> Numbers:
    output = Scale.of(reading.names[-1], outputs["train"])
    if output.spread < 1 / LARGEST:
        raise InputError(f"{output.name!r} is {output.mean:g} in every training example, so there is nothing to learn")
    scales = tuple(map(Scale.of, reading.names, inputs["train"].T))
    if constant := [repr(scale.name) for scale in scales if not scale.spread]:
        reading.notes.append(f"the model ignores {', '.join(constant)[:200]}, with one value in all the training data")
    for name in (name for name in HELD_OUT if not np.ptp(outputs[name])):
        found = f"{output.name!r} has one value in all the {name} data, so its r2 is undefined"
        if reading.task.metric == "r2":
            doubt(f"{found}. Set metric = 'rmse', or raise test_size")
        reading.notes.append(f"{found}, and shows 0")
    return Numbers(Scaling(output, scales), inputs, outputs)


def _corpus_of(numbers: Numbers, origin: Origin) -> Corpus:
    splits = {name: [(row, VALUE) for row in numbers.scaling.tokens(table)] for name, table in numbers.inputs.items()}
    return Corpus(splits, origin=origin, numbers=numbers)  # type: ignore[arg-type]
