"""Which tensors share memory: random programs beside PyTorch, `data`, and borrowed arrays."""

import copy
import math
import random

import numpy as np
import pytest
from helpers import assert_close, assert_same, examples

import sampan as sp
from sampan import nn

pytestmark = pytest.mark.on_numpy


class Writer:
    """Draws statements that suit the tensors `v[0]`, `v[1]`... `t` stands for the library."""

    def __init__(self, seed, is_traced):
        self.rng = random.Random(seed)
        self.is_traced = is_traced  # then no shape may depend on a mask

    def shape(self):
        sizes = [0, *[1, 2, 3, 4] * 6]
        return tuple(self.rng.choices(sizes, k=self.rng.choice([0, 1, 2, 2, 3, 3, 4])))

    def other_shape(self, shape):
        sizes = [n for size in shape for n in ((2, 2) if size == 4 else (size,))]
        if self.rng.random() < 0.3:
            self.rng.shuffle(sizes)
        cuts = [0, *sorted(self.rng.choices(range(len(sizes) + 1), k=self.rng.randrange(3))), None]
        return tuple(math.prod(sizes[cuts[n] : cuts[n + 1]]) for n in range(len(cuts) - 1))

    def integer(self, value):
        forms = ["{}", "{}", "np.int64({})", "np.array({})", "t.tensor({})", "t.tensor({}).int()"]
        return self.rng.choice(forms).format(value)

    def slice(self, size):
        def bound():
            forms = ["", "", "{}", "np.int32({})", "{}" if self.is_traced else "t.tensor({})"]
            return self.rng.choice(forms).format(self.rng.randint(-size - 1, size + 1))

        return f"{bound()}:{bound()}:{self.rng.choice(['', '', 2])}"

    def positions(self, size, count):
        """Distinct ones, since it is undefined which of two writes to an element counts."""
        chosen = [n - self.rng.choice([0, size]) for n in self.rng.sample(range(size), count)]
        forms = ["{}", "np.array({}, int)", "t.tensor({}).long()", "t.tensor({}).long()[:, None]"]
        return self.rng.choice([*forms, "tuple({})", f"range({count})"]).format(chosen)

    def mask(self, shape):
        flags = [self.rng.random() < 0.6 for _ in range(math.prod(shape))]
        forms = ["t.tensor({}).bool().view({})", "t.tensor({}).to(t.uint8).view({})"]
        if len(shape) == 1:  # PyTorch miscounts the axes of any other mask from NumPy
            forms.append("np.array({}, bool).reshape({})")
        return self.rng.choice(forms).format(flags, shape)

    def key(self, shape):
        rng, items, axis = self.rng, [], 0
        count, has_ellipsis = rng.randint(1, 2), False
        while axis < len(shape) and (has_ellipsis or rng.random() < 0.85):
            size, kind, taken = shape[axis], rng.random(), 1
            if kind < 0.25 and size:
                items.append(self.integer(rng.randrange(-size, size)))
            elif kind < 0.45 and size >= count:
                items.append(self.positions(size, count))
            elif kind < 0.52 and not self.is_traced:
                taken = rng.randint(0, min(2, len(shape) - axis))
                items.append(self.mask(shape[axis : axis + taken]))
            elif kind < 0.62 and not has_ellipsis:
                taken, has_ellipsis = rng.randint(0, len(shape) - axis), True
                items.append("...")
            elif kind < 0.72:
                taken = 0
                items.append(rng.choice(["None", "None", "None", "True", "False"]))
            else:
                items.append(self.slice(size))
            axis += taken
        return "".join(f"{item}, " for item in items) or "()"

    def derived(self, x, shape):
        rng, rank = self.rng, len(shape)
        dim, order = rng.randrange(rank or 1), rng.sample(range(rank), rank)
        other = self.other_shape(shape)
        return rng.choice(
            [
                *[f"{x}[{self.key(shape)}]"] * 10,
                *[f"{x}.permute({order})", f"{x}.reshape({other})"] * 4,
                *(f"{x}.{call}" for call in ["T", "data", f"view({other})", f"unsqueeze({dim})"]),
                *(f"{x}.{name}()" for name in ["flatten", "squeeze", "contiguous", "clone"] * 2),
                *(f"{x}.{name}()" for name in ["detach", "double", "float", "neg", "t"]),
                f"{x}.expand(2, *{shape})",
                f"{x}.flip([{dim}])",
                f"{x}.chunk(2, {dim})[-1]",
                f"{x}.split(2, {dim})[0]",
                f"{x}.unbind({dim})[-1]",
                f"list({x})[0]",
                f"{x} * 2",
                f"{self.values(shape)} + {x}",
                f"t.where({x} > 3, {x}, 0)",
                f"t.ones_like({x})",
                f"t.cat([{x}])",
                f"t.as_tensor({x})",
                f"copy.copy({x}.detach())",
            ]
        )

    def values(self, shape):
        shape = shape[self.rng.randint(0, len(shape)) :]
        start = self.rng.randrange(-9, 0)
        return f"(t.arange({start}, {start + math.prod(shape)}).view({shape}) * w)"

    def write(self, x, shape, shapes):
        rng = self.rng
        alike = [f"v[{n}].clone()" for n, other in enumerate(shapes) if other == shape]
        source = rng.choice([*alike, self.values(shape)])
        target = f"{x}[{self.key(shape)}]"
        return rng.choice(
            [
                f"{target} = 7",
                f"{target} += w",
                f"{target} *= 2",
                f"{target}.zero_()",
                f"{target} = {target}.flip([-1]) - w",
                f"{target} = w * t.ones({target}.shape[1:]).cumsum(0)",
                f"{x}.copy_({source})",
                f"{x}.sub_({source})",
                f"{x}[{x} > 4] = 1",
                f"{x}.data += 1",
                f"{x}.data = {rng.choice(alike).replace('clone', rng.choice(['clone', 'detach']))}",
            ]
        )

    def statement(self, shapes):
        number = max(self.rng.choices(range(len(shapes)), k=2))
        x, shape = f"v[{number}]", shapes[number]
        if self.rng.random() < 0.6:
            return f"v.append({self.derived(x, shape)})"
        return self.write(x, shape, shapes)


