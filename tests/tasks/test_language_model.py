import gzip
import json
import math
import os

import numpy as np
import pytest
from helpers import assert_close, real_data

import sampan as sp
from sampan.data import Vocabulary
from sampan.nn import functional as F
from sampan.tasks.language_model import LanguageModel, Sampler, Settings, read_tokens, train

# What follows "the " depends on the word before it, often in an earlier window.
LINE = "the cat sat on the mat\n"
SMALL = {"embedding": 16, "hidden": 16, "layers": 1, "batch_size": 4, "window": 8, "lr": 0.05}


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("corpus") / "text.txt", LINE * 100)


@pytest.fixture(scope="module")
def trained(corpus):
    return train(corpus, corpus.parent / "run", steps=200, **SMALL)


@pytest.fixture
def model(trained):
    return trained[0]


def test_a_repeated_line_is_learnt(model):
    assert model.generate("the c", 2 * len(LINE) - 5, temperature=0) == LINE * 2


def test_the_reported_scores_are_those_of_the_saved_model_on_the_last_tenth(trained, corpus):
    tail = write(corpus.parent / "tail.txt", LINE * 10)
    assert LanguageModel.load(corpus.parent / "run").evaluate(tail) == trained[1]


@pytest.mark.usefixtures("trained")
def test_the_directory_holds_the_model_the_settings_and_the_metrics(corpus):
    run = corpus.parent / "run"
    files = {"best.safetensors", "checkpoints", "metrics.jsonl", "model.safetensors"}
    assert set(os.listdir(run)) - {".lock"} == {*files, "settings.json"}
    settings = Settings(**json.loads((run / "settings.json").read_text()))
    assert settings == Settings(steps=200, **SMALL)
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 200


@pytest.mark.usefixtures("trained")
def test_the_best_weights_are_a_model_file(corpus, tmp_path):
    lines = (corpus.parent / "run/metrics.jsonl").read_text().splitlines()
    lowest = min(json.loads(line).get("valid_loss", math.inf) for line in lines)
    best = LanguageModel.load(corpus.parent / "run/best.safetensors")
    assert best.evaluate(write(tmp_path / "tail.txt", LINE * 10))["loss"] == lowest


def test_patience_stops_a_run_that_learns_nothing(corpus, tmp_path):
    train(corpus, tmp_path, epochs=9, patience=1, **SMALL | {"lr": 0})
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["epoch"] == 2


