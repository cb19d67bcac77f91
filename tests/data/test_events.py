import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from snn_deploy.data import Events, open_samples
from snn_deploy.data.events import recording
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.errors import DeployError

ROW = np.dtype([(field, int) for field in "xytp"])
SENSOR = (2, 4, 5)
FRAMES = np.random.default_rng(0).poisson(0.3, (6, 8, *SENSOR))
LABELS = np.array([0, 0, 1, 1, 2, 2])


def events_of(frames):
    places = np.repeat(np.argwhere(frames), frames[frames > 0], axis=0)
    rows = np.empty(len(places), ROW)
    rows["t"], rows["p"], rows["y"], rows["x"] = places.T
    rows["t"] = rows["t"] * 1000 + np.random.default_rng(0).choice([0, 500, 999], len(rows))
    return rows


def plain(rows):
    return np.column_stack([rows[field] for field in "xytp"])


def as_bin(rows):
    words = rows["x"] << 32 | rows["y"] << 24 | rows["p"] << 23 | rows["t"]
    return b"".join(int(word).to_bytes(5, "big") for word in words)


def read(source, sensor=SENSOR, steps=8, **options):
    with collecting() as warnings:
        batches = list(Events(source, sensor, steps, **{"bin": "1ms"} | options).batches(4, temporal=True))
    y = None if batches[0].y is None else np.concatenate([batch.y for batch in batches])
    return np.concatenate([batch.x for batch in batches]), y, warnings


