import functools
import io
import itertools
import json
import random
import sys

import pytest
from helpers import real_data

import sampan as sp
from sampan import tasks
from sampan.cli import main
from sampan.data import Dataset
from sampan.data.files import read_text
from sampan.tasks import tag
from sampan.tasks.tag import Settings, Tagger
from sampan.tasks.tag.lexicon import Lexicon
from sampan.tasks.tag.model import _score_tags
from sampan.tasks.tag.reading import input_format, labelled_format, read_tagged
from sampan.tasks.tag.scheme import Scheme, spans_of

pytestmark = pytest.mark.on_numpy

SMALL = {"filters": 16, "hidden": 16, "layers": 1, "dropout": 0, "lr": 0.03, "device": "cpu"}
TINY = {**SMALL, "embedding": 8}
CONLLU = (
    "# text = Go on\n1\tGo\tgo\tVERB\tVB\t_\t0\troot\t_\t_\n2\ton\ton\tADP\tRP\t_\t1\tprt\t_\t_\n"
)


def sentences(count, seed, kind="PER"):
    """Rows of a word, a feature and a tag. Names never recur, so only their spelling tells."""
    rng = random.Random(seed)
    for _ in range(count):
        words = rng.choices(["the", "cat", "saw", "met", "."], k=rng.randint(1, 4))
        rows = [(word, "x", "O") for word in words]
        at = rng.randint(0, len(rows))
        for prefix in ["B", "I"][: rng.randint(1, 2)][::-1]:
            name = "".join(rng.choices("bdkq", k=6)).title()
            rows.insert(at, (name, "x", f"{prefix}-{kind}"))
        yield rows


