"""Public data sets read with no options, and give their published counts."""

from collections import Counter

import numpy as np
import pytest
from helpers import real_data

from sampan import data
from sampan.data.tables.columns import numbers
from sampan.data.text.labelled import read_with_roles


def classes(name, **options):
    examples = data.read_labelled(real_data(name), **options)
    return Counter(label for (label,) in examples["labels"])


@pytest.mark.parametrize(
    ("name", "rows", "positive"),
    [
        ("sst2/stsa.binary.train", 6920, 3610),
        ("sst2/stsa.binary.dev", 872, 444),
        ("sst2/stsa.binary.test", 1821, 909),
        ("waimai/waimai_10k.csv", 11_987, 4000),
    ],
)
def test_sentiment(name, rows, positive):
    assert classes(name) == {"0": rows - positive, "1": positive}


def test_trec():
    with pytest.raises(ValueError, match=r"line 66: the byte 0xf0 .*--encoding"):
        classes("trec/TREC.train.all")
    coarse = classes("trec/TREC.train.all", encoding="latin-1")
    assert [coarse[label] for label in "012345"] == [1162, 1250, 86, 1223, 835, 896]
    assert classes("trec/TREC.test.all").total() == 500
    fine = classes("trec/TREC.train", encoding="latin-1"), classes("trec/TREC.test")
    assert [(len(each), each.total()) for each in fine] == [(50, 5452), (42, 500)]


@pytest.mark.parametrize("name", ["tinyshakespeare/input.txt", "multi30k/val.en.gz"])
def test_prose_has_no_labels_and_is_predicted_line_by_line(name):
    with pytest.raises(ValueError, match="no labels"):
        classes(name)
    found = read_with_roles(real_data(name), need_labels=False, known_classes=["0", "1"])
    assert found.inputs["text"] == data.read_lines(real_data(name))["text"]


@pytest.mark.parametrize(
    ("name", "field", "counts"),
    [
        ("conll2000/train.txt.gz", "3", (8936, 211_727)),
        ("conll2000/test.txt.gz", "3", (2012, 47_377)),
        ("ud-english-partut/en_partut-ud-train.conllu.gz", "upos", (1781, 43_504)),
        ("ud-english-partut/en_partut-ud-dev.conllu.gz", "upos", (156, 2722)),
        ("ud-english-partut/en_partut-ud-test.conllu.gz", "upos", (153, 3408)),
        ("fastnlp/conll_example.txt", "8", (2, 14)),
        ("fastnlp/people.txt", "2", (12, 296)),
    ],
)
def test_tagged_sentences(name, field, counts):
    tags = data.read_conll(real_data(name))[field]
    assert (len(tags), sum(map(len, tags))) == counts


@pytest.mark.parametrize(("split", "count"), [("train", 29_000), ("val", 1014), ("test", 1000)])
def test_multi30k(split, count):
    files = {language: real_data(f"multi30k/{split}.{language}.gz") for language in ("de", "en")}
    assert len(data.read_aligned(files)) == count


def test_movielens():
    ratings = data.read_table(real_data("movielens-small/ratings.csv.gz"))
    counts = len(ratings), len(set(ratings["userId"])), len(set(ratings["movieId"]))
    assert counts == (100_836, 610, 9724)
    assert round(numbers(ratings, "rating").mean(), 3) == 3.502
    assert len(data.read_table(real_data("movielens-small/movies.csv"))) == 9742


def test_the_samples_of_fastnlp():
    news = classes("fastnlp/text_classify.txt")
    assert (news.total(), "entertainment" in news) == (100, True)
    reviews = classes("fastnlp/tutorial_sample_dataset.csv")
    assert (reviews.total(), set(reviews)) == (77, set("01234"))
    assert data.read_conll(real_data("fastnlp/people.txt"))["1"][0][0] == "迈"

    segmented = data.read_segmented(real_data("fastnlp/cws_pku_utf_8"))
    daily = data.read_peoples_daily(real_data("fastnlp/people_daily_raw.txt"))
    assert (len(segmented), len(daily)) == (56, 26)
    assert "".join(segmented["characters"][0]) == "".join(daily["words"][0])  # the same article
    opened = sum(tag[0] in "BU" for tags in daily["entities"] for tag in tags)
    assert opened == real_data("fastnlp/people_daily_raw.txt").read_bytes().count(b"[")

    config = data.read_config(real_data("fastnlp/config"))
    assert len(config) == 8
    assert config["text_class"]["learn_rate"] == 0.001
    assert config["text_class"]["model_name"] == "class_model.pkl"


@pytest.mark.parametrize(
    ("name", "header", "shape"),
    [("test_glove.txt", 0, (76, 50)), ("word2vec_pre_kv_c", 1, (1750, 10))],
)
def test_text_vectors_agree_with_numpy(name, header, shape):
    path = real_data(f"vectors/{name}")
    expected = np.loadtxt(
        path, "f4", comments=None, skiprows=header, usecols=range(1, shape[1] + 1), encoding="utf-8"
    )
    assert expected.shape == shape
    np.testing.assert_array_equal(data.read_vectors(path).array, expected)


def test_binary_vectors():
    path = real_data("vectors/euclidean_vectors.bin")
    tokens, array = data.read_vectors(path)
    assert (tokens[:3], array.shape) == (["the", "to", "of"], (2747, 10))
    assert path.read_bytes().endswith(tokens[-1].encode() + b" " + array[-1].tobytes())
