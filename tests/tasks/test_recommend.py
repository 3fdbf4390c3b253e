import csv
import gzip
import json
import math

import numpy as np
import pytest
from helpers import real_data

import sampan as sp
from sampan.cli import main
from sampan.tasks.recommend import Recommender, train

SMALL = {"factors": 4, "batch_size": 64, "lr": 0.05, "epochs": 15, "device": "cpu"}


def taste(user, item):
    """Even users like even items, and odd users odd ones. Biases alone can explain nothing."""
    return 5 if (user + item) % 2 == 0 else 1


def is_rated(user, item):
    return (user + item // 2) % 5 > 0


ROWS = [(f"u{u}", f"i{i}", taste(u, i)) for u in range(20) for i in range(20) if is_rated(u, i)]


def write(path, rows, header="userId,movieId,rating", delimiter=","):
    lines = [header] * bool(header) + [delimiter.join(map(str, row)) for row in rows]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def train_on_all(path, out, **settings):
    with pytest.warns(UserWarning, match="no validation scores"):
        return train(path, out, path, **settings)[0]


def rated(model, users, items):
    pairs = [{"user": user, "item": item} for user, item in zip(users, items, strict=True)]
    return [answer["rating"] for answer in model.predict(pairs)]


def best_for(model, user, top_k=10):
    (answer,) = model.predict([{"user": user}], top_k=top_k)
    return list(zip(answer["items"], answer["ratings"], strict=True))


@pytest.fixture(scope="module")
def ratings(tmp_path_factory):
    return write(tmp_path_factory.mktemp("ratings") / "ratings.csv", ROWS)


@pytest.fixture(scope="module")
def run(ratings):
    train(ratings, ratings.parent / "run", **SMALL)
    return ratings.parent / "run"


@pytest.fixture(scope="module")
def model(run):
    return Recommender.load(run, "cpu")


def test_ratings_that_were_never_given_follow_from_those_of_like_users(model):
    pairs = [(u, i) for u in range(20) for i in range(20) if not is_rated(u, i)]
    predicted = rated(model, [f"u{u}" for u, _ in pairs], [f"i{i}" for _, i in pairs])
    np.testing.assert_allclose(predicted, [taste(*pair) for pair in pairs], atol=1)


def test_recommendations_are_the_unrated_items_by_predicted_rating(model):
    for user in range(20):  # what was held out has been rated too
        unrated = [f"i{i}" for i in range(20) if not is_rated(user, i)]
        expected = dict(zip(unrated, rated(model, [f"u{user}"] * 4, unrated), strict=True))
        best = best_for(model, f"u{user}", 100)
        assert dict(best) == pytest.approx(expected, abs=1e-5)
        assert [rating for _, rating in best] == sorted(dict(best).values(), reverse=True)
        assert best_for(model, f"u{user}", 2) == best[:2]


def test_an_unknown_id_leaves_the_mean_and_the_others_bias(model, tmp_path):
    mean, deviation, *_ = model._scale
    user = model.network.users.weight[model.users.tokens.index("u3"), 0].item()
    item = model.network.items.weight[model.items.tokens.index("i4"), 0].item()
    expected = mean + deviation * np.array([user, item, 0])
    assert rated(model, ["u3", "new", "new"], ["new", "i4", "new"]) == pytest.approx(expected)
    assert len(best_for(model, "new", 100)) == 20

    scores = model.evaluate(
        write(tmp_path / "a.csv", [("u3", "x", 1), ("x", "i4", 2), ("x", "x", 5)])
    )
    errors = expected - [1, 2, 5]
    assert scores == pytest.approx(
        {
            "rmse": math.sqrt(np.mean(errors**2)),
            "mae": np.abs(errors).mean(),
            "mean_rating_rmse": math.sqrt(np.mean((mean - np.array([1, 2, 5])) ** 2)),
            "examples": 3,
            "unknown_users": 2,
            "unknown_items": 2,
        }
    )


def test_an_example_needs_an_item_unless_items_are_asked_for(model):
    with pytest.raises(ValueError, match="example 1 must be a dict of 'user' and 'item', not"):
        model.predict([{"user": "u0"}])


def ridge_biases(users, items, ratings, priors):
    """The mean, and each id's bias by least squares with a prior of so many average ratings."""
    rest, of_items = ratings - ratings.mean(), np.zeros(items.max() + 1)
    for _ in range(100):
        of_users = np.bincount(users, rest - of_items[items]) / (np.bincount(users) + priors[0])
        of_items = np.bincount(items, rest - of_users[users]) / (np.bincount(items) + priors[1])
    return ratings.mean(), of_users, of_items


def test_with_the_factors_held_down_the_biases_are_those_of_ridge_regression(tmp_path):
    rng = np.random.default_rng(0)
    users, items = np.arange(64) % 20, rng.permutation(64) % 20
    stars = rng.integers(1, 6, 64).astype(float)
    path = write(tmp_path / "a.csv", zip(users, items, stars, strict=True))
    settings = SMALL | {"penalty": 10, "bias_prior": 2, "epochs": 200}
    model = train_on_all(path, tmp_path / "run", **settings)
    mean, of_users, of_items = ridge_biases(users, items, stars, (2, 2))
    expected = mean + of_users[users] + of_items[items]
    np.testing.assert_allclose(rated(model, users, items), expected, atol=0.01)


@pytest.mark.parametrize(
    ("header", "delimiter", "settings"),
    [
        ("", "\t", {}),
        ("\ufeffRatings of 2024\n\nUser ID;ITEM_ID;Score", ";", {}),
        ("who,what,liking", ",", {"user": "WHO", "item": "2", "label": "liking"}),
    ],
)
def test_columns_are_found_by_name_place_or_setting(model, ratings, header, delimiter, settings):
    path = write(ratings.parent / "other.csv", ROWS, header, delimiter)
    assert model.evaluate(path, **settings) == model.evaluate(ratings)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("who,item,rating", "a,b,3", "user column is not evident.* --set user=COLUMN"),
        ("user,item,rating,score", "a,b,3,4", "could be 'rating' or 'score'.* --label"),
        ("user,item,rating", "a,b,good", "line 2, column 'rating': 'good' is not a number"),
        ("user,item,rating", "a,,3", "line 2, item: the id is empty"),
        ("user,item,rating", "a,b,3\na,c,3", "every rating is 3"),
        ("user,item,rating", "a,b,3", "too few to hold any out"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, header, row, message):
    with pytest.raises(ValueError, match=message):
        train(write(tmp_path / "a.csv", [[row]], header), tmp_path / "run")


def test_predict_needs_no_ratings_and_for_top_k_no_items(model, run, tmp_path, capsys):
    pairs = write(tmp_path / "pairs.csv", [("u0", "i0"), ("u0", "?"), ("u1", "i0")], "user,item")
    assert main(["predict", str(run), str(pairs)]) == 0
    out, err = capsys.readouterr()
    expected = rated(model, ["u0", "u0", "u1"], ["i0", "?", "i0"])
    assert list(map(float, out.split())) == pytest.approx(expected, abs=1e-4)
    assert "the item is unknown in 1 of 3 rows" in err

    users, table = (
        write(tmp_path / "users.csv", [["u1"], ["u0"], ["u1"]], "user"),
        tmp_path / "a.csv",
    )
    assert main(["predict", str(run), str(users), "--set", "top_k=2", "--out", str(table)]) == 0
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["user"] for row in rows] == ["u1", "u0", "u1"]
    for row in rows:
        assert row["items"].split() == [item for item, _ in best_for(model, row["user"], 2)]


