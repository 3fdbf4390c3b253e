"""What is special about tensors, modules and compiled steps on a device other than the CPU."""

import copy
import itertools
import math
import operator
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from accelerators import batch, learner
from helpers import arrays_in, assert_close, assert_same

import sampan as sp
from sampan import nn
from sampan.nn import functional as F


@pytest.fixture
def optimising(fresh, monkeypatch):
    """A `Simulated` device whose compiler optimises, which PoCL's does not in other tests."""
    monkeypatch.delenv("PYOPENCL_BUILD_OPTIONS", raising=False)
    return fresh()


def devices_of(*tensors):
    return {x.device for x in tensors}


def on_the_cpu(steps):
    model, _, step = learner("cpu", lambda step: step)
    return [step(*batch()) for _ in range(steps)], model.state_dict()


class TestTensors:
    def test_auto_is_the_cpu_and_a_type_is_its_first_device(self, accelerator):
        assert sp.Device("auto") == sp.Device("cpu") != accelerator
        assert sp.Device(accelerator.type).index == 0
        with pytest.raises(ValueError, match=f"no device '{accelerator.type}:99'.* cpu, .*:0"):
            sp.Device(f"{accelerator.type}:99")

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float32", "float64"])
    def test_values_go_there_and_back(self, accelerator, dtype):
        square = sp.tensor(np.arange(6).reshape(2, 3).astype(dtype))
        for x in (square, square.T, square[1, 1], square[:0]):
            moved = x.to(accelerator)
            assert (moved.device, moved.cpu().device) == (accelerator, x.device)
            assert moved.to(accelerator) is moved
            assert_same(moved.cpu(), x)

    def test_a_move_shares_no_memory(self, accelerator):
        array = np.ones(1000, np.float32)
        shared = sp.from_numpy(array)
        moved = [sp.tensor(array, device=accelerator), shared.to(accelerator)]
        array[:] = 2
        moved[0].cpu().zero_()
        assert_same(moved, [sp.ones(1000)] * 2)
        if accelerator.type != "cuda":  # which does share its memory, with other GPU libraries
            with pytest.raises(BufferError, match=r"copy it with cpu\(\)"):
                np.from_dlpack(moved[0])

    def test_operands_on_the_cpu_follow_and_get_their_gradients_back(self, accelerator, mode):
        here = sp.tensor([1.0, 2.0], requires_grad=True)
        there = sp.tensor([3.0, 5.0], device=accelerator, requires_grad=True)

        @mode
        def function():
            product = here * there
            product.sum().backward()
            return product, here + 1, product.cpu()

        product, beside, fetched = function()
        assert devices_of(product, there.grad) == {accelerator}
        assert devices_of(beside, fetched, here.grad) == {here.device}
        assert [x.tolist() for x in (fetched, here.grad, there.grad)] == [[3, 10], [3, 5], [1, 2]]

    def test_two_accelerators_do_not_mix_but_tensors_move_between_them(self, fresh, mode):
        here, there = (sp.tensor([1.0, 2.0], device=fresh().device) for _ in range(2))
        with pytest.raises(RuntimeError, match=r"two devices, \w+:\d+ and \w+:\d+; move them"):
            mode(operator.add)(here, there)
        total = mode(operator.add)(here.to(there.device), there)
        assert (total.device, total.tolist()) == (there.device, [2, 4])
        assert here.copy_(total).tolist() == [2, 4]

    def test_a_write_stays_on_the_device_of_its_target(self, accelerator):
        here, there = sp.zeros(3, 2), sp.arange(6.0).reshape(3, 2).to(accelerator)
        here[0] += there[2]
        here[sp.tensor([2], device=accelerator)] = there[1]
        there[sp.tensor([0])] = here[0]
        there.T[1] = sp.tensor([7.0, 8, 9])
        assert (here.device.type, here.tolist()) == ("cpu", [[4, 5], [0, 0], [2, 3]])
        assert (there.device, there.tolist()) == (accelerator, [[4, 7], [2, 8], [4, 9]])

    def test_a_compiled_write_to_the_cpu_warns_and_works(self, accelerator):
        total, x = sp.zeros(2), sp.tensor([1.0, 2.0], device=accelerator)
        add = sp.compile(lambda x: total.add_(x).sum())
        with pytest.warns(RuntimeWarning, match="writes to 1 tensors on the CPU"):
            add(x)
        assert (add(x).item(), total.tolist(), total.device.type) == (6, [2, 4], "cpu")

    def test_empty_tensors(self, accelerator, mode):
        def function(x, rows):
            return x + 1, x.sum(0), x.T @ x, x[rows], sp.cat([x, x]), x.sort(0).values

        arguments = sp.zeros(0, 3), sp.zeros(0, dtype=sp.int64)
        assert_same(mode(function)(*(x.to(accelerator) for x in arguments)), function(*arguments))

    def test_all_devices_share_one_random_stream(self, accelerator, mode):
        def draws(device):
            return sp.rand(70, device=device), sp.rand(3), sp.randint(9, (70,), device=device)

        sp.manual_seed(-(2**40) - 3)
        expected = [*draws("cpu"), sp.get_rng_state()]
        sp.manual_seed(-(2**40) - 3)
        actual = [*mode(lambda: draws(accelerator))(), sp.get_rng_state()]
        assert_same(actual, expected)
        assert [x.device.type == "cpu" for x in actual] == [False, True, False, True]

    def test_eager_kernels_suit_any_size(self, fresh):
        simulated = fresh()

        def work(rows, columns):
            x = sp.randn(rows, columns)
            results = [[(y * y).sum(1), y.sum(0), y @ y.T] for y in (x.to(simulated.device), x)]
            assert_close(*results)
            return set(simulated.kernels)

        assert work(3, 5) == work(40, 300) == work(2, 17)

    def test_subnormals_are_flushed_on_the_device_and_not_in_python(self, accelerator):
        decay = sp.compile(lambda h, xs: sp.scan(lambda h, x: (h * x, None), h, xs)[0])
        halves = sp.full((130,), 0.5)  # 2 ** -130 is subnormal
        assert not decay(sp.ones(64, 4096, device=accelerator), halves).numpy().any()
        tiny = float("1e-308")
        assert tiny / 10 > 0


