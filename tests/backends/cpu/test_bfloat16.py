"""Products of bfloat16 pairs on the CPU.

Where the processor lacks the instruction, plain C stands for it inside the same packing and loops.
"""

import copy
import itertools
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import EFFORT, assert_close, assert_same

import sampan as sp
from sampan import nn
from sampan.backends.cpu import toolchain as tools
from sampan.backends.cpu.launches import matmul_unit
from sampan.nn import functional as F

ZIG = [sys.executable, "-m", "ziglang", "cc", "-Wno-unused-command-line-argument"]
# Another processor's tile takes several seconds to build.
OTHER_TILES = [tools.AVX512, tools.NEON] if EFFORT > 1 else []


@pytest.fixture
def use(backend):
    """Chooses the tile, and whether it multiplies pairs."""

    def choose(tile=None, has_pairs=True):
        backend.toolchain = copy.copy(backend.toolchain)
        backend.toolchain.target = (tile or backend.toolchain.target)._replace(has_pairs=has_pairs)

    return choose


def halves(array):
    return sp.tensor(array.astype(sp.bfloat16.numpy))


def rounded(array):
    return array.astype(sp.bfloat16.numpy).astype(np.float32)


def framed(array):
    """Among NaNs, which would show if half a pair were taken from outside."""
    return halves(np.pad(array, 1, constant_values=np.nan))


def products(a, b, a_transposed, b_transposed, bias):
    a, b, a_transposed, b_transposed = (x[1:-1, 1:-1] for x in (a, b, a_transposed, b_transposed))

    def in_loop(right):
        return sp.scan(lambda h, _: (a, h @ right + h[:, :1] * 0), a, bias[None])[1][0]

    results = (
        (a @ b + bias).relu(),
        a @ b_transposed.T,
        a_transposed.T @ b,
        a.flip(0, 1).flip(0) @ b.flip(0),
        (a_transposed.T.flip(0) @ b.flip(1)).flip(0, 1),
        (sp.stack([-a, a]) @ sp.stack([b, b]))[1],
        in_loop(b),
        in_loop(b_transposed.T),
    )
    return [x.float() for x in results]


@pytest.mark.parametrize("tile", [None, *OTHER_TILES], ids=lambda x: x and x.instructions)
@pytest.mark.slow
def test_products_of_every_edge_and_layout(backend, use, tile):
    use(tile)
    compiled = sp.compile(products)
    random = np.random.default_rng(0)
    # After the first, every axis is symbolic. They cross each tile, group and block boundary.
    shapes = [(2, 3, 4)]
    shapes += itertools.product([1, 13, 101], [1, 2, 9, 518, 1043], [1, 33, 64, 90, 600])
    for number, (rows, depth, columns) in enumerate(shapes):
        backend.threads = 1 + number % 4
        # Sums of these stay below 256, up to which bfloat16 holds every integer.
        a, b, bias = (
            random.integers(-1, 2, shape).astype(np.float32)
            for shape in ((rows, depth), (depth, columns), columns)
        )
        first, *others = compiled(*map(framed, (a, b, a.T, b.T)), halves(bias))
        np.testing.assert_array_equal(first.numpy(), np.maximum(a @ b + bias, 0))
        for result in others:
            np.testing.assert_array_equal(result.numpy(), a @ b)
    assert compiled.traces <= 2


def test_mixed_products_round_their_operands_and_only_their_whole_sums(use):
    use()
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(np.float32) for shape in ((20, 1500), (1500, 30)))
    a[0, 0], a[1, 1], a[2] = np.inf, np.nan, 1e-39
    actual = sp.compile(lambda a, b: a @ b, precision="bf16")(sp.tensor(a), sp.tensor(b)).numpy()
    a[2] = 0
    with np.errstate(invalid="ignore"):
        expected = rounded(rounded(a).astype(np.float64) @ rounded(b))
    assert (actual == expected)[2:].mean() > 0.99  # a sum's order may tip a rounding
    assert_close(actual, expected, 2.0**-7, scale=1e-3)


def test_convolutions_and_float16_are_multiplied_in_float32(use):
    def run(images, filters):
        y = F.conv2d(images, filters, padding=1)
        return *sp.autograd.grad(y, [images, filters], y.detach().sign()), y

    use()
    images, filters, x = (
        sp.randint(-1, 2, shape).float() for shape in ((2, 3, 5, 4), (5, 3, 3, 3), (5, 5))
    )
    inputs = images.requires_grad_(), filters.requires_grad_()
    assert_same(sp.compile(run, precision="bf16")(*inputs), run(*inputs))
    assert_same(sp.compile(lambda x: (x @ x).float())(x.half()), x @ x)


@pytest.mark.filterwarnings("ignore:this device has no bfloat16 products")
def test_a_recurrent_step_casts_where_it_computes_and_agrees_with_plain_rounding(use):
    model = nn.LSTM(7, 21)
    x = sp.randn(5, 3, 7)

    def gradients(x):
        return sp.autograd.grad(model(x)[0].sum(), list(model.parameters()))

    use(has_pairs=False)
    expected = sp.compile(gradients, precision="bf16")(x)
    use()
    step = sp.compile(gradients, precision="bf16")
    assert_close(step(x), expected, 2.0**-7)

    inside = re.findall(r"^ +k\d+: (.*?) \(", step.program(x), re.MULTILINE)
    assert [kernel == "matmul" for kernel in inside] == [True, False, False, True]
    assert not re.search(r"k\d+: cast \(5, 3, (21|84)\)", step.program(x))


@pytest.mark.parametrize(
    ("flags", "target", "instruction"),
    [
        (["-march=cooperlake"], tools.AVX512_BF16, "vdpbf16ps"),
        (["-target", "aarch64-linux-gnu", "-mcpu=neoverse_v2"], tools.NEON_BF16, "bfdot"),
    ],
    ids=["x86", "arm"],
)
def test_processors_with_the_instruction_get_it(tmp_path, flags, target, instruction):
    if "-target" in flags:
        pytest.importorskip("ziglang", reason="install the cc extra to test with Zig's compiler")
    elif platform.machine() != "x86_64" or not shutil.which("gcc"):
        pytest.skip("this needs GCC for x86")
    command = [*(ZIG if "-target" in flags else ["gcc"]), *flags]
    assert tools.Toolchain(command).target == target

    source, assembly = tmp_path / "unit.c", tmp_path / "unit.s"
    source.write_text(matmul_unit(sp.bfloat16, target).source)
    options = ["-O2", "-Wall", "-Werror", "-S"]
    subprocess.run([*command, *options, f"-I{tools.KERNELS}", source, "-o", assembly], check=True)
    assert assembly.read_text().count(instruction) >= target.tile_rows * target.tile_vectors
    assert not re.search(r"\b(v?fmadd|fmla)", assembly.read_text())
