"""Optimizers against PyTorch, and their settings and state under compilation."""

import copy
import json

import numpy as np
import pytest
from helpers import arrays_in, assert_close, assert_same
from numpy.linalg import norm

import sampan as sp
from sampan import optim
from sampan.autograd import RowGradient


class Problem:
    """A matrix and a scalar to fit, and a parameter that never gets a gradient."""

    def __init__(self, lib, make_optimizer, mode=lambda step: step, set_to_none=True, device="cpu"):
        rng = np.random.default_rng(0)
        arrays = [rng.standard_normal(shape, np.float32) for shape in [(3, 19), (), (2,)]]
        self.params = matrix, scalar, _ = [
            lib.tensor(x, device=device, requires_grad=True) for x in arrays
        ]
        self.optimizer = optimizer = make_optimizer(lib.optim, self.params)

        @mode
        def step():
            optimizer.zero_grad(set_to_none=set_to_none)
            ((matrix * scalar - 1) ** 2).mean().backward()
            optimizer.step()

        self.step = step

    def run(self, changes):
        """The parameters after each step, before which the first group's settings change."""
        history = []
        for settings in changes:
            for name, value in settings.items():
                self.optimizer.param_groups[0][name] = value
            self.step()
            history += arrays_in(self.params)
        return history


def adam(optim, params):
    return optim.Adam(params, lr=0.1)


def momentum(optim, params):
    return optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.3)


