"""A small model of each task, with inputs for it."""

import base64
import io

import numpy as np
from PIL import Image

import sampan as sp
from sampan import nn
from sampan.data import Vocabulary, integer_value, integer_value_sequence
from sampan.tasks import (
    classify_images,
    classify_text,
    custom,
    language_model,
    network,
    rbm,
    recommend,
    series,
    tag,
    translate,
)
from sampan.tasks.classify_images.network import Normalised
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.methods import Embedded
from sampan.tasks.recommend import Layout, Scale
from sampan.tasks.series.windows import Scaling
from sampan.tasks.tag.lexicon import Lexicon
from sampan.tasks.tag.scheme import Scheme
from sampan.zoo import Preprocessing, image_network
from sampan.zoo.images.network import ImageShape

MARKUP = "<img src=x onerror=alert(1)>"
WORDS = ["the", "boat", "left", "harbour", "at", "dawn", "Lantau", "."]
WIDTH = 96  # enough for a product of one row to take the method that rounds differently


def sentence(rng):
    return " ".join(rng.choice(WORDS, rng.integers(1, 12)))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def in_base64(content):
    return base64.b64encode(content).decode()


def picture(rng):
    pixels = rng.integers(256, size=(*rng.integers(6, 70, 2), 3), dtype=np.uint8)
    return in_base64(encoded(Image.fromarray(pixels), rng.choice(["PNG", "JPEG"])))


def _language_model():
    settings = language_model.Settings(model="gru", embedding=8, hidden=WIDTH, layers=1)
    return language_model.LanguageModel(settings, Vocabulary.build(f"\n{MARKUP}{''.join(WORDS)}"))


def _text_classifier(columns=("text",), several=False):
    settings = classify_text.Settings.parse({"model": "average", "text": columns})
    method = Embedded(settings, 3, Vocabulary.build(WORDS), WIDTH)
    return classify_text.TextClassifier(settings, Labels(("a", "b", MARKUP), several), method)


def _image_classifier():
    body, rule = image_network("mlp", 6, 3, 8), Preprocessing(8)
    settings = classify_images.Settings(size=8, crop="whole", top_k=3)
    classes = [*"abcde", MARKUP]
    return classify_images.ImageClassifier(settings, "mlp", Normalised(body, rule), classes)


def _tagger(columns=1):
    sentences = [[WORDS] * columns] * 2
    lexicon = Lexicon.empty(sentences).extended(sentences, 100)
    settings = tag.Settings(embedding=8, filters=8, hidden=WIDTH // 2, layers=1)
    return tag.Tagger(settings, lexicon, Scheme(("O", f"B-{MARKUP}", f"I-{MARKUP}")))


def _translator():
    words = Vocabulary.build(WORDS, reserved=["</s>"])
    return translate.Translator(translate.Settings(hidden=WIDTH, beam=2), words, words, 0.2)


def _recommender():
    users, items = Vocabulary.build("123"), Vocabulary.build([*WORDS, MARKUP])
    layout = Layout(["u", "i", "r"], {"user": "u", "item": "i", "label": "r"})
    settings = recommend.Settings(factors=WIDTH)
    return recommend.Recommender(settings, users, items, Scale(3, 1, 1, 5), layout, 0)


def _series(inputs=(MARKUP,)):
    sizes = {"window": 4, "horizon": 2, "hidden": WIDTH}
    settings = series.Settings(label=("y",), inputs=inputs, classify=False, **sizes)
    count = 1 + len(inputs)
    scaling = Scaling(np.zeros(count, bool), np.zeros(count), np.ones(count))
    model = series.SeriesModel(settings, scaling, [])
    for weight in model.network.parameters():  # its last layer starts at zero
        nn.init.normal_(weight, std=0.1)
    return model


def _custom():
    """It is not told the lengths, so padding would change its answers."""
    layers = [
        {"name": "embed", "type": "Embedding", "inputs": "words", "embedding_dim": WIDTH},
        {"name": "pool", "type": "SequencePool", "mode": "mean", "batch_first": True},
        {"name": "scores", "type": "Linear", "out_features": 3},
    ]
    types = {"words": integer_value_sequence(9), "label": integer_value(3)}
    return custom.CustomModel(custom.Settings(network={"layers": layers}), types)


def _network(shape=(WIDTH,), classes=None):
    layers = [
        {"name": "flat", "type": "Flatten"},
        {"name": "y", "type": "Linear", "out_features": 2},
    ]
    body = sp.FeedForwardNet([{"name": "x", "shape": ["batch", *shape]}], layers)
    return network.NetworkModel(network.Settings(), body, classes)


def _rows(rng):
    values = rng.normal(size=(2, rng.integers(1, 9))).round(3).tolist()
    return {"y": values[0], MARKUP: [None, *values[1][1:]]}


# By task: how to make a model, and how to draw an input
CASES = {
    "language-model": (_language_model, sentence),
    "classify-text": (_text_classifier, sentence),
    "classify-images": (_image_classifier, picture),
    "tag": (_tagger, sentence),
    "translate": (_translator, sentence),
    "recommend": (
        _recommender,
        lambda rng: {"user": int(rng.integers(5)), "item": str(rng.choice(WORDS))},
    ),
    "series": (_series, _rows),
    "rbm": (lambda: rbm.RBMModel(rbm.Settings(hidden=5), ImageShape(1, 10, 12)), picture),
    "custom": (_custom, lambda rng: {"words": rng.integers(9, size=rng.integers(1, 4)).tolist()}),
    "network": (_network, lambda rng: {"x": rng.normal(size=WIDTH).round(3).tolist()}),
}


def make(task, **options):
    sp.manual_seed(0)
    return CASES[task][0](**options)