def execute(library, statements, tensors, weight):
    names = {"t": library, "v": tensors, "w": weight, "np": np, "copy": copy}
    exec("\n".join(statements), names)
    return tensors


def start(library, shape, requires_grad):
    values = np.arange(math.prod(shape), dtype=np.float64).reshape(shape)
    weight = library.tensor(2.0, dtype=library.float64, requires_grad=requires_grad)
    return [library.tensor(values)], weight


def random_program(torch, seed, is_traced, requires_grad):
    """A first shape, and statements that PyTorch accepts."""
    writer = Writer(seed, is_traced)
    shape, statements = writer.shape(), []
    tensors, weight = start(torch, shape, requires_grad)
    while len(statements) < 10:
        statement = writer.statement([tuple(x.shape) for x in tensors])
        # What a change of `data` means for gradients has tests of its own.
        if requires_grad and ".data = " in statement:
            continue
        try:
            execute(torch, [statement], tensors, weight)
            statements.append(statement)
        except (IndexError, RuntimeError, TypeError):
            tensors, weight = start(torch, shape, requires_grad)
            execute(torch, statements, tensors, weight)
    return shape, statements


def outcome(library, statements, tensors, weight):
    tensors = execute(library, statements, list(tensors), weight)
    total = sum((x * (n + 1)).sum() for n, x in enumerate(tensors)) + weight * 0
    gradient = library.autograd.grad(total, weight) if weight.requires_grad else None
    return tensors, [x.is_contiguous() for x in tensors], gradient


@pytest.mark.parametrize("requires_grad", [False, True], ids=["values", "gradients"])
@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about forms that it deprecates
def test_random_programs(requires_grad, mode, torch):
    is_traced = mode is sp.compile
    count, compared = examples(15 if is_traced else 100), 0
    for seed in range(count):
        shape, statements = random_program(torch, seed, is_traced, requires_grad)
        ours, theirs = (start(library, shape, requires_grad) for library in (sp, torch))
        try:
            expected = outcome(torch, statements, *theirs)
        except RuntimeError:  # its backward pass needs a value that was overwritten
            continue
        try:
            found = mode(outcome)(sp, tuple(statements), *ours)
            assert_close([found, ours[0]], [expected, theirs[0]], 1e-6)
            compared += 1
        except Exception as error:
            if not any(x in str(error) for x in ("an expanded tensor", "overwritten in place")):
                error.add_note("\n".join([f"seed {seed}, from shape {shape}:", *statements]))
                raise
    assert compared > 0.7 * count


