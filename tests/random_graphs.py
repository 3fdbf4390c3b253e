"""Random programs, each made from one integer, that must give the same results compiled as eagerly.

A program is Python source, so that a failure prints its own reproduction. To try many:

    python tests/random_graphs.py 0 5000
"""

import math
import random
import sys
import textwrap
from typing import NamedTuple

import numpy as np
from helpers import arrays_in, assert_close, peak, weighted_total

import sampan as sp

AXES = ("a", "b", "c")
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 7, 8, 13, 16, 17, 31, 33, 64, 67)
MAX_ELEMENTS = 40_000
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}

SMOOTH_UNARY = (
    *("{}.tanh()", "{}.sigmoid()", "{}.sin()", "{}.cos()", "{}.erf()", "-{}", "{}.clone()"),
    *("(-{}.square()).exp()", "({}.square() + 1).log()", "({}.square() + 0.5).rsqrt()"),
    *("{} * 0.5 + 1", "1 - {}", "{} * 1 + 0", "{}.tanh() ** 3", "{}.tanh().expm1()"),
)
KINKED_UNARY = ("{}.relu()", "{}.abs()", "{}.clamp(-0.5, 0.7)")
SMOOTH_BINARY = ("{} + {}", "{} - {}", "{} * {}.tanh()", "{}.sin() * {}", "{} / ({}.square() + 1)")
KINKED_BINARY = ("{}.maximum({})", "{}.minimum({})")


class Value(NamedTuple):
    name: str
    shape: tuple[str, ...]  # expressions in the axes
    is_exact: bool = False  # both modes hold the same bits, so comparisons and ties agree

    def __str__(self):
        return self.name


def spell(shape):
    return f"[{', '.join(map(str, shape))}]"


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def at(axis, item):
    """The subscript that applies `item` to one axis."""
    return spell([":"] * axis + [item])


