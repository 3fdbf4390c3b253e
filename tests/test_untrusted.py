import errno

import pytest

from sampan.untrusted import TypedError, quoted, within


def test_a_quoted_error_keeps_its_cause():
    error = OSError(errno.EMFILE, "Too many open files")
    assert "Too many open files" in quoted(error)


@pytest.mark.parametrize("value", ["\x1b\n" * 1000, b"\x1b\n" * 1000, [[["\x1b"] * 1000]]])
def test_what_is_quoted_is_short_and_printable(value):
    assert len(quoted(value)) <= 100
    assert quoted(value).isprintable()


@pytest.mark.parametrize(("raised", "kept"), [(TypedError, TypedError), (UnicodeError, ValueError)])
def test_places_are_named_from_the_outside_in(raised, kept):
    with pytest.raises(kept, match=r"^file: layer: fault$") as caught:  # noqa: SIM117
        with within("file"), within("layer"):
            raise raised("fault")
    assert caught.type is kept