def test_assigning_data_leaves_earlier_aliases_as_they_were(mode, device):
    layer = nn.Linear(2, 1, bias=False, device=device)
    weight, new = nn.init.ones_(layer.weight), sp.zeros(1, 2, device=device)
    earlier = [layer.state_dict()["weight"], weight.detach(), weight.data, weight[0], weight.T]
    mode(lambda: setattr(weight, "data", new))()
    new += 5
    assert weight.tolist() == [[5, 5]]
    assert [x.flatten().tolist() for x in earlier] == [[1, 1]] * 5
    (earlier[3] * earlier[3]).sum().backward()
    assert weight.grad.tolist() == [[2, 2]]


def test_data_can_be_swapped_and_swapped_back(mode):
    weight, average = nn.Parameter(sp.ones(2)), sp.tensor([3.0, 4.0])
    alias = weight.detach()

    @mode
    def with_average(average):
        backup, weight.data = weight.data, average
        result = weight * 2
        weight.data = backup
        weight.data += 1
        return result

    assert [with_average(average).tolist() for _ in range(3)] == [[6, 8]] * 3
    assert [weight.tolist(), alias.tolist(), average.tolist()] == [[4, 4], [4, 4], [3, 4]]


def test_data_of_a_result_keeps_its_history(mode, torch):
    def straight_through(x):
        rounded = x * 3
        rounded.data = rounded.data.round()
        (rounded * rounded).sum().backward()
        return x.grad

    ours, peer = (t.tensor([0.4, 0.9], requires_grad=True) for t in (sp, torch))
    assert_close(mode(straight_through)(ours), straight_through(peer))


def decayed(t, first, second, step):
    for parameter in (first, second):
        parameter.data = parameter.data * 0.9


def averaged(t, first, second, step):
    backup, first.data = first.data.clone(), t.zeros(2, 2)
    first.data = backup


def tied_for_a_while(t, first, second, step):
    second.data = first.data if step in (1, 2, 3) else second.data.clone()


def from_one_vector(t, first, second, step):
    vector = t.cat([first.data.flatten(), second.data.flatten()])
    first.data, second.data = vector[:4].view(2, 2), vector[4:].view(2, 2)


def transposed(t, first, second, step):
    first.data = first.data.T if step == 3 else first.data


def exchanged(t, first, second, step):
    first.data, second.data = second.data, first.data


@pytest.mark.parametrize(
    ("change", "is_inside", "most_traces"),
    [
        *((change, inside, 2) for change in (decayed, averaged, exchanged) for inside in (0, 1)),
        (tied_for_a_while, False, 4),
        (from_one_vector, False, 2),
        (transposed, False, 2),
    ],
)
def test_a_compiled_step_follows_assignments_to_data(change, is_inside, most_traces, torch):
    def train(t, compile):
        values = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 2, 2)
        first, second = (t.nn.Parameter(t.tensor(x)) for x in values)
        optimizer = t.optim.SGD([first, second], lr=0.1, momentum=0.5)

        @compile
        def step():
            optimizer.zero_grad()
            (first @ second - t.eye(2)).square().sum().backward()
            optimizer.step()
            if is_inside:
                change(t, first, second, None)

        for number in range(8):
            step()
            if not is_inside:
                change(t, first, second, number)
        return [first, second], step

    found, step = train(sp, sp.compile)
    assert_close(found, train(torch, lambda function: function)[0])
    assert step.traces <= most_traces


def test_a_parameter_shares_the_memory_of_a_view(mode, torch):
    def train(t, compile):
        encoder = t.nn.Parameter(t.arange(6.0).view(2, 3) / 10)
        decoder = t.nn.Parameter(encoder.T)
        optimizer = t.optim.SGD([encoder, decoder], lr=0.1)

        @compile
        def step():
            optimizer.zero_grad()
            (decoder @ encoder).square().sum().backward()
            optimizer.step()

        step(), step()
        return encoder, decoder

    assert_close(train(sp, mode), train(torch, lambda function: function))


