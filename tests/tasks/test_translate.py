import csv
import io
import itertools
import json
import math
import random
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sampan as sp
from sampan import tasks
from sampan.cli import main
from sampan.tasks import translate
from sampan.tasks.translate import Settings, Translator
from sampan.tasks.translate.model import _bleu, _parts
from sampan.tasks.translate.reading import read_pairs, read_sources
from sampan.tasks.translate.search import END, BeamSearch
from sampan.tasks.translate.tokens import join, split
from sampan.zoo.recurrent import AttentionTranslator

pytestmark = pytest.mark.on_numpy

WORDS = {"红": "red", "猫": "cat", "狗": "dog", "大": "big", "跑": "runs", "睡": "sleeps"}
STOP = "\N{IDEOGRAPHIC FULL STOP}"
TINY = {"hidden": 32, "batch_size": 32, "lr": 0.02, "dropout": 0, "device": "cpu"}


def pairs(count, seed):
    """Raw Chinese and English, word for word. Every third has a name that occurs only there."""
    rng = random.Random(seed)
    for number in range(count):
        words = rng.sample(list(WORDS), rng.randint(2, 4))
        if number % 3 == 0:
            words[rng.randrange(len(words))] = f"Name{seed}x{number}"
        yield "".join(words) + STOP, " ".join(WORDS.get(x, x) for x in words) + "."


def aligned(folder, rows):
    paths = [folder / "text.zh", folder / "text.en"]
    for path, lines in zip(paths, zip(*rows, strict=True), strict=True):
        path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return paths


def table(path, rows, header=("id", "English", "Chinese")):
    with path.open("w", encoding="gb18030", newline="") as file:
        csv.writer(file).writerows([header, *((n, en, zh) for n, (zh, en) in enumerate(rows))])
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translate")
    translate.train(aligned(folder, pairs(640, 0)), folder / "run", epochs=10, **TINY)
    return folder / "run"


@pytest.fixture(scope="module")
def model(trained):
    return tasks.load(trained, "cpu")


@given(st.text(st.sampled_from("ab1 \t,.'\"<>猫の\u0e01\u0e34\u0915\u093f\u3000")))
def test_joining_tokens_gives_the_text_back(text):
    assert join(split(text)) == " ".join(text.split())


def test_a_word_is_one_token_wherever_it_stands():
    assert split('"Hi", 猫狗 hi!') == ['"', "Hi", '"', ",", " 猫", "狗 ", "hi", "!"]
    assert split("हिन्दी cafe\u0301") == ["हिन्दी", "café"]
    assert join(["a ", " ,", "b", "c", " "]) == "a ,b c"  # a model may give spaces twice


def translated(model, sentences, **settings):
    return [answer["translation"] for answer in model.predict(sentences, **settings)]


def tiny_problem():
    network = AttentionTranslator(6, 4, 8).eval()
    for weight in network.parameters():
        weight.data.mul_(3)
    return network, sp.randint(2, 6, (6, 4)), sp.tensor([4, 2, 3, 4, 2, 3])


@sp.no_grad()
def log_probabilities(network, source, tokens):
    """Of what follows each prefix of `tokens`, from the pass that training uses."""
    logits = network(source[None], sp.tensor([len(source)]), sp.tensor([[END, *tokens]]))
    return logits[0].log_softmax(1).numpy().astype(float)


def test_a_wide_beam_finds_what_brute_force_finds():
    network, source, lengths = tiny_problem()
    limits, search = np.array([3, 2, 3, 1, 3, 2]), BeamSearch(network)
    found = {penalty: search(source, lengths, limits, 40, penalty) for penalty in (0, 1, 2.5)}
    for row, limit in enumerate(limits):
        totals = {}
        for longest in itertools.product([0, 2, 3], repeat=limit):
            steps = log_probabilities(network, source[row, : lengths[row].item()], longest)
            for n in range(1, limit + 1):
                totals[longest[:n]] = steps[range(n + 1), [*longest[:n], END]].sum()
        for penalty, best in found.items():
            scores = {x: total / (len(x) + 1) ** penalty for x, total in totals.items()}
            assert tuple(best[row].tokens) == max(scores, key=scores.get)
            assert best[row].score == pytest.approx(max(scores.values()), rel=1e-4)


