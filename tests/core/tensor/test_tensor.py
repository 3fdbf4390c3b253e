"""Making tensors, sharing and exchanging their memory, and the errors of their operations."""

import copy
import operator
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_same
from operation_table import ALL

import sampan as sp


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: (lib.tensor([[1, 2.5]]), lib.tensor(1), lib.tensor([True]), lib.tensor([])),
        lambda lib: (lib.tensor(np.ones(2)), lib.tensor([1.5], dtype=lib.int32)),
        lambda lib: (lib.zeros(2, 0), lib.ones((2, 1), dtype=lib.uint8), lib.eye(2, 3)),
        lambda lib: (lib.full((2,), 7), lib.full((), True), lib.full_like(lib.ones(2).int(), 3)),
        lambda lib: (
            lib.arange(5),
            lib.arange(9, 0, -4),
            lib.arange(0.5, 2, 0.3),
            lib.arange(2, 2),
        ),
        lambda lib: (lib.ones(1, 2, 1).squeeze(), lib.ones(2).squeeze(0), lib.ones(()).flatten()),
        lambda lib: (lib.arange(5).chunk(4), lib.arange(5).split(2), lib.ones(2, 3).unbind(1)),
        lambda lib: (lib.ones(0).chunk(2), lib.ones(0).split(2), lib.ones(0, 3).unbind(0)),
        lambda lib: (lib.tensor(2.0).sum(0), lib.tensor(2.0).max(0), lib.tensor(2.0).softmax(-1)),
        lambda lib: (lib.ones(0).mean(), lib.ones(0).prod(), lib.ones(0).all(), lib.ones(0).any()),
    ],
)
def test_small_cases_match_pytorch(make, torch):
    assert_close(make(sp), make(torch))


def test_no_dimensions_stand_for_all():
    x = sp.ones(2, 3)
    assert [x.sum(()).tolist(), x.mean([]).tolist(), x.amax((), True).tolist()] == [6, 1, [[1]]]


def test_a_list_has_the_widest_type_among_its_items():
    assert sp.tensor([np.float64(1e-50), 1.0]).tolist() == [1e-50, 1]
    assert sp.tensor([[np.int16(1)], [0.5]]).dtype is sp.float32
    with pytest.raises(OverflowError):
        sp.tensor([2**63, -1])
    with pytest.raises(TypeError, match="cannot hold object"):
        sp.tensor([None], dtype=sp.float32)


def test_a_descending_sort_is_stable(mode):
    order = mode(lambda x: x.argsort(descending=True))(sp.tensor([1, np.nan, 2, 1, 2, np.nan]))
    assert order.tolist() == [1, 5, 2, 4, 0, 3]


def test_a_tensor_does_not_borrow_its_array_unless_asked():
    array = np.ones(1000, np.float32)
    copied, shared = sp.tensor(array), sp.from_numpy(array)
    array[:] = 2
    copied.numpy()[:] = np.asarray(copied)[:] = 5
    shared += 1
    assert (set(copied.tolist()), set(shared.tolist()), set(array.tolist())) == ({1}, {3}, {3})


def test_an_array_that_cannot_be_shared_can_be_copied():
    square = np.arange(4.0).reshape(2, 2)
    for array in (square.astype(">f8"), np.broadcast_to(square, (2, 2, 2))):
        with pytest.raises(ValueError, match=r"sampan\.tensor\(\) copies"):
            sp.from_numpy(array)
        assert sp.tensor(array).tolist() == array.tolist()


