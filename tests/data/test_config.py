import pytest

from sampan.data import read_config

VALUES = {"train": {"rate": 0.001, "name": "50% # done", "sizes": [1, 2], "fast": True}}
WRITTEN = '[train]\nrate = 1e-3  # small\nname = "50% # done"\nsizes = [1,\n  2]\nfast = true\n'


@pytest.mark.parametrize("name", ["a.toml", "a.TOML", "a.ini", "config"])
@pytest.mark.parametrize("text", [WRITTEN, "\ufeff" + WRITTEN.replace("\n", "\r\n")])
def test_toml_and_ini_give_the_same_values(write, name, text):
    assert read_config(write(text, name)) == VALUES


def test_ini_keys_are_lower_cased(write):
    assert read_config(write("[Train]\n; note\nRate: null\n", "a.ini")) == {"Train": {"rate": None}}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "a = 1\nb = \n", "a.toml: .*line 2"),
        ("a.ini", "[s]\nname = plain\n", r"a.ini, \[s\] name: plain is not JSON.*double quotes"),
        ("a.ini", "[s]\nsize = 1 2\n", "1 2 is not JSON"),
        ("a.ini", "[s]\na = 1\na = 2\n", r"a.ini: .*line +3"),
        ("a.ini", "a = 1\n", "a.ini: .*no section"),
    ],
)
def test_a_broken_config_is_named_with_the_cause(write, name, text, message):
    with pytest.raises(ValueError, match=message):
        read_config(write(text, name))
