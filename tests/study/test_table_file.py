import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax import InputError
from xorjax.study.file_format import FileFormat
from xorjax.study.table_file import load_table
from xorjax.tasks.truth_table import named_table

# Not symmetric, so that a swapped or dropped column shows.
IMPLIES = named_table("table:1101")
BITS = [("0", "1"), ("-1", "1"), ("FALSE", "TRUE"), ("false", "True"), ("0.0", "1.0"), ("F", "T"), ("-1", "+1")]
CODES = (
    st.sampled_from([2, 4, 8]).flatmap(lambda n: st.text("01-", min_size=n, max_size=n)).filter(lambda c: c.strip("-"))
)


def read(folder, content, label=None, **keys):
    path = folder / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_table(path.name, label, folder, FileFormat(**keys))


@given(
    code=CODES,
    bits=st.sampled_from(BITS),
    delimiter=st.sampled_from([",", ";", "\t", ", ", " ", "|"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    above=st.sampled_from([[], ["My table é"], ["sep=;"], ["# note", ""], ["Table 1: the results"]]),
    has_header=st.booleans(),
    quote=st.sampled_from(["", '"']),
    random=st.randoms(),
)
def test_any_ordinary_file_reads_as_the_clean_one(
    tmp_path_factory, code, bits, delimiter, encoding, end, above, has_header, quote, random
):
    table = named_table(f"table:{code}")
    rows = [[bits[bit] for bit in (*row, label)] for row, label in zip(table.rows, table.labels, strict=True)]
    random.shuffle(rows)
    header = [[*"ABC"[: table.num_inputs], "F"]] if has_header else []
    lines = [delimiter.join(quote + cell + quote for cell in row) for row in header + rows]
    assert read(tmp_path_factory.mktemp("t"), end.join(above + lines).encode(encoding)) == table


@pytest.mark.parametrize(
    "content",
    [
        ",a,b,y\n0,0,0,1\n1,0,1,1\n2,1,0,0\n3,1,1,1\n",
        "No.,a,b,y\n1,0,0,1\n2,0,1,1\n3,1,0,0\n4,1,1,1\n",
        "0,1,2\n0,0,1\n0,1,1\n1,0,0\n1,1,1\n",
        "Title,,,\n,,,\na,b,y,\n0,0,1,\n0,1,1,\n,,,\n1,0,0,\n1,1,1,\n",
        "a;b;y\n0,0;0,0;1,0\n0,0;1,0;1,0\n1,0;0,0;0,0\n1,0;1,0;1,0\n",
        "| a | b | y |\n|---|---|---|\n| 0 | 0 | 1 |\n| 0 | 1 | 1 |\n| 1 | 0 | 0 |\n| 1 | 1 | 1 |\n",
        "a,b,y\n0,0,1\n0,1,1\na,b,y\n1,0,0\n1,1,1\n1,1,1\n",
        "```csv\n# a comment\n\uff10,0,1\n0,1,1\n1,0,0\n1,1,1\n```\n",
        "입력1,입력2,출력\n0,0,1\n0,1,1\n1,0,0\n1,1,1\n",
    ],
)
def test_what_spreadsheets_and_pandas_write(tmp_path, content):
    assert read(tmp_path, content) == IMPLIES


def test_the_label_column_can_be_named(tmp_path):
    assert read(tmp_path, "Out,a,b\n1,0,0\n1,0,1\n0,1,0\n1,1,1\n", label="out") == IMPLIES


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        ("a,b,y\n0,1,1\n1,1,0\n0,1,0\n", None, "line 2 and line 4 contradict"),
        ("a,b,y\n0,1,1\n1,,0\n", None, "line 3: column 2 is empty"),
        ("a,b,y\n0,1,\n1,0,\n", None, "line 2: column 3 is empty"),
        ("0,,1\n1,,0\n", None, "line 1: column 2 is empty"),
        ("0,1,1\n1,0\n", None, "line 2: column 3 is empty"),
        ("0,0,0\n0,1,1\n1,0,1,1\n1,1,0\n", None, "line 3 has more columns"),
        ("0,x,1\n1,0,1\n", None, "line 1: column 2 holds 'x'"),
        ("a,b,y\n#DIV/0!,0,1\n1,0,1\n", None, "line 2: column 1 holds '#DIV/0!'"),
        ("0,1,1\n#N/A,0,1\n", None, "line 2: column 1 holds '#N/A'"),
        ("0,1,1\n1,2,1\n", None, "line 2: column 2 holds '2'"),
        ("0,1,1\n-1,1,1\n", None, r"both 0 \(line 1\) and -1 \(line 2\)"),
        ("0,0,0,0,0,0,0,0,0,1\n", None, "9 inputs; a truth table has from 1 to 8"),
        ("a,b,y\n", None, "no rows"),
        ("", None, "no rows"),
        ("a,b,out\n0,1,1\n", "otu", "Did you mean 'out'"),
        ("0,1,1\n", "y", "no header"),
        (b"PK\x03\x04", None, "save it as CSV"),
        pytest.param("0,1,1\n" * 200_000, None, "limit of 1 MiB", id="too large"),
    ],
)
def test_faulty_files_name_the_cause(tmp_path, content, label, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, label)