OPTIMIZERS = {
    "sgd defaults": lambda optim, params: optim.SGD(params),
    "sgd decay": lambda optim, params: optim.SGD(params, 0.1, weight_decay=0.2),
    "sgd momentum": momentum,
    "sgd nesterov": lambda optim, params: optim.SGD(params, 0.1, 0.8, 0, 0.1, nesterov=True),
    "adam defaults": lambda optim, params: optim.Adam(params),
    "adam settings": lambda optim, params: optim.Adam(params, 0.1, (0.5, 0.7), 1e-2, 0.2),
    "adam without averages": lambda optim, params: optim.Adam(params, 0.1, (0.0, 0.0), 1e-3),
    "amsgrad": lambda optim, params: optim.AdamW(
        params, 0.3, (0.5, 0.5), amsgrad=True, fused=False
    ),
    "adagrad defaults": lambda optim, params: optim.Adagrad(params),
    "adagrad settings": lambda optim, params: optim.Adagrad(params, 0.1, 0.3, 0.2, 0.01, 1e-2),
    "rmsprop defaults": lambda optim, params: optim.RMSprop(params),
    "rmsprop settings": lambda optim, params: optim.RMSprop(
        params, 0.01, 0.8, 1e-2, 0.2, 0.5, True
    ),
    "adadelta defaults": lambda optim, params: optim.Adadelta(params),
    "adadelta settings": lambda optim, params: optim.Adadelta(params, 0.5, 0.7, 1e-2, 0.2),
    "adamw defaults": lambda optim, params: optim.AdamW(params),
    "adamw settings": lambda optim, params: optim.AdamW(params, 0.1, (0.5, 0.7), 1e-2, 0.2),
    "adamax defaults": lambda optim, params: optim.Adamax(params),
    "adamax settings": lambda optim, params: optim.Adamax(params, 0.1, (0.5, 0.7), 1e-2, 0.2),
    "nadam": lambda optim, params: optim.NAdam(params, 0.1, weight_decay=0.2),
    "radam": lambda optim, params: optim.RAdam(params, 0.1),
    "rprop": lambda optim, params: optim.Rprop(params, 0.3, maximize=True),
    "asgd": lambda optim, params: optim.ASGD(params, 0.1, 0.5, t0=2),
    "groups": lambda optim, params: optim.SGD(
        [{"params": params[0], "momentum": 0.5}, {"params": params[1:], "lr": 0.01}], lr=0.2
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(0.1, eager=False)
def test_steps_match_pytorch(name, mode, torch, device):
    ours, peer = (
        Problem(sp, OPTIMIZERS[name], mode, device=device),
        Problem(torch, OPTIMIZERS[name]),
    )
    assert_close(ours.run([{}] * 6), peer.run([{}] * 6))


def test_gradients_zeroed_in_place_do_not_disturb_the_momentum(mode, torch):
    ours, peer = Problem(sp, momentum, mode, set_to_none=False), Problem(torch, momentum)
    assert_close(ours.run([{}] * 4), peer.run([{}] * 4))


def test_changing_rates_and_bias_correction_are_not_frozen_into_a_trace(torch, device):
    changes = [{"lr": 0.1 / n, "betas": (0.9 - n / 10, 0.99), "eps": n / 100} for n in range(1, 6)]
    ours = Problem(sp, adam, sp.compile, device=device)
    assert_close(ours.run(changes), Problem(torch, adam).run(changes))
    assert ours.step.traces == 1


def test_terms_can_be_switched_on_and_off(mode, torch):
    changes = [{}, {"momentum": 0.9}, {"weight_decay": 0}, {"nesterov": True}, {"momentum": 0}]
    make = OPTIMIZERS["sgd decay"]
    ours, peer = Problem(sp, make, mode), Problem(torch, make)
    assert_close(ours.run(changes), peer.run(changes))


def test_state_is_added_for_a_term_switched_on_later(mode, torch):
    make = OPTIMIZERS["rmsprop defaults"]
    ours, peer = Problem(sp, make, mode), Problem(torch, make)
    ours.step()
    peer.step()
    for param, state in peer.optimizer.state.items():
        state.update(momentum_buffer=torch.zeros_like(param), grad_avg=torch.zeros_like(param))
    changes = [{"momentum": 0.5}, {"centered": True}]
    assert_close(ours.run(changes), peer.run(changes))


def lars_by_the_paper(w, grads, lr=0.5, momentum=0.8, decay=0.2, trust=0.1):
    velocity = 0
    for g in grads:
        local = trust * norm(w) / (norm(g) + decay * norm(w)) if w.any() else 1
        velocity = momentum * velocity + lr * local * (g + decay * w)
        w = w - velocity
    return w


def lamb_by_the_paper(w, grads, lr=0.1, beta1=0.5, beta2=0.7, eps=1e-2, decay=0.2):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        u = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps) + decay * w
        w = w - lr * (norm(w) / norm(u) if w.any() else 1) * u
    return w


def clipped_sgd(w, grads, lr=0.1, decay=0.2, limit=10):
    for g in grads:
        w = w - lr * (g * min(1, limit / norm(g)) + decay * w)
    return w


def lars(optim, params):
    return optim.LARS(params, 0.5, 0.8, 0.2, 0.1)


def lamb(optim, params):
    return optim.LAMB(params, 0.1, (0.5, 0.7), 1e-2, 0.2)


def clipping(optim, params):
    return optim.SGD([{"params": params, "clip_norm": 10}], 0.1, weight_decay=0.2)


def unscaled_lars(optim, params):
    return optim.LARS(params, 0.1, momentum=0, weight_decay=0.2, trust_coefficient=0)


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (lars, lars_by_the_paper),
        (lamb, lamb_by_the_paper),
        (clipping, clipped_sgd),
        (unscaled_lars, lambda w, grads: clipped_sgd(w, grads, limit=np.inf)),
    ],
)
def test_steps_match_their_formula(make, formula, mode):
    rng = np.random.default_rng(0)
    starts = [rng.standard_normal((3, 19), np.float32), np.zeros((3, 19), np.float32)]
    grads = rng.standard_normal((4, 2, 3, 19), np.float32)
    grads[1::2] *= 5  # norms of about 7 and 37 in turn
    params = [sp.tensor(x, requires_grad=True) for x in starts]
    step = mode(make(optim, params).step)
    for pair in grads:
        params[0].grad, params[1].grad = map(sp.tensor, pair)
        step()
        assert_same([param.grad for param in params], list(pair))
    assert_close(params, [formula(w, grads[:, n]) for n, w in enumerate(starts)])


def test_a_group_added_after_compiling_is_updated(mode):
    problem = Problem(sp, lambda optim, params: optim.Adam(params[:1]), mode)
    scalar = problem.params[1]
    before = scalar.item()
    problem.step()
    assert scalar.item() == before
    problem.optimizer.add_param_group({"params": scalar, "lr": 0.5})
    problem.step()
    assert abs(scalar.item() - before) == pytest.approx(0.5)


