"""Every case of this folder against PyTorch: a call at a time, deferred, and compiled."""

import ast
import functools
import importlib
import itertools
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import arrays_in, assert_close

import sampan as sp
from sampan.compat.modules import stand_in

TABLES = sorted(path.stem for path in Path(__file__).parent.glob("*_cases.py"))
CASES = [case for name in TABLES for case in importlib.import_module(f"sweep.{name}").CASES]
each = pytest.mark.parametrize(
    "case", CASES, ids=lambda case: " ".join((case.module or case.code).split())[:70]
)


@functools.cache
def compiled(code):
    *statements, last = ast.parse(textwrap.dedent(code)).body
    before = compile(ast.Module(statements, []), "<case>", "exec")
    return before, compile(ast.Expression(last.value), "<case>", "eval")


def evaluate(code, torch, variables):
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **variables}
    before, last = compiled(code)
    exec(before, names)
    return eval(last, names)


def tensors_in(tree):
    if isinstance(tree, tuple | list):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return [tree] if hasattr(tree, "requires_grad") else []


class Run:
    """One combination of a case, on one library."""

    def __init__(self, case, torch, dtype, variables, weights=None, device="cpu"):
        self._case, self._torch, self._plain = case, torch, variables
        self.leaves = {
            name: torch.tensor(
                x, device=device, requires_grad=case.gradients and x.dtype.kind == "f"
            )
            for name, x in variables.items()
            if isinstance(x, np.ndarray)
        }
        self.module = torch.nn.Identity()
        if case.module:
            self.module = evaluate(case.module, torch, variables).to(getattr(torch, dtype))
            if weights:
                self.module.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
            self.module.to(device)

    def weights(self):
        return dict(zip(sorted(state := self.module.state_dict()), arrays_in(state), strict=True))

    def __call__(self):
        """The result, the inputs afterwards, the gradients, and the module's state."""
        copies = {name: x.clone() for name, x in self.leaves.items()}  # a case may write to them
        result = evaluate(self._case.code, self._torch, self._plain | copies | {"m": self.module})
        total = 0
        for number, x in enumerate(tensors_in(result)):
            if x.requires_grad:
                places = self._torch.arange(x.numel(), device=x.device).reshape(x.shape)
                total = total + (x * ((places * 7 + number) % 11 - 4.5)).sum()
        gradients = {}
        if self._case.gradients and tensors_in(total):
            total.backward()
            learnt = self.leaves | dict(self.module.named_parameters())
            # An input that does not matter may get no gradient, or zeros.
            gradients = {
                name: x.detach() * 0 if x.grad is None else x.grad for name, x in learnt.items()
            }
        return result, copies, gradients, self.module.state_dict()


def expectations(case, torch):
    """Each combination with its initial weights and PyTorch's outcome, which may be an error."""
    for dtype, variables in case.combinations():
        torch.manual_seed(0)
        weights = None
        try:
            with warnings.catch_warnings(action="ignore"):
                run = Run(case, torch, dtype, variables)
                weights = run.weights()
                outcome = arrays_in(run())
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            outcome = error
        yield (dtype, variables, weights), outcome


def assert_agrees(case, combination, expected, mode, device="cpu"):
    dtype, variables, _ = combination
    tolerance = case.tolerance and case.tolerance ** (2 if dtype == "float64" else 1)
    try:
        assert_close(
            mode(Run(case, stand_in("torch"), *combination, device))(), expected, tolerance
        )
    except Exception as error:
        error.add_note(
            f"in {dtype}, with { ({k: getattr(x, 'shape', x) for k, x in variables.items()}) }"
        )
        raise


@each
def test_values_and_gradients_are_pytorchs(case, torch):
    outcomes = list(expectations(case, torch))
    refusals = [x for _, x in outcomes if isinstance(x, Exception)]
    assert len(refusals) < len(outcomes), f"PyTorch refuses every combination: {refusals[0]}"
    for combination, expected in outcomes:
        if not isinstance(expected, Exception):
            assert_agrees(case, combination, expected, sp.eager())
        elif not isinstance(expected, NotImplementedError):  # for a dtype, which Sampan may take
            with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)), sp.eager():
                Run(case, stand_in("torch"), *combination)()


def first_outcome(case, torch):
    return next(x for x in expectations(case, torch) if not isinstance(x[1], Exception))


@each
def test_deferred_calls_agree(case, torch):
    """The second time, a call is repeated from its record."""
    for outcome in itertools.repeat(first_outcome(case, torch), 2):
        assert_agrees(case, *outcome, sp.eager(False))


@each
@pytest.mark.on_numpy
@pytest.mark.sampled(0.05)  # all are compositions of primitives, which have their own table
def test_compiled_calls_agree(case, torch, device):
    def as_one_program(run):
        return sp.compile(run) if case.compiles else run

    assert_agrees(case, *first_outcome(case, torch), as_one_program, device)