def conll(path, examples):
    text = "".join("".join(" ".join(row) + "\n" for row in rows) + "\n" for rows in examples)
    path.write_text(text, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tag")
    tag.train(conll(folder / "train.txt", sentences(320, 0)), folder / "run", epochs=6, **TINY)
    return folder / "run"


@pytest.fixture(scope="module")
def model(trained):
    return tasks.load(trained, "cpu")


def written(spans, length, letters):
    """Tags for `spans`, given the letters for a span's first, inner, last and only token."""
    tags = ["O"] * length
    for first, last, kind in spans:
        inner = letters[0] + letters[1] * (last - first - 1) + letters[2]
        tags[first : last + 1] = [f"{x}-{kind}" for x in (inner if last > first else letters[3])]
    return tuple(tags)


def layouts(length, start=0):
    """Every set of spans of two types that fits."""
    yield []
    for first, last in itertools.combinations_with_replacement(range(start, length), 2):
        for kind, rest in itertools.product("XY", layouts(length, last + 1)):
            yield [(first, last, kind), *rest]


@pytest.mark.parametrize("letters", ["BIIB", "IIEE", "BIES", "BILU", "BMES"])
def test_a_scheme_allows_exactly_the_sequences_that_spans_can_give(letters):
    possible = {written(spans, 4, letters): spans for spans in layouts(4)}
    scheme = Scheme.learn(list(possible))
    allowed = scheme.allowed()
    paths = itertools.product(range(len(scheme.tags)), repeat=4)
    legal = (x for x in paths if all(allowed[a][b] for a, b in itertools.pairwise([-1, *x, -1])))
    assert {tuple(scheme.tags[n] for n in path) for path in legal} == set(possible)
    assert all(spans_of(tags) == spans for tags, spans in possible.items())


def test_rules_come_from_the_data():
    assert Scheme.learn([["I-X", "B-X", "O", "I-X"]]).rules == ()  # IOB1
    assert Scheme.learn([["B-X", "I-X", "O"]] * 200 + [["I-X"]]).rules == ("opened",)
    assert not Scheme.learn([["B", "NOUN"]]).has_spans
    assert not Scheme.learn([["S", "E", "O"]]).has_spans


def test_scores_count_spans_and_take_unseen_tags_for_errors():
    true = Dataset({"tags": [["B-NP", "I-NP", "O", "B-VP"], ["B-LST", "I-LST", "B-NP"]]})
    scores = _score_tags(true, [["B-NP", "I-NP", "O", "B-NP"], ["O", "O", "B-NP"]], has_spans=True)
    classes = scores.pop("classes")
    expected = {"accuracy": 4 / 7, "span_precision": 2 / 3, "span_recall": 2 / 4, "span_f1": 4 / 7}
    assert scores == pytest.approx({**expected, "f1": 0.8 / 3})
    assert classes["LST"] == {"precision": 0, "recall": 0, "f1": 0, "count": 1}

    scores = _score_tags(Dataset({"tags": [["N", "V", "N"]]}), [["N", "N", "N"]], has_spans=False)
    assert (scores["accuracy"], scores["f1"]) == pytest.approx((2 / 3, 0.4))
    assert "span_f1" not in scores


@pytest.mark.parametrize(
    ("text", "settings", "columns", "tags"),
    [
        ("Go VB B-VP\n# SYM O\n", {}, [["Go", "#"]], ["B-VP", "O"]),
        ("Go VB B-VP\n", {"text": "1,2"}, [["Go"], ["VB"]], ["B-VP"]),
        ("Go VB B-VP\n", {"label": "2"}, [["Go"]], ["VB"]),
        ("1 Go V\n2 on P\n", {}, [["Go", "on"]], ["V", "P"]),
        ("New York\tLOC\nis\tO\n", {}, [["New York", "is"]], ["LOC", "O"]),
        ("我 代词\n来 动词\n了 助词\n\n", {}, [["我", "来", "了"]], ["代词", "动词", "助词"]),
        (CONLLU, {}, [["Go", "on"]], ["VERB", "ADP"]),
        (CONLLU, {"label": "XPOS"}, [["Go", "on"]], ["VB", "RP"]),
        ("\ufeff世\tB\r\n纪\tE\r\n", {}, [["世", "纪"]], ["B", "E"]),
        ("新  世纪\n新 年\n", {}, [["新", "世", "纪"]], ["S", "B", "E"]),
        ("a bc\n", {"format": "segmented"}, [["a", "b", "c"]], ["S", "B", "E"]),
        ("19980101-01-001-001/m 新/a 年/n\n", {}, [["新", "年"]], ["a", "n"]),
        ("[新/a 年/n]nt\n", {"label": "entities"}, [["新", "年"]], ["B-nt", "L-nt"]),
    ],
)
def test_formats_and_columns_are_recognised(text, settings, columns, tags, tmp_path):
    (tmp_path / "data").write_bytes(text.encode())
    first = read_tagged(tmp_path / "data", Settings(**settings))[0]
    assert (list(first["columns"]), first["tags"]) == (columns, tags)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conll2000/test.txt.gz", "conll"),
        ("ud-english-partut/en_partut-ud-dev.conllu.gz", "conll"),
        ("fastnlp/conll_example.txt", "conll"),
        ("fastnlp/people.txt", "conll"),
        ("fastnlp/cws_pku_utf_8", "segmented"),
        ("fastnlp/people_daily_raw.txt", "peoples-daily"),
    ],
)
def test_real_files_are_recognised(name, expected):
    assert labelled_format(read_text(real_data(name)), "unnamed") == expected


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("dogs chase cats\ncats chase mice\n", "word", "text"),
        ("dogs chase cats\n\ncats chase mice\n\n", "word", "text"),
        ("dogs\nchase\ncats\n\n", "word", "conll"),
        ("dogs\nchase\ncats\n\n\n\n", "word", "conll"),
        ("the cat sees .\nthe dog eats .\n", "word", "text"),
        ("dogs O\nbark O\n. .\n", "word", "conll"),
        ("他 去了北京\n我 也去\n", "character", "text"),
        ("dogs O\nbark O\n", "word", "conll"),
        (CONLLU, "word", "conll"),
        ("新世纪\n新年\n到了\n\n", "character", "text"),
        ("新\n年\n", "character", "conll"),
    ],
)
def test_an_input_is_plain_text_unless_it_clearly_is_not(text, unit, expected):
    assert input_format(text, "unnamed", ["O", "."], unit) == expected


@pytest.mark.parametrize("form", ["{} NN", "7 {}", "{} _", "{} B-person", "{}\tnoun"])
def test_columns_are_told_from_sentences_by_their_codes_or_tabs(form):
    text = "".join(form.format(word) + "\n" for word in ["dogs", "bark", "loudly"]) + "\n"
    assert input_format(text, "x", ["O"], "word") == "conll"


def test_sentences_that_might_be_columns_are_refused():
    with pytest.raises(ValueError, match="format=text or format=conll"):
        input_format("dogs bark .\ncats purr .\nbirds sing !\n\n", "x", ["O"], "word")


def test_a_slash_in_plain_text_marks_no_tag():
    assert input_format("input/output\nand/or\n", "x", ["NN"], "word") == "text"
    assert input_format("dogs/NN cats/NN\n", "x", ["NN"], "word") == "peoples-daily"