@pytest.mark.parametrize("make", [adam, momentum])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("is_fresh", [False, True], ids=["same optimizer", "fresh optimizer"])
def test_a_loaded_state_resumes_the_run_exactly(make, steps_before, is_fresh, mode):
    problem = Problem(sp, make, mode)
    problem.run([{"lr": 0.05}] * steps_before)
    values, state = copy.deepcopy([problem.params, problem.optimizer.state_dict()])
    expected = problem.run([{}] * 3)
    problem.run([{"lr": 1.0}])

    problem = Problem(sp, make, mode) if is_fresh else problem
    problem.optimizer.load_state_dict(state)
    for param, value in zip(problem.params, values, strict=True):
        param.data = value
    assert_same(problem.run([{}] * 3), expected)


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), lars, lamb, clipping])
def test_a_state_dict_round_trips(make):
    first, second = Problem(sp, make), Problem(sp, make)
    first.run([{"lr": 0.003}] * 2)
    if "momentum" in first.optimizer.defaults:
        first.optimizer.param_groups[0]["momentum"] = 0  # its buffer must outlast this
    saved = first.optimizer.state_dict()
    groups = json.loads(json.dumps(saved["param_groups"]))
    second.optimizer.load_state_dict({**saved, "param_groups": groups})
    loaded = second.optimizer.state_dict()
    assert loaded["param_groups"] == saved["param_groups"]
    assert loaded["state"].keys() == saved["state"].keys()
    assert_same(loaded["state"], saved["state"])
    before = arrays_in(saved["state"])
    second.step()
    assert_same(saved["state"], before)


@pytest.mark.parametrize(
    ("other", "message"),
    [("sgd defaults", "no setting"), ("adamax defaults", "holds step, exp_avg, exp_inf")],
)
def test_the_state_of_another_algorithm_is_refused(other, message):
    problem = Problem(sp, OPTIMIZERS[other])
    problem.step()
    with pytest.raises(ValueError, match=message):
        Problem(sp, adam).optimizer.load_state_dict(problem.optimizer.state_dict())


def test_loading_leaves_an_earlier_state_dict_as_it_was():
    problem, other = Problem(sp, adam), Problem(sp, adam)
    problem.run([{}] * 2)
    other.step()
    saved = problem.optimizer.state_dict()
    before = arrays_in(saved["state"])
    problem.optimizer.load_state_dict(other.optimizer.state_dict())
    assert_same(saved["state"], before)


