"""What is public stays, and the reference says what it is."""

from tools import public, reference

WRITE = "run: python -m tools.reference"


def test_the_public_names_and_signatures_are_the_listed_ones():
    listed, found = reference.NAMES.read_text("utf-8").splitlines(), public.public_lines()
    gone = sorted(set(listed) - set(found))
    assert not gone, f"programs rely on these; if each was only extended, {WRITE}"
    assert found == listed, f"new names are kept for good; if they are meant to be, {WRITE}"


def test_the_reference_is_current():
    is_current = reference.REFERENCE.read_text("utf-8") == reference.reference()
    assert is_current, WRITE


def test_each_public_class_and_function_has_a_docstring():
    entries = [x for each in public.public_entries().values() for x in each]
    assert [x.name for x in entries if x.signature and not (x.doc or x.is_method)] == []