def test_the_training_columns_are_hints_about_other_files(tmp_path):
    path = write(tmp_path / "a.csv", [(i, u, r) for u, i, r in ROWS], "item,who,n")
    train(path, tmp_path / "run", **SMALL | {"epochs": 1}, user="who", label="n")
    model = Recommender.load(tmp_path / "run", "cpu")
    assert model.evaluate(path) == model.evaluate(write(tmp_path / "usual.csv", ROWS))

    pairs = write(tmp_path / "pairs.csv", [("i1", "u2"), ("i3", "u4")], "")
    ratings = [row["rating"] for row in model.predict_files(pairs).outputs]
    assert ratings == rated(model, ["u2", "u4"], ["i1", "i3"])
    users = write(tmp_path / "users.csv", [["u2"], ["u5"]], "")
    best = [best_for(model, user, 1)[0][0] for user in ("u2", "u5")]
    assert model.predict_files(users, top_k=1).lines == best


def test_a_continued_run_adds_ids_and_remembers_the_earlier_ratings(model, run, tmp_path):
    rows = [("u0", "i0", 5), ("u0", "fresh", 7), ("new", "i2", 1), ("new", "fresh", 2)]
    path = write(tmp_path / "a.csv", rows)
    later = train_on_all(path, tmp_path / "run", model=run, steps=1, lr=0, device="cpu")
    assert later.users.tokens == (*model.users.tokens, "new")
    assert rated(later, ["u5"], ["i6"]) == rated(model, ["u5"], ["i6"])
    for user, change in [("u0", "i0"), ("u7", "fresh")]:
        assert dict(best_for(later, user)).keys() == dict(best_for(model, user)).keys() ^ {change}