def test_two_parameters_can_swap_their_own_states():
    params = [sp.zeros(1, requires_grad=True) for _ in range(2)]
    optimizer = optim.SGD(params, momentum=0.5)
    (params[0] + 2 * params[1]).backward()
    optimizer.step()
    swapped = {1 - n: optimizer.state[x] for n, x in enumerate(params)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": swapped})
    assert [optimizer.state[x]["momentum_buffer"].item() for x in params] == [2, 1]


def test_a_subclass_with_a_step_of_its_own_runs_and_resumes_as_in_pytorch(torch):
    def run(lib):
        class Averaging(lib.optim.Optimizer):
            @lib.no_grad()
            def step(self):
                for group in self.param_groups:
                    for param in group["params"][:2]:
                        state = self.state[param]
                        if not state:
                            state.update(count=0, total=lib.zeros_like(param))
                        state["count"] += 1
                        param -= group["lr"] * state["total"].add_(param.grad) / state["count"]

        first, second = (Problem(lib, lambda _, xs: Averaging(xs, {"lr": 0.1})) for _ in range(2))
        first.run([{}] * 2)
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        return second.run([{}] * 2)

    assert_close(run(sp), run(torch))


HALF_OPTIMIZERS = {**OPTIMIZERS, "lars": lars, "lamb": lamb, "clipping": clipping}
EXTREME_GRADIENT = [[0, 1e-7, 1e-3], [1, -300, 6e4]]


@pytest.mark.parametrize("name", HALF_OPTIMIZERS)
@pytest.mark.parametrize("dtype", [sp.float16, sp.bfloat16], ids=repr)
@pytest.mark.on_numpy
def test_16_bit_parameters_take_the_float32_step_rounded_once(name, dtype, mode):
    narrow = [sp.randn(2, 3, dtype=dtype, requires_grad=True) for _ in range(2)]
    wide = [sp.zeros(2, 3, requires_grad=True) for _ in narrow]
    optimizer, peer = (HALF_OPTIMIZERS[name](optim, params) for params in (narrow, wide))
    step = mode(optimizer.step)
    for scale in 1, -0.5, 1e-3:
        grad = (sp.tensor(EXTREME_GRADIENT) * scale).to(dtype)
        narrow[0].grad, wide[0].grad = grad, grad.float()
        rows = sp.tensor([1])
        narrow[1].grad = RowGradient(rows, grad[:1].clone(), (2, 3))
        wide[1].grad = RowGradient(rows, grad[:1].float(), (2, 3))
        for x, y in zip(narrow, wide, strict=True):
            y.detach().copy_(x.detach())
        step()
        peer.step()
        assert all(x.isfinite().all() for x in narrow)
        assert_close([x.float() for x in narrow], wide, sp.finfo(dtype).eps, scale=0)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(optimizer.state_dict()["state"], peer.state_dict()["state"])


def test_state_stays_float32_when_a_parameter_narrows_or_16_bit_state_is_loaded():
    layer = sp.nn.Linear(1, 1, bias=False)
    optimizer = optim.Adam(layer.parameters())
    for dtype in sp.float32, sp.float16:
        layer.to(dtype).weight.grad = sp.full((1, 1), 2.0**-14, dtype=dtype)
        optimizer.step()
    state = optimizer.state[layer.weight]
    assert state["exp_avg_sq"].item() == pytest.approx(2.0**-28 * (1 - 0.999**2), rel=1e-5, abs=0)

    narrowed = {name: x.half() if x.is_floating_point() else x for name, x in state.items()}
    other = optim.Adam(layer.parameters())
    other.load_state_dict(optimizer.state_dict() | {"state": {0: narrowed}})
    assert other.state[layer.weight]["exp_avg"].dtype is sp.float32
    assert other.state[layer.weight]["exp_avg"].item() == narrowed["exp_avg"].item()


def test_clipping_takes_a_norm_beyond_float16(mode):
    weight = sp.zeros(100, dtype=sp.float16, requires_grad=True)
    weight.grad = sp.full_like(weight, 6e4)
    assert mode(lambda: sp.nn.utils.clip_grad_norm_(weight, 0.01))().item() == pytest.approx(6e5)
    assert weight.grad.tolist() == [np.float16(0.001)] * 100


def test_a_state_that_does_not_fit_changes_nothing():
    problem, other = Problem(sp, adam), Problem(sp, lambda optim, params: optim.Adam(params[::-1]))
    other.step()
    with pytest.raises(ValueError, match="parameter 2 has another shape"):
        problem.optimizer.load_state_dict(other.optimizer.state_dict())
    assert (problem.optimizer.param_groups[0]["lr"], problem.optimizer.state) == (0.1, {})


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: optim.SGD([]), ValueError, "no parameters"),
        (lambda x: optim.SGD(x), TypeError, "not one tensor"),
        (lambda x: optim.SGD({x}), TypeError, "a set of parameters"),
        (lambda x: optim.SGD([{"params": {x}}]), TypeError, "a set of parameters"),
        (lambda x: optim.SGD([x, x]), ValueError, "twice"),
        (lambda x: optim.SGD([x * 2]), TypeError, "only leaf tensors"),
        (lambda x: optim.SGD([x], lr=-1), ValueError, "lr must be a number"),
        (lambda x: optim.SGD([x], lr=float("nan")), ValueError, "lr must be a number"),
        (lambda x: optim.SGD([x], nesterov=True), ValueError, "nesterov needs a momentum"),
        (lambda x: optim.Adam([x], betas=(0.9, 1)), ValueError, "betas must be a number"),
        (lambda x: optim.Adam([x], betas=0.9), ValueError, "betas must be a pair"),
        (lambda x: optim.Adadelta([x], rho=1.5), ValueError, "rho must be a number from 0 to 1"),
        (lambda x: optim.Adam([x]).param_groups[0].pop("lr"), KeyError, "'lr'"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(sp.ones(2, requires_grad=True))


@pytest.mark.on_numpy
def test_a_compiled_step_goes_on_after_loading_puts_the_state_in_another_order():
    first, second = sp.zeros(2, requires_grad=True), sp.zeros(3, requires_grad=True)
    optimizer = optim.SGD([first, second], lr=1.0, momentum=0.5)
    step = sp.compile(optimizer.step)
    for parameter in (second, first):
        parameter.grad = sp.ones_like(parameter)
        step()
    optimizer.load_state_dict(optimizer.state_dict())
    step()
    assert first.tolist() == [-2.5] * 2
