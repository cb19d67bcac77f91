"""WAV, MATLAB and HDF5 files, and folders that have a file for each sample."""

import wave
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from PIL import Image
from scipy.io import savemat, wavfile

from snn_deploy import DeployError, Events
from snn_deploy.data import open_samples
from tests.data.reading import choices, holds, read

X = np.random.default_rng(0).normal(size=(6, 4, 3)).astype(np.float32)
Y = np.array([0, 0, 0, 1, 1, 2])
WORDS = np.array(["cat", "dog", "émeu"])[Y]
SOUND = np.array([0, 0.5, -0.5, -1, 0.25])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def save_wav(name, sound=SOUND, width=2, rate=8000):
    whole = (sound * 2 ** (8 * width - 1)).astype(int) + (128 if width == 1 else 0)
    with wave.open(made(name), "wb") as file:
        file.setparams((sound[0].size, width, rate, 0, "NONE", ""))
        file.writeframes(
            b"".join(n.to_bytes(width, "little", signed=width > 1) for n in whole.ravel().tolist())
        )
    return name


def save_h5(name, **arrays):
    with h5py.File(made(name), "w") as file:
        for key, values in arrays.items():
            file[key] = values
    return name


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_sound_lies_from_minus_one_to_one(width):
    holds(save_wav("a.wav", width=width), SOUND[None])


def test_stereo_and_float_sound():
    stereo = np.column_stack([SOUND, SOUND / 2])
    holds(save_wav("a.wav", stereo), stereo[None])
    wavfile.write("b.wav", 8000, SOUND.astype(np.float32))
    holds("b.wav", SOUND[None])


def test_clips_must_be_alike():
    save_wav("set/no/1.wav")
    save_wav("set/yes/1.WAV", SOUND[:3])
    Path("set/yes/notes.txt").write_text("by the window")
    with pytest.raises(DeployError, match=r"1.WAV has shape \(3,\).*set:length=5"):
        read("set")
    holds("set:length=4", [SOUND[:4], [*SOUND[:3], 0]], ["no", "yes"])
    save_wav("set/yes/1.WAV", rate=16000)
    for source in ("set", "set/*/1.*"):
        with pytest.raises(DeployError, match=r"16,000 Hz.*8,000 Hz"):
            read(source)


def test_damaged_sound_is_refused():
    whole = Path(save_wav("a.wav")).read_bytes()
    for data, cause in [(whole[:-2], "truncated"), (whole[:20] + b"\7" + whole[21:], "compressed audio")]:
        Path("a.wav").write_bytes(data)
        with pytest.raises(DeployError, match=cause):
            read("a.wav")
    for place in range(44):
        for byte in (b"\0", b"\xff"):
            Path("a.wav").write_bytes(whole[:place] + byte + whole[place + 1 :])
            try:
                assert read("a.wav")[0].size
            except DeployError as error:
                assert "a.wav" in str(error)


