"""Random programs give the same deferred as when each call runs at once on NumPy."""

import numpy as np
import pytest
from helpers import NATIVE, examples
from random_programs import program, run


@pytest.mark.on_numpy
@pytest.mark.parametrize("seed", range(examples(6 if NATIVE else 60)))
def test_a_program_sees_the_same(seed):
    statements = program(seed)
    expected, actual = run(statements, is_eager=True), run(statements, is_eager=False)
    for (line, wanted), (own_line, got) in zip(expected, actual, strict=True):
        message = f"at {line!r} and {own_line!r} in\n" + "\n".join(statements)
        if isinstance(wanted, np.ndarray) and isinstance(got, np.ndarray):
            np.testing.assert_allclose(got, wanted, 1e-7, 1e-9, err_msg=message, strict=True)
        else:
            assert (own_line, str(got)) == (line, str(wanted)), message
