"""`torchvision.datasets`, in its folders. Only a download has its checksum tested."""

from __future__ import annotations

import gzip
import operator
import os
import string
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sampan.compat.vision import files
from sampan.compat.vision.functional import copied, to_pil_image, values_of
from sampan.compat.vision.transforms import Compose, ToTensor
from sampan.core.tensor import Tensor
from sampan.data.images.arrays import idx_array
from sampan.formats.weights.binary import Allowance
from sampan.formats.weights.pickles import KNOWN, Call, Unpickler, find_arrays
from sampan.ir.node import Array
from sampan.untrusted import within
from sampan.utils.data import Dataset

__all__ = [
    *("CIFAR10", "CIFAR100", "EMNIST", "IMG_EXTENSIONS", "KMNIST", "MNIST", "DatasetFolder"),
    *("FakeData", "FashionMNIST", "ImageFolder", "VisionDataset", "default_loader"),
    *("find_classes", "has_file_allowed_extension", "is_image_file", "make_dataset", "pil_loader"),
]

IMG_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

Transform = Callable[..., Any] | None


class VisionDataset(Dataset[Any]):
    def __init__(
        self,
        root: Any = None,
        transforms: Transform = None,
        transform: Transform = None,
        target_transform: Transform = None,
    ) -> None:
        is_separate = transform is not None or target_transform is not None
        if is_separate and transforms is not None:
            raise ValueError("give transforms, or transform and target_transform, but not both")
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.transform, self.target_transform = transform, target_transform
        self.transforms = self._transformed if is_separate else transforms

    def _transformed(self, image: Any, target: Any) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __repr__(self) -> str:
        facts = {"Number of datapoints": len(self), "Root location": self.root}
        facts |= {"Transform": self.transform, "Target transform": self.target_transform}
        lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
        return "\n    ".join([f"Dataset {type(self).__name__}", *lines])


class _InMemory(VisionDataset):
    """Programs may replace `data` and `targets`, as by a part of them."""

    data: Any
    targets: Any
    classes: list[str]

    def __init__(
        self,
        root: str | Path,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, None, transform, target_transform)
        self.train = train
        if download:
            self.download()
        if missing := self._missing():
            raise RuntimeError(f"Dataset not found: {missing[0]} is absent; use download=True")
        self._load()
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}

    def download(self) -> None:
        raise NotImplementedError

    def _missing(self) -> list[Path]:
        raise NotImplementedError

    def _load(self) -> None:
        raise NotImplementedError

    def _image(self, index: int) -> Any:
        pixels = values_of(self.data)[index] if type(self.data) is Tensor else self.data[index]
        first: Any = self.transform
        if type(first) is Compose and first.transforms:
            first = first.transforms[0]
        # ToTensor makes the same of the array, and the way through Pillow would double the time.
        return values_of(pixels) if type(first) is ToTensor else Image.fromarray(values_of(pixels))

    def __len__(self) -> int:
        return len(self.data)


