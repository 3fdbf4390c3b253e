import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

from sampan.cli.options import settings_of
from sampan.tasks import series
from sampan.tasks.classify_text import TextClassifier
from sampan.tasks.language_model import Settings
from sampan.tasks.registry import TASKS, task_named


def test_text_is_converted_to_each_settings_type():
    parsed = Settings.parse({"steps": "7", "lr": "1e-2", "tied": "True", "unit": "word"})
    assert parsed == Settings(steps=7, lr=0.01, tied=True, unit="word")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hiden": 3}, "no setting 'hiden'; did you mean 'hidden'"),
        ({"zzz": 3}, "there are: batch_size, device"),
        ({"hidden": "wide"}, "hidden must be a whole number, not 'wide'"),
        ({"hidden": 2.5}, "hidden must be a whole number"),
        ({"hidden": True}, "hidden must be a whole number"),
        ({"hidden": None}, "hidden must be a whole number"),
        ({"hidden": "0"}, "hidden must be at least 1, not '0'"),
        ({"tied": "maybe"}, "tied must be true or false"),
        ({"dropout": 1}, "dropout must be below 1"),
        ({"lr": "inf"}, "lr must be finite"),
        ({"lr": "nan"}, "lr must be finite, not 'nan'"),
        ({"unit": "byte"}, "unit must be one of character, word"),
        ({"epochs": 1, "steps": 1}, "not both"),
    ],
)
def test_a_bad_setting_is_named_with_what_it_may_be(values, message):
    with pytest.raises(ValueError, match=message):
        Settings.parse(values)


def test_a_recipe_gives_defaults_that_other_settings_override():
    settings = Settings.parse({"recipe": "zaremba-small", "hidden": "50"})
    assert (settings.embedding, settings.hidden, settings.epochs) == (200, 50, 13)
    assert Settings.parse(dataclasses.asdict(settings)) == settings
    assert Settings.parse({"recipe": "zaremba-small", "steps": 5}).epochs is None


def documented(page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text(encoding="utf-8")
    table = text.split("## Settings")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| ?`?([^|]*?)`? ?\|", table, re.MULTILINE))


@pytest.mark.parametrize("task", [task for task in TASKS if task != "network"])
def test_the_docs_list_every_setting_with_its_default(task):
    kind = task_named(task).settings_type
    rows = documented("tasks") | documented("config" if task == "custom" else f"tasks/{task}")
    assert rows.keys() == dataclasses.asdict(kind()).keys()
    rows = {name: text for name, text in rows.items() if text and not text[0].isupper()}
    models = (
        [{"model": x} for x in ("bow", "cnn", "owner/name")] if task == "classify-text" else [{}]
    )
    for column, model in enumerate(models):
        listed = {name: (text.split(" / ") * 3)[column] for name, text in rows.items()}
        assert kind.parse(listed | model) == kind.parse(model)


@pytest.mark.parametrize("since", ["1980", "1980.5", "2024-01-31", "2024-01-31 09:30:00"])
def test_a_config_needs_no_quotes_around_a_time_or_a_columns_number(since):
    values = tomllib.loads(f"since = {since}\nlabel = 2\ninputs = [3, 'x']")
    assert series.Settings.parse(values) == series.Settings(
        since=since, label=("2",), inputs=("3", "x")
    )


def test_a_value_may_be_a_space():
    assert settings_of(["separator= ", "lr = 2 "], {}) == {"separator": " ", "lr": "2"}


@pytest.mark.parametrize("method", [series.Settings.for_use, series.Settings.continued])
def test_settings_about_files_are_not_handed_on(method):
    trained = series.Settings(since="1980", encoding="latin-1", group="shop")
    assert method(trained, {}) == series.Settings(group="shop")
    assert method(trained, {"since": "1990"}) == series.Settings(group="shop", since="1990")


def test_a_missing_run_beside_others_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert TextClassifier.configure({"model": "runs/x"})[0].model == "runs/x"
    Path("runs/first").mkdir(parents=True)
    Path("runs/first/settings.json").touch()
    with pytest.raises(ValueError, match="no run or network 'runs/x'"):
        TextClassifier.configure({"model": "runs/x"})