class TestModules:
    @pytest.mark.parametrize("sparse", [False, True])
    def test_a_move_takes_buffers_ties_and_gradients_along(self, accelerator, sparse):
        model = nn.ModuleList([nn.Embedding(4, 3, sparse=sparse), nn.Linear(3, 4), nn.Module()])
        weight = model[1].weight = model[0].weight
        for module in model[1:]:
            module.register_buffer("shared", getattr(model[1], "shared", sp.arange(3)))
        model[0](sp.tensor([2, 0])).sum().backward()
        before = arrays_in([model.state_dict(), weight.grad.rows if sparse else weight.grad])
        for device in (accelerator, sp.Device("cpu")):
            assert model.to(device) is model
            grad = weight.grad.rows if sparse else weight.grad
            assert devices_of(*model.state_dict().values(), grad) == {device}
            assert model[0].weight is model[1].weight is weight
            assert model[1].shared is model[2].shared
            assert weight.is_leaf
            assert weight.requires_grad
            assert_same([model.state_dict(), grad], before)

    @pytest.mark.slow
    def test_training_goes_on_after_a_move_there_and_back(self, accelerator, mode):
        model, optimizer, step = learner("cpu", mode)
        losses = []
        for device in map(sp.Device, ["cpu", accelerator, "cpu", accelerator]):
            model.to(device)
            losses += [step(*batch()) for _ in range(2)]
            state = [x for tensors in optimizer.state.values() for x in tensors.values()]
            assert devices_of(losses[-1], *state, *model.parameters()) == {device}
        assert_close((losses, model.state_dict()), on_the_cpu(steps=8))

    def test_a_copy_of_a_model_and_its_optimizer_stays_on_the_device(self, accelerator):
        model, optimizer, step = learner(accelerator)
        step(*batch())
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        step(*batch())
        assert_close(twin.state_dict(), on_the_cpu(steps=1)[1])
        for parameter in twin.parameters():
            assert devices_of(parameter, *twin_optimizer.state[parameter].values()) == {accelerator}