RECORDINGS = [events_of(frames) for frames in FRAMES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("événements")
    for index, (rows, label) in enumerate(zip(RECORDINGS, LABELS, strict=True)):
        for kind in ("bin", "npy", "npz"):
            (folder / kind / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / f"bin/{label}/{index}.bin").write_bytes(as_bin(rows))
        np.save(folder / f"npy/{label}/{index}.npy", np.asfortranarray(plain(rows)) if index % 2 else rows)
        columns = {field: rows[field] for field in "xytp"}
        np.savez(folder / f"npz/{label}/{index}.npz", **columns)
        np.savez(folder / f"part{index}.npz", **({"events": rows} if index % 2 else columns), label=label)
    np.savez_compressed(folder / "all.npz", *RECORDINGS, y=LABELS)
    with h5py.File(folder / "shd.h5", "w") as file:
        times = file.create_dataset("spikes/times", 6, h5py.vlen_dtype(np.float32))
        units = file.create_dataset("spikes/units", 6, h5py.vlen_dtype(np.uint16))
        for index, rows in enumerate(RECORDINGS):
            times[index], units[index] = rows["t"] / 1e6, rows["x"]
        file["labels"] = LABELS.astype(np.uint16)
    return folder


@pytest.mark.parametrize("name", ["bin", "npy", "npz", "all.npz", "part*.npz", "shd.h5"])
def test_every_file_gives_the_frames_that_it_was_made_from(folder, name):
    expected = FRAMES.sum((2, 3)) if name == "shd.h5" else FRAMES
    x, y, warnings = read(folder / name, expected.shape[2:])
    np.testing.assert_array_equal(x, expected)
    assert (y.tolist(), warnings) == (LABELS.tolist(), [])
    some = next(Events(folder / name, expected.shape[2:], 8, bin=0.001).spread(2).batches(2, temporal=True))
    assert [(expected == each).all(tuple(range(1, x.ndim))).argmax() // 3 for each in some.x] == [0, 1]


class Stream(IterableDataset):
    def __iter__(self):
        return ({"events": rows, "label": label} for rows, label in zip(RECORDINGS, LABELS, strict=True))


@pytest.mark.parametrize(
    "source",
    [
        list(zip(RECORDINGS, LABELS, strict=True)),
        (RECORDINGS, LABELS),
        ([torch.tensor(plain(rows)) for rows in RECORDINGS], LABELS.tolist()),
        ([plain(rows) * [1, 1, 1, 2] - [0, 0, 0, 1] for rows in RECORDINGS], LABELS),
        ([(plain(rows) / [1, 1, 1e6, 1]).astype(np.float32) for rows in RECORDINGS], LABELS),
        Stream(),
    ],
    ids=["pairs", "pair", "tensors", "signed polarity", "seconds", "stream"],
)
def test_python_objects(source):
    x, y, _ = read(source)
    np.testing.assert_array_equal(x, FRAMES)
    np.testing.assert_array_equal(y, LABELS)


def test_recordings_are_padded_or_cut_and_the_loss_is_stated():
    x, _, warnings = read([*RECORDINGS, RECORDINGS[0][:0]], steps=10)
    np.testing.assert_array_equal(x, np.pad(FRAMES, [(0, 1), (0, 2), *[(0, 0)] * 3]))
    assert not warnings
    x, _, [warning] = read(RECORDINGS, steps=5, limit=3)
    np.testing.assert_array_equal(x, FRAMES[:3, :5])
    assert warning.startswith(f"{100 * FRAMES[:3, 5:].sum() / FRAMES[:3].sum():.3g}% of the events")


def test_without_a_bin_each_recording_is_cut_into_equal_parts():
    x, _, _ = read(RECORDINGS, steps=3, bin=None)
    for frames, rows in zip(x, RECORDINGS, strict=True):
        assert frames.sum((1, 2, 3)).tolist() == np.histogram(rows["t"], 3, (0, rows["t"].max()))[0].tolist()


@pytest.mark.parametrize("width", ["1ms", None])
def test_times_of_the_calendar(width):
    rows = plain(RECORDINGS[0]) - [0, 0, RECORDINGS[0]["t"].min(), 0]
    late = rows + np.array([0, 0, 1_700_000_000_000_000, 0])
    np.testing.assert_array_equal(read(late, bin=width, from_first_event=True)[0], read(rows, bin=width)[0])
    with pytest.raises(DeployError, match=r"from.first.event"):
        read(late, bin=width)


@pytest.mark.parametrize(
    ("unit", "times"),
    [("us", lambda t: t + 0.0), ("ms", lambda t: t // 1000), ("ms", lambda t: t / 1000)],
    ids=["float us", "integer ms", "float ms"],
)
def test_times_in_another_unit_are_refused_until_it_is_given(unit, times):
    recordings = [{field: rows[field] for field in "xyp"} | {"t": times(rows["t"])} for rows in RECORDINGS]
    with pytest.raises(DeployError, match=r"time.unit"):
        read(recordings)
    x, _, warnings = read(recordings, time_unit=unit)
    np.testing.assert_array_equal(x, FRAMES)
    assert not warnings
    assert read(recordings, bin=None)[0].sum() == FRAMES.sum()  # equal bins need no unit


def test_the_start_of_each_recording_may_be_taken_once_the_unit_is_known(folder):
    with pytest.raises(DeployError, match=r"time.unit"):
        read(RECORDINGS, steps=2)
    for x, _, [warning] in (read(RECORDINGS, steps=2, time_unit="us"), read(folder / "bin", steps=2)):
        np.testing.assert_array_equal(x, FRAMES[:, :2])
        assert "were dropped" in warning
    with pytest.raises(DeployError, match=r"leave out .*time.unit"):
        read(folder / "bin", time_unit="ms")
    with pytest.raises(DeployError, match="would be dropped"):
        read([plain(rows) + np.array([0, 0, 1, 0]) for rows in RECORDINGS], time_unit="s")


def test_a_stray_stamp_is_refused_where_it_would_move_the_bins():
    late, early = plain(RECORDINGS[1]), plain(RECORDINGS[1]) + np.array([0, 0, 10**9, 0])
    late[-1, 2], early[0, 2] = 2**32 - 1, 0
    for stray, options in ((late, {"bin": None}), (early, {"from_first_event": True})):
        with pytest.raises(DeployError, match=r"recording 1 .* far from its other events"):
            read([RECORDINGS[0], stray, RECORDINGS[2]], **options)
    assert read([late])[0].sum() == FRAMES[1].sum() - 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([RECORDINGS[0], np.array([[5, 0, 0, 0]])], {}, "recording 1 of the data has an event at x = 5"),
        (np.array([[0, -1, 10**9, 0]]), {}, "y = -1, outside the sensor 2,4,5"),
        (np.array([[0.5, 0, 0, 0]]), {}, "x = 0.5"),
        (np.array([[0, 0, 0, 2]]), {}, "p = 2"),
        (np.array([[0, 0, -1, 0]]), {}, "before time 0"),
        (np.array([[0, 0, np.nan, 0]]), {}, "not finite"),
        ({"x": [1], "t": [1]}, {}, "has no y"),
        ({"x": [1, 2], "t": [1]}, {}, "one number an event"),
        (FRAMES, {}, "frames already"),
        ([], {}, "no samples"),
        (RECORDINGS, {"bin": "5"}, "with its unit"),
        (RECORDINGS, {"steps": 10**6}, "from 1 to 100,000"),
        (RECORDINGS, {"sensor": (2, 10**5, 10**5)}, "2 GiB a sample"),
    ],
)
def test_bad_events(source, options, message):
    with pytest.raises(DeployError, match=message):
        read(source, **options)


@pytest.mark.parametrize("name", ["bin", "bin/0/0.bin", "npy/0/0.npy", "part0.npz", "shd.h5"])
def test_events_given_as_plain_data_ask_for_the_sensor(folder, name):
    with pytest.raises(DeployError, match="sensor"):
        open_samples(folder / name)


SINGLE = ["bin/0/0.bin", "npy/0/0.npy", "npy/0/1.npy", "part0.npz", "part1.npz", "all.npz", "shd.h5"]


@pytest.mark.parametrize("name", SINGLE)
def test_too_many_events_are_refused(folder, monkeypatch, name):
    monkeypatch.setattr(recording, "MAX_EVENTS", 20)
    with pytest.raises(DeployError, match="the limit is 20"):
        read(folder / name)


@pytest.mark.parametrize("name", [*SINGLE[:-1], pytest.param("shd.h5", marks=pytest.mark.slow)])
def test_fuzzed_files_are_read_or_refused(folder, tmp_path, name):
    whole, rng = (folder / name).read_bytes(), np.random.default_rng(0)
    for trial in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(-150, 250, 2)] = rng.integers(0, 256, 2)
        path = tmp_path / f"{trial}{(folder / name).suffix}"
        path.write_bytes(data[: None if trial % 4 else rng.integers(len(data))])
        try:
            assert read(path, 5 if name == "shd.h5" else SENSOR)[0].min() >= 0
        except DeployError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_a_huge_declared_recording_in_hdf5_is_refused_unread(tmp_path, chunks):
    with h5py.File(path := tmp_path / "huge.h5", "w") as file:
        for key in ("times", "units"):
            column = file.create_dataset(f"spikes/{key}", 4, h5py.vlen_dtype(np.uint16), chunks=chunks)
            for index in range(4):
                column[index] = np.zeros(0x1234 if index == 3 else 1)
    assert read(path, 5)[0].sum() == 0x1234 + 3
    path.write_bytes(path.read_bytes().replace(b"\x34\x12\0\0", b"\x34\x12\0\x7f"))
    with pytest.raises(DeployError, match=r"recording 3 of .* the limit is"):
        read(path, 5)


def test_memory_does_not_grow_with_the_recordings():
    def peak(count):
        tracemalloc.start()
        for _ in Events([RECORDINGS[0]] * count, (2, 34, 34), 8).batches(4, temporal=True):
            pass
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(200) < 1.2 * peak(20)


def test_real_recordings(test_data):
    [x], _, warnings = read(test_data / "nmnist_sample.bin", (2, 34, 34), 312)
    assert (x.sum(), x[:, 1].sum(), warnings) == (4325, 2145, [])
    assert x[0].any()
    assert x[311].any()
    frames = np.load(test_data / "nmnist_test_1ms.npz")["x"][:8]
    np.testing.assert_array_equal(read(list(map(events_of, frames)), (2, 34, 34), 300)[0], frames)


@pytest.mark.parametrize(
    "seconds",
    [
        lambda t: t * 1e-6,
        lambda t: t.astype(np.float32) * np.float32(1e-6),
        lambda t: 1468939993.067416 + t * 1e-6,
        lambda t: (1468939993.067416 + t * 1e-6) - 1468939993.067416,
    ],
    ids=["product", "float32", "calendar", "offset taken off"],
)
@pytest.mark.parametrize("width", ["1ms", np.float32(0.001), 1.1 - 1.099])
def test_float_seconds_on_a_bins_edge_start_that_bin(seconds, width):
    events = {"t": seconds(np.arange(3000) * 1000), "x": np.zeros(3000, int)}
    assert (read([events], 1, 3000, bin=width, from_first_event=True)[0] == 1).all()


def test_times_finer_than_a_microsecond_are_not_rounded():
    events = {"t": np.array([0.0004444444, 0.0009999]), "x": np.zeros(2, int)}
    assert read([events], 1, 2)[0].ravel().tolist() == [2, 0]


def test_audio_takes_tonics_sensor_size_backwards():
    audio = [{"t": rows["t"], "x": rows["x"], "p": np.ones(len(rows), int)} for rows in RECORDINGS]
    np.testing.assert_array_equal(read(audio, (1, 1, 5))[0], FRAMES.sum((2, 3), keepdims=True))


def test_rows_with_time_last_are_refused_even_where_polarity_is_not_used():
    with pytest.raises(DeployError, match=r"rows of \(x, y, p, t\)"):
        read([plain(RECORDINGS[0])[:, [0, 1, 3, 2]]], SENSOR[1:], bin=None)


def test_dropped_events_are_stated_to_a_reader_that_stops_early():
    with collecting() as warnings:
        next(Events(RECORDINGS, SENSOR, 5, bin="1ms").batches(6, temporal=True))
    assert "were dropped" in warnings[0]


@pytest.mark.parametrize("pattern", ["bin/*/*.bin", "**/*.bin"])
def test_a_pattern_may_span_folders(folder, pattern):
    np.testing.assert_array_equal(read(folder / pattern)[0], FRAMES)


def test_what_else_a_folder_of_classes_holds_is_named(tmp_path):
    for name in ("a", "b", "c"):
        (tmp_path / name).mkdir()
    for name in ("b/0.bin", "c/0.bin", "loose.bin"):
        (tmp_path / name).write_bytes(as_bin(RECORDINGS[0]))
    _, y, (loose,) = read(tmp_path)
    assert y.tolist() == [1, 2]
    assert "loose.bin" in loose
