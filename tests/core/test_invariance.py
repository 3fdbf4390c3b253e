"""An example's result does not depend on its batch, where that is asked for."""

from helpers import assert_close, assert_same

import sampan as sp
from sampan import nn


@sp.no_grad()
def test_a_row_has_the_same_bits_in_any_batch():
    layer, x = nn.Linear(300, 70), sp.randn(12, 300)
    forward = sp.compile(layer.forward)
    usual = forward(x[:1])
    with sp.batch_invariant():
        whole = forward(x)
        for rows in (1, 2, 8, 9):
            assert_same(forward(x[:rows]), whole[:rows])
    assert_close(usual, whole[:1])
    assert not sp.equal(usual, whole[:1])  # the quicker method is still the default
    assert_same(forward(x[:1]), usual)
