import gzip
import hashlib
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import sampan as sp
from sampan.compat.vision import datasets
from sampan.compat.vision import transforms as T

pytestmark = pytest.mark.on_numpy

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
DIGITS, LABELS = PIXELS[:, 0, :28, :28], [3, 1, 4, 1]


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_mnist(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, _ in datasets.MNIST.resources:
        array = DIGITS if "images" in name else np.uint8(LABELS)
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / name).write_bytes(gzip.compress(header + array.tobytes()))


def write_cifar(root, kind, protocol=4):
    (folder := root / kind.base_folder).mkdir()
    key = kind.meta["key"]
    batch = {"data": PIXELS.reshape(4, -1), key.replace("_names", "s"): LABELS}
    for name in (*kind._train_files, kind._test_file):
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({key: list("abcde")}, protocol))
    return folder


def test_mnist_on_disk(tmp_path):
    with pytest.raises(RuntimeError, match="Dataset not found"):
        datasets.KMNIST(tmp_path)
    write_mnist(tmp_path / "KMNIST" / "raw")
    data = datasets.KMNIST(tmp_path, train=False)
    assert (len(data), data.targets.dtype, data.class_to_idx["ki"]) == (4, sp.int64, 1)
    assert (data[2][0].mode, data[2][1]) == ("L", 4)
    np.testing.assert_array_equal(data[2][0], DIGITS[2])

    data = datasets.KMNIST(tmp_path, True, T.Compose([T.ToTensor()]), str)
    data.data, data.targets = data.data[data.targets == 1], [7, 8]
    image, label = pickle.loads(pickle.dumps(data))[sp.tensor(1)]
    assert (len(data), label) == (2, "8")
    np.testing.assert_array_equal(image.numpy(), DIGITS[3:] / np.float32(255), strict=True)


def test_mnist_is_downloaded_once_and_checked(tmp_path, served):
    folder, address = served
    write_mnist(folder)

    class Digits(datasets.MNIST):
        mirrors = (f"{address}absent/", address)

    with pytest.raises(RuntimeError, match=r"(?s)404.*came damaged"):
        Digits(tmp_path, download=True)
    assert not os.listdir(tmp_path / "Digits" / "raw")
    Digits.resources = [(name, md5(folder / name)) for name, _ in Digits.resources]
    assert Digits(tmp_path, download=True).targets.tolist() == LABELS
    Digits.mirrors = ()
    np.testing.assert_array_equal(Digits(tmp_path, download=True).data.numpy(), DIGITS)


def test_emnist_is_taken_from_its_archive(tmp_path):
    write_mnist(raw := tmp_path / "EMNIST" / "raw")
    with zipfile.ZipFile(raw / "gzip.zip", "w") as archive:
        for path in raw.glob("train-*"):
            archive.write(path, f"gzip/emnist-balanced-{path.name}")
    data = datasets.EMNIST(tmp_path, "balanced", download=True)
    assert (data.targets.tolist(), len(data.classes), data.classes[38]) == (LABELS, 47, "d")


@pytest.mark.parametrize(
    ("kind", "protocol", "batches"), [(datasets.CIFAR10, 2, 5), (datasets.CIFAR100, 4, 1)]
)
def test_cifar_is_downloaded_and_read(tmp_path, served, kind, protocol, batches):
    folder, address = served
    with tarfile.open(folder / kind.filename, "w:gz") as archive:
        archive.add(write_cifar(folder, kind, protocol), kind.base_folder)

    class Local(kind):
        url, tgz_md5 = address + kind.filename, md5(folder / kind.filename)

    data = Local(tmp_path, download=True)
    assert (data.targets, data.classes) == (LABELS * batches, list("abcde"))
    np.testing.assert_array_equal(data[-1][0], PIXELS[-1].transpose(1, 2, 0))
    image, label = Local(tmp_path, False, T.ToTensor())[2]
    np.testing.assert_array_equal(image.numpy(), PIXELS[2] / np.float32(255))
    assert label == 4


def test_cifar_runs_no_code(tmp_path):
    folder = write_cifar(tmp_path, datasets.CIFAR100)
    (folder / "train").write_bytes(pickle.dumps({"data": os.getcwd}))
    with pytest.raises(ValueError, match="runs no code"):
        datasets.CIFAR100(tmp_path)


def test_image_folders(tmp_path):
    for name in ("dog/b.png", "dog/a.PNG", "cat/young/c.bmp"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(DIGITS[0]).save(tmp_path / name)
    (tmp_path / "dog" / "notes.txt").touch()
    data = datasets.ImageFolder(tmp_path, T.PILToTensor())
    assert [os.path.basename(path) for path, _ in data.imgs] == ["c.bmp", "a.PNG", "b.png"]
    assert (data.classes, data.targets) == (["cat", "dog"], [0, 1, 1])
    np.testing.assert_array_equal(data[1][0].numpy(), [DIGITS[0]] * 3)
    with pytest.raises(FileNotFoundError, match="class 'cat'"):
        datasets.DatasetFolder(tmp_path, os.path.getsize, (".txt",))
    texts = datasets.DatasetFolder(tmp_path, os.path.getsize, (".txt",), allow_empty=True)
    assert list(texts) == [(0, 1)]


def test_fake_data_depends_only_on_the_position():
    first, second = (list(datasets.FakeData(3, (3, 4, 5), random_offset=n)) for n in (0, 1))
    assert first[1:] == second[:2] != first[:2]
    assert first[0][0].size == (5, 4)