@pytest.mark.parametrize("dtype", ALL)
def test_dlpack_shares_memory_both_ways(dtype, torch):
    ours = sp.zeros(2, 3, dtype=getattr(sp, dtype))
    torch.from_dlpack(ours.T)[0, 1] = 1
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype))
    sp.from_dlpack(theirs)[1, 0] = 1
    assert_same([ours, theirs], [np.array([[0, 0, 0], [1, 0, 0]], dtype)] * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_has_its_own_memory(duplicate, device):
    x = sp.arange(6, dtype=sp.float64, device=device).reshape(2, 3).T.requires_grad_()
    twin = duplicate(x)
    assert_same(twin, x)
    assert twin.requires_grad
    assert twin.device == device
    assert twin.dtype is sp.float64
    twin.data.zero_()
    assert x.sum().item() == 15


@pytest.mark.parametrize(
    "name", ["iadd", "isub", "imul", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"]
)
def test_augmented_assignment_writes_in_place(name, mode):
    array, apply = np.array([5, -7, 12]), getattr(operator, name)
    x = sp.tensor(array)
    mode(lambda x: apply(x[1:], 3))(x)
    apply(array[1:], 3)
    assert_same(x, array)


@pytest.mark.parametrize(
    ("derive", "is_view"),
    [
        (lambda x: x.reshape(-1), True),
        (lambda x: x.T[None], True),
        (lambda x: x.chunk(2)[0], True),
        (lambda x: x.detach(), True),
        (lambda x: x.contiguous(), True),
        (lambda x: x.T.contiguous(), False),
        (lambda x: x.T.reshape(-1), False),
        (lambda x: x[[0, 1]], False),
        (lambda x: x.flip(0), False),
        (lambda x: x.repeat(1, 1), False),
        (lambda x: x.T.view(-1), True),
        (lambda x: x[None].sum(0), False),
        (lambda x: sp.einsum("ii->i", x[:, :2]), True),
        (lambda x: sp.cat([x]), False),
        (sp.tensor, False),
    ],
)
def test_which_results_are_views(derive, is_view, mode, device):
    x = sp.ones(2, 3, device=device)
    mode(lambda: derive(x).zero_())()
    assert (x[0, 0].item() == 0) == is_view


def test_python_and_numpy_values_mix_with_tensors():
    x = sp.tensor([2.0])
    assert_same([np.float64(3) * x, np.ones(1, np.float32) + x], [x * 3, x + 1])
    assert (float(x), int(x), bool(x), f"{x:.2f}", "abc"[sp.tensor(1)]) == (2, 2, True, "2.00", "b")
    assert repr(x.double().requires_grad_()) == (
        "tensor([2.], dtype=sampan.float64, requires_grad=True)"
    )


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("add", operator.add),
        ("less", operator.lt),
        ("matmul", operator.matmul),
        ("maximum", sp.maximum),
        ("where", lambda x, y: sp.where(x > 0, y, 0)),
        ("masked_fill", lambda x, y: x.masked_fill(y > 0, 0)),
        ("cat", lambda x, y: sp.cat([x, y])),
        ("stack", lambda x, y: sp.stack([x, y])),
        ("copy_", sp.Tensor.copy_),
        ("assignment", lambda x, y: x.__setitem__(..., y)),
        ("reshape", lambda x, y: x.reshape(y.shape)),
        ("expand", sp.Tensor.expand_as),
        ("gather", lambda x, y: x.gather(0, y.long())),
    ],
)
def test_a_shape_mismatch_names_the_operation_and_both_shapes(name, operation, mode):
    with pytest.raises(ValueError, match=f"^{name}: ") as caught:
        mode(operation)(sp.ones(2, 3), sp.ones(4, 5))
    assert "(2, 3)" in str(caught.value)
    assert "(4, 5)" in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x.sum(2), IndexError, "sum: dimension 2 is out of range"),
        (lambda x: x.sum((0, -2)), ValueError, "names a dimension twice"),
        (lambda x: x[:0].amax(0), ValueError, "has no elements"),
        (lambda x: x.permute(0, 0), ValueError, "permute"),
        (lambda x: x.reshape(-1, -1), ValueError, "reshape"),
        (lambda x: x[:1].expand(-2, 3), ValueError, "expand"),
        (lambda x: x.repeat(1, -1), ValueError, "repeat"),
        (lambda x: x.split([1, 2]), ValueError, "do not add up to 2"),
        (lambda x: x.narrow(1, 2, 2), IndexError, "narrow"),
        (lambda x: x[0].add_(x), ValueError, r"add_: shape \(2, 3\) cannot be broadcast to \(3,\)"),
        (lambda x: x.long().mul_(0.5), TypeError, "cannot store float32 in int64"),
        (lambda x: x[:1].expand(2, 3).zero_(), RuntimeError, "elements share memory"),
        (lambda x: x.long() // 0, ZeroDivisionError, "integers cannot be divided by zero"),
        (lambda x: sp.arange(2.5, dtype=sp.long), ValueError, "int64 needs whole numbers"),
        (lambda x: sp.randint(257, (1,), dtype=sp.uint8), OverflowError, "from 0 to 256"),
        (lambda x: sp.randperm(3000, dtype=sp.half), OverflowError, "float16 cannot hold every"),
        (lambda x: x & x, TypeError, "needs integers or booleans"),
        (lambda x: -(x > 0), TypeError, "not defined for booleans"),
        (lambda x: sp.where(x, x, x), TypeError, "must be boolean"),
        (lambda x: sp.zeros(-1), ValueError, "negative size"),
        (lambda x: sp.zeros(2, requires_gradient=True), TypeError, "requires_gradient"),
        (lambda x: sp.tensor(np.ones(1, np.int16)), TypeError, "cannot hold int16"),
        (lambda x: sp.tensor([1, None]), TypeError, "cannot hold object"),
        (lambda x: x.to("tpu"), ValueError, "there is no device 'tpu'"),
    ],
)
def test_other_mistakes_are_named(mistake, error, message, mode):
    with pytest.raises(error, match=message):
        mode(mistake)(sp.ones(2, 3))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_over_none_is_refused(name):
    """As in PyTorch, where only the functional forms choose a dimension themselves."""
    for owner in sp, sp.Tensor:
        with pytest.raises(TypeError, match=f"{name}: dim must be a dimension"):
            getattr(owner, name)(sp.ones(2, 3), None)
