import pytest
from hypothesis import given
from hypothesis import strategies as st

from xorjax import InputError
from xorjax.runner.options import load_study
from xorjax.study import describing
from xorjax.tasks.truth_table import TableFormat, load_table, named_table

# Not symmetric, so that a swapped or dropped column shows.
IMPLIES = named_table("table:1101")
BITS = [("0", "1"), ("-1", "1"), ("FALSE", "TRUE"), ("false", "True"), ("0.0", "1.0"), ("F", "T"), ("-1", "+1")]
CODES = (
    st.sampled_from([2, 4, 8]).flatmap(lambda n: st.text("01-", min_size=n, max_size=n)).filter(lambda c: c.strip("-"))
)


def read(folder, content, label=None, **keys):
    path = folder / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_table(path.name, label, folder, TableFormat(**keys))


@given(
    code=CODES,
    bits=st.sampled_from(BITS),
    delimiter=st.sampled_from([",", ";", "\t", ", ", " ", "|"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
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
    # Three or four of eight rows may as well be a table of two inputs and two outputs.
    keys = {"input": [1, 2, 3]} if table.num_inputs == 3 and len(rows) in (3, 4) else {}
    assert read(tmp_path_factory.mktemp("t"), end.join(above + lines).encode(encoding), **keys) == table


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
        "a,b,y\n0,0,1\n0,1,1\nA,B,Y\n1,0,0\n1,1,1\n",
        "```csv\n# a comment\n\uff10,0,1\n0,1,1\n1,0,0\n1,1,1\n```\n",
        "입력1,입력2,출력\n0,0,1\n0,1,1\n1,0,0\n1,1,1\n",
    ],
)
def test_what_spreadsheets_and_pandas_write(tmp_path, content):
    assert read(tmp_path, content) == IMPLIES


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ("A B | Y\n0 0 | 0\n0 1 | 1\n1 0 | 1\n1 1 | 0\n", "0110"),
        ("p\tq\t|\tout\n---+---\nF\tF\t|\tT\nF\tT\t|\tT\nT\tF\t|\tF\nT\tT\t|\tT\n", "1101"),
        ("a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,-\n", "011-"),
        ("F F -\nF T T\nT F F\nT T -\n", "-10-"),
    ],
)
def test_a_bar_before_the_output_and_open_rows(tmp_path, content, code):
    assert read(tmp_path, content).code == code


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("a,b,y,note\n0,0,0,same\n0,1,1,differ\n1,0,1,differ\n1,1,0,same\n", "y"),
        ("a,b,y,note\n0,0,0,same\n0,1,1,\n1,0,1,\n1,1,0,same\n", None),
        ("note;a;b;y\nboth off;0;0;0\n;0;1;1\n;1;0;1\nboth on;1;1;0\n", None),
    ],
)
def test_a_column_of_remarks_is_left_out_with_a_warning(tmp_path, content, label):
    table = read(tmp_path, content, label)
    assert (table.code, len(table.notes)) == ("0110", 1)
    assert "no bits in its column 'note', which is unused" in table.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("study", ["xor-all", "xor-heads"])
def test_a_table_with_several_outputs_trains_once_its_inputs_are_named(tmp_path, command, study):
    (tmp_path / "gates.csv").write_text("A,B,AND,OR,XOR\n0,0,0,0,0\n0,1,0,1,1\n1,0,0,1,1\n1,1,1,1,0\n")
    sweep = ("sweep", study, "--task", "gates.csv", "--label", "XOR", "--dry-run")
    status, _, error = command(*sweep)
    assert (status, "determine 'AND' and 'OR', as they would a second output" in error) == (2, True)
    status, screen, _ = command(*sweep, "--set", "input=A,B")
    assert (status, "the inputs are 'A', 'B' and the label 'XOR'" in screen) == (0, True)


