import csv
import importlib.util
import json
import math
from contextlib import nullcontext
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

import sampan as sp
from sampan.cli import main
from sampan.data.tables.cells import as_moment
from sampan.tasks import series
from sampan.tasks.series import SeriesModel, Settings, train
from sampan.tasks.series.timeline import Timeline, with_columns
from sampan.tasks.series.windows import _autoregression

SMALL = {"window": 4, "hidden": 8, "dropout": 0, "lr": 0.05, "device": "cpu"}
UNTRAINED = SMALL | {"steps": 1, "lr": 0}
HEADER = "date,level,push,weather"

# The level follows the size of the push two days before, which no linear model can tell.
PUSH = np.random.default_rng(0).uniform(-1, 1, 400).round(3)
LEVEL = (100 * np.abs(np.roll(PUSH, 2)) - 50).round(1)
WEATHER = np.where(np.roll(PUSH, 1) > 0, "wet", "none")
DAYS = [str(date(2020, 1, 1) + timedelta(day)) for day in range(400)]
ROWS = list(zip(DAYS, LEVEL, PUSH, WEATHER, strict=True))


def write(path, rows, header=HEADER):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def rms(errors):
    return math.sqrt(np.mean(np.square(errors)))


def forecasts(model, *paths):
    return np.array([list(row.values()) for row in model.predict_files(paths).outputs])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write(tmp_path_factory.mktemp("series") / "table.csv", ROWS)


@pytest.fixture(scope="module")
def trained(table):
    return train(table, table.parent / "run", label="level", horizon=2, **SMALL)


@pytest.fixture(scope="module")
def model(table, trained):
    return SeriesModel.load(table.parent / "run", "cpu")


@pytest.fixture(scope="module")
def classifier(table):
    return train(table, table.parent / "classes", label="weather", steps=100, **SMALL)[0]


def test_another_column_is_used_in_a_way_that_is_not_linear(trained):
    for scores in trained[1]["each"].values():
        assert scores["rmse"] < 0.3 * LEVEL.std() < scores["last_value_rmse"]


def test_the_reported_scores_are_the_saved_models_on_the_last_tenth(trained, model, table):
    assert model.evaluate(table, since=DAYS[360]) == trained[1]


def test_scores_are_those_of_the_predictions_and_of_the_last_value(model, table):
    scores, predicted = model.evaluate(table), forecasts(model, table)
    assert (scores["examples"], scores["skipped"], scores["forecasts"]) == (396, 4, 396 + 395)
    for step in (1, 2):
        errors = predicted[3:-step, step - 1] - LEVEL[3 + step :]
        changes = LEVEL[3:-step] - LEVEL[3 + step :]
        expected = [rms(errors), abs(errors).mean(), rms(changes), abs(changes).mean(), len(errors)]
        assert list(scores["each"][f"level+{step}"].values()) == pytest.approx(expected, rel=1e-5)


def test_an_answer_depends_on_neither_later_rows_nor_other_files(model, table, tmp_path):
    rows = [(day, "" if n % 5 == 0 else level, *rest) for n, (day, level, *rest) in enumerate(ROWS)]
    together = forecasts(model, table, write(tmp_path / "gaps.csv", rows[:12]))[400:]
    for count, expected in enumerate(together, 1):
        levels = [None if row[1] == "" else row[1] for row in rows[:count]]
        (answer,) = model.predict([{"level": levels, "push": PUSH[:count]}])
        assert answer == pytest.approx({"level+1": expected[0], "level+2": expected[1]}, abs=1e-3)


def test_each_example_is_a_series_of_its_own(model):
    pasts = [{"level": LEVEL[a:b], "push": PUSH[a:b]} for a, b in [(0, 9), (20, 21), (30, 33)]]
    assert model.predict(pasts) == [pytest.approx(model.predict([x])[0], abs=1e-3) for x in pasts]
    with pytest.raises(TypeError, match="put it in brackets"):
        model.predict(pasts[0])
    for slip in ([1, 2, 3], [[]]):
        with pytest.raises(ValueError, match="example 1 must be one row or more"):
            model.predict(slip)


def test_the_held_out_rows_have_no_say_in_the_model(tmp_path):
    def fitted(name, rows):
        path = write(tmp_path / f"{name}.csv", rows)
        model, _ = train(path, tmp_path / name, label="level", horizon=2, epochs=1, **SMALL)
        return (tmp_path / name / "model.safetensors").read_bytes(), model

    changed = [(day, level + 1000, -push, "") for day, level, push, _ in ROWS[360:]]
    (plain, model), (other, _) = fitted("a", ROWS), fitted("b", ROWS[:360] + changed)
    assert plain == other
    np.testing.assert_allclose(model._scaling.mean, [LEVEL[:360].mean(), PUSH[:360].mean()])