def test_evaluation_scores_every_token_once_as_one_unbroken_pass_would(model, tmp_path):
    text = "a tame cat?\n" * 13
    numbers = sp.tensor(model.vocabulary.encode("\n" + text))
    logits, _ = model.network(numbers[:-1, None])
    loss = F.cross_entropy(logits[:, 0], numbers[1:]).item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": 156, "unknown": 13}
    assert model.evaluate(write(tmp_path / "a.txt", text)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("count", [1, 40])
def test_each_line_is_scored_as_if_it_were_alone(model, count):
    lengths = [150 - 31 * n if n < 5 else n % 9 for n in range(count)]  # of up to three windows
    lines = [(LINE[:-1] * 9)[:length] for length in lengths] + ["", "cat?"]
    for line, scores in zip(lines, model.predict(lines), strict=True):
        numbers = sp.tensor(model.vocabulary.encode(f"\n{line}\n"))
        logits, _ = model.network(numbers[:-1, None])
        loss = F.cross_entropy(logits[:, 0], numbers[1:]).item()
        assert (scores["tokens"], scores["unknown"]) == (len(line) + 1, line.count("?"))
        assert scores["log_probability"] == pytest.approx(-loss * (len(line) + 1), rel=1e-4)
        assert scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def test_a_continued_run_keeps_what_was_learnt_and_adds_the_new_tokens(model, corpus, tmp_path):
    text = write(tmp_path / "a.txt", "the dog sat\n" * 50)
    settings = {"model": corpus.parent / "run", "batch_size": 4, "window": 8, "steps": 1, "lr": 0}
    later, _ = train(text, tmp_path / "later", **settings)
    assert later.vocabulary.tokens == (*model.vocabulary.tokens, "d", "g")
    assert later.generate("the c", len(LINE) - 5, temperature=0) == LINE
    with pytest.raises(ValueError, match="unit cannot change"):
        train(text, tmp_path / "words", unit="word", **settings)


def test_zarembas_recipe_makes_the_published_updates(torch, tmp_path):
    words = np.random.default_rng(0).choice(list("abcde"), 799, p=[0.8, 0.05, 0.05, 0.05, 0.05])
    text = write(tmp_path / "a.txt", " ".join(words))  # two batches, with the line end
    recipe = {"recipe": "zaremba-small", "embedding": 8, "hidden": 8}
    valid = write(tmp_path / "b.txt", "e d c b")
    start, _ = train(text, tmp_path / "start", valid, steps=1, lr=0, **recipe)
    model, _ = train(text, tmp_path / "run", valid, epochs=6, **recipe)
    weights = {name: torch.tensor(x.numpy()) for name, x in start.network.state_dict().items()}
    assert 0.099 < max(x.abs().max() for x in weights.values()) <= 0.1

    nn = torch.nn
    peer = nn.ModuleDict(
        {"embed": nn.Embedding(7, 8), "rnn": nn.LSTM(8, 8, 2), "out": nn.Linear(8, 7)}
    )
    peer.load_state_dict(weights)
    stream = torch.tensor(model.vocabulary.encode(["\n", *words, "\n"])).long()
    inputs, targets = (x.view(20, 40).T.split(20) for x in (stream[:-1], stream[1:]))
    for rate in [1, 1, 1, 1, 0.5, 0.25]:
        state = None
        for x, y in zip(inputs, targets, strict=True):
            hidden, state = peer.rnn(peer.embed(x), state)
            state = tuple(part.detach() for part in state)
            steps = map(nn.functional.cross_entropy, peer.out(hidden), y)
            peer.zero_grad()
            sum(steps).backward()
            nn.utils.clip_grad_norm_(peer.parameters(), 5)
            torch.optim.SGD(peer.parameters(), rate).step()
    assert_close(model.network.state_dict(), peer.state_dict(), tolerance=1e-3)


def test_the_held_out_tail_is_unseen_in_training(tmp_path):
    text = write(tmp_path / "a.txt", LINE * 40 + "z" * len(LINE) * 10)
    model, scores = train(text, tmp_path / "run", steps=1, held_out=0.2, **SMALL)
    assert "z" not in model.vocabulary
    assert scores["unknown"] == scores["tokens"] == 230


def test_training_starts_from_the_tokens_frequencies(corpus, tmp_path):
    model, _ = train(
        corpus, tmp_path, write(tmp_path / "a.txt", "a hat"), steps=1, **SMALL | {"lr": 0}
    )
    counts = np.array([(LINE * 100).count(token) + 1 for token in model.vocabulary.tokens])
    chances = model.network.out.bias.exp().numpy()
    np.testing.assert_allclose(chances, counts / counts.sum(), rtol=1e-5)


def test_a_seed_repeats_the_run_whichever_way_the_file_was_saved(corpus, tmp_path):
    def saved(text, name, seed):
        train(text, tmp_path / name, steps=3, seed=seed, **SMALL)
        return (tmp_path / name / "model.safetensors").read_bytes()

    windows = tmp_path / "windows.txt.gz"
    windows.write_bytes(gzip.compress((LINE * 100).replace("\n", "\r\n").encode("utf-8-sig")))
    assert saved(corpus, "first", seed=1) == saved(windows, "second", seed=1)
    other, _ = train(corpus, tmp_path / "third", steps=3, seed=2, **SMALL)
    first = LanguageModel.load(tmp_path / "first")
    assert not sp.equal(other.network.out.weight, first.network.out.weight)


def test_a_seed_repeats_the_sample(model):
    first, again, other = (model.generate(length=60, temperature=2, seed=x) for x in (1, 1, 2))
    assert first == again != other
    assert len(first) == 60


def test_words_end_each_line_with_one_token(tmp_path):
    files = [write(tmp_path / "a.txt", " a  b \n\nc\td"), write(tmp_path / "b.txt", "e\u2028f\n")]
    assert read_tokens(files, "word", "utf-8") == list("ab\n\ncd\nef\n")


@pytest.mark.parametrize(("unit", "tokens"), [("character", "\xe9\n"), ("word", ["\xe9", "\n"])])
def test_accents_are_composed(tmp_path, unit, tokens):
    assert read_tokens(write(tmp_path / "a.txt", "e\u0301\n"), unit, "utf-8") == tokens


@pytest.mark.on_numpy
def test_nonsense_does_not_get_the_probability_of_all_unknown_words(tmp_path, capsys):
    text = write(tmp_path / "a.txt", "".join(f"the rare{n}\n" for n in range(99)))
    settings = SMALL | {"unit": "word", "max_vocabulary": 3, "steps": 2}
    valid = write(tmp_path / "valid.txt", "the rare1 the\n")
    _, scores = train(text, tmp_path / "run", valid, **settings)
    assert "2 steps read 20% of the text" in capsys.readouterr().err
    model = LanguageModel.load(tmp_path / "run")
    assert model.evaluate(valid) == pytest.approx(scores)
    lines = write(tmp_path / "b.txt", "<unk> <unk>\nxq zv\n")
    any_two, these_two = (x["log_probability"] for x in model.predict_files(lines).outputs)
    assert these_two == pytest.approx(any_two - 2 * math.log(100))
    assert "1 of 2 lines have tokens that the model does not know" in capsys.readouterr().err


def test_a_word_model_with_tied_weights_and_a_validation_file(corpus, tmp_path):
    valid = write(tmp_path / "valid.txt", "the dog sat\n")
    settings = SMALL | {"unit": "word", "model": "gru", "tied": True, "epochs": 4}
    _, scores = train(corpus, tmp_path / "run", valid, **settings)
    assert (scores["tokens"], scores["unknown"]) == (4, 1)

    model = LanguageModel.load(tmp_path / "run/model.safetensors")
    assert model.network.embed.weight is model.network.out.weight
    assert model.generate("the cat", 7, top_k=1) == LINE + "the cat"
    with pytest.raises(ValueError, match="the prompt's word 'dog'"):
        model.generate("the dog")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"hidden": 10**9}}, "describes more than it holds"),
        ({"settings": {"layers": 100}}, "describes more than it holds"),
        ({"settings": {"model": "os.system"}}, "model must be one of"),
        ({"settings": None}, "missing"),
        ({"vocabulary": ["<unk>", "\n", ["a"]]}, "all of them strings"),
        ({"task": "tag"}, "a tag model, not a language-model model"),
    ],
)
def test_a_model_file_that_misdescribes_itself_is_refused(model, tmp_path, changes, message):
    path = tmp_path / "model.safetensors"
    model.save(path)
    snapshot = sp.Snapshot.load(path)
    sp.Snapshot(snapshot.tensors, snapshot.metadata | changes).save(path)
    with pytest.raises(ValueError, match=message):
        LanguageModel.load(path)


