import argparse
import collections
import datetime
import pickle
import zipfile

import foreign_weights as files
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same

import sampan as sp
from sampan.formats import read_weights

MATRIX = np.float32([[1, -2.5, 3], [4, 5, 0.1]])

# Python 2.7 and NumPy 1.16 wrote these: a dict in protocol 0, and an OrderedDict in protocol 2.
PYTHON_2 = [
    b"(dp1\nS'idx_to_char'\np2\n(dp3\nI0\nS'\\xe9'\nssS'dropout'\np4\nF0.5\nsS'dense_w'\np5\n"
    b"cnumpy.core.multiarray\n_reconstruct\np6\n(cnumpy\nndarray\np7\n(I0\ntS'b'\ntRp8\n(I1\n(I2\n"
    b"I3\ntcnumpy\ndtype\np9\n(S'f4'\nI0\nI1\ntRp10\n(I3\nS'<'\nNNNI-1\nI-1\nI0\ntbI01\nS'\\x00"
    b"\\x00\\x80?\\x00\\x00\\x80@\\x00\\x00 \\xc0\\x00\\x00\\xa0@\\x00\\x00@@\\xcd\\xcc\\xcc='\n"
    b"tbsS'SINGA_VERSION'\np11\nL1101L\ns.",
    b"\x80\x02ccollections\nOrderedDict\nq\x01]q\x02(]q\x03(U\x07dense_wq\x04cnumpy.core.multiarray"
    b"\n_reconstruct\nq\x05cnumpy\nndarray\nq\x06K\x00\x85U\x01b\x87Rq\x07(K\x01K\x02K\x03\x86cnump"
    b"y\ndtype\nq\x08U\x02f4K\x00K\x01\x87Rq\t(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK"
    b"\x00tb\x88U\x18\x00\x00\x80?\x00\x00\x80@\x00\x00 \xc0\x00\x00\xa0@\x00\x00@@\xcd\xcc\xcc=tbe"
    b"]q\n(U\x0bidx_to_charq\x0b}q\x0cK\x00U\x01\xe9se]q\r(U\x07dropoutq\x0eG?\xe0\x00\x00\x00\x00"
    b"\x00\x00e]q\x0f(U\rSINGA_VERSIONq\x10\x8a\x02M\x04ee\x85Rq\x11.",
]


@pytest.fixture
def read(tmp_path):
    def read(data, name="weights.bin"):
        (tmp_path / name).write_bytes(data)
        return read_weights(tmp_path / name)

    return read


def assert_holds(tensors, expected):
    assert list(tensors) == list(expected)
    assert_same(tensors, expected)


