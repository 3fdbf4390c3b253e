"""ONNX's own cases: each is answered within its tolerance, or refused by name."""

import random

import pytest
from helpers import examples
from onnx_suite import check, node_cases

from sampan.formats.onnx import UnsupportedError

pytest.importorskip("onnx", reason="the cases come with it; install the onnx extra")


def _passing(cases, compiled=False):
    passed, wrong = [], []
    for case in cases:
        try:
            check(case, compiled)
            passed.append(case.name)
        except UnsupportedError:
            continue
        except Exception as error:
            wrong.append(f"{case.name}: {error}")
    assert not wrong, "\n".join(wrong)
    return passed


def test_every_case_is_right_or_refused_and_most_are_right():
    assert len(_passing(node_cases())) >= max(800, len(node_cases()) * 2 // 3)


@pytest.mark.on_numpy
def test_cases_are_right_when_compiled():
    sample = random.Random(0).sample(node_cases(), min(examples(150), len(node_cases())))
    assert _passing(sample, compiled=True) == _passing(sample)
