"""A file gives its rows as they were written, or a message that names the key to set."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.own_data.test_readers import read, reading_of, written
from xorjax import InputError
from xorjax.data.own.records import read_data, read_inputs
from xorjax.data.text import Source
from xorjax.runner.options import load_study

PIECES = st.sampled_from([*'""",;|\t\n #-é결', "tea", "NA", "0", "1.10", "label"])
VALUES = (
    st.lists(PIECES, min_size=1, max_size=6).map(lambda parts: "".join(parts).strip()).filter(lambda v: " \n" not in v)
)
ROWS = st.lists(st.tuples(VALUES, VALUES).filter(lambda row: any(map(str.isalnum, "".join(row)))), min_size=1)
FORMS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;|\t"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
    }
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])


def saved(rows, form, encoding):
    """The bytes of a table, and its rows less what that form cannot hold."""
    is_raw = form["quoting"] == csv.QUOTE_NONE
    barred = {"결"} if encoding == "cp1252" else set()
    barred |= {form["delimiter"], "\n"} if is_raw else set()
    rows = [tuple("".join("x" if letter in barred else letter for letter in value) for value in row) for row in rows]
    return written(rows, **form, **({"quotechar": None} if is_raw else {})).encode(encoding), rows


def as_csv_reads(value):
    return value[1:-1].replace('""', '"').strip() if value.startswith('"') else value


@settings(max_examples=400)
@given(ROWS, FORMS, ENCODINGS)
def test_a_random_table_comes_back_whole_or_with_a_message(tmp_path_factory, rows, form, encoding):
    content, (_, *rows) = saved([("source", "target"), *rows], form, encoding)
    reading = reading_of(name="pairs")
    is_raw, is_tsv = form["quoting"] == csv.QUOTE_NONE, form["delimiter"] == "\t"
    try:
        found = read(tmp_path_factory.mktemp("data"), content, reading=reading)
    except InputError as error:
        found, reading.notes = None, [str(error)]
    if found == rows:
        return
    # Only a quote can be ambiguous, and none is in a file that follows CSV's rules between commas.
    assert any('"' in x + y or "\t" in x + y or "\n" in x + y for x, y in rows)
    assert is_raw or is_tsv
    is_told = any(("line" if found is None else "quoting") in note for note in reading.notes)
    assert is_told or (is_raw and not is_tsv and found == [tuple(map(as_csv_reads, row)) for row in rows])


@settings(max_examples=200)
@given(ROWS, FORMS, ENCODINGS, st.lists(VALUES, max_size=2))
def test_with_every_key_set_it_comes_back_whole_and_without_a_word(tmp_path_factory, rows, form, encoding, title):
    content, rows = saved([*((line.replace("\n", ""),) * 2 for line in title), *rows], form, encoding)
    keys = {"encoding": encoding, "delimiter": form["delimiter"], "quoting": form["quoting"] != csv.QUOTE_NONE}
    reading = reading_of(name="pairs", skip_rows=len(title), header=False, input=1, output=2, **keys)
    assert (read(tmp_path_factory.mktemp("data"), content, reading=reading), reading.notes) == (rows[len(title) :], [])


@given(st.text(min_size=1).filter(lambda text: text.strip() and not set(text) & set("\0\r\x1a\ufeff")))
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("data") / "a.txt").write_bytes(text.encode())
    reading = reading_of(name="text")
    assert (read_data(path, reading), reading.notes) == (text, [])


@pytest.mark.parametrize(
    "lines",
    [
        [
            'pos\t"Come in',
            "neg\tcold tea",
            "neg\tdry bun",
            'pos\tsaid the cook"',
            "pos\tfine jam\t",
            "neg\tbad",
            "pos\tok",
        ],
        ['pos\t"Wait\t', 'neg\ta 5" nail', "neg\tno\t\t", 'pos\t"Yes" she said'],
    ],
)
def test_stray_quotes_in_a_tsv_swallow_no_rows(tmp_path, lines):
    rows = [tuple(line.split("\t")[1::-1]) for line in lines]
    assert read(tmp_path, "\n".join(["label\ttext", *lines]), "a.tsv") == rows


def test_stray_quotes_that_join_the_rows_of_a_csv_are_told(tmp_path):
    content, reading = 'text,label\n"Come in,pos\ncold tea,neg\nsaid the cook",pos\n', reading_of()
    assert len(read(tmp_path, content, reading=reading)) == 1
    assert "take in 2 more line(s), from line 2" in reading.notes[0]
    assert len(read(tmp_path, content, quoting=False)) == 3


def test_the_quotes_of_a_tsv_stay_where_csv_would_not_have_written_them(tmp_path):
    rows = [("quote hi", '"hi"'), ("say hi", "hi"), ("quote nothing", '""'), ("say and quote", 'hi "hi"')]
    content = "source\ttarget\n" + "".join(f"{x}\t{y}\n" for x, y in rows)
    assert read(tmp_path, content, reading=reading_of(name="pairs")) == rows


def test_where_they_may_be_csvs_the_changed_values_are_counted_and_the_key_stops_it(tmp_path):
    content, reading = 'text\tlabel\n"a"\tx\nb\ty\n"c ""d"""\tx\n', reading_of()
    assert [text for text, _ in read(tmp_path, content, reading=reading)] == ["a", "b", 'c "d"']
    assert "has 2 value(s) that lose their quotes" in reading.notes[0]
    assert "quoting = false" in reading.notes[0]
    assert [text for text, _ in read(tmp_path, content, quoting=False)] == ['"a"', "b", '"c ""d"""']