class TestCompiledSteps:
    def test_a_warm_one_allocates_nothing_uploads_once_and_downloads_its_status(self, fresh):
        simulated = fresh()
        _, _, step = learner(simulated.device)
        for _ in range(3):
            step(*batch())
        simulated.calls.clear()
        for _ in range(5):
            step(*batch())
        # On CUDA one of the graph's kernels writes the status to the host.
        status = [] if simulated.device.type == "cuda" else [("download", 16)]
        assert simulated.calls == [("upload", simulated.calls[0][1]), *status] * 5

    def test_one_without_checks_waits_for_nothing(self, fresh):
        simulated = fresh()
        x, double = sp.tensor([1.0, 2.0], device=simulated.device), sp.compile(lambda x: x * 2)
        double(x)
        simulated.calls.clear()
        result = double(x)
        assert simulated.calls == []
        assert result.tolist() == [2, 4]

    def test_new_lengths_and_batches_build_nothing(self, optimising):
        model = nn.Sequential(nn.Embedding(11, 6), nn.RNN(6, 8))
        twin = copy.deepcopy(model).to(optimising.device)

        def gradients(model, tokens):
            return sp.autograd.grad(model(tokens)[0].square().mean(), list(model.parameters()))

        compiled, built = sp.compile(gradients), []
        for shape in [(5, 4), (7, 3), (1, 1), (33, 9), (2, 70), (300, 2)]:
            tokens = sp.randint(11, shape)
            assert_close(compiled(twin, tokens), gradients(model, tokens))
            built.append(set(optimising.kernels))
        assert built[1] == built[-1]
        assert compiled.traces == 2

    def test_the_kernels_can_be_read_and_timed(self, accelerator):
        layer = nn.Linear(200, 100).to(accelerator)
        compiled = sp.compile(lambda x, y: F.cross_entropy(layer(x), y))
        arguments = sp.randn(50, 200), sp.randint(100, (50,))
        assert "KERNEL(" in compiled.kernels(*arguments)
        profile = compiled.profile(*arguments)
        assert len(profile.timings) == len(compiled.program(*arguments).splitlines())
        assert [timing.flops for timing in profile.timings if timing.flops] == [2 * 50 * 200 * 100]
        assert accelerator.peak_memory() >= 4 * 200 * 100

    def test_threads_get_their_own_results_and_errors(self, accelerator, mode):
        table = sp.arange(4000.0).reshape(40, 100)
        there = table.to(accelerator)
        look_up = mode(lambda rows: (there[rows] * 2).sum(1))

        def attempt(row):
            try:
                return look_up(sp.tensor([row, 0])).tolist()[0]
            except IndexError as error:
                return str(error).partition("index ")[2]

        expected = [*(2 * table.sum(1)).tolist()]
        expected += [f"{row} is out of range for size 40" for row in range(40, 50)]
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(attempt, list(range(50)) * 4)) == expected * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_the_child_of_a_fork_is_told_to_spawn_and_keeps_the_cpu(accelerator, run_python):
    output, _ = run_python(
        f"""
        import os
        x = sp.ones(300, 300).to("{accelerator}")
        (x @ x).numpy()
        work = lambda: x @ x, x.cpu, lambda: sp.ones(2).to(x.device)
        uses = [*map(sp.eager(), work), *(lambda f=f: f().numpy() for f in work)]
        if os.fork() == 0:
            for use in [*uses, x.device.synchronize]:
                try:
                    use()
                except RuntimeError as error:
                    print("'spawn'" in str(error))
            print(sp.ones(3).sum().item(), flush=True)
            os._exit(0)
        os.wait()
        print((x @ x)[0, 0].item())
        """
    )
    assert output.split() == ["True"] * 7 + ["3.0", "300.0"]


def test_integers_wrap_as_they_do_on_the_cpu(optimising):
    def function(x):
        return x + 1 > x, x * 4 // 4, x.abs() < 0, -x < 0, x - 1 < x

    x = sp.tensor([2**31 - 1, -(2**31)], dtype=sp.int32)
    assert_same(sp.compile(function)(x.to(optimising.device)), function(x))


def test_negative_floats_wrap_into_bytes_as_they_do_on_the_cpu(accelerator):
    assert sp.tensor([-1.5, 257.0], device=accelerator).to(sp.uint8).tolist() == [255, 1]


def test_ctrl_c_between_two_launches_leaves_the_whole_update(fresh):
    driver, launches = (simulated := fresh()).driver, itertools.count()
    launcher = driver.launcher

    def interrupting(kernel, launch):
        def start(*arguments):
            if next(launches) == 3:
                signal.raise_signal(signal.SIGINT)
            return launcher(kernel, launch)(*arguments)

        return start

    (model, _, step), (twin, _, twin_step) = learner(simulated.device), learner("cpu")
    step.program(*batch())  # which makes the optimizer's state, eagerly
    driver.launcher = interrupting
    random_state = sp.get_rng_state()
    twin_step(*batch())
    sp.set_rng_state(random_state)
    with pytest.raises(KeyboardInterrupt):
        step(*batch())
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("static", [False, True])
def test_a_large_table_that_stays_on_the_cpu_is_pointed_out(accelerator, static):
    """Where Python runs on every call, any tensor but a parameter may be a batch of data."""
    table = sp.ones(1024, 512) if static else nn.Parameter(sp.ones(1024, 512))
    with pytest.warns(RuntimeWarning, match="uses 2 MiB of weights on the CPU"):
        assert sp.compile(lambda: table[3].to(accelerator), static=static)().tolist() == [1] * 512


def test_eager_work_on_narrow_rows_starts_few_idle_items(fresh):
    driver, items = (simulated := fresh()).driver, []
    launcher = driver.launcher
    driver.launcher = lambda kernel, launch: (
        items.append(math.prod(kernel.group + launch.groups)) or launcher(kernel, launch)
    )
    x, row = sp.randn(50_000, 3), sp.randn(3)
    assert_close((x.to(simulated.device) + row).sum(1), (x + row).sum(1))
    assert max(items) < 2 * x.numel()


def test_other_ways_to_name_a_device(accelerator):
    assert sp.Device(accelerator.type, accelerator.index) == accelerator
    moved = sp.ones(2).to(sp.tensor([1]).to(accelerator, non_blocking=True))
    assert (moved.device, moved.dtype) == (accelerator, sp.int64)
    assert nn.Linear(1, 1).to(accelerator).cpu().weight.device == sp.Device("cpu")