@pytest.mark.parametrize("beam", [1, 2])
def test_a_narrow_beam_matches_a_plain_search_of_one_sentence(beam):
    network, source, lengths = tiny_problem()
    found = BeamSearch(network)(source, lengths, np.full(6, 5), beam, 1.0)
    for row, length in enumerate(lengths.tolist()):
        live, ended = [(0.0, [])], []
        while live:
            longer = [
                (total + value, [*tokens, token])
                for total, tokens in live
                for token, value in enumerate(
                    log_probabilities(network, source[row, :length], tokens)[-1]
                )
                if (tokens if token == END else len(tokens) < 5)
            ]
            kept = sorted(longer, reverse=True)[:beam]
            ended += [(total / len(tokens), tokens) for total, tokens in kept if tokens[-1] == END]
            live = [each for each in kept if each[1][-1] != END]
        assert [*found[row].tokens, END] == max(ended)[1]


def test_it_translates_raw_text_and_copies_unknown_names(model):
    sources, targets = zip(*pairs(60, 1), strict=True)
    right = [a == b for a, b in zip(translated(model, sources), targets, strict=True)]
    assert sum(right) >= 57
    assert "Name1x0" not in model.target_vocabulary


def test_answers_keep_their_order_whatever_the_batch_and_need_few_traces(model):
    sources = ["", *(source for source, _ in pairs(6, 2)), " ", "猫"]
    together = translated(model, sources)
    assert together == [translated(model, [source])[0] for source in sources]
    assert together[0] == together[-2] == ""
    assert model._search._step.traces <= 6


def test_a_model_remembers_the_columns_that_it_found(tmp_path):
    (tmp_path / "pairs.csv").write_text("english,german\n" + "a b,c d\ne f,g h\n" * 10)
    settings = {"label": "english", "steps": 1, **TINY}
    learnt, _ = translate.train(tmp_path / "pairs.csv", tmp_path / "run", **settings)
    assert (learnt.settings.text, learnt.settings.label) == ("german", "english")
    (tmp_path / "new.csv").write_text("id,German\n1,c d\n")
    assert read_sources(tmp_path / "new.csv", learnt.settings)[1] == ["c d"]


def test_predict_reads_lines_and_tables(trained, model, tmp_path, capsys, monkeypatch):
    rows = list(pairs(3, 3))
    expected = translated(model, [source for source, _ in rows])
    lines = f"{rows[0][0]}\n\n{rows[1][0]}\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    assert main(["predict", str(trained), "-", "--json"]) == 0
    outputs = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [x["translation"] for x in outputs] == [expected[0], "", expected[1]]

    path, out = table(tmp_path / "in.csv", rows), tmp_path / "out.csv"
    flags = ["--text", "chinese", "--encoding", "gb18030", "--out", str(out)]
    assert main(["predict", str(trained), str(path), *flags]) == 0
    written = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    assert list(written[0]) == ["id", "English", "Chinese", "translation", "score"]
    assert [row["translation"] for row in written] == expected


def test_long_sentences_and_unknown_words_are_counted(model, tmp_path):
    files = aligned(
        tmp_path, [("猫狗红大", "cat"), ("猫", "cat dog red big"), ("鸟", ""), ("", "a bird")]
    )
    scores = model.evaluate(files, max_length=3)
    counts = [scores[name] for name in ("examples", "truncated", "unknown", "unknown_targets")]
    assert counts == [4, 2, 1, 2]


def test_a_long_text_is_translated_to_its_end(model):
    sources = [source for source, _ in pairs(40, 6)]
    assert len(split("".join(sources))) > model.settings.max_length
    whole, _, first = translated(model, ["".join(sources), "", sources[0]])
    each = translated(model, sources)
    assert (whole, first) == (" ".join(each), each[0])


def test_a_translation_may_be_longer_than_max_length(model):
    assert len(split(translated(model, ["猫狗红"], max_length=3)[0])) > 3  # with its full stop


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("It is 3.5 m. Why? So .", ["It is 3.5 m.", "Why?", "So ."]),
        ("a b c d e f g h i", ["a b c d", "e f g h i"]),
        ("Yes. No.", ["Yes. No."]),
    ],
)
def test_only_a_long_text_is_parted_and_between_sentences_if_it_can_be(text, parts):
    assert list(map(join, _parts(split(text), 7))) == parts


def test_a_tables_identifiers_are_not_what_is_translated(tmp_path):
    (tmp_path / "new.csv").write_text("id,price,german\na1,3.5,ein hund\na2,4,zwei katzen\n")
    assert read_sources(tmp_path / "new.csv", Settings())[1] == ["ein hund", "zwei katzen"]


