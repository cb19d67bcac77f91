"""Files as recorders and other programs leave them, which could pass for other data."""

import gzip
import struct
from datetime import datetime
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import wavfile

from snn_deploy import DeployError, Events
from snn_deploy.data import open_samples
from tests.data.reading import choices, holds, read
from tests.data.test_text import BODY, CLEAN, X, Y, lines, saved


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "% from MATLAB\n% a b c label\n" + BODY.replace(",", " "),
        "########\n# a b c label\n" + BODY.replace(",", " ") + "# 1 2 3 0\n",
        "a b c label\n" + lines(np.char.mod("%.3f", X), Y).replace(",", " ").replace(".", ","),
    ],
)
def test_columns_between_spaces(text):
    holds(saved(text), X, Y)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("-3.5", "########"), "line 4 .* has '########' in column a"),
        (
            "a,b,c\n" + lines(X[:, :2], [f"tensor({c:.2f})" for c in X[:, 2]]),
            "column c .* numbers within text",
        ),
        ("a,b\n0,5,1,25\n2,75,3,5\n", "2 names above 4 columns"),
        ("a,b,c\n" + lines(X) + lines([X.sum(0)]), "line 8 .* row of totals"),
        (
            "name,a,b,c\n" + lines(list("uvwxyz"), X) + "Mean,2,2,201\nStd,4,3,489\n",
            "line 8 .* row of totals",
        ),
    ],
)
def test_no_row_or_column_is_lost_or_gained(text, cause):
    with pytest.raises(DeployError, match=cause):
        open_samples(saved(text))


@pytest.mark.parametrize("name", ["#", "No.", "Zeit [s]"])
def test_a_clock_under_any_name_is_asked_about(name):
    clock = [0, 10, 21, 30, 39, 50]
    as_time, as_number, as_input = choices(saved(f"{name},a,b,c\n" + lines(clock, X)), "even steps")
    holds(as_time, X[None])
    holds(as_number, X)
    holds(as_input, np.column_stack([clock, X]))


def test_labels_under_a_numbered_name_are_asked_about():
    holds(choices(saved("Var1,Var2,Var3,Var4\n" + BODY))[0], X, Y)


@pytest.mark.parametrize("form", ["%d.%m.%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d-%b-%Y %H:%M:%S.%f", "%F,%T"])
def test_dates_that_a_spreadsheet_rewrote_put_rows_in_order(form):
    moments = [datetime(2024, *each) for each in ((2, 1, 13), (2, 1, 9), (1, 13, 9), (1, 2, 9))]
    header = "date,time,a,b,c\n" if "," in form else "date,a,b,c\n"
    holds(saved(header + lines([moment.strftime(form) for moment in moments], X[:4])), X[None, 3::-1])


def test_dates_with_two_orders():
    holds(saved("date,a\n1/2/2024,0.5\n2/1/2024,1.5\n"), [[[0.5], [1.5]]])
    with pytest.raises(DeployError, match="whether day or month comes first"):
        open_samples(saved("date,a\n3/3/2024,0.5\n1/2/2024,1.5\n2/1/2024,2.5\n"))


def test_events_with_a_row_of_units_and_interleaved_recordings():
    counts, _ = read(Events(saved("t,channel\nms,-\n0,0\n2,1\n"), 2, 3, bin="1ms"))
    assert counts.tolist() == [[[1, 0], [0, 0], [0, 1]]]
    mixed = saved("t,channel,run\n0,0,7\n0,1,8\n9,0,7\n9,1,8\n")
    apart, _ = choices(mixed, "column run", lambda source: Events(source, 2, 1))
    assert read(Events(apart, 2, 1))[0].tolist() == [[[2, 0]], [[0, 2]]]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (str(Y), Y),
        (str(np.array(Y)), Y),
        (str(list("abcabc")), list("abcabc")),
        ("".join(f"img{n}.png {y}\n" for n, y in enumerate(Y)), Y),
        ("".join(f"class {y // 2}\n" for y in Y), [f"class {y // 2}" for y in Y]),
        ("other\ntarget\n" * 3, ["other", "target"] * 3),
    ],
)
def test_lists_of_labels(text, labels):
    holds(X, X, labels, labels=saved(text, "y.txt"))


def test_labels_below_the_0_of_pandas_are_asked_about():
    [answer] = choices(X, "one line more", labels=saved("0\n" + lines(Y)))
    holds(X, X, Y, labels=answer)


def test_sound_whose_header_was_not_brought_up_to_date():
    wavfile.write("a.wav", 8000, np.arange(-25, 25, dtype=np.int16) * 256)
    whole = Path("a.wav").read_bytes()
    for behind in (b"LIST\0\0\0\0", b"TAG" + bytes(125), bytes(64)):
        Path("a.wav").write_bytes(whole + behind)
        holds("a.wav", [np.arange(-25, 25) / 128])
    Path("a.wav").write_bytes(whole[:40] + struct.pack("<I", 20) + whole[44:])
    with pytest.raises(DeployError, match="more sound than the 20 bytes"):
        open_samples("a.wav")


def test_links_within_hdf5_and_labels_in_another_group():
    with h5py.File("a.h5", "w") as file:
        file["data"], file["raw/a"], file["meta/labels"] = 2 * X, X, Y
        file["x"], file["y"] = h5py.SoftLink("/raw/a"), file["meta/labels"]
    holds("a.h5", X, Y)
    holds(choices("a.h5:x=raw/a")[0], X, Y)


@pytest.mark.parametrize("source", ["a.npz", "a.npz:x=x", "a-idx2-ubyte.gz", "events.npz"])
def test_the_checksum_is_tested_though_only_the_start_is_used(source):
    values = np.ones((2**12, 8, 4), np.uint8)
    values[0, 0] = 0, 1, 2, 0
    np.savez("a.npz", x=values)
    np.savez("events.npz", events=values)
    idx = struct.pack(">HBBII", 0, 8, 2, 2**12, 32) + values.tobytes()
    Path("a-idx2-ubyte.gz").write_bytes(gzip.compress(idx, 0))
    path = Path(source.partition(":")[0])
    path.write_bytes(path.read_bytes().replace(values[0].tobytes(), bytes(32), 1))
    with pytest.raises(DeployError, match="damaged"):
        Events(source, (2, 2, 2), 1, limit=1) if "events" in source else open_samples(source, limit=1)


@pytest.mark.parametrize("entry", [3, 6])
def test_a_damaged_index_of_chunks_gives_no_zeros(entry):
    """Six entries of 40 bytes follow the header of the tree, and a seventh bounds the last."""
    with h5py.File("a.h5", "w", libver="earliest") as file:
        file.create_dataset("x", data=X, chunks=(1, 3), compression="gzip")
    data = bytearray(Path("a.h5").read_bytes())
    start = data.index(b"TREE\1") + 24 + 40 * entry
    data[start : start + 512] = bytes(512)
    Path("a.h5").write_bytes(data)
    with pytest.raises(DeployError, match="damaged"):
        open_samples("a.h5")


def test_a_damaged_name_in_an_archive_loses_no_labels():
    np.savez("a.npz", x=X, y=Y)
    Path("a.npz").write_bytes(b"q.npy".join(Path("a.npz").read_bytes().rsplit(b"y.npy", 1)))
    with pytest.raises(DeployError, match="damaged"):
        open_samples("a.npz")