def test_data_can_change_shape_and_dtype(mode):
    weight = nn.Parameter(sp.ones(2))
    total = mode(lambda: weight.sum())
    for values in (sp.ones(2), sp.ones(3), sp.ones(3).double(), sp.ones(4, 2).T):
        weight.data = values
        assert_same(total(), values.sum())
    weight.grad, weight.data = sp.ones(2, 4), sp.ones(4)
    with pytest.raises(ValueError, match=r"grad: .*\(2, 4\) does not match"):
        weight.sum().backward()


def test_check_mode_assigns_data_once():
    weight = nn.Parameter(sp.ones(2))
    before = weight.detach()
    double = sp.compile(lambda: setattr(weight, "data", weight * 2), check=True)
    double(), double()
    assert (weight.tolist(), before.tolist()) == ([4, 4], [1, 1])


def test_a_deep_copy_keeps_sharing_and_gradients():
    x = sp.zeros(2, 2, requires_grad=True)
    x.grad, x.note = sp.ones(2, 2), "kept"
    twin, column = copy.deepcopy([x, x.data[:, 0]])
    column += 1
    assert twin.note == "kept"
    assert_same([twin, twin.grad, x], [sp.tensor([[1.0, 0], [1, 0]]), x.grad, sp.zeros(2, 2)])


@pytest.mark.parametrize("key", [np.s_[:, 1], np.s_[::-1, ::2], np.s_[1:, :2]], ids=str)
@pytest.mark.parametrize("is_argument", [False, True])
def test_an_array_with_any_strides_is_shared(key, is_argument, mode):
    array, expected = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3)
    shared = sp.as_tensor(array.T[key])
    double = mode(lambda x: (shared if x is None else x).view(-1).mul_(2))
    for _ in range(2):
        double(shared if is_argument else None)
        array += 1
        expected.T[key] *= 2
        expected += 1
    assert_same([array, shared], [expected, expected.T[key]])


@pytest.mark.parametrize("alias", [sp.Tensor.contiguous, sp.Tensor.flatten])
def test_a_static_write_that_depends_on_an_arguments_strides_is_refused(alias):
    x, clear = sp.ones(2, 3), sp.compile(lambda x: alias(x).zero_(), static=True)
    with pytest.raises(sp.TraceError, match="not contiguous"):
        clear(x.T)
    assert x.sum() == 6
    clear(x)
    assert x.sum() == 0


@pytest.mark.parametrize(
    "layer",
    [
        lambda F, x: F.layer_norm(x, (3,)),
        lambda F, x: F.rms_norm(x, (3,)),
        lambda F, x: F.group_norm(x, 2),
        lambda F, x: F.batch_norm(x, None, None, training=True),
        lambda F, x: F.dropout(x),
        lambda F, x: F.gelu(x),
    ],
)
def test_a_layers_result_is_contiguous_where_pytorchs_is(layer, torch):
    ours, peer = (layer(t.nn.functional, t.ones(2, 3, 4).mT) for t in (sp, torch))
    assert ours.is_contiguous() == peer.is_contiguous()


@pytest.mark.parametrize(
    "layer",
    [
        lambda t, F, x: F.conv2d(x, t.ones(2, 4, 2, 2), t.ones(2)),
        lambda t, F, x: F.conv_transpose2d(x, t.ones(4, 2, 2, 2)),
        lambda t, F, x: F.max_pool2d(x, 2),
        lambda t, F, x: F.avg_pool2d(x, 2),
        lambda t, F, x: F.adaptive_avg_pool2d(x, 2),
        lambda t, F, x: F.interpolate(x, scale_factor=2),
        lambda t, F, x: F.pad(x, (1, 1)),
        lambda t, F, x: F.group_norm(x, 2),
        lambda t, F, x: F.batch_norm(x, None, None, training=True),
        lambda t, F, x: t.cat([x, x], 1),
    ],
)
def test_images_stay_channels_last(layer, torch):
    for t in (sp, torch):
        y = layer(t, t.nn.functional, t.ones(2, 5, 6, 4).permute(0, 3, 1, 2))
        assert y.permute(0, 2, 3, 1).is_contiguous(), t.__name__


def test_a_view_without_strides_cannot_be_exported():
    with pytest.raises(BufferError, match="clone"):
        np.from_dlpack(sp.ones(2, 3).T.view(-1))