def test_a_missing_value_repeats_the_last_as_an_input_and_is_no_target(model, tmp_path):
    gaps, filled = [list(row) for row in ROWS[:20]], [list(row) for row in ROWS[:20]]
    gaps[9][1], gaps[12][2], filled[9][1], filled[12][2] = "NA", "", LEVEL[8], PUSH[11]
    paths = write(tmp_path / "gaps.csv", gaps), write(tmp_path / "filled.csv", filled)
    np.testing.assert_array_equal(*(forecasts(model, path) for path in paths))
    scores = model.evaluate(paths[0])
    assert (scores["examples"], scores["skipped"], scores["missing"]) == (15, 5, 2)


def test_several_series_with_gaps_train_and_each_gives_its_last_tenth(tmp_path, capsys):
    rows = [(d, "" if n % 7 == 1 else x, p, n % 2) for n, (d, x, p, _) in enumerate(ROWS[:200])]
    path = write(tmp_path / "a.csv", rows, "date,level,push,site")
    settings = SMALL | {"label": "level", "horizon": 2, "group": "site", "epochs": 2}
    _, scores = train([path, path], tmp_path / "run", **settings)
    assert "360 rows of 4 series to learn from" in capsys.readouterr().err
    assert scores["examples"] + scores["skipped"] == 40
    assert math.isfinite(scores["rmse"])


