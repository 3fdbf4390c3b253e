import numpy as np
import pytest

from sampan.data.batches import Windows


@pytest.mark.parametrize("length", [1, 2, 7, 24, 25, 101])
@pytest.mark.parametrize(("rows", "window"), [(1, 1), (1, 200), (3, 4), (8, 3)])
def test_each_token_is_the_target_of_its_predecessor_once_and_in_order(length, rows, window):
    stream = np.arange(1, length + 1)
    windows = Windows(stream, rows, window, start=0)
    inputs, targets = np.array([[x.numpy(), y.numpy()] for x, y in windows]).swapaxes(0, 1)
    assert len(inputs) == len(windows)
    assert inputs.shape[1] <= window
    assert (targets[-1] != -100).any(), "the last batch is all padding"

    # (batches, time, rows), read one row after another
    inputs, targets = (part.reshape(-1, rows).T.ravel() for part in (inputs, targets))
    np.testing.assert_array_equal(targets[targets != -100], stream)
    np.testing.assert_array_equal(inputs[targets != -100], stream - 1)


def test_an_empty_stream_is_refused():
    with pytest.raises(ValueError, match="stream of tokens"):
        Windows([], rows=1, window=1, start=0)