class Program:
    """`source` defines `program(sizes, x0, x1, ...)`, and `calls` holds the sizes of each call."""

    def __init__(self, seed):
        self.seed = seed
        self.rng = random.Random(seed)
        self.dtype = "float32" if self.chance(0.75) else "float64"
        self.has_gradients = self.chance(0.6)
        self.calls = [{axis: self.rng.choice(SIZES) for axis in AXES}]
        for _ in range(3 if self.chance(0.35) else 0):
            changes = {axis: self.rng.choice(SIZES) for axis in AXES if self.chance(0.6)}
            self.calls.append(self.calls[-1] | changes)
        self.inputs = {}  # each with the bound of its indices, or None if it holds floats
        self.values = []
        self.lines = ["_, a, b, c = sizes.shape"]
        self.names = 0

        self.new_input(self.random_shape())
        steps = [self.unary, self.binary] * 3 + [self.view, self.reduce, self.matmul] * 2
        steps += [self.select, self.normalize, self.cat, self.lookup, self.write, self.draw]
        steps += [self.order, self.scan]
        for _ in range(self.rng.randint(2, 10)):
            self.rng.choice(steps)(self.pick())
        self.finish()
        header = f"def program({', '.join(['sizes', *map(str, self.inputs)])}):\n"
        self.source = header + textwrap.indent("\n".join(self.lines), "    ")

    def function(self):
        namespace = {"sp": sp, "weighted_total": weighted_total, "dtype": getattr(sp, self.dtype)}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, call, device="cpu"):
        """Fresh tensors for the nth call. The first is empty, and only carries the axes."""
        sizes, rng = self.calls[call], np.random.default_rng([self.seed, call])
        tensors = [sp.zeros(0, *sizes.values(), device=device)]
        for value, bound in self.inputs.items():
            shape = [eval(size, {}, sizes) for size in value.shape]
            if bound is None:
                array = np.asarray(rng.standard_normal(shape), self.dtype)
            else:
                array = rng.integers(0, eval(bound, {}, sizes), shape)
            needs_grad = self.has_gradients and bound is None
            tensors.append(sp.tensor(array, device=device, requires_grad=needs_grad))
        return tensors

    # Choices

    def chance(self, probability):
        return self.rng.random() < probability

    def random_size(self):
        return self.rng.choice([*AXES, *AXES, "1", "3", "4", "19"])

    def random_shape(self, ranks=(0, 1, 2, 2, 2, 3, 3)):
        while True:
            shape = tuple(self.random_size() for _ in range(self.rng.choice(ranks)))
            if self.fits(shape):
                return shape

    def extents(self, size):
        """What a size comes to in each call."""
        return [eval(size, {}, sizes) for sizes in self.calls]

    def fits(self, shape):
        counts = (math.prod(max(eval(n, {}, sizes), 1) for n in shape) for sizes in self.calls)
        return len(shape) <= 4 and max(counts) <= MAX_ELEMENTS

    def pick(self):
        """Recent values are likelier, which makes chains."""
        return self.rng.choice(self.values[-2:] if self.chance(0.7) else self.values)

    def axis_of(self, x, at_least=0):
        axes = [n for n, size in enumerate(x.shape) if min(self.extents(size)) >= at_least]
        return self.rng.choice(axes) if axes else None

    def shaped(self, shape):
        """A value of `shape`: an earlier one, a new input, or the transpose of one."""
        known = [x for x in self.values if x.shape == shape]
        if known and self.chance(0.7):
            return self.rng.choice(known)
        if len(shape) > 1 and self.chance(0.3):
            return self.assign(f"{self.new_input(shape[::-1])}.T", shape, is_exact=True)
        return self.new_input(shape)

    def broadcastable(self, shape):
        """The shape of something that broadcasts to `shape`."""
        if self.chance(0.5):
            return shape
        kept = shape[self.rng.randint(0, len(shape)) :] if self.chance(0.5) else shape
        return tuple("1" if self.chance(0.3) else size for size in kept)

    def may_have_kink(self, *values):
        """At a kink, a rounding error would change the gradient by a whole step."""
        return not self.has_gradients or all(x.is_exact for x in values)

    def random_slice(self, size):
        """A slice, and the length that it selects."""
        options = [("::2", f"(({size} + 1) // 2)"), ("::-1", size), (":0", "0")]
        if min(self.extents(size)) >= 1:
            options += [("1:", f"({size} - 1)"), (":-1", f"({size} - 1)"), ("-1:", "1")]
            options += [("1::3", f"(({size} + 1) // 3)"), (f"{size} // 2:", f"(({size} + 1) // 2)")]
        return self.rng.choice(options)

    # Recording

    def new_input(self, shape, bound=None):
        value = Value(f"x{len(self.inputs)}", shape, is_exact=True)
        self.inputs[value] = bound
        if bound is None:
            self.values.append(value)
        return value

    def new_name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def assign(self, expression, shape, is_exact=False):
        value = Value(self.new_name("v"), tuple(shape), is_exact)
        self.lines.append(f"{value} = {expression}")
        self.values.append(value)
        return value

    # Steps. Each extends the program from `x`, or does nothing if `x` does not suit it.

    def unary(self, x):
        forms = SMOOTH_UNARY + (KINKED_UNARY if self.may_have_kink(x) else ())
        self.assign(self.rng.choice(forms).format(x), x.shape)

    def binary(self, x):
        other = self.shaped(self.broadcastable(x.shape))
        forms = SMOOTH_BINARY + (KINKED_BINARY if self.may_have_kink(x, other) else ())
        self.assign(self.rng.choice(forms).format(*self.rng.sample([x, other], 2)), x.shape)

    def select(self, x):
        tested = self.new_input(self.broadcastable(x.shape))
        condition = self.rng.choice(
            [f"{tested} > 0", f"({tested} * 2).int() % 2 == 0", f"({tested} < 1) & ({tested} > -1)"]
        )
        other = self.shaped(self.broadcastable(x.shape))
        forms = [f"sp.where({condition}, {x}, {other})", f"{x}.masked_fill({condition}, 2)"]
        self.assign(self.rng.choice([*forms, f"{x} * ({condition})"]), x.shape)

    def view(self, x):
        shape, rank = x.shape, len(x.shape)
        order, place = self.rng.sample(range(rank), rank), self.rng.randint(0, rank)
        wider = (*shape[:place], self.random_size(), *shape[place:])
        options = [(f".permute({order})", [shape[axis] for axis in order])]
        if self.fits(wider):
            options.append((f".unsqueeze({place}).expand({spell(wider)})", wider))
        if rank:
            axis = self.axis_of(x)
            item, length = self.random_slice(shape[axis])
            options += [(at(axis, item), replaced(shape, axis, length))] * 2
            options.append((f".flip({axis})", shape))
            options.append((f".reshape({spell(shape[::-1])})", shape[::-1]))
        if rank > 1:
            axis = self.rng.randrange(rank - 1)
            merged = (*shape[:axis], f"({shape[axis]} * {shape[axis + 1]})", *shape[axis + 2 :])
            options.append((f".flatten({axis}, {axis + 1})", merged))
        if (axis := self.axis_of(x, at_least=1)) is not None:
            options.append((at(axis, self.rng.choice([0, -1])), replaced(shape, axis)))
        suffix, shape = self.rng.choice(options)
        self.assign(f"{x}{suffix}", shape, x.is_exact)

    def reduce(self, x):
        if not x.shape:
            return
        axes = sorted(self.rng.sample(range(len(x.shape)), self.rng.randint(1, len(x.shape))))
        counts = self.extents(" * ".join(x.shape[axis] for axis in axes))
        forms = ["{}.sum({})"] * 2 if max(counts) <= 100 else ["{}.sum({}) / 100"]
        if min(counts) > 0:
            forms += ["{}.mean({})", "{}.logsumexp({})"]
            forms += ["{}.amax({})", "{}.amin({})"] if self.may_have_kink(x) else []
        if max(counts) <= 20:
            forms.append("({}.tanh() * 0.2 + 1).prod({})")
        keepdim = self.chance(0.5)
        shape = ["1" if axis in axes else size for axis, size in enumerate(x.shape)]
        shape = [size for axis, size in enumerate(shape) if keepdim or axis not in axes]
        self.assign(self.rng.choice(forms).format(x, f"{axes}, {keepdim}"), shape)

    def normalize(self, x):
        if (axis := self.axis_of(x)) is not None:
            forms = ["{0}.softmax({1})", "{0}.log_softmax({1})", "{0} - {0}.mean({1}, True)"]
            self.assign(self.rng.choice(forms).format(x, axis), x.shape)

    def matmul(self, x):
        if not x.shape or max(self.extents(x.shape[-1])) > 200:
            return
        batch = self.broadcastable(x.shape[:-2]) if self.chance(0.4) else ()
        columns = (self.random_size(),) if batch or self.chance(0.85) else ()
        other, shape = (*batch, x.shape[-1], *columns), x.shape[:-1] + columns
        if self.fits(other) and self.fits(shape):
            self.assign(f"{x} @ {self.shaped(other)}", shape)

    def cat(self, x):
        if (axis := self.axis_of(x)) is None:
            return
        size = self.rng.choice([x.shape[axis], self.random_size()])
        shape = replaced(x.shape, axis, f"({x.shape[axis]} + {size})")
        if self.fits(shape):
            parts = self.rng.sample([x, self.shaped(replaced(x.shape, axis, size))], 2)
            self.assign(f"sp.cat({spell(parts)}, {axis})", shape)

    def lookup(self, x):
        if (axis := self.axis_of(x, at_least=1)) is None:
            return
        own = self.random_shape(ranks=(0, 1, 1, 2))
        shape, size = replaced(x.shape, axis, *own), x.shape[axis]
        if not self.fits(shape):
            return
        if len(own) == 1 and self.chance(0.4):
            self.assign(f"{x}.gather({axis}, {self.new_input(shape, size)})", shape, x.is_exact)
        else:
            item = f"{self.new_input(own, size)}{self.rng.choice(['', f' - {size}'])}"
            self.assign(f"{x}{at(axis, item)}", shape, x.is_exact)

    def order(self, x):
        if x.is_exact and (axis := self.axis_of(x, at_least=1)) is not None:
            if self.chance(0.5):
                self.assign(f"{x}.sort({axis}, {self.chance(0.5)}).values", x.shape, True)
            else:
                self.assign(f"{x}.max({axis}).values", replaced(x.shape, axis), True)

    def draw(self, x):
        forms = ["sp.nn.functional.dropout({0}, 0.3)", "{0} + sp.rand_like({0})"]
        self.assign(self.rng.choice(forms).format(x), x.shape)

    def write(self, x):
        """Write to a copy through one view, and read it through another that was taken before."""
        if (axis := self.axis_of(x)) is None:
            return
        item, length = self.random_slice(x.shape[axis])
        if min(self.extents(x.shape[axis])) >= 1 and self.chance(0.3):
            length = self.rng.choice(["1", "3"])
            item = self.new_input((length,), x.shape[axis])
        source = self.shaped(self.broadcastable(replaced(x.shape, axis, length)))
        target = self.assign(f"{x}.clone()", x.shape)
        self.assign(f"{target}.T", x.shape[::-1])
        self.lines.append(f"{target}{at(axis, item)} {self.rng.choice(['=', '+=', '*='])} {source}")

    def scan(self, xs):
        if not 2 <= len(xs.shape) <= 3 or max(self.extents(xs.shape[0])) > 40:
            return
        steps, shape = xs.shape[0], xs.shape[1:]
        if max(self.extents(shape[-1])) > 100:
            return
        weight = self.shaped((shape[-1], shape[-1]))
        captured = self.shaped(self.broadcastable(shape))
        states = [self.shaped(shape) for _ in range(self.rng.randint(1, 2))]
        names = ["h", "m"][: len(states)]
        terms, body = [*names, "x"], []
        # Each form shrinks differences, so that rounding errors do not grow from step to step.
        forms = [
            *("({} + {}).tanh() * 0.5", "{}.sigmoid() * {}.tanh() * 0.7", "({} - {}) * 0.4"),
            *["({} + {}).tanh() @ {weight} / (2 * {width} + 2)"] * 2,
            "({} @ {weight}.T / ({width} + 1) + {}).sigmoid()",
            "{} * {captured}.tanh() * 0.5 + {}.sigmoid()",
            "({} + {}).softmax(-1)",
            "sp.nn.functional.dropout({}, 0.2) * 0.4 + {}.flip(-1) * 0.4",
        ]
        for number in range(self.rng.randint(1, 4)):
            operands = self.rng.sample([terms[-1], self.rng.choice(terms)], 2)
            form = self.rng.choice(forms)
            expression = form.format(*operands, weight=weight, captured=captured, width=shape[-1])
            body.append(f"t{number} = {expression}")
            terms.append(f"t{number}")
        following = [terms[-1], self.rng.choice(terms)][: len(states)]
        self.rng.shuffle(following)
        body = [f"{spell(names)} = state", *body]
        body.append(f"return {spell(following)}, {self.rng.choice(terms)}")

        cell, result = self.new_name("cell"), self.new_name("scanned")
        lengths = self.new_input(shape[:1], f"{steps} + 1") if self.chance(0.3) else None
        self.lines += [f"def {cell}(state, x):", *("    " + line for line in body)]
        self.lines.append(
            f"{result} = sp.scan({cell}, {spell(states)}, {xs}, {lengths}, {self.chance(0.4)})"
        )
        self.assign(f"{result}[0][-1]", shape)
        self.assign(f"{result}[1]", xs.shape)

    def finish(self):
        """Differentiate, then overwrite an input that the results and gradients may have read."""
        results = [self.values[-1], *(x for x in self.values[:-1] if self.chance(0.2))]
        self.lines.append(f"results = {spell(results)}")
        if self.has_gradients:
            self.lines.append("weighted_total([*results, x0.tanh()]).backward()")
        if self.chance(0.3):
            target = self.rng.choice([x for x, bound in self.inputs.items() if bound is None])
            source = self.rng.choice([x for x in self.values if x.shape == target.shape])
            change = f"{source}.flip(0)" if target.shape and self.chance(0.5) else source
            self.lines += ["with sp.no_grad():", f"    {target} -= {change}"]
        self.lines.append("return results")