def test_a_header_is_left_out_and_a_stray_among_span_tags_is_named(tmp_path):
    path = conll(tmp_path / "data", [[("word", "feature", "tag")], *sentences(9, 0)])
    assert len(read_tagged(path, Settings())) == 9
    path = conll(tmp_path / "data", [[("so", "?", "tag")], *sentences(9, 0)])
    with pytest.raises(ValueError, match=r"data, line 1.*'tag'"):
        read_tagged(path, Settings())


def test_a_table_of_sentences_is_tagged_and_keeps_its_columns(model, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n7,the cat saw Bdkqbd\n8,met Qqkdbb .\n")
    found = model.predict_files(tmp_path / "new.csv")
    assert found.inputs["id"] == ["7", "8"]
    assert found.outputs == model.predict(["the cat saw Bdkqbd", "met Qqkdbb ."])


def test_it_finds_unseen_names_by_their_spelling(model, tmp_path):
    scores = model.evaluate(conll(tmp_path / "test.txt", sentences(50, 1)))
    assert scores["span_f1"] > 0.95
    assert scores["unknown"] >= 50


def test_a_tag_that_training_lacked_is_an_error(model, tmp_path):
    rows = [("the", "x", "O"), ("cat", "x", "I-LST")]
    scores = model.evaluate(conll(tmp_path / "test.txt", [rows]))
    assert (scores["accuracy"], scores["classes"]["LST"]["count"]) == (0.5, 1)


def test_decoding_never_takes_a_forbidden_transition(trained):
    model = Tagger.load(trained, "cpu")
    model.network.out.bias.data[model.tags.index("I-PER")] = 100
    assert model.predict(["the cat saw"])[0]["tags"] == ["B-PER", "I-PER", "I-PER"]


def test_answers_keep_their_order_whatever_the_batch_and_need_few_traces(model):
    texts = ["", *(" ".join(row[0] for row in rows) for rows in sentences(40, 2))]
    together = model.predict(texts)
    assert together == [model.predict([text.split()])[0] for text in texts]
    assert together[0] == {"tokens": [], "tags": [], "spans": []}
    assert model._paths._run.traces <= 5


@pytest.mark.parametrize("max_length", [5, 6, 10])
def test_no_span_is_cut_where_a_long_sentence_is(model, max_length):
    long, short = "the cat Kdbqbd Bqqdkb met . saw " * 6, "the cat saw"
    answers = model.predict([short, long, "", short], max_length=max_length)
    assert [x["text"] for x in answers[1]["spans"]] == ["Kdbqbd Bqqdkb"] * 6
    assert answers == model.predict([short, long, "", short])


def test_long_sentences_are_counted(model, tmp_path):
    path = conll(tmp_path / "test.txt", [[("cat", "O")] * 4, [("cat", "O")]])
    scores = model.evaluate(path, max_length=3)
    assert (scores["truncated"], scores["tokens"]) == (1, 5)


def test_predict_takes_plain_sentences_or_columns(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the cat met Kbd Qdb.\n\nsaw")))
    assert main(["predict", str(trained), "-"]) == 0
    assert capsys.readouterr().out == "the/O cat/O met/O Kbd/B-PER Qdb/I-PER ./O\n\nsaw/O\n"

    path = conll(tmp_path / "words.txt", [[("cat",), ("met",), ("Kbd",), ("Qdb",)]])
    assert main(["predict", str(trained), str(path), "--json"]) == 0
    [span] = json.loads(capsys.readouterr().out)["spans"]
    assert span == {"text": "Kbd Qdb", "type": "PER", "start": 2, "end": 4}


def test_segmentation_prints_words(tmp_path):
    rng, words = random.Random(0), ["新", "世纪", "的", "希望", "新华社", "中国"]
    lines = [" ".join(rng.choices(words, k=rng.randint(1, 6))) for _ in range(320)]
    (tmp_path / "train").write_text("\n".join(lines), encoding="utf-8")
    model, scores = tag.train(tmp_path / "train", tmp_path / "run", epochs=6, **TINY)
    assert scores["span_f1"] > 0.95
    (tmp_path / "raw").write_text("中国新华社的新希望\n\n世 纪\n", encoding="utf-8")
    expected = ["中国 新华社 的 新 希望", "", "世 纪"]
    assert Tagger.load(tmp_path / "run").predict_files(tmp_path / "raw").lines == expected
    assert model.predict(["新世纪"])[0]["words"] == ["新", "世纪"]


def test_a_feature_column_is_read_only_when_named(tmp_path):
    """As in semantic role labelling, the tags depend on which word is marked."""
    marks = [random.Random(n).randrange(1, 4) for n in range(200)]
    rows = [
        [("word", str(int(n == mark)), {mark - 1: "A0", mark: "V"}.get(n, "_")) for n in range(4)]
        for mark in marks
    ]
    path = conll(tmp_path / "roles.txt", rows)
    valid = conll(tmp_path / "other.txt", [rows[0][:3]])
    train = functools.partial(tag.train, path, valid=valid, epochs=5, **TINY)
    assert train(tmp_path / "blind")[0].evaluate(path)["accuracy"] < 0.8
    model, _ = train(tmp_path / "run", text=["1", "2"], label="3")
    assert model.evaluate(path)["accuracy"] == 1
    [output] = model.predict([[("word", mark) for mark in "0010"]])
    assert output["tags"] == ["_", "A0", "V", "_"]
    assert len(model.predict_files(path).lines) == 200
    with pytest.raises(ValueError, match="reads 2 columns for each token, but was given 1"):
        model.predict(["word word"])


def test_a_model_continues_with_new_words_and_tags(trained, model, tmp_path):
    path = conll(
        tmp_path / "more.txt", [*sentences(40, 3), [("Big", "x", "B-ORG"), ("Co", "x", "I-ORG")]]
    )
    with pytest.warns(UserWarning, match="no validation scores"):
        later, _ = tag.train(path, tmp_path / "run", path, model=trained, steps=1, lr=0)
    scores = later.evaluate(path)
    assert later.tags == (*model.tags, "B-ORG", "I-ORG")
    assert scores["unknown"] == 0
    assert scores["classes"]["PER"]["recall"] > 0.9


def test_word_vectors_set_the_width_and_the_first_values(tmp_path, capsys):
    path, vectors = conll(tmp_path / "train.txt", sentences(20, 0)), tmp_path / "vectors.txt"
    vectors.write_text("cat 0.5 -1.5 2.0\nsaw 1.0 2.0 3.0\nunused 0.0 0.0 1.0\n")
    tag.train(path, tmp_path / "run", vectors=vectors, steps=1, **{**SMALL, "lr": 0})
    assert "2 of them with vectors" in capsys.readouterr().err
    vectors.rename(moved := tmp_path / "moved.txt")
    model = Tagger.load(tmp_path / "run")
    row = model._lexicon.words.tokens.index("cat")
    assert model.network.words.weight[row].tolist() == [0.5, -1.5, 2.0]
    with pytest.raises(ValueError, match="vectors of 3 numbers, but embedding is 8"):
        tag.train(path, tmp_path / "other", vectors=moved, **TINY)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("just some words\nand more of them here\n", {}, "--set format="),
        ("a O\n" * 20 + "b\n", {}, "line 21: expected 2 columns"),
        ("a\nb\n", {"format": "conll"}, "tag column is not evident.* --label"),
        ("a O\nb O\n", {"label": "5"}, "no column '5'"),
        ("a O\nb O\n", {"format": "text"}, "only for predict"),
    ],
)
def test_mistakes_are_named(text, settings, message, tmp_path):
    (tmp_path / "data").write_text(text)
    with pytest.raises(ValueError, match=message):
        tag.train(tmp_path / "data", tmp_path / "run", **settings)