NOTES = [(f"note number {i}", ["keep", "bin", "ask"][i % 3]) for i in range(12)]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("three.tsv", "".join(f"{y}\t{x}\n" for x, y in NOTES), NOTES),
        ("two.tsv", "".join(f"{y}\t{x}\n" for x, y in NOTES if y != "ask"), [n for n in NOTES if n[1] != "ask"]),
        ("sms.csv", written([("v1", "v2"), *(note[::-1] for note in NOTES)]), NOTES),
        ("a.jsonl", "".join(f'{{"tray": "{y}", "note": "{x}"}}\n' for x, y in NOTES), NOTES),
    ],
)
def test_a_label_in_the_first_column_is_found(tmp_path, name, content, rows):
    reading = reading_of()
    assert read(tmp_path, content, name, reading) == rows
    # A later file, too short to tell, follows the first.
    assert read(tmp_path, "bin\ta\nbin\tb\nask\ta\n", "test.tsv", reading)[1] == ("b", "bin")


def test_a_first_column_that_may_be_either_is_refused(tmp_path):
    content = "a\tone\na\ttwo\nb\tthree\nc\tfour\n"
    with pytest.raises(InputError, match=r"repeats like a label.*task.input and task.label"):
        read(tmp_path, content)
    assert read(tmp_path, content, label=1)[0] == ("one", "a")


@pytest.mark.slow
def test_the_screen_says_which_columns_became_the_input_and_the_label(tmp_path, command):
    (tmp_path / "a.tsv").write_text("".join(f"{y}\t{x}\n" for x, y in NOTES))
    (tmp_path / "study.toml").write_text('task = { name = "classification", train_file = "a.tsv" }')
    assert "the input is 'column 2' and the label 'column 1'" in command("sweep", "study.toml", "--dry-run")[1]


@pytest.mark.parametrize(
    "content",
    [
        "PLACE where is the mill\nTIME when, roughly, is tea\nPLACE where is the pond\nTIME when is lunch\n",
        "__label__a good; very\n__label__b bad\n__label__a fine\n",
    ],
)
def test_a_file_without_columns_is_told_the_forms_that_are_read(tmp_path, content):
    with pytest.raises(InputError, match=r"has no columns.*LABEL<tab>TEXT.*JSON Lines"):
        read(tmp_path, content, "a.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My notes\ntext,label\na,x\nb,y\n", "1 row(s) above the table (set skip_rows = 1"),
        ("text,label\na,x\ntext,label\nb,y\n", "1 row(s) with the header again, from line 3"),
        ("text,label\na,x\n---,---\nb,y\n", "1 row(s) of markup, from line 3"),
        ("text,label,\na,x,\nb,y,z\n", "values to the right of its last named column"),
        ("0,1\na,x\nb,y\n", "line 1 is read as the header"),
        ('{"text": "a", "label": "x"}\n{"text": "b\\ud83d", "label": "y"}', "half a character"),
    ],
)
def test_whatever_is_skipped_or_changed_is_told(tmp_path, content, message):
    reading = reading_of()
    assert [label for _, label in read(tmp_path, content, "a.txt", reading)] == ["x", "y"]
    assert message in reading.notes[0]


def test_two_delimiters_that_fit_equally_are_told(tmp_path):
    content, reading = "a;b,x\nc;d,y\ne;f,x\n", reading_of(name="pairs")
    assert read(tmp_path, content, reading=reading)[0] == ("a", "b,x")
    assert "is split at ';'. If ',' is right, set delimiter" in reading.notes[0]
    assert read(tmp_path, content, delimiter=",")[0] == ("a;b", "x")


def test_skipped_lines_still_count_in_messages(tmp_path):
    with pytest.raises(InputError, match="line 5 ends before"):
        read(tmp_path, "a,b,c\n\ntext,label\na,x\nb\nc,y\n", skip_rows=2)


def test_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="unknown encoding 'klingon'"):
        read(tmp_path, "text,label\na,x\n", encoding="klingon")


def test_predict_takes_the_same_keys(tmp_path, command, small_model):
    (tmp_path / "rows.txt").write_bytes("0,0\n左:右\n0:1\n1:1\n".encode("gbk"))
    model, keys = small_model.save(tmp_path / "model"), ("--encoding", "gbk", "--delimiter", ":", "--skip-rows", 1)
    assert command("predict", model, "rows.txt", *keys) == command("predict", model, "01", "11")
    assert command("predict", model, "rows.txt")[0] == 2


def test_an_empty_line_among_inputs_in_one_column_is_told():
    source = Source("a.csv", is_data=True)
    assert read_inputs("text\na\n\nb\n", source, "text") == ["a", "b"]
    assert "has empty lines, which get no answer" in source.notes[0]


def test_a_spreadsheets_total_does_not_become_a_class_in_silence(tmp_path):
    rows = [(f"n {i}", "ab"[i % 2]) for i in range(80)]
    (tmp_path / "a.csv").write_text(written([("text", "label"), *rows, ("Total", 80)]))
    (cell,) = load_study({"task": {"name": "classification", "train_file": tmp_path / "a.csv"}}, None).cells
    assert any("'80'" in note and "line 82" in note for note in cell.notes)
