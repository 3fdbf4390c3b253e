"""Corners of deferred execution that other layers rely on."""

import sampan as sp
from sampan.core.deferred.tape import Cause, current
from sampan.core.jit.compile import repeatable
from sampan.core.tensor.base import node_of
from sampan.ir.node import mode


def test_repeatable_code_is_eager_but_for_its_compiled_functions():
    waited = []
    function = sp.compile(lambda x: waited.append(node_of(x + 1).value is None))
    x = sp.ones(300, 300)
    with repeatable():
        assert node_of(x @ x).value is not None
        function(x)
        with sp.eager():
            function(x)
    with sp.eager(), repeatable():
        function(x)
    assert waited == [True, False, False]


def test_a_recorded_graph_knows_whether_python_has_read_a_value():
    with sp.eager(), mode.using(recorded=set(), has_read=False):
        total = sp.ones(2).sum()
        assert not mode.has_read
        total.item()
        assert mode.has_read


def test_a_read_can_leave_the_graph_whole():
    @sp.compile
    def step(x):
        total = x.sum()
        node, current.tape.origins = node_of(total), (origins := {})
        try:
            assert total.item() == 2
        finally:
            current.tape.origins = None
        assert node.entry is not None
        assert origins[id(node_of(total).value)][0] is node

    step(sp.ones(2))


def test_a_compiled_call_can_compute_some_nodes_ahead_of_the_others():
    @sp.compile
    def step(x):
        first, second = x + 1, x * 3
        current.tape.advance(Cause.READ, [node_of(first)])
        assert (node_of(first).value is None, node_of(second).value is None) == (False, True)
        return first, first + second

    assert [x.item() for x in step(sp.ones(()))] == [2, 5]


def test_new_sizes_of_a_flattened_argument_or_a_lookup_build_nothing():
    table = sp.randn(40, 4)
    function = sp.compile(lambda x: table[x.flatten()].reshape(*x.shape, -1).sum(1))
    for shape in [(2, 3), (3, 7), (5, 2), (4, 9)]:
        assert function(sp.zeros(shape, dtype=sp.int64)).shape == (shape[0], 4)
    assert function.traces == 2


def test_a_second_derivative_reaches_the_weights_before_a_custom_rule():
    class Same(sp.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 1)

    def slopes(x, first, second):
        output = (Same.apply((x @ first).tanh()) @ second).tanh().sum()
        (slope,) = sp.autograd.grad(output, x, create_graph=True)
        return sp.autograd.grad(Same.apply(slope).square().sum(), [first, second])

    tensors = [sp.randn(3, 3, requires_grad=True) for _ in range(3)]
    with sp.eager():
        expected = slopes(*tensors)
    for actual, wanted in zip(slopes(*tensors), expected, strict=True):
        assert sp.allclose(actual, wanted, atol=1e-5)
