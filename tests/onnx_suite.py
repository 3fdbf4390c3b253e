"""ONNX's own backend test cases, run against the importer.

    python tests/onnx_suite.py [--compiled] [PATTERN]

prints the counts by operator, and the reason for each refusal and each failure. With `--pin`, it
rewrites the lists of the cases that are answered and refused, to which the tests hold the importer.
"""

import functools
import json
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from exported import runtime_session
from helpers import arrays_in, assert_close

import sampan as sp
from sampan.formats.onnx import UnsupportedError
from sampan.formats.onnx.network import checked_net
from sampan.formats.onnx.reader import read_graph

PINNED = Path(__file__).parent / "formats/onnx/suite_cases.json"


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def imported(model):
    """The network of a ModelProto."""
    return checked_net(read_graph(model.SerializeToString(), "model"), "model")


def model_of(text, opset=18, functions="", **weights):
    """A ModelProto from a graph in ONNX's own notation, and its stored tensors."""
    from onnx import numpy_helper, parser

    imports = f'"": {opset}' + (', "own": 1' if functions else "")
    model = parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> net {text} {functions}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def assert_like_runtime(run, model, *inputs):
    assert_close(run(*map(sp.tensor, inputs)), runtime_session(model)(*inputs))


def floats(*shape):
    return sp.randn(shape).numpy()


def _array(value):
    from onnx import TensorProto, numpy_helper

    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def _with_constants(case, inputs):
    """The cases pass shapes and axes as inputs, which a network must hold to be compiled."""
    from onnx import ModelProto, numpy_helper

    model = ModelProto()
    model.CopyFrom(case.model)
    net = imported(model)
    pending = list(zip(net.inputs, inputs, strict=True))
    while not net.can_compile and pending:
        port, value = pending.pop()
        model.graph.initializer.append(numpy_helper.from_array(value, port.name))
        net = imported(model)
    return net, [value for _, value in pending]


def _assert_within_tolerance(case, results, expected):
    for got, wanted in zip(results, map(_array, expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:  # with the tolerance that ONNX's runner has for bfloat16
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def check(case, compiled=False):
    """Raises UnsupportedError if the case is refused, and something else if it is wrong."""
    net = imported(case.model)
    for given, expected in case.data_sets:
        given = list(map(_array, given))
        run, inputs = _with_constants(case, given) if compiled else (net, given)
        if compiled and run.can_compile:
            run = sp.compile(run)
        with sp.no_grad():
            results = run(*map(sp.tensor, inputs))
        _assert_within_tolerance(case, arrays_in(results), expected)


def main(arguments, cases):
    compiled = "--compiled" in arguments
    pattern = next((x for x in arguments if not x.startswith("--")), "")
    counts, refusals = defaultdict(Counter), Counter()
    names = {"answered": [], "refused": []}
    for case in cases:
        if not re.search(pattern, case.name):
            continue
        nodes = case.model.graph.node
        row = counts[nodes[0].op_type if len(nodes) == 1 else "(several)"]
        try:
            check(case, compiled)
            row["passed"] += 1
            names["answered"].append(case.name)
        except UnsupportedError as error:
            row["refused"] += 1
            names["refused"].append(case.name)
            refusals[str(error).rpartition(": ")[2]] += 1
        except Exception as error:
            row["FAILED"] += 1
            print(
                f"FAILED {case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            )
    for name, row in sorted(counts.items()):
        print(f"{name}: {dict(row)}")
    for reason, count in refusals.most_common():
        print(f"refused {count}: {reason}")
    print(dict(sum(counts.values(), Counter())))
    if "--pin" in arguments and not pattern:
        PINNED.write_text(json.dumps(names, indent=0) + "\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:], node_cases())
