import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from snn_deploy.data import check_labels, open_samples
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.errors import DeployError

X = np.random.default_rng(0).integers(0, 256, (7, 3, 32, 32), np.uint8)
Y = np.array([0, 0, 1, 1, 1, 2, 2])
SCALED = X.astype(np.float32) / 255


def read(source, temporal=False, shape=None, **options):
    batches = list(open_samples(source, **options).batches(3, temporal=temporal, shape=shape))
    assert all(len(batch.x) == 3 for batch in batches[:-1])
    assert all(batch.x.dtype == np.float32 and batch.x.flags.c_contiguous for batch in batches)
    labels = None if batches[0].y is None else np.concatenate([batch.y for batch in batches])
    return np.concatenate([batch.x for batch in batches]), labels


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("données à lire")
    np.savez(folder / "plain.npz", x=X, y=Y)
    np.savez_compressed(folder / "named.npz", images=np.asfortranarray(X), labels=np.eye(3)[Y])
    np.savez(folder / "last.npz", x=X.transpose(0, 2, 3, 1), y=Y[:, None].astype(">f4"))
    np.save(folder / "x_test.npy", X)
    np.save(folder / "y_test.npy", Y)
    torch.save((torch.tensor(X), torch.tensor(Y)), folder / "pair.pt")
    torch.save({"data": X, "targets": Y.tolist()}, folder / "dict.pt")
    torch.save(TensorDataset(torch.tensor(X), torch.tensor(Y)), folder / "set.pt")
    for suffix, pack in (("", bytes), (".gz", gzip.compress)):
        (folder / f"t-images-idx3-ubyte{suffix}").write_bytes(pack(idx(X)))
        (folder / f"t-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(Y)))
    records = np.column_stack([Y + 5, Y, X.reshape(7, -1)]).astype(np.uint8)
    records.tofile(folder / "cifar100.bin")
    records[:4, 1:].tofile(folder / "batch_1.bin")
    records[4:, 1:].tofile(folder / "batch_2.bin")
    for number, (image, label) in enumerate(zip(X, Y, strict=True)):
        (place := folder / "images" / f"class {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(place / f"{number}.PNG")
    (folder / "images/.ipynb_checkpoints").mkdir()
    (folder / "sets.py").write_text(
        "import pathlib, torch\n"
        "class Set:\n"
        "    x, y = torch.load(pathlib.Path(__file__).with_name('pair.pt'))\n"
        "    def __len__(self): return 7\n"
        "    def __getitem__(self, i): return self.x[i], int(self.y[i])\n"
        "def loader(): return torch.utils.data.DataLoader(Set(), 2)\n"
        "class Broken(Set):\n"
        "    def __getitem__(self, i): return 1 / 0\n"
    )
    return folder


FILES = [
    "plain.npz",
    "named.npz",
    "last.npz",
    "x_test.npy",
    "pair.pt",
    "dict.pt",
    "set.pt",
    "t-images-idx3-ubyte",
    "t-images-idx3-ubyte.gz",
    "cifar100.bin",
]


@pytest.mark.parametrize("name", [*FILES, "batch_*.bin", "images", "sets.py:Set", "sets.py:loader"])
def test_every_form_gives_the_same_samples(folder, name):
    samples = open_samples(f"{folder}/{name}")
    assert (samples.count, samples.labelled) == (7, True)
    assert samples.likely_shapes(temporal=False)[0] == (3, 32, 32)
    for _ in range(2):
        x, y = read(samples, shape=(3, 32, 32))
        np.testing.assert_array_equal(x, SCALED)
        np.testing.assert_array_equal(y, Y, strict=True)
    np.testing.assert_array_equal(read(f"{folder}/{name}", limit=4)[1], Y[:4])


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": x, "label": y} for x, y in zip(X, Y, strict=True))


@pytest.mark.parametrize(
    "source",
    [
        (X, Y),
        [X, Y],
        (torch.tensor(X), Y.tolist()),
        list(zip(X, Y, strict=True)),
        Stream(),
        DataLoader(Stream(), 2),
        Subset(TensorDataset(torch.tensor(X), torch.tensor(Y)), range(7)),
    ],
    ids=lambda source: type(source).__name__,
)
def test_python_objects(source):
    x, y = read(source)
    np.testing.assert_array_equal(x, SCALED)
    np.testing.assert_array_equal(y, Y)
    assert open_samples(source).count in (7, None)


def test_a_shuffled_loader_keeps_one_order_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    samples = open_samples(
        DataLoader(TensorDataset(torch.rand(0).new_ones(20, 1), torch.arange(20)), 4, True)
    )
    first, second = read(samples)[1], read(samples)[1]
    assert first.tolist() == second.tolist() != sorted(first)
    assert torch.equal(before, torch.get_rng_state())


def test_labels_given_apart_take_the_place_of_those_in_the_file(folder):
    assert read(X)[1] is None
    assert read(X, labels=folder / "y_test.npy")[1].tolist() == Y.tolist()
    assert read(folder / "plain.npz", labels=Y[::-1])[1].tolist() == Y[::-1].tolist()


def test_normalisation_follows_the_channels():
    mean, std = np.float32([0.1, 0.2, 0.3]), np.float32([0.5, 1, 2])
    expected = (SCALED - mean[:, None, None]) / std[:, None, None]
    last = X.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(read(last, shape=(3, 32, 32), mean=mean, std=std)[0], expected)
    np.testing.assert_array_equal(read(last, mean=mean, std=std)[0], expected.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(read(X, shape=(3072,), mean=mean, std=std)[0], expected.reshape(7, -1))


def test_the_callers_array_is_never_changed():
    x = SCALED.copy()
    read(x, mean=1, std=2)
    np.testing.assert_array_equal(x, SCALED)


def test_temporal_values_are_taken_as_they_are():
    events = X.reshape(7, 6, 16, 16, 2)
    np.testing.assert_array_equal(read(events, True, (6, 2, 16, 16))[0], np.moveaxis(events, -1, 2))
    assert not open_samples(events).holds_counts()
    assert open_samples(events // 200 * 3).holds_counts()
    counts = np.ones((3, 4, 2))
    assert open_samples(counts).holds_counts()
    counts[-1, -1, -1] = 0.5
    assert not open_samples(counts).holds_counts()


def test_a_grey_image_gains_its_channel():
    assert open_samples(X[:, 0]).likely_shapes(False) == [(1, 32, 32), (32, 32), (1024,)]
    np.testing.assert_array_equal(read(X[:, 0], shape=(1, 32, 32))[0], SCALED[:, :1])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (X, {"shape": (1, 28, 28)}, r"\(3, 32, 32\), but the model takes \(1, 28, 28\)"),
        (X, {"shape": (32, 32)}, "--temporal"),
        (X, {"shape": (4, 32, 32), "temporal": True}, "needs 4 steps"),
        (X.transpose(0, 2, 3, 1), {"shape": (3072,)}, "but the model takes"),
        (X[:0], {}, "no samples"),
        (np.array([[1.0], [1], [1], [1], [np.nan]]), {}, "sample 4 of the data holds NaN"),
        (np.array([[1e300]]), {}, "infinite"),
        (np.array([["a"]]), {}, "real numbers"),
        ((X, Y[:5]), {}, "7 samples but 5 labels"),
        ((X, Y + np.nan), {}, "targets of the data hold NaN"),
        (X, {"mean": [0, 0]}, "--mean has 2 values"),
        (X, {"std": 0}, "above zero"),
        ([(np.ones(2), 0), (np.ones(3), 1)], {}, "pad or cut all to one length"),
        ({"a": X, "b": Y}, {}, "holds a, b"),
        (3, {}, "give an array"),
        ("nowhere.npz", {}, "no file"),
    ],
)
def test_bad_data(source, options, message):
    with pytest.raises(DeployError, match=message):
        read(source, **options)


def test_labels_out_of_range():
    check_labels(Y, 3)
    with pytest.raises(DeployError, match="label 2, but the model has 2 classes"):
        check_labels(Y, 2)


def test_an_error_in_a_dataset_shows_its_line(folder):
    with pytest.raises(DeployError, match=r"ZeroDivisionError(.|\n)*sets.py, line 8\n.*1 / 0"):
        read(f"{folder}/sets.py:Broken")


def test_images_of_different_sizes(tmp_path):
    for side in (4, 5):
        Image.new("L", (side, side)).save(tmp_path / f"{side}.png")
    with pytest.raises(DeployError, match=r"5\.png is 5x5"):
        read(tmp_path)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]))
    with pytest.raises(DeployError, match="type object"):
        read(tmp_path / "objects.npz")


