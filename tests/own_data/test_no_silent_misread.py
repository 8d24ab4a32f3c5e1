"""A file gives its rows as they were written, or a message that names the key to set."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.own_data.test_readers import read, reading_of, written
from xorjax import InputError
from xorjax.tasks.files.records import read_data, read_inputs
from xorjax.tasks.files.text import FileFormat, Source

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
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])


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
    is_raw = form["quoting"] == csv.QUOTE_NONE
    try:
        found = read(tmp_path_factory.mktemp("data"), content, reading=reading)
    except InputError as error:
        found, reading.notes = None, [str(error)]
    if found == rows:
        return
    # Only a quote can be ambiguous.
    assert any('"' in x + y or "\t" in x + y or "\n" in x + y for x, y in rows)
    if found is None:
        assert "line" in reading.notes[0] or "delimiter" in reading.notes[0]
    else:
        # Raw text whose quotes happen to follow CSV's rules is the same bytes as a quoted file.
        assert is_raw
        assert found == [tuple(map(as_csv_reads, row)) for row in rows]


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


@pytest.mark.parametrize(
    "lines",
    [
        ["text,label", '"Come in,pos', "cold tea,neg", 'said the cook",pos'],
        ["text,label", '"Come in,pos', 'a nail of 5",neg'],
        ["label;text", 'pos;"Come in', "", "neg;cold tea", 'pos;said the cook"', "neg;dry"],
        ["text, label", '"Come in, pos', 'a nail of 5", neg', "fine, good"],
    ],
)
def test_stray_quotes_join_no_rows_of_a_csv(tmp_path, lines):
    with pytest.raises(InputError, match=r"line 2: a quote joins . lines.*quoting = false"):
        read(tmp_path, "\n".join(lines))
    assert len(read(tmp_path, "\n".join(lines), quoting=False)) == len(list(filter(None, lines))) - 1
    assert "\n" in read(tmp_path, "\n".join(lines), quoting=True)[0][0]


def test_prose_over_several_lines_is_one_value(tmp_path):
    rows = [("Dear Ann, hello\nand goodbye", "pos"), ("Well, no.\n\nNever, I say.\nBob", "neg"), ("fine", "pos")]
    reading = reading_of()
    assert (read(tmp_path, written([("text", "label"), *rows]), reading=reading), reading.notes) == (rows, [])


def test_the_quotes_of_a_tsv_stay_where_csv_would_not_have_written_them(tmp_path):
    rows = [("quote hi", '"hi"'), ("say hi", "hi"), ("quote nothing", '""'), ("say and quote", 'hi "hi"')]
    content = "source\ttarget\n" + "".join(f"{x}\t{y}\n" for x, y in rows)
    assert read(tmp_path, content, reading=reading_of(name="pairs")) == rows


def test_quotes_between_tabs_that_no_program_would_have_needed_ask_for_the_key(tmp_path):
    content = 'text\tlabel\n"a"\tx\nb\ty\n'
    with pytest.raises(InputError, match=r'line 2: the quotes of "a" may be part of its text. Set quoting'):
        read(tmp_path, content)
    assert [read(tmp_path, content, quoting=flag)[0][0] for flag in (False, True)] == ['"a"', "a"]
    assert read(tmp_path, content + '"c ""d"""\tx\n') == [("a", "x"), ("b", "y"), ('c "d"', "x")]
    assert read(tmp_path, 'text\tlabel\n"a, as Excel has it"\tx\nb\ty\n')[0][0] == "a, as Excel has it"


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
        ("text,label\na,x\nText,Label\nb,y\n", "1 row(s) with the header again, from line 3"),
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


def test_two_delimiters_that_fit_equally_ask_for_the_key(tmp_path):
    content = "a;b,x\nc;d,y\ne;f,x\n"
    with pytest.raises(InputError, match=r"may be split at ';' or at ','. Set delimiter"):
        read(tmp_path, content)
    assert read(tmp_path, content, delimiter=",")[0] == ("a;b", "x")


@pytest.mark.parametrize(
    ("content", "task", "message", "keys", "first"),
    [
        ("en,de\nyes,ja\nno,nein\n", "pairs", "header = true", {"header": True}, ("yes", "ja")),
        ("Go.,Geh.\nI see.,Ich sehe.\n", "pairs", "header = false", {"header": False}, ("Go.", "Geh.")),
        (
            "It was dire.,c\nok,a\nso so,b\nfine,a\n",
            "classification",
            "header",
            {"header": False},
            ("It was dire.", "c"),
        ),
        (
            "why,answer\nquestion,answer\nhow,answer\n",
            "classification",
            "header = false",
            {"header": False},
            ("why", "answer"),
        ),
        (
            "text,label,\na,x,\nb,c,y\nd,y,\n",
            "classification",
            "line 3.*task.input",
            {"input": 1, "label": 2},
            ("a", "x"),
        ),
        (
            "context,question,answer\nit is red,what is it,red\nit is blue,is it red,no\n",
            "pairs",
            "Set task.input",
            {"input": "context"},
            ("it is red", "red"),
        ),
    ],
)
def test_a_guess_that_may_be_wrong_asks_for_its_key(tmp_path, content, task, message, keys, first):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, reading=reading_of(name=task))
    assert read(tmp_path, content, reading=reading_of(name=task, **keys))[0] == first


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


def test_the_first_line_of_inputs_is_not_answered_if_it_may_be_a_header():
    content = "comment\nit was fine\nit was dire\n"
    with pytest.raises(InputError, match="--skip-rows 1 if it is a header"):
        read_inputs(content, Source("a.csv", is_data=True), "tweet")
    assert len(read_inputs(content, Source("a.csv", FileFormat(skip_rows=0), is_data=True), "tweet")) == 3


WESTERN = ["café numéro {} était déçu", "não é ação {}", "hyvää päivää {}", "„Größe {}“ – süß…", "{} €", "it’s {}°C"]  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", WESTERN)
def test_files_as_windows_saves_them(tmp_path, text, encoding):
    rows = [(text.format(i), "ab"[i % 2]) for i in range(30)]
    assert read(tmp_path, written([("text", "label"), *rows]).encode(encoding)) == rows


@pytest.mark.parametrize("text", [*WESTERN, "¬p∧q {}", "결과 {}"])
@pytest.mark.parametrize("count", [1, 60])
def test_utf8_with_one_bad_byte_is_refused_however_few_its_accents(tmp_path, text, count):
    rows = [("text", "label"), *((text.format(i) if i < count else f"note {i}", "ab"[i % 2]) for i in range(60))]
    assert read(tmp_path, written(rows)) == rows[1:]
    with pytest.raises(InputError, match="line 62 is not valid utf_8; mend it, or set encoding"):
        read(tmp_path, written(rows).encode() + b"it\x92s,a\n")


@pytest.mark.parametrize(
    ("text", "encoding"), [("очень хороший фильм", "cp1251"), ("とても良い", "shift_jis"), ("fine", "utf-16-le")]
)
def test_another_encoding_is_not_garbled_but_asked_for(tmp_path, text, encoding):
    rows = [(f"{text} {i}", "ab"[i % 2]) for i in range(30)]
    content = written([("text", "label"), *rows]).encode(encoding)
    with pytest.raises(InputError, match="set encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding=encoding) == rows