class MNIST(_InMemory):
    mirrors: ClassVar = ["https://ossci-datasets.s3.amazonaws.com/mnist/"]
    resources: ClassVar = [
        ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    ]
    _names = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
    classes = [f"{digit} - {name}" for digit, name in enumerate(_names)]  # noqa: RUF012

    train_data = test_data = property(operator.attrgetter("data"))
    train_labels = test_labels = property(operator.attrgetter("targets"))

    @property
    def raw_folder(self) -> str:
        return os.path.join(self.root, type(self).__name__, "raw")

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        index = operator.index(index)
        targets = values_of(self.targets) if type(self.targets) is Tensor else self.targets
        return self._transformed(self._image(index), int(targets[index]))

    def download(self) -> None:
        for name, md5 in self.resources:
            if not (path := self._file(name)).exists():
                self._fetch(path, md5)
                # torchvision looks only for the unpacked file.
                _write(path.with_suffix(""), gzip.decompress(path.read_bytes()))

    def _fetch(self, path: Path, md5: str) -> None:
        errors = []
        for mirror in self.mirrors:
            try:
                return files.download(mirror + path.name, path, "md5", md5)
            except OSError as error:
                errors.append(str(error))
        raise RuntimeError("\n".join(errors))

    def _file(self, name: str) -> Path:
        packed = Path(self.raw_folder, name)
        return packed.with_suffix("") if packed.with_suffix("").exists() else packed

    def _files(self) -> list[Path]:
        start = self._prefix(self.train)
        return [self._file(f"{start}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]

    def _prefix(self, train: bool) -> str:
        return "train" if train else "t10k"

    def _missing(self) -> list[Path]:
        return [path for path in self._files() if not path.exists()]

    def _load(self) -> None:
        images, labels = (idx_array(str(path)) for path in self._files())
        if len(images) != len(labels):
            raise ValueError(f"{self.raw_folder} has {len(images)} images for {len(labels)} labels")
        self.data, self.targets = copied(images), copied(labels.astype(np.int64))


class FashionMNIST(MNIST):
    mirrors: ClassVar = ["http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"]
    resources: ClassVar = [
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    ]
    classes = [  # noqa: RUF012
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ]


class KMNIST(MNIST):
    mirrors: ClassVar = ["http://codh.rois.ac.jp/kmnist/dataset/kmnist/"]
    resources: ClassVar = [
        ("train-images-idx3-ubyte.gz", "bdb82020997e1d708af4cf47b453dcf7"),
        ("train-labels-idx1-ubyte.gz", "e144d726b3acfaa3e44228e80efcd344"),
        ("t10k-images-idx3-ubyte.gz", "5c965bf0a639b31b8f53240b1b52f4d7"),
        ("t10k-labels-idx1-ubyte.gz", "7320c461ea6c1c855c0b718fb2a4b134"),
    ]
    classes = ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"]  # noqa: RUF012


class EMNIST(MNIST):
    url = "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip"
    md5 = "58c8d27c78d21e728a6bc7b3cc06412e"
    classes_split_dict: ClassVar = {
        "byclass": [*string.digits, *string.ascii_uppercase, *string.ascii_lowercase],
        # The other small letters look like their capitals.
        "bymerge": [*string.digits, *string.ascii_uppercase, *"abdefghnqrt"],
        "balanced": [*string.digits, *string.ascii_uppercase, *"abdefghnqrt"],
        "letters": ["N/A", *string.ascii_lowercase],
        "digits": [*string.digits],
        "mnist": [*string.digits],
    }
    splits = tuple(classes_split_dict)

    def __init__(self, root: str | Path, split: str, **kwargs: Any) -> None:
        if split not in self.splits:
            raise ValueError(f"EMNIST: the split {split!r} is none of {', '.join(self.splits)}")
        self.split, self.classes = split, self.classes_split_dict[split]
        super().__init__(root, **kwargs)

    def download(self) -> None:
        for wanted in self._missing():
            if not (path := Path(self.raw_folder, "gzip.zip")).exists():
                files.download(self.url, path, "md5", self.md5)
            with zipfile.ZipFile(path) as archive:
                _write(wanted.with_suffix(""), gzip.decompress(archive.read(f"gzip/{wanted.name}")))

    def _prefix(self, train: bool) -> str:
        return f"emnist-{self.split}-{'train' if train else 'test'}"


class CIFAR10(_InMemory):
    base_folder = "cifar-10-batches-py"
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    filename = "cifar-10-python.tar.gz"
    tgz_md5 = "c58f30108f718f92721af3b95e74349a"
    meta: ClassVar = {"filename": "batches.meta", "key": "label_names"}
    _train_files: Sequence[str] = tuple(f"data_batch_{number}" for number in range(1, 6))
    _test_file = "test_batch"

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return self._transformed(self._image(operator.index(index)), self.targets[index])

    def download(self) -> None:
        if not self._missing():
            return
        if not (path := Path(self.root, self.filename)).exists():
            files.download(self.url, path, "md5", self.tgz_md5)
        names = {*self._train_files, self._test_file, self.meta["filename"]}
        wanted = {f"{self.base_folder}/{name}" for name in names}
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name in wanted and (file := archive.extractfile(member)):
                    _write(Path(self.root, member.name), file.read())

    def _files(self) -> list[Path]:
        names = [self.meta["filename"], *(self._train_files if self.train else [self._test_file])]
        return [Path(self.root, self.base_folder, name) for name in names]

    def _missing(self) -> list[Path]:
        return [path for path in self._files() if not path.exists()]

    def _load(self) -> None:
        meta, *batches = self._files()
        with within(f"cannot read {meta}"):
            self.classes = _listed(_entries(meta), str, self.meta["key"])
        images, labels = zip(*map(_cifar_batch, batches), strict=True)
        self.data = np.ascontiguousarray(np.concatenate(images).transpose(0, 2, 3, 1))
        self.targets = [label for batch in labels for label in batch]


class CIFAR100(CIFAR10):
    base_folder = "cifar-100-python"
    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    filename = "cifar-100-python.tar.gz"
    tgz_md5 = "eb9058c3a382ffc7106e4002c42a8d85"
    meta: ClassVar = {"filename": "meta", "key": "fine_label_names"}
    _train_files = ("train",)
    _test_file = "test"


def _cifar_batch(path: Path) -> tuple[Array, list[int]]:
    with within(f"cannot read {path}"):
        entries = _entries(path)
        labels = _listed(entries, int, "labels" if "labels" in entries else "fine_labels")
        match list(find_arrays(entries.get("data"), Allowance(path.stat().st_size)).values()):
            case [rows] if rows.dtype == np.uint8 and rows.shape == (len(labels), 3072):
                return rows.reshape(-1, 3, 32, 32), labels
        raise ValueError(f"its 'data' is not {len(labels):,} rows of 3,072 bytes")


def _entries(path: Path) -> dict[str, Any]:
    """Those of a pickled dict, as inert data."""
    root = Unpickler(path.read_bytes(), KNOWN).load()
    pairs = root.pairs if isinstance(root, Call) else []
    return {key: value for key, value in pairs if isinstance(key, str)}


def _listed(entries: dict[str, Any], kind: type, key: str) -> list[Any]:
    values = entries.get(key)
    if not isinstance(values, list) or not all(type(x) is kind for x in values):
        raise ValueError(f"it has no list of {kind.__name__} called {key!r}")
    return values


def _write(path: Path, content: bytes) -> None:
    """Other processes never see a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def has_file_allowed_extension(filename: str, extensions: str | Sequence[str]) -> bool:
    endings = extensions if isinstance(extensions, str) else tuple(extensions)
    return filename.lower().endswith(endings)


def is_image_file(filename: str) -> bool:
    return has_file_allowed_extension(filename, IMG_EXTENSIONS)


def pil_loader(path: str | Path) -> Image.Image:
    """Unlike Sampan's own reader, it heeds neither the orientation nor the colour profile."""
    with Image.open(path) as image:
        return image.convert("RGB")


default_loader = pil_loader


def find_classes(directory: str | Path) -> tuple[list[str], dict[str, int]]:
    if not (classes := sorted(x.name for x in Path(directory).iterdir() if x.is_dir())):
        raise FileNotFoundError(f"{directory} must hold a folder for each class, and has none")
    return classes, {name: index for index, name in enumerate(classes)}


def make_dataset(
    directory: str | Path,
    class_to_idx: dict[str, int] | None = None,
    extensions: str | Sequence[str] | None = None,
    is_valid_file: Callable[[str], bool] | None = None,
    allow_empty: bool = False,
) -> list[tuple[str, int]]:
    if (extensions is None) == (is_valid_file is None):
        raise ValueError("give either extensions or is_valid_file")
    is_wanted = is_valid_file or (lambda path: has_file_allowed_extension(path, extensions or ()))
    directory, samples = os.path.expanduser(directory), []
    for name, index in sorted((class_to_idx or find_classes(directory)[1]).items()):
        walk = sorted(os.walk(os.path.join(directory, name), followlinks=True))
        paths = (os.path.join(folder, file) for folder, _, names in walk for file in sorted(names))
        found = [(path, index) for path in paths if is_wanted(path)]
        if not found and not allow_empty:
            raise FileNotFoundError(f"{directory} has no valid file for the class {name!r}")
        samples += found
    return samples


class DatasetFolder(VisionDataset):
    def __init__(
        self,
        root: str | Path,
        loader: Callable[[str], Any],
        extensions: Sequence[str] | None = None,
        transform: Transform = None,
        target_transform: Transform = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, None, transform, target_transform)
        self.loader, self.extensions = loader, extensions
        self.classes, self.class_to_idx = self.find_classes(self.root)
        self.samples = self.make_dataset(
            self.root, self.class_to_idx, extensions, is_valid_file, allow_empty=allow_empty
        )
        self.targets = [sample[1] for sample in self.samples]

    find_classes = staticmethod(find_classes)
    make_dataset = staticmethod(make_dataset)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        path, target = self.samples[index]
        return self._transformed(self.loader(path), target)

    def __len__(self) -> int:
        return len(self.samples)


class ImageFolder(DatasetFolder):
    def __init__(
        self,
        root: str | Path,
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        endings = None if is_valid_file else IMG_EXTENSIONS
        super().__init__(
            root, loader, endings, transform, target_transform, is_valid_file, allow_empty
        )
        self.imgs = self.samples


class FakeData(VisionDataset):
    """Noise, which depends only on an example's position."""

    def __init__(
        self,
        size: int = 1000,
        image_size: tuple[int, int, int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Transform = None,
        target_transform: Transform = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__(None, None, transform, target_transform)
        self.size, self.image_size = size, image_size
        self.num_classes, self.random_offset = num_classes, random_offset

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        noise = np.random.default_rng(range(self.size)[index] + self.random_offset)
        image = to_pil_image(copied(noise.integers(0, 256, self.image_size, np.uint8)))
        return self._transformed(image, int(noise.integers(self.num_classes)))

    def __len__(self) -> int:
        return self.size