def test_rows_out_of_order_are_sorted_and_answered_in_their_own_order(model, table, tmp_path):
    order = np.random.default_rng(1).permutation(400)
    path = write(tmp_path / "a.csv", [ROWS[n] for n in order])
    with pytest.warns(UserWarning, match="out of order; sorted the rows by date"):
        shuffled = forecasts(model, path)
    np.testing.assert_allclose(shuffled, forecasts(model, table)[order], atol=1e-3)


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (DAYS[:5] + DAYS[8:13], r"line 7 follows a gap in date \(1 in all\)"),
        ([x.replace("-", "") for x in DAYS[55:63] + DAYS[64:66]], r"line 10 .*\(1 in all\)"),
        ([f"day {n}" for n in range(1, 11)], "line 2.*so the rows are taken to be in order"),
    ],
)
def test_irregular_times_are_pointed_out(tmp_path, days, message):
    path = write(tmp_path / "a.csv", zip(days, range(10), strict=True), "date,level")
    with pytest.warns(UserWarning, match=message):
        assert Timeline.read(path, Settings()).source.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("header", "cells", "time", "order"),
    [
        ("T", lambda n: [PUSH[n]], [], []),
        ("date,T", lambda n: [DAYS[n], PUSH[n]], ["date"], ["date"]),
        ("seen,T", lambda n: [DAYS[n], PUSH[n]], ["seen"], ["seen"]),
        ("t", lambda n: [n], ["t"], ["t"]),
        ("date,step", lambda n: [DAYS[n], n], ["date", "step"], ["date"]),
        ("date,day", lambda n: [DAYS[n], "MTWRFSU"[n % 7]], ["date", "day"], ["date"]),
        ("year,period", lambda n: [n // 4, n % 4], ["year", "period"], ["year", "period"]),
        (
            "date,day,hour",
            lambda n: [DAYS[n // 4], "MTW"[n // 4], n % 4],
            ["date", "day", "hour"],
            ["date", "hour"],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is out of order")
def test_only_columns_that_say_when_sort_the_rows(tmp_path, header, cells, time, order):
    path = write(tmp_path / "a.csv", [[*cells(n), n] for n in range(12)][::-1], f"{header},load")
    timeline = Timeline.read(path, Settings(label="load"))
    assert (timeline.time, timeline.order) == (time, order)
    assert list(map(int, timeline.rows["load"])) == sorted(range(12), reverse=not order)
    assert ("T" in with_columns(Settings(label="load"), timeline).inputs) == ("T" in header)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("time", ["22:00", "23:00", "00:00", "01:00", "02:00"]),
        ("clock", ["09:00", "17:10", "09:05", "17:00", "08:55", "17:20"]),
        ("month", [7, 8, 9, 10, 11, 12, 1, 2, 3, 4, 5, 6]),
        ("week", [3, 2, 1, 52, 51]),
        ("time", [81.2, 95.0, 80.1, 83.7, 79.9, 82.4]),  # of laps
    ],
)
def test_a_time_that_starts_again_or_is_measured_sorts_nothing_unasked(tmp_path, name, times):
    path = write(tmp_path / "a.csv", [(x, n) for n, x in enumerate(times)], f"{name},load")
    with pytest.raises(ValueError, match=f"leaps back.* --set time=, .* --set time={name}"):
        Timeline.read(path, Settings())
    assert Timeline.read(path, Settings(time="")).source.tolist() == list(range(len(times)))


@pytest.mark.parametrize("times", [[4, 0, 5, 2, 1, 3], [0, 1.5, 1.2, 4, 9], [9, 5, 4, 0]])
def test_shuffled_late_and_reversed_times_are_still_sorted(tmp_path, times):
    path = write(tmp_path / "a.csv", [(x, x) for x in times], "time,load")
    with pytest.warns(UserWarning, match="out of order|gap"):
        assert list(map(float, Timeline.read(path, Settings()).rows["load"])) == sorted(times)


@pytest.mark.on_numpy
def test_series_of_one_class_each_are_held_out_whole(tmp_path):
    rows = [(f"s{n}", n, "ab"[n % 2]) for n in range(20) for _ in range(10)]
    path = write(tmp_path / "a.csv", rows, "site,level,label")
    _, scores = train(path, tmp_path / "run", group="site", held_out=0.25, **UNTRAINED)
    assert scores["examples"] == 50
    assert {row["count"] for row in scores["classes"].values()} == {20, 30}
    assert train(path, tmp_path / "run", resume=True)[1] == scores


@pytest.mark.on_numpy
@pytest.mark.parametrize("data", [{}, {"split": "whole series"}])
def test_an_old_run_resumes_with_the_split_that_it_began_with(tmp_path, monkeypatch, data):
    rows = [(f"s{n}", n, "ab"[n % 2]) for n in range(20) for _ in range(10)]
    path, out = write(tmp_path / "a.csv", rows, "site,level,label"), tmp_path / "run"
    with monkeypatch.context() as patch:
        if not data:
            patch.setattr(series.model, "_ends_or_whole_series", lambda x, _: x.timeline.last(0.1))
        _, scores = train(path, out, group="site", **UNTRAINED)
    (checkpoint,) = (out / "checkpoints").iterdir()
    snapshot = sp.Snapshot.load(checkpoint)
    for key in "examples", "inherited", "learnt":
        del snapshot.metadata["identity"][key]
    snapshot.metadata["identity"]["data"] = data
    snapshot.save(checkpoint)
    for _ in range(2):
        with nullcontext() if data else pytest.warns(UserWarning, match="by holding out the end"):
            assert train(path, out, resume=True)[1] == scores


@pytest.mark.on_numpy
def test_a_file_that_begins_among_the_learnt_rows_is_scored_only_after_them(tmp_path):
    rows = [(f"{2000 + n}-01-01", n * n % 7) for n in range(60)]
    files = write(tmp_path / "a.csv", rows[:50], "date,level")
    valid = write(tmp_path / "b.csv", rows[30:], "date,level")
    assert train(files, tmp_path / "run", valid, **UNTRAINED)[1]["examples"] == 10


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%y", "%b %d %Y"])
def test_dates_with_the_newest_first_are_read_oldest_first(tmp_path, spelling):
    days = [f"{date.fromisoformat(day):{spelling}}" for day in DAYS[:40]]
    path = write(tmp_path / "a.csv", zip(days[::-1], range(40), strict=True), "when,level")
    with pytest.warns(UserWarning, match="sorted the rows by when"):
        timeline = Timeline.read(path, Settings())
    assert timeline.source.tolist() == list(range(39, -1, -1))
    for since in (days[33], DAYS[33]):
        assert timeline.since(Settings(since=since)).sum() == 7


def test_a_row_of_totals_among_dates_is_refused_by_line(tmp_path):
    rows = [*zip(DAYS[:9][::-1], range(9), strict=True), ("Total", 36)]
    with pytest.raises(ValueError, match="line 11, date: 'Total' is neither"):
        Timeline.read(write(tmp_path / "a.csv", rows, "date,level"), Settings())


def test_dates_whose_order_is_in_doubt_need_the_setting(tmp_path):
    rows = [("01/02/2020", 1), ("03/01/2020", 2), ("02/07/2020", 3)]
    path = write(tmp_path / "a.csv", rows, "date,level")
    with pytest.raises(ValueError, match=r"line 2.*--set day_first="):
        Timeline.read(path, Settings())
    with pytest.warns(UserWarning, match="order|gap"):
        assert Timeline.read(path, Settings(day_first=True)).source.tolist() == [1, 0, 2]


def test_hours_do_not_sort_the_rows_of_dates_that_cannot_be_read(tmp_path, capsys):
    rows = [(f"day {1 + n // 4}", n % 4, LEVEL[n]) for n in range(40)]
    path = write(tmp_path / "a.csv", rows, "date,hour,level")
    with pytest.warns(UserWarning, match="so the rows are taken to be in order"):
        assert train(path, tmp_path / "run", held_out=0.25, **UNTRAINED)[1]["examples"] == 10
    assert "in the order of the rows; not reading date, hour" in capsys.readouterr().err


def test_times_in_several_forms_rise_in_order():
    times = [
        "23:59",
        "2019-12",
        "2020/1/2",
        "2020-01-02 9:30",
        "2020-01-02T09:00-01:00",
        "2020年10月",
    ]
    assert (np.diff([as_moment(time) for time in times]) > 0).all()


@pytest.mark.parametrize(
    ("header", "row", "given", "time", "label", "inputs"),
    [
        ("Month,Year,a,b", "{n},2020,{x},{x}", {}, ["Year", "Month"], ("a", "b"), ()),
        ("seen,until,a,y", "2020-01-0{n},2021-01-01,{x},{x}", {}, ["seen"], ("y",), ("a",)),
        (",a,note", "{n},{x},fine", {}, [], ("a",), ()),
        ("seen,time", "2020-01-0{n},{x}", {"label": "time"}, ["seen"], ("time",), ()),
        ("day,time,a", "{n},{x},{x}", {"label": "TIME"}, ["day"], ("time",), ("a",)),
        ("hour,a,b", "3,{x},{x}", {"time": "", "label": "3"}, [], ("b",), ("hour", "a")),
        ("a,b,c", "{x},{x},{x}", {"label": "a", "inputs": "c"}, [], ("a",), ("c",)),
    ],
)
def test_times_counters_and_text_are_not_features(
    tmp_path, header, row, given, time, label, inputs
):
    path = write(tmp_path / "a.csv", [[row.format(n=n, x=n * n / 2)] for n in range(1, 9)], header)
    timeline = Timeline.read(path, Settings(**given))
    settings = with_columns(Settings(**given), timeline)
    assert (timeline.time, settings.label, settings.inputs) == (time, label, inputs)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS[:30] + ROWS[5:6], {}, "line 32 has the same date as .*line 7; .*group=COLUMN"),
        ([*ROWS[:30], (DAYS[30], "high", 0, "")], {}, "line 32, column 'level': 'high' is not a"),
        (ROWS[:30], {"window": 27}, "no row to learn from with a value and 27 rows before it"),
        (ROWS[:4], {}, "no row to validate on"),
        (ROWS[:30], {"since": "2020"}, "since must be written as the times are, like 2020-01-01"),
        (ROWS[:30], {"since": "2019-01"}, "no rows before 2019-01"),
        (ROWS[:30], {"label": "weather", "horizon": 2}, "one --label column, and no horizon"),
        ([(*row[:3], "dry") for row in ROWS[:30]], {"label": "weather"}, "two classes or more"),
        ([(*row[:2], "", "") for row in ROWS[:30]], {"inputs": "push"}, "'push' has no values"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, rows, settings, message):
    with pytest.raises(ValueError, match=message):
        train(write(tmp_path / "a.csv", rows), tmp_path / "run", **settings)


def test_the_linear_part_is_least_squares_of_the_order_that_the_data_have():
    pasts = np.random.default_rng(0).normal(size=(500, 4))
    futures = pasts @ [0, 0, -0.5, 1.2] + 3 + np.random.default_rng(1).normal(0, 0.1, 500)
    weight, bias, error = _autoregression(pasts, futures)
    expected, squares, *_ = np.linalg.lstsq(np.column_stack([pasts[:, 2:], np.ones(500)]), futures)
    np.testing.assert_allclose([*weight, bias, error**2], [0, 0, *expected, squares[0] / 500])


def test_trends_are_followed_beyond_the_training_range_and_constants_stay(tmp_path):
    rows = [(n, 1e9 - 3 * n, 7) for n in range(100)]
    path = write(tmp_path / "a.csv", rows, "t,falling,flat")
    model, _ = train(path, tmp_path / "run", **UNTRAINED)
    (answer,) = model.predict([{"falling": 1e9 - 3 * np.arange(500, 504), "flat": [7] * 4}])
    assert answer == pytest.approx({"falling+1": 1e9 - 3 * 504, "flat+1": 7}, abs=0.01)


def test_a_square_root_is_taken_where_it_helps_and_undone_without_bias(tmp_path):
    wave = 10 + 8 * np.sin(np.arange(1000)) + np.random.default_rng(0).normal(0, 0.5, 1000)
    path = write(tmp_path / "a.csv", zip(wave**2, wave, strict=True), "squared,plain")
    model, _ = train(path, tmp_path / "run", **UNTRAINED)
    assert model._scaling.rooted.tolist() == [True, False]
    errors = forecasts(model, path)[3:899, 0] - wave[4:900] ** 2
    assert abs(errors.mean()) < 0.1  # squaring alone would be 0.5 too low


def test_rows_are_classified_without_their_labels(classifier, table, tmp_path):
    scores = classifier.evaluate(table, since=DAYS[360])
    path = write(tmp_path / "a.csv", [row[:3] for row in ROWS], "date,level,push")
    predictions = classifier.predict_files(path)
    assert scores["accuracy"] == np.mean(WEATHER[360:] == predictions.lines[360:]) > 0.9
    assert scores["classes"]["none"]["count"] == np.sum(WEATHER[360:] == "none")
    chances = predictions.outputs[-1]["probabilities"]
    assert (list(chances), sum(chances.values())) == (["none", "wet"], pytest.approx(1))


def test_a_continued_run_keeps_the_scaling_and_adds_classes(classifier, model, table, tmp_path):
    rows = [(day, 2 * level, push, "hail") for day, level, push, _ in ROWS]
    path, settings = write(tmp_path / "a.csv", rows), {"steps": 1, "lr": 0, "dropout": 0}
    later, _ = train(path, tmp_path / "a", model=table.parent / "run", device="cpu", **settings)
    np.testing.assert_array_equal(forecasts(later, table), forecasts(model, table))
    later, _ = train(path, tmp_path / "b", model=table.parent / "classes", device="cpu", **settings)
    assert later.classes == (*classifier.classes, "hail")
    with pytest.raises(ValueError, match="inputs must name a column for each of the model's: push"):
        train(path, tmp_path / "c", model=table.parent / "run", inputs="")


def test_predict_adds_the_forecasts_to_a_table_with_other_names(model, table, tmp_path, capsys):
    path, out = write(tmp_path / "a.csv", ROWS[:9], "date,height,push,note"), tmp_path / "out.csv"
    command = ["predict", table.parent / "run", path, "--label", "height", "--out", out]
    assert main(map(str, command)) == 0
    assert "3 rows come before a full window of 4" in capsys.readouterr().err
    header, *rows = csv.reader(out.read_text("utf-8-sig").splitlines())
    assert header == ["date", "height", "push", "note", "level+1", "level+2"]
    written = np.array(rows)[:, 4:].astype(float)
    np.testing.assert_allclose(written, forecasts(model, table)[:9], atol=1e-3)


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize(
    "changes",
    [{"mean": [0]}, {"deviation": [1, 0]}, {"classes": ["a"]}, {"classes": 3}, {"settings": {}}],
    ids=json.dumps,
)
def test_a_damaged_model_file_is_refused(table, tmp_path, changes):
    snapshot = sp.Snapshot.load(table.parent / "run/model.safetensors")
    sp.Snapshot(snapshot.tensors, snapshot.metadata | changes).save(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is a damaged model"):
        SeriesModel.load(tmp_path)


def test_sunspots_are_forecast_better_than_by_an_autoregression(tmp_path):
    package = importlib.util.find_spec("statsmodels")
    if package is None:
        pytest.skip("the sunspot numbers come with statsmodels; install the peers extra")
    path = Path(package.origin).parent / "datasets/sunspots/sunspots.csv"
    years, spots = np.loadtxt(path, delimiter=",", skiprows=1).T

    def autoregression(order):
        """Its errors on 1899 to 1920 and after that, when it is fitted to the years before."""
        pasts = np.lib.stride_tricks.sliding_window_view(spots[:-1], order)
        terms, nexts, when = np.insert(pasts, 0, 1, axis=1), spots[order:], years[order:]
        errors = terms @ np.linalg.lstsq(terms[when < 1899], nexts[when < 1899])[0] - nexts
        return rms(errors[(when >= 1899) & (when <= 1920)]), rms(errors[when > 1920])

    _, linear = min(map(autoregression, range(1, 25)))
    early = write(
        tmp_path / "a.csv", zip(years[:221], spots[:221], strict=True), "year,sunactivity"
    )
    scores = train(early, tmp_path / "run", device="cpu")[0].evaluate(path, since="1921")
    assert scores["forecasts"] == 88
    assert scores["rmse"] < linear < scores["last_value_rmse"]