SAVERS = {
    "npy": np.save,
    "npz": lambda name, x: np.savez(name, frames=x),
    "pt": lambda name, x: torch.save(torch.tensor(x), name),
    "mat": lambda name, x: savemat(name, {"emg": x, "rate": 200}),
    "h5": lambda name, x: save_h5(name, signal=x),
    "csv": lambda name, x: np.savetxt(name, np.column_stack([range(4), x]), delimiter=",", header="t,a,b,c"),
    "txt": np.savetxt,
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_class_folders(suffix):
    for index, (x, word) in enumerate(zip(X, WORDS, strict=True)):
        SAVERS[suffix](made(f"set/{word}/{index}.{suffix}"), x)
    Path("set/README.txt").write_text("Three animals")
    holds("set", X, WORDS)


def test_files_in_class_folders_may_hold_several_samples_or_their_own_label():
    for word in set(WORDS):
        np.save(made(f"stacks/{word}/all.npy"), X[word == WORDS])
    with pytest.raises(DeployError, match="stacks:sample=first"):
        read("stacks")
    holds("stacks:sample=first", X, WORDS)
    for index in range(6):
        np.savez(made(f"people/{'ab'[index // 3]}/{index}.npz"), x=X[index], y=WORDS[index])
    holds("people", X, WORDS)


def test_a_folder_without_classes_is_asked_about():
    for index in range(2):
        np.save(made(f"set/{index}.npy"), X[index])
    one, several = choices("set")
    holds(one, X[:2])
    holds(several, np.concatenate(X[:2]))


@pytest.mark.parametrize("spelling", ["clip{}.csv", "C:\\data\\set\\clip{}.csv", "clip{}"])
def test_a_table_labels_files_by_their_names(spelling):
    numbers = [1, 10, 2, 3, 4, 5]
    for number, x in zip(numbers, X, strict=True):
        np.savetxt(made(f"set/clip{number}.csv"), x, delimiter=",")
    rows = [f"{spelling.format(number)},{word}\n" for number, word in zip(numbers, WORDS, strict=True)]
    Path("set/meta.csv").write_text("filename,animal\n" + "".join(rows[::-1]), "utf-8")
    holds("set", X, WORDS, labels="set/meta.csv")
    Path("set/meta.csv").write_text("".join(rows[1:]), "utf-8")
    with pytest.raises(DeployError, match=r"does not name set.clip1.csv"):
        read("set", labels="set/meta.csv")


def test_a_table_labels_images_and_knows_absent_classes():
    for name in "ab":
        Image.new("L", (2, 2)).save(made(f"set/{name}.png"))
    Path("y.txt").write_text("b.png\tcat\nc.png\tdog\na.png\temu\n")
    samples = open_samples("set", labels="y.txt")
    assert (read(samples)[1], samples.class_names.names) == (["emu", "cat"], ("cat", "dog", "emu"))


def test_labels_as_text_in_arrays_and_in_python():
    np.savez("a.npz", x=X, y=WORDS)
    np.save("x_test.npy", X)
    np.save("y_test.npy", np.char.encode(WORDS))
    save_h5("a.h5", x=X, y=WORDS.astype(object))
    for source in ("a.npz", "x_test.npy", "a.h5", (X, WORDS.tolist())):
        holds(source, X, WORDS)
    holds(X, X, WORDS, labels=WORDS.tolist())
    np.savez("a.npz", signals=X, kinds=Y)
    holds("a.npz:x=signals:label=kinds", X, Y)


def test_matlab_keeps_samples_first_or_last():
    savemat("first.mat", {"X": X, "y": Y[:, None]}, do_compression=True)
    savemat("last.mat", {"data": {"inputs": np.moveaxis(X, 0, -1), "targets": np.eye(3)[Y].T}})
    savemat("square.mat", {"X": X[:3], "y": Y[:3]})
    holds("first.mat", X, Y)
    holds("last.mat", X, Y)
    holds(choices("square.mat")[1], np.moveaxis(X[:3], -1, 0), Y[:3])


def test_matlab_cells_sparse_arrays_and_classes_from_one():
    cells = np.empty(6, object)
    cells[:] = list(X)
    sparse = scipy.sparse.csc_array(X[:, 0].astype(float))
    savemat("a.mat", {"trials": cells, "names": WORDS.astype(object), "fea": sparse, "gnd": Y + 1.0})
    holds("a.mat:x=trials:label=names", X, WORDS)
    holds("a.mat:fea", X[:, 0], list("111223"), labels="a.mat:gnd")
    assert "a.mat:x=trials:label=gnd" in choices("a.mat")


def test_files_that_matlab_wrote():
    """It packs whole doubles into bytes, which must not be taken for pixels."""
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    if not folder.is_dir():
        pytest.skip("this SciPy has no test data")
    cube = folder / "test3dmatrix_7.4_GLNX86.mat"
    assert open_samples(cube).dtype == np.float64
    holds(cube, np.arange(1, 25).reshape(2, 3, 4, order="F"))
    holds(folder / "testhdf5_7.4_GLNX86.mat", np.arange(9)[None] * np.pi / 4)
    with pytest.raises(DeployError, match="complex"):
        read(folder / "testcomplex_7.4_GLNX86.mat")


def test_matlab_7_3_stores_axes_in_reverse():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["X"], file["Y"], file["title"] = X.T, Y[None] * 1.0, np.array([[72], [105]], np.uint16)
        file["title"].attrs["MATLAB_class"] = np.bytes_("char")
    with Path("a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    holds("a.mat", X, Y)


def test_hdf5_with_splits_is_asked_about():
    save_h5("a.h5", **{"test/x": X, "test/y": Y, "train/x": X[:2], "train/y": Y[:2]})
    assert choices("a.h5") == ["a.h5:x=test/x:label=test/y", "a.h5:x=train/x:label=train/y"]
    holds("a.h5:test/x", X, Y)


def test_hdf5_is_read_in_parts(monkeypatch):
    monkeypatch.setattr("snn_deploy.data.hdf5._BLOCK_BYTES", 1)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=np.moveaxis(X, 0, -1), chunks=(2, 3, 4), compression="gzip")
        file["label"] = Y
    holds("a.h5", X, Y)


def test_hdf5_that_declares_more_than_it_holds_or_links_elsewhere():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("unwritten", (10**6, 10**6), "f4", chunks=(1, 100))
        file["linked"] = h5py.ExternalLink(save_h5("other.h5", x=X), "x")
    for key, cause in [("unwritten", "not written"), ("linked", "has no array linked")]:
        with pytest.raises(DeployError, match=cause):
            read(f"a.h5:{key}")


def test_one_recording_in_hdf5():
    columns = {"x": [1, 0], "y": [0, 0], "t": [0, 1500], "p": [1, 0]}
    save_h5("set/a/1.h5", **{f"events/{key}": values for key, values in columns.items()})
    save_h5("set/b/1.h5", **{"CD/events": np.rec.fromarrays(columns.values(), names=list(columns))})
    frames = [[[[0, 0]], [[0, 1]]], [[[1, 0]], [[0, 0]]]]
    holds(Events("set", (2, 1, 2), 2, bin="1ms"), [frames] * 2, ["a", "b"])


def test_a_zeroed_sector_in_hdf5_is_refused():
    """The library would loop for ever."""
    with h5py.File("a.h5", "w") as file:
        for key in ("times", "units"):
            file.create_dataset(f"spikes/{key}", 40, h5py.vlen_dtype("u2"))[:] = [np.arange(12)] * 40
    data = bytearray(Path("a.h5").read_bytes())
    start = data.index(b"GCOL") + 512
    data[start : start + 512] = bytes(512)
    Path("a.h5").write_bytes(data)
    with pytest.raises(DeployError, match=r"a.h5: it is truncated or damaged"):
        Events("a.h5", 12, 4)


def test_a_matlab_file_that_crashes_scipy_is_refused():
    for name in ("set/a/1.mat", "set/b/1.mat", "set/b/2.mat"):
        savemat(made(name), {"x": np.ones((2, 3))})
    data = bytearray(Path("set/b/1.mat").read_bytes())
    data[176] = 8  # the type of the values; MATLAB reserves this one
    Path("set/b/1.mat").write_bytes(data)
    with pytest.raises(DeployError, match=r"b.1.mat: it is truncated or damaged"):
        read("set")


def test_recordings_with_labels_as_text():
    events = np.array([[0, 0, 10, 1], [1, 0, 1500, 0]])
    np.savez("a.npz", events, events, labels=["wave", "clap"])
    for source in ("a.npz", ([events, events], ["wave", "clap"])):
        assert read(Events(source, (2, 1, 2), 2, bin="1ms"))[1] == ["wave", "clap"]
