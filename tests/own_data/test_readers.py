import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax import InputError
from xorjax.tasks.files.columns import Reading
from xorjax.tasks.files.records import read_inputs, read_records
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.files.text import MAX_DATA_BYTES, Source

ROWS = [
    ("good, very good", "pos"),
    ('"Bad" is too kind; really', "neg"),
    ("0011", "NA"),
    ("null", "pos"),
    ("#1 café | 결과", "0011"),
    ("=1+1", "neg"),
]


def reading_of(**settings):
    return Reading(OwnTask.model_validate({"name": "classification"} | settings))


def read(folder, content, name="data.csv", reading=None, **settings):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    found = read_records([folder / name], reading or reading_of(**settings))
    return [(record.input.strip(), record.output) for record in found.records]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@given(
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([("text", "label"), ("TEXT", " Label "), ("Review", "Sentiment"), ("words", "mood")]),
    st.sampled_from([[], [["My data"]], [["My data", ""], ["", ""]], [[]]]),
    st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path_factory, sep, quoting, end, encoding, head, title, gaps):
    rows = [*title, head, *ROWS[:2], *([[], ["", ""]] if gaps else []), *ROWS[2:]]
    content = written(rows, delimiter=sep, quoting=quoting, lineterminator=end).encode(encoding)
    assert read(tmp_path_factory.mktemp("data"), content) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", written([("label", "id", "text"), *((y, i, x) for i, (x, y) in enumerate(ROWS))]), {}),
        ("a.csv", written([("", "a", "b"), *((i, *row) for i, row in enumerate(ROWS))]), {}),
        ("a.csv", written([("b", "c", "A"), *((y, 7, x) for x, y in ROWS)]), {"input": "a", "label": "b"}),
        ("a.csv", written([(y, x) for x, y in ROWS]), {"input": 2, "label": 1}),
        ("a.csv", "sep=;\n" + written([("text", "label"), *ROWS[:3], ("text", "label"), *ROWS[3:]], delimiter=";"), {}),
        ("a.csv", written(ROWS), {}),
        ("a.csv", f"```csv\n{written([('text', 'label'), *ROWS])}```\n", {}),
        ("a.tsv", "".join(f"{x}\t{y}\n" for x, y in ROWS), {}),
        ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "Label": y, "text": x}) for x, y in ROWS), {}),
        ("a.jsonl", "\n".join(json.dumps({"text": x, "label": y, "meta": {}, "id": None}) for x, y in ROWS), {}),
        ("a.json", json.dumps([{"text": x, "label": y} for x, y in ROWS], indent=2), {}),
        ("a.txt", "".join(f"IN: {x} OUT:{y}\n" for x, y in ROWS), {}),
    ],
)
def test_other_layouts(tmp_path, name, content, settings):
    assert read(tmp_path, content, name, **settings) == ROWS


@pytest.mark.parametrize("sep", [",", "\t"])
def test_a_quoted_value_may_span_lines(tmp_path, sep):
    rows = [("two\nlines", "a"), (f"one{sep}value", "b")]
    numbered = written([("label", "text", "id"), *((y, x, 1) for x, y in rows)], delimiter=sep)
    assert read(tmp_path, numbered) == rows
    assert read(tmp_path, written([("text", "label"), *rows], delimiter=sep)) == rows


def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path):
    assert read(tmp_path, 'text\tlabel\n"a\tx\nb\ty\nc"\tx\n', "a.tsv") == [('"a', "x"), ("b", "y"), ('c"', "x")]


def test_json_numbers_stay_as_written_and_tokens_are_joined(tmp_path):
    content = '{"text": ["a", "b"], "label": 1.10}\n{"text": 7, "label": true}'
    assert read(tmp_path, content, "a.jsonl") == [("a b", "1.10"), ("7", "true")]


