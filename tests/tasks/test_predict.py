import csv
import json

import pytest

import sampan as sp
from sampan import tasks
from sampan.data import Dataset
from sampan.tasks import Predictions


def written(tmp_path, inputs, outputs):
    path = tmp_path / "answers.csv"
    Predictions(Dataset(inputs), outputs, [""] * len(outputs)).write_csv(path)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_table_keeps_the_inputs_columns_and_adds_the_answers(tmp_path):
    inputs = {"id": ["007", "8"], "Label": ["好", ""], "text": ['a, "b"\nc', "d"]}
    outputs = [
        {"label": "好", "probability": {"好": 0.75, "差": 0.25}},
        {"label": ["x", "y"], "probability": {"好": 0.5, "差": 0.5}},
    ]
    assert written(tmp_path, inputs, outputs) == [
        ["id", "Label", "text", "predicted_label", "probability_好", "probability_差"],
        ["007", "好", 'a, "b"\nc', "好", "0.75", "0.25"],
        ["8", "", "d", "x y", "0.5", "0.5"],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "- a dash"])
def test_text_is_never_a_formula(tmp_path, text):
    assert written(tmp_path, {text: [text]}, [{"label": text}]) == [
        ["'" + text, "label"],
        ["'" + text] * 2,
    ]


def test_negative_numbers_stay_numbers(tmp_path):
    rows = written(tmp_path, {"x": ["-1.5", "+2e3", "-0,5"]}, [{"y": -1.0}] * 3)
    assert rows[1:] == [["-1.5", "-1.0"], ["+2e3", "-1.0"], ["-0,5", "-1.0"]]


def test_json_lines_are_json_even_for_infinity():
    outputs = [{"text": "两\n行", "scores": [float("inf"), 1.0]}]
    (line,) = Predictions(Dataset({"x": [1]}), outputs, [""]).json_lines()
    assert "\n" not in line
    assert json.loads(line) == {"text": "两\n行", "scores": [None, 1.0]}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({}, "not the model of a task"), ({"task": "paint"}, "'paint', which this Sampan lacks")],
)
def test_a_file_of_no_known_task_is_refused(tmp_path, metadata, message):
    sp.Snapshot({}, metadata).save(tmp_path / "x.safetensors")
    with pytest.raises(ValueError, match=message):
        tasks.load(tmp_path / "x.safetensors")


def test_a_column_of_lists_has_one_form(tmp_path):
    outputs = [
        {"items": ["Heat", "Jaws"], "tags": ["a", "b"]},
        {"items": ["Toy Story"], "tags": []},
    ]
    assert written(tmp_path, {"n": [1, 2]}, outputs)[1:] == [
        ["1", '["Heat", "Jaws"]', "a b"],
        ["2", '["Toy Story"]', ""],
    ]