def test_scoring_spans_against_another_column_names_the_line(model, tmp_path):
    with pytest.raises(ValueError, match="line 1, tags: tag 'x' must be O"):
        model.evaluate(conll(tmp_path / "test.txt", sentences(2, 0)), label="2")


@pytest.mark.parametrize(
    "damage", [{"tags": [1, 2, 3]}, {"rules": ["odd"]}, {"features": []}, {"words": None}]
)
def test_a_damaged_model_is_refused(damage, trained, tmp_path):
    snapshot = sp.Snapshot.load(trained / "model.safetensors")
    sp.Snapshot(snapshot.tensors, {**snapshot.metadata, **damage}).save(tmp_path / "bad")
    with pytest.raises(ValueError, match="is a damaged model"):
        Tagger.load(tmp_path / "bad")


def test_a_long_run_of_punctuation_is_not_looked_up_at_every_length(monkeypatch):
    words = [[["U.S.", "\u0130z.", "boat"]]]
    lexicon, knows, asked = Lexicon.empty(words).extended(words, 9), Lexicon.knows, []
    monkeypatch.setattr(Lexicon, "knows", lambda self, x: asked.append(x) or knows(self, x))
    for word in ("U.S.", "\u0130z."):
        assert lexicon.split("(" * 999 + word + ")" * 999) == [*"(" * 999, word, *")" * 999]
    assert sum(map(len, asked)) < 30
