"""Any task's exported model, from raw input to its answer, without Sampan.

    python run_exported.py reviews.onnx '"a fine film"'

This needs NumPy and ONNX Runtime, Pillow for images, and `tokenizers` for a BERT model. Each task
has one function here, which you may copy or port. It takes one example as `predict` does.
"""

import argparse
import json
import math
import re
import unicodedata
import zlib
from itertools import chain, groupby, pairwise

import numpy as np
import onnxruntime


class Model:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.note = json.loads(self.session.get_modelmeta().custom_metadata_map["sampan"])
        self.settings = self.note["settings"]

    def run(self, *inputs):
        """The outputs, for arrays in the order of the inputs."""
        names = [port.name for port in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))

    def answer(self, example, **options):
        return TASKS[self.note["task"]](self, example, **options)


def numbers(vocabulary, tokens):
    """A batch of one row. A token that is not listed is 0."""
    places = {token: number for number, token in enumerate(vocabulary)}
    return np.array([[places.get(token, 0) for token in tokens]], np.int64)


def length_of(row):
    return np.array([row.shape[1]], np.int64)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(float), -1, keepdims=True)


def sigmoid(logits):
    return (1 + np.tanh(logits / 2)) / 2


def labelled(classes, probabilities):
    shares = dict(zip(classes, probabilities.tolist(), strict=True))
    return {"label": max(shares, key=shares.get), "probabilities": shares}


def language_model(model, line):
    """The text begins after a line's end, and ends with one."""
    text, settings = unicodedata.normalize("NFC", line), model.settings
    tokens = text.split() if settings["unit"] == "word" else text
    row = numbers(model.note["vocabulary"], ["\n", *tokens, "\n"])[0]
    state = np.zeros((settings["layers"], 1, settings["hidden"]), np.float32)
    logits, *_ = model.run(row[:-1, None], *[state] * (2 if settings["model"] == "lstm" else 1))
    return {"log_probability": log_softmax(logits[:, 0])[range(len(row) - 1), row[1:]].sum()}


# A token is a word, or one character: a symbol, or a letter of a script without spaces.
TOKEN = re.compile(
    r"(?:[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0003ffff]|[\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff])+|\S"
)


def classify_text(model, example):
    note, limit = model.note, model.settings["max_length"]
    texts = [example] if isinstance(example, str) else example
    columns = [TOKEN.findall(unicodedata.normalize("NFKC", text))[:limit] for text in texts]
    if "keys" in note:  # `bow`: the row of each n-gram that is known
        inputs = [np.flatnonzero(np.isin(note["keys"], list(ngram_keys(columns))))[None]]
    elif "vocabulary" in note:
        rows = [numbers(note["vocabulary"], map(str.lower, tokens)) for tokens in columns]
        # An empty text needs one token of padding.
        inputs = [
            x for row in rows for x in (row if row.size else numbers([], "?"), length_of(row))
        ]
    else:
        inputs = word_pieces(note, texts, min(limit, note["config"]["max_position_embeddings"]))
    logits = model.run(*inputs)[0][0]
    if not note["several"]:
        return labelled(note["classes"], np.exp(log_softmax(logits)))
    shares = labelled(note["classes"], sigmoid(logits))["probabilities"]
    count = max(sum(x > model.settings["threshold"] for x in shares.values()), not note["optional"])
    return {"labels": sorted(shares, key=shares.get, reverse=True)[:count], "probabilities": shares}


def word_pieces(note, texts, limit):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(note["tokenizer"])).compile()
    text = (texts[0], " ".join(texts[1:])) if len(texts) > 1 else texts[0]
    pieces = tokenizer.encode(text, padding=None, truncation=tokenizers.Truncation(limit))
    tokens, segments = (np.array([x], np.int64) for x in (pieces.ids, pieces.type_ids))
    return [tokens, segments, length_of(tokens)]


MULTIPLIER = 0x9E3779B97F4A7C15


