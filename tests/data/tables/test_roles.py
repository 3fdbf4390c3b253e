from dataclasses import replace

import pytest

from sampan.data import Dataset
from sampan.data.tables.reader import read_tables
from sampan.data.tables.roles import Role, header_names, resolve

NOTE = Role("note", "--set note=", [("note",), ("remark", "memo")], "text")
GRADE = Role("grade", "--set grade=", [("grade", "mark")], "classes")
SIZES = Role("sizes", "--set sizes=", kind="number", count=None, required=False)

PHRASES = [f"{n} words in a row" for n in range(6)]
CLASSES = ["a", "b"] * 3
DATES = [f"{n} March 2020" for n in range(1, 7)]
NUMBERS = ["1.5", "NA", "2", "3", "4", "5"]


def test_each_kind_of_evidence_outranks_the_next():
    table = Dataset({"w": PHRASES, "x": PHRASES, "Memo": PHRASES, "NOTE": PHRASES})
    assert resolve(table, [NOTE], {"note": "1"}, {"note": "x"}) == {"note": ("w",)}
    assert resolve(table, [NOTE], {"note": None}, {"note": "X"}) == {"note": ("x",)}
    assert resolve(table, [NOTE], {}, {"note": "gone"}) == {"note": ("NOTE",)}
    assert resolve(table, [NOTE], {}, taken=["NOTE"]) == {"note": ("Memo",)}
    assert resolve(table, [NOTE], {}, taken=["NOTE", "Memo", "w"]) == {"note": ("x",)}


def test_contents_settle_what_names_do_not():
    table = Dataset({"a": DATES, "b": NUMBERS, "c": CLASSES, "d": PHRASES, "e": NUMBERS})
    found = resolve(table, [NOTE, GRADE, SIZES], {})
    assert found == {"note": ("d",), "grade": ("c",), "sizes": ("b", "e")}
    assert resolve(table, [SIZES], {"sizes": ()}) == {"sizes": ()}


def test_contents_choose_only_among_the_columns_with_usual_names():
    table = Dataset({"grade": PHRASES, "mark": CLASSES, "other": CLASSES})
    assert resolve(table, [GRADE], {}) == {"grade": ("mark",)}
    with pytest.raises(ValueError, match="could be 'grade' or 'mark'; choose with --set grade="):
        resolve(table.with_fields(mark=PHRASES), [GRADE], {})


def test_a_models_classes_give_their_column_away():
    table = Dataset({"x": ["c", "d"] * 3, "y": CLASSES})
    assert resolve(table, [replace(GRADE, classes={"a", "b"})], {}) == {"grade": ("y",)}


def test_a_remembered_number_is_a_place_only_without_a_header():
    role = Role("user", "--set user=", advice="ask")
    assert resolve(Dataset({"1": ["a"], "2": ["b"]}), [role], {}, {"user": "2"}) == {"user": ("2",)}
    with pytest.raises(ValueError, match=r"not evident; .*user=COLUMN .*'x', 'y'\); or ask"):
        resolve(Dataset({"x": ["a"], "y": ["b"]}), [role], {}, {"user": "2"})


def test_a_column_is_not_chosen_for_two_roles():
    with pytest.raises(ValueError, match="'x' cannot be both note and grade"):
        resolve(Dataset({"x": PHRASES}), [NOTE, GRADE], {"note": "X", "grade": ["1"]})


def test_hints_show_a_header_only_in_a_first_row_of_their_own(write):
    names = header_names([replace(NOTE, hints=("en", "es", "it"))], {})
    with pytest.warns(UserWarning, match="line 1 is taken for the header"):
        table = read_tables(write("en,es\ncat,gato\nit,es\n"), names, "utf-8")
    assert table["en"] == ["cat", "it"]
    assert len(read_tables(write("in,en\ncat,gato\nit,es\n"), names, "utf-8")) == 3
