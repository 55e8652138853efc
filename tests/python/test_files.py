"""Matrix files as people save them, and as they should not."""

import re

import numpy as np
import pytest

import sievelet as sv

MTX = "%%MatrixMarket matrix coordinate real general\n2 3 3\n1 1 1.5\n1 3 -2\n2 2 4\n"
SMTX = "2, 3, 3\n0 2 3\n0 2 1\n"
DENSE = np.array([[1.5, 0, -2], [0, 4, 0]], np.float32)

HABITS = {
    "clean": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "spaces and blank lines": lambda text: f"\n{text}".replace("\n", "  \n\n ").encode(),
    "comments": lambda text: text.replace("\n", "\n% a note, 1 2\n").encode(),
    "capitals": lambda text: text.upper().encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("habit", HABITS)
def test_text_reads_like_the_clean_file(tmp_path, habit):
    for name, text, expected in (("a.MTX", MTX, DENSE), ("a.smtx", SMTX, DENSE != 0)):
        (tmp_path / name).write_bytes(HABITS[habit](text))
        assert np.array_equal(sv.read_matrix(tmp_path / name).to_dense(), expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mtx", "Layer 3 of 12\n-----\n" + MTX),
        ("a.mtx", MTX.replace("2 3 3\n", "rows columns entries\n2 3 3\nrow,column,value\n")),
        ("a.mtx", MTX.replace(" ", ",")),
        ("a.mtx", MTX.replace(" ", ";").replace("\n", ";\n;;;\n")),
        ("a.mtx", MTX.replace(" ", "; ").replace(".", ",")),
        ("a.mtx", re.sub(r"\S+", r'"\g<0>"', MTX)),
        ("a.mtx", MTX.replace("2 3 3", "2 3 4\n2 1 1e-400")),
        ("a.smtx", "Layer 3\nrows, columns, nnz\n" + SMTX),
        ("a.smtx", SMTX.replace(" ", ";")),
    ],
)
def test_titles_headers_and_separators(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    expected = DENSE if name == "a.mtx" else DENSE != 0
    assert np.array_equal(sv.read_matrix(tmp_path / name).to_dense(), expected)


def test_unsorted_and_repeated_entries(tmp_path):
    (tmp_path / "a.mtx").write_text(MTX.replace("2 3 3\n", "2 3 5\n2 2 1\n2 2 -1\n"))
    (tmp_path / "a.smtx").write_text("2, 3, 4\n0 3 4\n2 0 2 1\n")
    assert np.array_equal(sv.read_matrix(tmp_path / "a.mtx").to_dense(), DENSE)
    widened = sv.read_matrix(tmp_path / "a.smtx", vector=4)
    assert (widened.shape, widened.nnz) == ((8, 3), 12)
    assert np.array_equal(widened.to_dense(), np.repeat(DENSE != 0, 4, axis=0))


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8", "<i2", ">i2", ">i8", "i1"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy(tmp_path, dtype, order):
    np.save(tmp_path / "a.npy", (2 * DENSE).astype(dtype, order=order))
    assert np.array_equal(sv.read_matrix(tmp_path / "a.npy").to_dense(), 2 * DENSE)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mtx", MTX.replace("2 2 4", "3 2 4"), r'a.mtx:5: a row index is "3"; .* 1 to 2'),
        ("a.mtx", MTX.replace("-2", "\x1b[2J"), r'a.mtx:4: a value is "\\u001b\[2J"'),
        ("a.mtx", MTX.replace("-2", "\N{MINUS SIGN}2"), 'a value is "\N{MINUS SIGN}2"'),
        ("a.mtx", MTX.replace("-2", "1" + "0" * 400 + "e-1"), "expected a number"),
        ("a.mtx", MTX.replace("1.5", "").replace("-2", "3 1"), "a.mtx:3: the entry is cut short"),
        ("a.mtx", MTX.replace("real", "pattern"), 'a.mtx:3: "1.5" follows the entry'),
        ("a.mtx", MTX.replace("1.5", "1.5 2"), 'a.mtx:3: "2" follows the entry'),
        ("a.mtx", MTX.replace("-2", "1e99"), "float32 can hold"),
        ("a.mtx", MTX.replace("2 3 3", "2 3 99999999999"), "the header promises"),
        ("a.mtx", MTX + "1 1 1\n", "more entries follow"),
        ("a.mtx", MTX.replace("real", "complex"), "complex"),
        ("a.mtx", "", "there is no banner"),
        ("a.mtx", MTX.split("\n", 1)[1], "a.mtx:1: there is no banner"),
        ("a.mtx", MTX.replace("1.5", "1,500"), 'a.mtx:3: a value is "1,500"; .* decimal point'),
        ("a.smtx", "x" + SMTX, 'a.smtx:1: the row count is "x2"'),
        ("a.smtx", SMTX.replace("0 2 3", "0 3 2"), "a.smtx:2: a row offset"),
        ("a.smtx", SMTX[:-3] + "   ", "the file ends; expected a column index"),
        ("a.npy", MTX, "not a .npy file"),
        ("a.txt", MTX, "expected .smtx, .mtx or .npy"),
    ],
)
def test_bad_files_are_refused_with_the_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        sv.read_matrix(tmp_path / name)


def npy_file(descr="<f4", order="False", shape="(2, 3)", body=b""):
    header = f"{{'descr': {descr!r}, 'fortran_order': {order}, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + body


def test_npy_from_python_2(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_file(shape="(2L, 3L)", body=DENSE.tobytes()))
    assert np.array_equal(sv.read_matrix(tmp_path / "a.npy").to_dense(), DENSE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy_file(order="1", body=bytes(24)), 'fortran_order is "1"'),
        (npy_file("<u8", body=b"\xff" * 48), "values that int64 can hold"),
        (npy_file([("x", "<f4")]), "named fields"),
        (npy_file(shape=(0, 2**40, 2**40)), "the limit is 2.56 elements"),
        (b"PK\3\4", "numpy.savez"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_npy_files_that_would_be_misread(tmp_path, content, message):
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        sv.read_matrix(tmp_path / "a.npy")


def test_a_matrix_too_tall_to_widen(tmp_path):
    (tmp_path / "a.mtx").write_text(MTX.replace("2 3 3", f"{2**24} 3 3"))
    with pytest.raises(ValueError, match=r"a\.mtx: has 16777216 rows; in vectors of 128"):
        sv.read_matrix(tmp_path / "a.mtx", vector=128)


def test_missing_and_truncated_files(tmp_path):
    with pytest.raises(ValueError, match=r"a\.npy: cannot be read"):
        sv.read_matrix(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", DENSE)
    whole = (tmp_path / "a.npy").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "a.npy").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"a\.npy"):
            sv.read_matrix(tmp_path / "a.npy")