@pytest.mark.parametrize(("shape", "message"), [((10, 2**40), "limits"), ((2**20, 2**20), "truncated")])
def test_a_huge_declared_array_is_refused_unread(tmp_path, shape, message):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(DeployError, match=message):
        read(tmp_path / "huge.npz")


def test_a_compressed_archive_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros((4000, 10_000), np.uint8))
    tracemalloc.start()
    count = sum(len(batch.x) for batch in open_samples(tmp_path / "large.npz").batches(20, temporal=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < 4_000_000


@pytest.mark.parametrize("name", FILES)
def test_fuzzed_files_are_read_or_refused(folder, tmp_path, name):
    whole, path, rng = (folder / name).read_bytes(), tmp_path / name, np.random.default_rng(0)
    for keep in (0, 3, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:keep])
        with pytest.raises(DeployError):
            read(path)
    for _ in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(-150, 250, 2)] = rng.integers(0, 256, 2)  # headers lie at both ends
        path.write_bytes(data)
        try:
            assert np.isfinite(read(path)[0]).all()
        except DeployError as error:
            assert name in str(error)


def test_float64_is_normalised_before_it_is_narrowed():
    wanted = np.random.default_rng(0).standard_normal((7, 5))
    np.testing.assert_allclose(read(48.137 + 1e-5 * wanted, mean=48.137, std=1e-5)[0], wanted, atol=1e-6)