def test_every_guess_is_told(tmp_path):
    reading = reading_of()
    assert read(tmp_path, "café,a\nthé,b\nx,a\n".encode("cp1252"), reading=reading)[0] == ("café", "a")
    assert "read as cp1252. If that garbles it, set encoding" in reading.notes[0]
    assert "line 1 is read as data" in reading.notes[1]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", "text,label\na,b\n", {"label": "lable"}, "a.csv, line 1 has no column 'lable'. Did you mean 'label'"),
        ("a.csv", "Title\ntext,label\na,b\n", {"input": "body"}, "a.csv, line 2 has no column 'body'"),
        ("a.csv", "text,label\na,b\nc, d,e\n", {}, "a.csv, line 3 has more columns than 2"),
        ("a.csv", "text,label\na,b\nc\nd,e\n", {}, "a.csv, line 3 ends before its column 'label'"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', {}, "a.csv, line 3: a quote opens"),
        ("a.csv", "text,label,stars\na,b,1\nbad,1\nc,d,2\n", {}, "line 3 ends before its column 'stars'"),
        ("a.csv", "p,q,r\na,b,c\n", {}, "cannot tell which column"),
        ("a.csv", "one\ntwo\n", {}, "has no columns"),
        ("a.csv", "text,label\n", {}, "no rows"),
        ("a.csv", "\ufefftext,label\né,b\n".encode() + b"\xff,c", {}, "a.csv, line 3 is not valid utf_8"),
        ("a.csv", " \n", {}, "is empty"),
        ("a.csv", "text,label\né,b\n".encode() + b"\xff,c", {"encoding": "utf-8"}, "a.csv, line 3 is not valid utf-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b",\n{"text": "c"}', {}, "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', {}, "a.jsonl, line 2 has no 'label'"),
        ("a.jsonl", '{"text": "a", "label": null}', {}, "line 1: 'label' is null"),
        ("a.jsonl", "[1, 2]", {}, "line 1: expected an object"),
        ("a.txt", "IN: a OUT: b\nIN: c\n", {}, "a.txt, line 2: expected 'IN:"),
    ],
)
def test_faulty_files_name_the_file_and_line(tmp_path, name, content, settings, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name, **settings)


def test_parallel_files(tmp_path):
    def parallel(left, right):
        (tmp_path / "a.en").write_bytes(left.encode())
        (tmp_path / "a.de").write_bytes(right.encode("utf-16"))
        found = read_records([tmp_path / "a.en", tmp_path / "a.de"], reading_of(name="pairs"))
        return [record[1:] for record in found.records]

    assert parallel("a\u2028b\n\nc\n\n\n", "x\r\n\r\ny") == [(1, "a\u2028b", "x"), (3, "c", "y")]
    with pytest.raises(InputError, match=r"a.de ends at line 2, so line 3 of .*a.en"):
        parallel("a\nb\nc\n", "x\ny\n")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(MAX_DATA_BYTES + 1)
    with pytest.raises(InputError, match="limit of 128 MiB"):
        read_records([tmp_path / "a.csv"], reading_of(name="pairs"))


def test_a_title_that_holds_the_delimiter_and_commas_in_every_text(tmp_path):
    rows = [(f"item {i}, sadly", "ab"[i % 2]) for i in range(12)]
    assert read(tmp_path, written([("Export", "2024"), ("tweet", "mood"), *rows])) == rows
    assert read(tmp_path, written(rows, delimiter=";")) == rows


def test_rows_above_a_header_and_unused_columns_are_told(tmp_path):
    reading = reading_of()
    assert read(tmp_path, "cat,dog,x\nsource,target,label\na,b,c\n", reading=reading, name="a.csv") == [("a", "c")]
    assert "1 row(s) above the table (set skip_rows = 1" in reading.notes[0]
    assert "'target' unused" in reading.notes[1]
    (record,) = read_records([tmp_path / "a.csv"], reading_of(name="pairs")).records
    assert record.output == "b"


def test_a_later_file_is_read_by_the_first_ones_names(tmp_path):
    reading = reading_of()
    first = read(tmp_path, "en,de\nyes,ja\nno,nein\n", reading=reading)
    assert read(tmp_path, "DE,EN\nja,yes\nnein,no\n", reading=reading) == first
    assert read(tmp_path, '{"de": "ja", "en": "yes"}', "a.jsonl", reading) == first[:1]


@pytest.mark.parametrize(
    ("name", "content", "trained_on", "expected"),
    [
        ("a.txt", "a, b\nc\n", None, ["a, b", "c"]),
        ("a.csv", 'Text\n"a,b"\n""\nc, d\n\ne\n\n', None, ["a,b", "", "c, d", "", "e"]),
        ("a.csv", "id;text\n1;a, b\n2;c\n", "review", ["a, b", "c"]),
        ("a.csv", "user,tweet\nann,a\nbob,c\n", "tweet", ["a", "c"]),
        ("a.csv", "tweet\na\n", "tweet", ["a"]),
        ("a.csv", "is it,question\nit is,statement\nwho,question\n", 1, ["is it", "it is", "who"]),
        ("a.jsonl", '{"user": 1, "tweet": "a"}', "tweet", ["a"]),
    ],
)
def test_inputs_to_predict_need_no_outputs(name, content, trained_on, expected):
    assert read_inputs(content, Source(name, is_data=True), trained_on) == expected


def test_a_file_to_predict_from_that_lacks_the_input_column_is_refused():
    with pytest.raises(InputError, match="line 1, which should be a header, has no column 'tweet'"):
        read_inputs("user,body\nann,a\n", Source("a.csv", is_data=True), "tweet")