def ngram_keys(columns):
    """A key is a signed 32-bit hash, whose lowest four bits are the kind of n-gram."""

    def key(kind, value, column):
        value %= 2**64
        mixed = ((value ^ value >> 29) * MULTIPLIER + column) * MULTIPLIER % 2**64 >> 32
        return (mixed & ~15 | kind) - (mixed >> 31 << 32)

    for column, tokens in enumerate(columns):
        for kind, values in enumerate(ngrams(tokens)):
            yield from (key(kind, value, column) for value in values)
    if len(columns) > 1:  # the share of their words that the texts have in common, in twentieths
        sets = [{token.lower() for token in tokens} for tokens in columns]
        share = len(set.intersection(*sets)) / max(min(map(len, sets)), 1)
        yield from (key(11, 2 * step + (step <= 20 * share), 0) for step in range(1, 21))


def ngrams(tokens):
    """The hashes of each kind. 1 and 2 stand for the text's ends, and 3 to 5 for shapes."""

    def hashed(text):
        return zlib.crc32(text.lower().encode(errors="surrogatepass"))

    def shape(token, is_first):
        if token.isdecimal():
            return 5
        if token[0].isupper() and len(token) > 1 and token.isupper():
            return 3
        return 4 if token[0].isupper() and not is_first else hashed(token)

    def runs(symbols):
        pairs = [a * MULTIPLIER + b for a, b in pairwise(symbols)]
        return (
            symbols,
            pairs,
            [a * MULTIPLIER + b for a, b in zip(pairs, symbols[2:], strict=False)],
        )

    def letters(tokens):
        for marked in (f"<{token.lower()[:30]}>" for token in tokens if len(token) > 1):
            for size in 3, 4, 5:
                yield from (hashed(marked[at : at + size]) for at in range(len(marked) - size + 1))

    words, pairs, triples = runs([1, *map(hashed, tokens), 2])
    shapes = runs([1, *(shape(token, at == 0) for at, token in enumerate(tokens)), 2])
    both = zip(chain(*shapes), words + pairs + triples, strict=True)
    return [
        words,
        pairs,
        triples,
        [(a + n) * MULTIPLIER + b for n in (2, 3) for a, b in zip(words, words[n:], strict=False)],
        letters(tokens),
        [shaped for shaped, plain in both if shaped != plain],
        [hashed(token) for token in tokens if token.islower()],
        words[1:5],
        letters(tokens[:5]),
        [hashed(token) for token in tokens[1:] if len(token) >= 4][:2],
        [min(len(tokens), 12), *(x * MULTIPLIER + min(len(tokens), 8) for x in triples[:1])],
    ]