def test_one_folder_gives_no_labels(tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "images/0.png")
    assert read(tmp_path)[1] is None


@pytest.mark.parametrize("steps", [4, 6])
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_time_first_loader_is_noticed_even_when_batch_and_steps_are_equal(steps, batch_first):
    def padded(rows):
        x, y = zip(*rows, strict=True)
        return torch.nn.utils.rnn.pad_sequence(x, batch_first), torch.tensor(y)

    sequences = torch.rand(7, steps, 2)
    with collecting() as warnings:
        x, y = read(DataLoader(list(zip(sequences, Y, strict=True)), 4, collate_fn=padded), temporal=True)
    np.testing.assert_array_equal(x, sequences)
    np.testing.assert_array_equal(y, Y)
    assert len(warnings) == (not batch_first)


def test_the_limit_on_steps_holds_for_data():
    with pytest.raises(DeployError, match="from 1 to 100,000"):
        read(np.zeros((1, 100_001, 1)), temporal=True)


def test_the_stated_preprocessing_is_what_the_batches_had():
    stored = X.transpose(0, 2, 3, 1)
    samples = open_samples(stored, mean=[0.5, 0.25, 0], std=2)
    stated = samples.preprocessing(temporal=False, shape=(3, 32, 32))
    assert (stated.frame, stated.channels_moved_first, stated.divisor) == ((3, 32, 32), True, 255)
    [batch] = samples.batches(7, temporal=False, shape=(3, 32, 32))
    assert np.array_equal(batch.x, (SCALED - np.float32(stated.mean)) / np.float32(stated.std))
    assert np.array_equal(batch.x, (SCALED - np.float32([0.5, 0.25, 0])[:, None, None]) / 2)


def test_samples_that_are_open_take_the_keywords_too():
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    opened = open_samples(x, limit=4)
    again = open_samples(opened, limit=3, mean=1, std=2)
    assert (again.count, opened.count, open_samples(opened, limit=5).count) == (3, 4, 4)
    np.testing.assert_array_equal(next(again.batches(9, temporal=False)).x, (x[:3] - 1) / 2)
    with pytest.raises(DeployError, match="normalised already"):
        open_samples(again, mean=1)
    with pytest.raises(DeployError, match="open already"):
        open_samples(opened, labels=np.arange(6))