@pytest.mark.parametrize(
    ("content", "label", "inputs", "code"),
    [
        ("0 0 0 0\n0 1 1 0\n1 0 1 0\n1 1 0 1\n", None, [1, 2], "0001"),
        ("a,b,sum,carry\n0,0,0,0\n0,1,1,0\n1,0,1,0\n1,1,0,1\n", "sum", ["a", "b"], "0110"),
        ("sum,carry,a,b\n0,0,0,0\n1,0,0,1\n1,0,1,0\n0,1,1,1\n", "sum", ["a", "b"], "0110"),
        ("#,a,b,p,q\n1,0,0,0,1\n2,0,1,1,1\n3,1,0,1,0\n4,1,1,0,-\n", None, [3, 2], "101-"),
    ],
)
def test_a_second_output_is_not_taken_for_an_input(tmp_path, content, label, inputs, code):
    with pytest.raises(InputError, match=r"second output. Name the inputs with the key input"):
        read(tmp_path, content, label)
    assert read(tmp_path, content, label, input=inputs).code == code


@pytest.mark.parametrize(
    ("content", "keys", "code"),
    [
        ("0 0 0\n1 1 1\n", {}, "0--1"),
        ("0 0 0 0\n0 0 1 -\n0 1 1 1\n1 0 1 1\n1 1 0 0\n", {}, "0--1-10-"),
        ("0 0 0 0\n0 1 1 1\n1 0 1 1\n1 1 0 0\n", {"input": [1, 2, 3]}, "0--1-10-"),
    ],
)
def test_a_partial_table_keeps_its_inputs(tmp_path, content, keys, code):
    assert read(tmp_path, content, **keys).code == code


def test_an_input_in_other_words_than_bits_is_not_left_out(tmp_path):
    with pytest.raises(InputError, match="'b' has no bits, but tells rows apart"):
        read(tmp_path, "a,b,y\n0,L,0\n0,H,0\n1,L,1\n1,H,1\n")


@pytest.mark.parametrize("inputs", [["a", "a"], ["a", "y"], [1, 9]])
def test_inputs_that_are_named_wrongly_are_refused(tmp_path, inputs):
    with pytest.raises(InputError, match=r"different columns|no column 9"):
        read(tmp_path, "a,b,y\n0,0,0\n0,1,1\n", input=inputs)


def test_the_keys_say_outright_how_a_table_is_read_and_do_not_change_its_cell(tmp_path):
    (tmp_path / "odd.txt").write_bytes("Export,1,0\n入力:b:y\n0:0:1\n0:1:1\n1:0:0\n1:1:1\n".encode("shift_jis"))
    with pytest.raises(InputError, match="line 2: column 3 is empty"):
        load_study({"task": {"name": tmp_path / "odd.txt"}}, None)
    keys = {"encoding": "shift_jis", "delimiter": ":", "skip_rows": 1}
    (cell,) = load_study({"task": {"name": tmp_path / "odd.txt"} | keys}, None).cells
    assert cell.id == load_study({"task": {"name": "table:1101"}}, None).cells[0].id
    assert "the inputs are '入力', 'b'" in describing.read_as(cell)


@pytest.mark.parametrize("top", ["a,b,y\nO,O,O\n", "O,O,O\n", "a,b,y\nO,O,l\n"])
def test_a_mistyped_first_row_does_not_pass_for_a_header(tmp_path, top):
    with pytest.raises(InputError, match=r"may be a mistyped row.*skip_rows"):
        read(tmp_path, f"{top}0,1,1\n1,0,1\n1,1,0\n")


def test_ditto_marks_join_no_rows(tmp_path):
    content = 'a,b,y,note\n0,0,0,off\n0,1,1,one\n1,0,1,"\n1,1,0,"\n'
    with pytest.raises(InputError, match=r"line 4: a quote joins 2 lines.*quoting = false"):
        read(tmp_path, content, "y")
    assert read(tmp_path, content, "y", quoting=False).code == "0110"


def test_the_label_column_can_be_named(tmp_path):
    assert read(tmp_path, "Label,a,b\n1,0,0\n1,0,1\n0,1,0\n1,1,1\n") == IMPLIES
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