def tag(model, sentence):
    """A plain sentence; or its tokens, which for a model with features are tuples."""
    note, limit = model.note, model.settings["max_length"]
    is_words = note["unit"] == "word"
    if isinstance(sentence, str):
        known = set(note["words"])
        chunks = (peeled(chunk, known) if is_words else chunk for chunk in sentence.split())
        sentence = [token for chunk in chunks for token in chunk]
    rows = [[token] if isinstance(token, str) else token for token in sentence]

    def spelling(token, width):  # a long word loses its middle
        if len(token) > width:
            token = token[: width // 2] + token[width // 2 - width :]
        return numbers(
            note["characters"], ["<w>", *token, "</w>", *["<pad>"] * (width - len(token))]
        )

    def kind(x):
        return ("X" if x.isupper() else "x") if x.isalpha() else "9" if x.isdigit() else x

    tags = []
    for start in range(0, len(rows), limit):
        tokens, *features = zip(*rows[start : start + limit], strict=True)
        if is_words:
            features.append(["".join(x for x, _ in groupby(map(kind, token))) for token in tokens])
            features.append([token[-3:].lower() for token in tokens])
        else:
            features.append([a + b for a, b in pairwise([*tokens, "</w>"])])
        words = numbers(note["words"], map(str.lower, tokens))
        spellings = np.stack([spelling(token, 12 if is_words else 1) for token in tokens], 1)
        path, _ = model.run(
            length_of(words), spellings, words, *map(numbers, note["features"], features)
        )
        tags += [note["tags"][number] for number in path[0]]
    return {"tokens": [row[0] for row in rows], "tags": tags}


def peeled(chunk, known):
    """Punctuation comes off the ends of a word until the word is a known one."""
    before, after = [], []
    while len(chunk) > 1 and chunk.lower() not in known:
        if unicodedata.category(chunk[0])[0] == "P":
            before, chunk = [*before, chunk[0]], chunk[1:]
        elif unicodedata.category(chunk[-1])[0] == "P":
            chunk, after = chunk[:-1], [chunk[-1], *after]
        else:
            break
    return [*before, chunk, *after]


UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
END = 1  # ends a source and a target, and stands before a target's first token


def is_word(token):
    first = token.lstrip()[:1] or "."
    is_mark = unicodedata.category(first)[0] in "PS"
    return not (is_mark or unicodedata.name(first, "").startswith(UNSPACED))


def translate(model, sentence):
    """Beam search. A space that is not between two words belongs to the symbol beside it."""
    note, settings, tokens = model.note, model.settings, []
    for chunk in unicodedata.normalize("NFC", sentence).split():
        pieces = [
            x for word, run in groupby(chunk, is_word) for x in (["".join(run)] if word else run)
        ]
        if tokens and not is_word(pieces[0]):
            pieces[0] = " " + pieces[0]
        elif tokens and not is_word(tokens[-1]):
            tokens[-1] += " "
        tokens += pieces
    if not tokens:
        return {"translation": "", "score": 0.0}
    tokens = tokens[: settings["max_length"]]
    source = numbers(note["source_vocabulary"], [*map(str.strip, tokens), "</s>"])
    limit = int(min(2 * len(tokens) * note["length_ratio"] + 10, settings["max_length"]))

    beam, score, best = [(0.0, [END], [])], -math.inf, []  # a total, its numbers and its tokens
    while beam:
        candidates = []
        for total, previous, words in beam:
            logits, attention = model.run(source, length_of(source), np.array([previous], np.int64))
            copied = tokens[attention[0, -1, :-1].argmax()]  # in place of an unknown word
            for number, gain in enumerate(log_softmax(logits[0, -1])):
                if bool(words) if number == END else len(words) < limit:
                    word = note["target_vocabulary"][number] if number else copied
                    candidates.append((total + gain, [*previous, number], [*words, word]))
        beam = sorted(candidates, reverse=True)[: settings["beam"]]
        for total, previous, words in beam:
            if previous[-1] == END and total / len(words) ** settings["length_penalty"] > score:
                score, best = total / len(words) ** settings["length_penalty"], words[:-1]
        longest = (limit + 1) ** settings["length_penalty"]
        beam = [x for x in beam if x[1][-1] != END and x[0] / longest > score]
    runs = (" ".join(run) if words else "".join(run) for words, run in groupby(best, is_word))
    return {"translation": " ".join("".join(runs).split()), "score": score}


def recommend(model, example, top_k=None):
    note, count = model.note, len(model.note["items"])
    user = numbers(note["users"], [str(example["user"]).strip()])[0]
    if not top_k:
        ratings, _ = model.run(user, numbers(note["items"], [str(example["item"]).strip()])[0])
        return {"rating": ratings.item()}
    items = np.arange(1, count, dtype=np.int64)
    items = items[~np.isin(user * count + items, note["rated_pairs"])]
    ratings, scores = model.run(user.repeat(len(items)), items)
    best = np.argsort(-scores, kind="stable")[:top_k]
    return {"items": [note["items"][x] for x in items[best]], "ratings": ratings[best].tolist()}


def series(model, columns):
    """The latest rows, oldest first, as a list for each column."""
    note, settings = model.note, model.settings
    names = [*([] if note["classes"] else settings["label"]), *(settings["inputs"] or [])]
    rooted, mean, deviation = (np.array(note[key]) for key in ("rooted", "mean", "deviation"))
    values = np.array([columns[name] for name in names], float).T
    values = (np.where(rooted, np.sign(values) * np.sqrt(abs(values)), values) - mean) / deviation
    rows = [np.zeros(len(names))]
    for row in values:  # a gap repeats the last value, or at first the mean
        rows.append(np.where(np.isnan(row), rows[-1], row))
    window = ([rows[1]] * settings["window"] + rows[1:])[-settings["window"] :]
    output = model.run(np.array([window], np.float32))[0][0]
    if note["classes"]:
        return labelled(note["classes"], np.exp(log_softmax(output)))
    rooted, mean, deviation = (x[: output.shape[1]] for x in (rooted, mean, deviation))
    values = output * deviation + mean
    # The expected square of a root includes the square of its error.
    values = np.where(rooted, values * abs(values) + (note["spread"] * deviation) ** 2, values)
    return {
        f"{name}+{step}": value
        for step, row in enumerate(values.tolist(), 1)
        for name, value in zip(settings["label"], row, strict=True)
    }


def opened(path, channels):
    """Upright, with what is transparent made white."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("L" if channels == 1 else "RGB")


def framed(image, size, resized, keeps_aspect, interpolation):
    """Resized to (width, height), or to cover that; and then its centre of `size`."""
    from PIL.Image import Resampling

    width, height = resized
    if keeps_aspect:
        width, height = (
            max(width, height * image.width // image.height),
            max(height, width * image.height // image.width),
        )
    image = image.resize((width, height), Resampling[interpolation.upper()])
    left, top = round((width - size[0]) / 2), round((height - size[1]) / 2)
    return image.crop((left, top, left + size[0], top + size[1]))


def pixels_of(image):
    """uint8 (1, channels, height, width)"""
    return np.atleast_3d(image).transpose(2, 0, 1)[None]


def classify_images(model, path):
    rule, is_whole = model.note["preprocessing"], model.settings["crop"] == "whole"
    side = rule["size"] if is_whole else math.floor(rule["size"] / rule["crop_share"])
    image = opened(path, len(rule["mean"]))
    image = framed(image, [rule["size"]] * 2, (side, side), not is_whole, rule["interpolation"])
    return labelled(model.note["classes"], np.exp(log_softmax(model.run(pixels_of(image))[0][0])))


def rbm(model, path):
    from PIL import Image, ImageOps

    shape = model.note["shape"]
    image = opened(path, shape["channels"])
    image = ImageOps.fit(image, (shape["width"], shape["height"]), Image.Resampling.BILINEAR)
    return {"features": model.run(pixels_of(image))[0][0].tolist()}


def custom(model, sample):
    """The inputs by name, each nested to its depth. Ragged lists are padded with zeros."""
    types = {x["name"]: x for x in model.note["input_types"]}
    label, arrays = types.pop(model.settings["label"]), {}
    for name, kind in types.items():
        value, depth = [sample[name]], kind["depth"]
        arrays[f"{name}_lengths"] = padded(value, 1, len) if depth else None
        arrays[f"{name}_inner_lengths"] = padded(value, 2, len) if depth > 1 else None
        if kind["kind"] == "sparse_vector":  # of pairs of an index and a weight
            arrays[name] = padded(value, depth + 2, lambda pair: pair[0])
            arrays[f"{name}_weights"] = padded(value, depth + 2, lambda pair: pair[1])
        else:
            arrays[name] = padded(value, depth + 1 + (kind["kind"] != "integer_value"), lambda x: x)
        if kind["kind"] == "sparse_binary_vector":
            arrays[f"{name}_weights"] = padded(value, depth + 2, lambda x: 1)
    ports = model.session.get_inputs()
    output = model.run(*(arrays[x.name].astype(dtype_of(x)) for x in ports))[0][0]
    if label["kind"] != "integer_value":
        is_logit = model.settings["loss"] == "bce_with_logits"
        return (
            {"probabilities": sigmoid(output).tolist()} if is_logit else {"values": output.tolist()}
        )
    if label["depth"]:
        return {"labels": output.argmax(-1).tolist()}
    return {"label": int(output.argmax()), "probabilities": np.exp(log_softmax(output)).tolist()}


def padded(lists, depth, read):
    """An array of what `read` gives for each item that lies `depth` lists deep."""
    if not depth:
        return np.array(read(lists))
    parts = [padded(x, depth - 1, read) for x in lists] or [np.zeros([1] * (depth - 1))]
    shape = np.max([x.shape for x in parts], 0).astype(int)
    array = np.zeros((len(parts), *shape))
    for number, part in enumerate(parts):
        array[(number, *map(slice, part.shape))] = part
    return array


def dtype_of(port):
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64"}.get(name, name)


def network(model, example):
    """The path of an image, or the inputs by name, without the batch's axis."""
    note, ports = model.note, model.session.get_inputs()
    if isinstance(example, str):
        example = {ports[0].name: prepared(example, note, len(ports[0].shape))}
    arrays = [np.array(example[port.name], dtype_of(port)) for port in ports]
    if note["batched"]:  # a fixed batch is filled with copies
        rows = ports[0].shape[0] if isinstance(ports[0].shape[0], int) else 1
        arrays = [np.stack([x] * rows) for x in arrays]
    names = [port.name for port in model.session.get_outputs()]
    values = [x[0] if note["batched"] else x for x in model.run(*arrays)]
    answer = {"outputs": {name: x.tolist() for name, x in zip(names, values, strict=True)}}
    if not note["scores"]:
        return answer
    scores = values[names.index(note["output"])].ravel()
    probabilities = np.exp(log_softmax(scores)) if note["scores"] == "logits" else scores
    return labelled(note["classes"] or map(str, range(len(scores))), probabilities) | answer


def prepared(path, note, rank):
    settings = note["settings"]
    if note["unknown"]:
        raise ValueError(f"the model was imported without any of {note['unknown']}")
    image = opened(path, 1 if settings["colour"] == "grey" else 3)
    if settings["size"]:
        size = int(settings["size"][-1]), int(settings["size"][0])
        resized = [settings["resize"]] * 2 if settings["resize"] else size
        crop = settings["crop"] or ("centre" if settings["resize"] else "whole")
        image = framed(image, size, resized, crop == "centre", settings["interpolation"])
    x = pixels_of(image)[0, :: -1 if settings["colour"] == "bgr" else 1].astype(float)
    if note["mean_image"]:
        mean = np.array(note["mean_image"])
        top, left = (np.array(mean.shape[1:]) - x.shape[1:]) // 2
        x -= mean[:, top : top + x.shape[1], left : left + x.shape[2]]
    mean, std = (np.array(settings[key])[:, None, None] for key in ("mean", "std"))
    x = (x * settings["scale"] - mean) / std
    x = x.transpose(1, 2, 0) if settings["layout"] == "nhwc" else x
    return x.ravel() if rank == 2 else x.reshape(image.size[::-1]) if rank == 3 else x


TASKS = {
    "language-model": language_model,
    "classify-text": classify_text,
    "tag": tag,
    "translate": translate,
    "recommend": recommend,
    "series": series,
    "classify-images": classify_images,
    "rbm": rbm,
    "custom": custom,
    "network": network,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a file that `sampan export` wrote")
    parser.add_argument("examples", nargs="+", type=json.loads, help="each as JSON")
    arguments = parser.parse_args()
    exported = Model(arguments.model)
    for example in arguments.examples:
        print(json.dumps(exported.answer(example)))
