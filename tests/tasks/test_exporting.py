"""Each task's model as an ONNX file, run by ONNX Runtime at two sizes."""

import json

import pytest
from exported import onnx_runtime
from helpers import assert_close
from published_bert import write_tiny
from tiny_models import CASES, make

import sampan as sp
from sampan import nn
from sampan.data import Vocabulary
from sampan.formats import onnx
from sampan.tasks import classify_text, language_model
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.methods import Bag, Embedded, FineTuned

LABELS = Labels(("a", "b", "c"), False)


def inputs_for(example, batch, time):
    for name, x in example.inputs.items():
        open_axes = example.dynamic_axes[name]
        sizes = {axis: batch if label == "batch" else time for axis, label in open_axes.items()}
        shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
        if x.is_floating_point():
            yield sp.randn(shape)
        elif "lengths" in name:
            yield sp.randint(1, time + 1, shape)
        else:
            yield sp.randint({"pixels": 256, "segments": 2}.get(name, 3), shape).to(x.dtype)


def check_export(model, path):
    pytest.importorskip("onnx", reason="install the onnx extra")
    model.export(path)
    example = model.example()
    for run in onnx_runtime(path), onnx.load(path):
        for batch, time in (1, 1), (5, 7):
            inputs = list(inputs_for(example, batch, time))
            with sp.no_grad():
                actual = run(*inputs)
                assert_close([actual], [example.module(*inputs)], 1e-5)


@pytest.mark.parametrize("task", CASES)
@pytest.mark.on_numpy
def test_a_tasks_network_runs_elsewhere(task, tmp_path):
    check_export(make(task), tmp_path / "model.onnx")


@pytest.mark.parametrize("summary", ["cnn", "lstm", "gru"])
def test_a_classifier_of_pairs_runs_elsewhere(summary, tmp_path):
    settings = classify_text.Settings(model=summary, text=("a", "b"), hidden=4)
    method = Embedded(settings, 3, Vocabulary.build("abc"), 6)
    check_export(classify_text.TextClassifier(settings, LABELS, method), tmp_path / "model.onnx")


def test_a_bag_of_words_runs_elsewhere(tmp_path):
    method = Bag(5, 3, dropout=0.1)
    for tensor in method.network.weight, method.network.scales:
        nn.init.normal_(tensor)
    model = classify_text.TextClassifier(classify_text.Settings(text=("a",)), LABELS, method)
    check_export(model, tmp_path / "model.onnx")


def test_bert_runs_elsewhere(tmp_path):
    pytest.importorskip("tokenizers", reason="install the hub extra")
    write_tiny(tmp_path / "bert")
    settings = classify_text.Settings(model=str(tmp_path / "bert"), text=("a",))
    method = FineTuned.start(settings, None, LABELS, None)
    check_export(classify_text.TextClassifier(settings, LABELS, method), tmp_path / "model.onnx")


def test_the_file_alone_scores_a_text_a_step_at_a_time(tmp_path):
    settings = language_model.Settings(model="lstm", embedding=4, hidden=6, layers=2)
    model = language_model.LanguageModel(settings, Vocabulary.build("\nabc"))
    library = pytest.importorskip("onnx", reason="install the onnx extra")
    model.export(tmp_path / "model.onnx")
    (entry,) = library.load(tmp_path / "model.onnx").metadata_props
    vocabulary, step = json.loads(entry.value)["vocabulary"], onnx_runtime(tmp_path / "model.onnx")
    state, total = [sp.zeros(2, 1, 6)] * 2, 0.0
    for token, following in zip("\ncab", "cab\n", strict=True):
        logits, *state = map(sp.tensor, step(sp.tensor([[vocabulary.index(token)]]), *state))
        total += logits.log_softmax(2)[0, 0, vocabulary.index(following)].item()
    assert total == pytest.approx(model.predict(["cab"])[0]["log_probability"], rel=1e-5)