def test_a_model_file_with_weights_that_are_not_numbers_is_refused(tmp_path):
    model = LanguageModel(Settings(**SMALL), Vocabulary(["<unk>", "\n"]))
    model.network.out.bias.detach().fill_(math.nan)
    model.save(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not finite"):
        LanguageModel.load(tmp_path)


class TestRealData:
    def test_the_penn_treebank_has_its_published_counts(self):
        tokens = read_tokens(real_data("ptb/ptb.train.txt.gz"), "word", "utf-8")
        assert (len(tokens), len(Vocabulary.build(tokens))) == (929_589, 10_000)

    def test_a_brief_run_on_shakespeare_beats_any_model_without_context(self, tmp_path):
        _, scores = train(real_data("tinyshakespeare/input.txt"), tmp_path, steps=300, **SMALL)
        assert (scores["tokens"], scores["unknown"]) == (111_539, 0)
        assert scores["loss"] < 3.0  # character frequencies alone give 3.3


LOGITS = np.log([100.0, 1, 2, 3, 4])  # the first is the unknown token's


@pytest.mark.parametrize(
    ("temperature", "top_k", "odds"),
    [
        (1, None, [0, 1, 2, 3, 4]),
        (0.5, None, [0, 1, 4, 9, 16]),
        (1, 2, [0, 0, 0, 3, 4]),
        (1, 99, [0, 1, 2, 3, 4]),
        (0, None, [0, 0, 0, 0, 1]),
    ],
)
def test_draws_follow_the_tempered_distribution(temperature, top_k, odds):
    sampler, draws = Sampler(temperature, top_k, seed=0), 5000
    counts = np.bincount([sampler.draw(LOGITS) for _ in range(draws)], minlength=len(LOGITS))
    chances = np.divide(odds, sum(odds))
    deviations = np.sqrt(draws * chances * (1 - chances))
    assert (abs(counts - draws * chances) <= 4 * deviations).all()