@pytest.fixture(params=["zip", "legacy"])
def through_torch(request, torch, tmp_path):
    def save_and_read(value, **options):
        is_zip = request.param == "zip"
        torch.save(value, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip, **options)
        return read_weights(tmp_path / "a.pt")

    return save_and_read


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pytorch_checkpoint(torch, through_torch, protocol):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters())
    model(torch.randn(2, 2, 3, 3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    plain = [np.float64(0.5), {1, 2}, b"\xff", torch.Size([2]), torch.device("cpu"), torch.half]
    state |= {"best": [model[0].bias], "plain": plain, "steps": collections.Counter([3])}
    expected = {f"model.{name}": x for name, x in model.state_dict().items()}
    for number, moments in state["optimizer"]["state"].items():
        expected |= {f"optimizer.state.{number}.{name}": x for name, x in moments.items()}
    expected["best.0"] = model[0].bias
    assert_holds(through_torch(state, pickle_protocol=protocol), expected)


def test_pytorch_views(torch, through_torch):
    base = torch.randn(4, 5, 6)
    views = [base, base.permute(2, 0, 1), base[2], base[1:, ::2, 3], base[0, 0, 4], base[:0]]
    views += [base[1, :1].expand(3, 6), base.flatten().unfold(0, 4, 2), torch.zeros(0, 3)]
    assert_holds(through_torch(views), {str(n): x for n, x in enumerate(views)})
    assert_holds(through_torch(base), {"tensor": base})


def test_what_shares_a_pytorch_storage_stays_tied(torch, through_torch):
    x = torch.zeros(2, 3)
    read = through_torch({"a": x, "same": x.detach(), "T": x.T, "row": x[1], "copy": x.clone()})
    assert read["same"] is read["a"]
    read["a"].add_(1)
    assert [read[name].sum().item() for name in ("T", "row", "copy")] == [6, 3, 0]


def test_pytorch_dtypes(torch, through_torch):
    kept = ["float16", "bfloat16", "float32", "float64", "bool", "uint8", "int32", "int64"]
    kinds = dict(zip(kept, kept, strict=True)) | {"int8": "int32", "int16": "int32"}
    values = torch.tensor([[0, 1.37, 100], [7.1, 0, 3]])
    state = {name: values.to(getattr(torch, name))[:, 1:].T for name in kinds}
    for name, tensor in through_torch(state).items():
        assert (tensor.dtype.name, tensor.tolist()) == (kinds[name], state[name].tolist())


def test_a_pytorch_dtype_without_a_storage_class(torch, tmp_path):
    torch.save({"w": torch.tensor([7, 1, 65535], dtype=torch.uint16)[1:]}, tmp_path / "a.pt")
    assert_holds(read_weights(tmp_path / "a.pt"), {"w": np.int32([1, 65535])})


def test_a_view_of_a_storage_from_before_pytorch_1(read):
    whole = files.torch_pickle([2], [1], offset=1)
    from_third = whole.replace(b"tQ", b"(Vview\nK\3K\3ttQ")
    assert_holds(read(files.torch_legacy(from_third)), {"w": np.float32([4, 5])})


def test_what_training_scripts_keep_beside_their_weights(torch, tmp_path):
    checkpoint = {
        "args": argparse.Namespace(data=tmp_path, weights=torch.ones(2)),
        "buffer": torch.nn.Buffer(torch.zeros(1)),
        "version": torch.__version__,
        "date": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        "counts": [collections.defaultdict(kind) for kind in (int, float, str)],
        "epochs": range(3),
    }
    torch.save(checkpoint, tmp_path / "a.pt")
    expected = {"args.weights": np.float32([1, 1]), "buffer": np.float32([0])}
    assert_holds(read_weights(tmp_path / "a.pt"), expected)


def test_what_needs_pytorch_is_refused_by_name(torch, through_torch):
    for value, name in [
        (torch.nn.Linear(1, 1), r"'torch.nn.modules.linear.Linear'.*model.state_dict\(\)"),
        ({"w": torch.ones(1), "args": argparse.FileType()}, "'argparse.FileType'"),
        (torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (torch.ones(1, dtype=torch.complex64), "ComplexFloatStorage"),
        (torch.ones(1)._neg_view(), "resolve_neg"),
    ]:
        with pytest.raises(ValueError, match=name):
            through_torch(value)


def test_a_singa_snapshot(read):
    cube = np.arange(24.0).reshape(2, 3, 4)
    records = {
        "SINGA_VERSION": files.singa_tensor(np.float32([2000])),
        "dense/weight": MATRIX,
        "flag off": files.singa_tensor(MATRIX, strides=[0]),
        "flag on": files.singa_tensor(MATRIX, (3, 2), [1]),
        "vector": files.singa_tensor(np.int32([-7, 300]), strides=[0]),
        "strided": files.singa_tensor(cube, (4, 2, 3), (1, 12, 4)),
    }
    expected = [MATRIX, MATRIX, MATRIX.T, np.int32([-7, 300]), cube.transpose(2, 0, 1)]
    expected = dict(zip(list(records)[1:], expected, strict=True))
    assert_holds(read(files.singa_snapshot(records)), expected)
    assert_holds(read(files.singa_snapshot(records | {"SINGA_VERSION": b"1100"})), expected)


@pytest.mark.parametrize("suffix", [".bin", ".model"])
def test_a_singa_snapshot_by_its_prefix(tmp_path, suffix):
    (tmp_path / "net.v1.desc").write_text("1101\n")
    with pytest.raises(FileNotFoundError, match=r"net\.v1\.bin"):
        read_weights(tmp_path / "net.v1.desc")
    (tmp_path / f"net.v1{suffix}").write_bytes(files.singa_snapshot({"w": MATRIX}))
    for name in ("net.v1", "net.v1.desc"):
        assert_holds(read_weights(tmp_path / name), {"w": MATRIX})


ARRAYS = {
    "matrix": MATRIX,
    "fortran": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    "scalar": np.array(3),
    "empty": np.zeros((0, 2), "f2"),
    "mask": np.array([True, False]),
}


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_of_arrays(read, protocol):
    extras = {"SINGA_VERSION": 1101, "names": np.array(["a"]), "ids": {"é": 2**70, (1, 2): None}}
    arrays = ARRAYS | {"again": MATRIX}
    tensors = read(pickle.dumps(arrays | extras | {"big": MATRIX.astype(">f4")}, protocol))
    assert_holds(tensors, arrays | {"big": MATRIX})
    assert tensors["again"] is tensors["matrix"]


@pytest.mark.parametrize("data", PYTHON_2, ids=["text", "binary"])
def test_a_pickle_from_python_2(read, data):
    assert_holds(read(data, "model_49.bin"), {"dense_w": MATRIX})


def test_npz_singa_states_and_safetensors(read, tmp_path):
    assert_holds(read(files.singa_states(ARRAYS)), ARRAYS)
    assert_holds(read(files.npz(ARRAYS, zipfile.ZIP_DEFLATED)), ARRAYS)
    np.savez(tmp_path / "a.npz", classes=["cat"], big=MATRIX.astype(">f4"), n=np.uint32([2**31]))
    assert_holds(read_weights(tmp_path / "a.npz"), {"big": MATRIX, "n": np.int64([2**31])})
    assert_holds(read(safetensors.numpy.save({"w": MATRIX})), {"w": MATRIX})
    sp.Snapshot(dict.fromkeys("ab", sp.tensor(MATRIX))).save(tmp_path / "own")
    assert_holds(read_weights(tmp_path / "own"), {"a": MATRIX, "b": MATRIX})


def test_a_paddle_pass(tmp_path):
    arrays = {"_fc.w0": MATRIX.ravel(), "shared": np.arange(3.0)}
    folder = files.paddle_pass(tmp_path / "out/pass-00003", arrays)
    assert_holds(read_weights(folder), arrays)
    assert_holds(read_weights(folder / "shared"), {"shared": arrays["shared"]})
    with pytest.raises(ValueError, match=r"name one, such as .*pass-00003"):
        read_weights(folder.parent)
    (folder / "_fc.wbias").touch()
    with pytest.raises(ValueError, match=r"truncated.*_fc\.wbias"):
        read_weights(folder)
    (folder / "_elsewhere.w0").symlink_to(files.paddle_pass(tmp_path / "b", arrays) / "shared")
    with pytest.raises(ValueError, match="outside the folder"):
        read_weights(folder)


@pytest.mark.parametrize(
    ("layout", "indices"),
    [("csr", ([0, 1, 1, 3], [3, 0, 1])), ("csc", ([2, 2, 0], [0, 1, 2, 2, 3]))],
)
def test_sparse_and_merged_paddle_parameters(read, layout, indices):
    values = np.float32([5, 6, 7])
    places = {"csr": ([0, 2, 2], [3, 0, 1]), "csc": ([2, 2, 0], [0, 1, 3])}[layout]
    sparse = {"s.values": values, "s.rows": np.int32(places[0]), "s.columns": np.int32(places[1])}
    assert_holds(read(files.paddle_parameter(values, *indices), "s"), sparse)
    merged = files.paddle_merged(
        ("s", [3, 4], layout, values, *indices), ("w", [2, 3], "", MATRIX), ("c", [], "", MATRIX)
    )
    assert_holds(read(merged), sparse | {"w": MATRIX, "c": MATRIX.ravel()})


@pytest.mark.parametrize(
    "text",
    [
        "0,4,6\n1.0000000,-2.5000000,3.0000000\n4,5,0.1\n",
        "\ufeff0,4,6\r\n1, -2.5, 3,\r\n\r\n4,5,1e-1",
    ],
)
def test_a_paddle_text_embedding(read, text):
    assert_holds(read(text.encode(), "words.txt"), {"words": MATRIX})
