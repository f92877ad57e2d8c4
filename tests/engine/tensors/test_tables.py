import pytest

from engine.errors import GraphferryError
from engine.tensors.files import read_arguments, read_file


@pytest.mark.parametrize(
    "content",
    [
        b"1,2.5\n-3,4e1",
        b"\xef\xbb\xbfage, height\r\n1, 2.5\r\r\n-3, 40\r\n\r\n",
        b'"a;b","c"\n"1","2.5"\n"-3","40"\n',
        b"sep=;\r\na;b\r\n1;2.5\r\n-3;40\r\n",
        b"a;b;\n1;2.5;\n-3;40;\n;;\n",
        "á\tb\n1\t2.5\n-3\t40\n".encode("utf-16"),
        "á,b\r1,2.5\r-3,40\r".encode("cp1252"),
        b"1.0e+00 2.5e+00\n-3.0e+00 4.0e+01\n",
    ],
)
def test_tables_as_people_save_them(content):
    assert read_file(content, "It") == [[1, 2.5], [-3, 40]]


@pytest.mark.parametrize(
    ("content", "rows"),
    [(b"1,2,3\n", [[1, 2, 3]]), (b"my x\n1\n2\n", [[1], [2]]), (b"9007199254740993,1", [[2**53 + 1, 1]]), (b"5\n", 5)],
)
def test_one_row_one_column_and_one_json_number(content, rows):
    assert read_file(content, "It") == rows


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"1,2\n3\n", "2 columns, but line 2 has 1"),
        (b"Sales\n\na,b\n1,2\n", "1 columns, but line 3 has 2"),
        (b"1,2\n\n3,\n", "nothing in line 3, column 2"),
        (b"a,b\n1,cat\n", "'cat' in line 2, column 2"),
        (b"1,5;2,5\n3,5;4,5\n", "'1,5' in line 1, column 1"),
        (b"1,1e999\n", "'1e999'"),
        (b",a,b\n0,1,2\n", "index=False"),
        (b"0,1\n0.5,0.25\n", "header=False"),
        (b"0,1\n7,3\n", "header=False"),
        (b"It cost 5, I think.\n", "is text"),
        (b"[[1, 2],\n[3, 4]", "must be JSON"),
        (b"inputs.json", "a file's name"),
    ],
)
def test_a_faulty_table_says_where(content, text):
    with pytest.raises(GraphferryError, match=text):
        read_file(content, "It")


def test_a_request_of_a_sequence_is_not_run_as_a_file_without_its_state():
    with pytest.raises(GraphferryError, match="JSON body"):
        read_arguments(b'{"model": "m", "inputs": {"x": [1]}, "sequence": {"id": 1}}', ["x"], "It")