def test_a_run_repeats_and_counts_the_ids_beyond_its_limit(ratings, run, tmp_path, capsys):
    train(ratings, tmp_path / "again", **SMALL)
    saved = [(folder / "model.safetensors").read_bytes() for folder in (run, tmp_path / "again")]
    assert saved[0] == saved[1]
    model = train_on_all(ratings, tmp_path / "few", **SMALL | {"epochs": 1}, max_vocabulary=20)
    assert len(model.users) == 20
    assert "the user of 16 ratings is beyond max_vocabulary" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"rated": 10**12},
        {"rated": "many"},
        {"layout": {"names": ["a"], "roles": {"user": "a"}}},
        {"users": ["<unk>"]},
        {"scale": {"mean": 3}},
        {"scale": {"mean": 3, "deviation": 0, "lowest": 1, "highest": 5}},
    ],
    ids=json.dumps,
)
def test_a_damaged_model_file_is_refused(run, tmp_path, changes):
    snapshot = sp.Snapshot.load(run / "model.safetensors")
    sp.Snapshot(snapshot.tensors, snapshot.metadata | changes).save(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is a damaged model"):
        Recommender.load(tmp_path)


@pytest.mark.slow
def test_movielens_is_predicted_better_than_by_biases_alone(tmp_path):
    with gzip.open(real_data("movielens-small/ratings.csv.gz")) as file:
        table = np.loadtxt(file, delimiter=",", skiprows=1, usecols=(0, 1, 2))
    users, items, stars = *table[:, :2].T.astype(int), table[:, 2]
    rows, is_test = (
        np.column_stack([users, items, stars.astype(str)]),
        np.arange(len(table)) % 10 == 0,
    )
    model, _ = train(write(tmp_path / "train.csv", rows[~is_test]), tmp_path / "run", device="cpu")
    rmse = model.evaluate(write(tmp_path / "test.csv", rows[is_test]))["rmse"]

    def of_biases(*priors):
        mean, by, of = ridge_biases(users[~is_test], items[~is_test], stars[~is_test], priors)
        return math.sqrt(np.mean((mean + by[users] + of[items] - stars)[is_test] ** 2))

    assert of_biases(15, 10) == pytest.approx(0.866, abs=5e-4)
    assert rmse < of_biases(3, 3) < 0.865