def test_the_loss_is_unsmoothed_and_counts_each_end(model, tmp_path):
    rows = list(pairs(3, 4))
    surprises = []
    for source, target in rows:
        numbers = model.target_vocabulary.encode(split(target)).tolist()
        encoded = sp.tensor([*model.source_vocabulary.encode(split(source)).tolist(), END])
        steps = log_probabilities(model.network, encoded, numbers)
        surprises += list(-steps[range(len(steps)), [*numbers, END]])
    perplexity = model.evaluate(aligned(tmp_path, rows))["perplexity"]
    assert perplexity == pytest.approx(math.exp(np.mean(surprises)), rel=1e-5)


def test_bleu_is_sacrebleus(model, tmp_path):
    sacrebleu = pytest.importorskip("sacrebleu", reason="install the translate extra")
    rows = [(source, target.replace("red", "pink")) for source, target in pairs(20, 5)]
    sources, targets = zip(*rows, strict=True)
    scores = model.evaluate(aligned(tmp_path, rows))
    assert (
        0
        < scores["bleu"]
        == sacrebleu.corpus_bleu(translated(model, sources), [targets]).score
        < 99
    )
    assert "tok:13a" in scores["bleu_signature"]
    assert "tok:zh" in _bleu(sources, sources, "auto")["bleu_signature"]


def test_without_sacrebleu_evaluate_says_how_to_get_it(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    assert "bleu" not in model.evaluate(aligned(tmp_path, pairs(3, 5)))
    assert "install the translate extra" in capsys.readouterr().err


def test_a_model_continues_on_a_table_and_learns_new_words(trained, model, tmp_path):
    rows = [(zh.replace("狗", "鸟"), en.replace("dog", "bird")) for zh, en in pairs(320, 6)]
    path = table(tmp_path / "more.csv", rows)
    columns = {"text": "chinese", "label": "english", "encoding": "gb18030"}
    later, _ = translate.train(path, tmp_path / "run", model=trained, epochs=4, **TINY, **columns)
    assert later.target_vocabulary.tokens == (*model.target_vocabulary.tokens, "bird")
    (tmp_path / "new.txt").write_text(f"大鸟跑{STOP}\n", encoding="utf-8")
    assert later.predict_files(tmp_path / "new.txt").lines == ["big bird runs."]


def test_languages_over_single_words_are_a_header(tmp_path):
    (tmp_path / "words.csv").write_text("English,German\ncat,Katze\ndog,Hund\n")
    with pytest.warns(UserWarning, match="line 1 is taken for the header"):
        assert read_pairs(tmp_path / "words.csv", Settings())[0]["source"] == ["cat", "dog"]


def test_two_columns_need_no_names(tmp_path):
    (tmp_path / "pairs.txt").write_text("a b\tc, d\ne\tf\n")
    assert read_pairs(tmp_path / "pairs.txt", Settings())[0][0] == {
        "source": "a b",
        "target": "c, d",
    }
    assert read_pairs(tmp_path / "pairs.txt", Settings(text="2"))[0]["target"] == ["a b", "e"]
    (tmp_path / "pairs.csv").write_text("note,Target,Source\nx,a b,c d\n")
    [pair] = read_pairs(tmp_path / "pairs.csv", Settings())[0]
    assert pair == {"source": "c d", "target": "a b"}


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"a.de": "a\nb\n", "a.en": "a\n"}, {}, "equally many lines"),
        ({"a.de": "a\nb\n", "a.en": "a\nb\n"}, {"text": "2"}, "no columns for --text"),
        ({"a.de": "a\nb\n"}, {}, "give two line-aligned files"),
        ({"a.tsv": "a\tb\tc\nd\te\tf\n"}, {}, "source column is not evident.* --text"),
        (
            {"a.tsv": "a\tb\nd\te\n"},
            {"text": "1", "label": "1"},
            "'1' cannot be both source and target",
        ),
        ({"a.jsonl": '{"a": "x", "b": null}\n'}, {}, "line 1, b: a sentence must be text"),
        ({"a.de": "a\nb\n", "a.en": "a\nb\n"}, {"hidden": 5}, "must be even"),
    ],
)
def test_mistakes_are_named(files, settings, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        translate.train([tmp_path / name for name in files], tmp_path / "run", **settings)


@pytest.mark.parametrize(
    "damage",
    [{"target_vocabulary": ["<unk>"]}, {"source_vocabulary": None}, {"length_ratio": "two"}],
)
def test_a_damaged_model_is_refused(damage, trained, tmp_path):
    snapshot = sp.Snapshot.load(trained / "model.safetensors")
    sp.Snapshot(snapshot.tensors, {**snapshot.metadata, **damage}).save(tmp_path / "bad")
    with pytest.raises(ValueError, match="is a damaged model"):
        Translator.load(tmp_path / "bad")