def outcome(program, function, call, device="cpu"):
    """All that a call returns or changes."""
    arguments = program.arguments(call, device)
    sp.manual_seed(program.seed)
    results = function(*arguments)
    grads = [x.grad for x in arguments]
    if "sp.scan" in program.source:
        # What a loop reaches depends on its length. Where it does not, a traced one gives zeros.
        grads = [sp.zeros_like(x) if x.grad is None else x.grad for x in arguments]
    return arrays_in([results, arguments, grads, sp.get_rng_state()])


def check(seed, device="cpu", mode=sp.compile):
    """Raise if the program of `seed` does anything else than it does eagerly on the CPU."""
    program = Program(seed)
    eager = program.function()
    tested = mode(eager)
    for call, sizes in enumerate(program.calls):
        try:
            expected = outcome(program, eager, call)
            actual = outcome(program, tested, call, device)
            for got, wanted in zip(actual, expected, strict=True):
                scale = 1 if wanted is None else max(peak(wanted), 1)
                assert_close(got, wanted, TOLERANCES[program.dtype], scale)
        except Exception as error:
            inputs = ", ".join(f"{x}{spell(x.shape)}" for x in program.inputs)
            error.add_note(f"seed {seed}, call {call}: {program.dtype}, {sizes}, {inputs}")
            error.add_note(program.source)
            raise


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        check(number)
