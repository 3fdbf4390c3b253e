"""What the sweep cannot compare of the composed methods: draws, settings and refusals."""

import numpy as np
import pytest

import sampan as sp


@pytest.mark.parametrize(
    ("name", "arguments", "mean", "std"),
    [
        ("exponential_", (4,), 0.25, 0.25),
        ("log_normal_", (0, 0.5), 1.133, 0.604),
        ("random_", (3, 7), 4.5, 1.118),
        ("random_", (2,), 0.5, 0.5),
        ("uniform_", (), 0.5, 0.289),
    ],
)
def test_draws_have_their_distribution_and_follow_their_generator(name, arguments, mean, std):
    with sp.eager():
        state = sp.get_rng_state()
        first, second = (
            getattr(sp.zeros(20_000), name)(*arguments, generator=sp.Generator().manual_seed(1))
            for _ in range(2)
        )
    assert first.equal(second)
    assert sp.get_rng_state().equal(state)
    np.testing.assert_allclose([first.numpy().mean(), first.numpy().std()], [mean, std], 0.04)


def test_the_seed_can_be_read_back():
    sp.manual_seed(7)
    sp.rand(2)
    assert sp.initial_seed() == 7


def test_print_options_hold_until_they_are_reset():
    x = sp.tensor([1 / 3]).pin_memory()
    try:
        sp.set_printoptions(precision=2)
        assert repr(x) == "tensor([0.33])"
        sp.set_printoptions(sci_mode=True)
        assert repr(x) == "tensor([3.33e-01])"
    finally:
        sp.set_printoptions(profile="default")
    assert repr(x) == "tensor([0.3333])"


def test_what_cannot_be_honoured_is_refused_by_name():
    sp.set_default_dtype(sp.float32)
    with pytest.raises(NotImplementedError, match="always float32"):
        sp.set_default_dtype(sp.float64)
    with pytest.raises(AttributeError, match="no complex ones"):
        _ = sp.complex64
    x = sp.ones(2, requires_grad=True) * 2
    with pytest.raises(RuntimeError, match=r"write x = x\.unsqueeze"):
        x[1:].unsqueeze_(0)
    with pytest.raises(IndexError, match="a sparse index 2 is out of range"):
        sp.sparse_coo_tensor([[0], [2]], [1.0], (2, 2)).to_dense().tolist()
    with pytest.raises(ValueError, match="more than the source holds"):
        x.masked_scatter(x > 0, sp.ones(1)).tolist()
