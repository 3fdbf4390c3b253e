"""ONNX's own cases: each is answered within its tolerance, or refused by name."""

import json
import random

import pytest
from helpers import examples
from onnx_suite import PINNED, check, node_cases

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


def test_every_case_is_right_or_refused_as_pinned():
    """A case that a newer onnx adds may be either."""
    pinned = json.loads(PINNED.read_text("utf-8"))
    answered = set(_passing(node_cases()))
    refused = {case.name for case in node_cases()} - answered
    assert sorted(refused.intersection(pinned["answered"])) == []
    assert sorted(answered.intersection(pinned["refused"])) == [], "run tests/onnx_suite.py --pin"
    assert len(answered.intersection(pinned["answered"])) >= 800, "the cases have been renamed"


@pytest.mark.on_numpy
def test_cases_are_right_when_compiled():
    sample = random.Random(0).sample(node_cases(), min(examples(150), len(node_cases())))
    assert _passing(sample, compiled=True) == _passing(sample)
