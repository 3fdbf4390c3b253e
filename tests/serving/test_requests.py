"""What each route takes, and how it refuses the rest."""

import copy
import html
import json
import random
import re
import struct
import zlib

import numpy as np
import pytest
from helpers import examples
from PIL import Image
from tiny_models import CASES, MARKUP, WIDTH, encoded, in_base64, make

import sampan as sp
from sampan.data import dense_vector
from sampan.serving import create_app, limits
from sampan.tasks import custom, network
from sampan.tasks.interface import MAX_TEXT_LENGTH, MAX_VALUES

pytestmark = pytest.mark.on_numpy

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8))
PNG = encoded(NOISE)
OF_IMAGES = {"shape": (3, 4, 4), "classes": ("cat", MARKUP)}


def claiming(side):
    """A small PNG file whose header says that it is large."""
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def outputs(client, *inputs, **options):
    reply = client.post("/predict", json={"inputs": inputs, **options})
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]


def assert_refused(reply, status, message):
    assert (reply.status_code, message in reply.json()["detail"]) == (status, True), reply.text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not JSON"),
        (b'{"inputs": ["a"]', 400, "line 1 column 16"),
        (b'{"inputs": [NaN]}', 400, "not JSON"),
        (b'{"inputs": ["\\ud800"]}', 400, "not JSON"),
        (b'{"inputs": ["\xff"]}', 400, "UTF-8"),
        pytest.param(b"[" * 100_000, 400, "recursion limit", id="deep"),
        pytest.param(b'{"inputs": [%s]}' % (b"9" * 100_000), 400, "out of range", id="digits"),
        (b'["a"]', 422, "must be a JSON object; its fields are: inputs"),
        (b'{"input": ["a"]}', 422, "there is no field input (there are: inputs)"),
        (b'{"inputs": "a"}', 422, "inputs: input should be a valid list"),
        (b'{"inputs": ["a", 7]}', 422, "inputs[1]: input should be a valid string (got 7)"),
    ],
)
def test_a_malformed_body_is_explained(serve, body, status, message):
    assert_refused(serve("classify-text").post("/predict", content=body), status, message)


@pytest.mark.parametrize(
    ("task", "inputs", "options", "status", "message"),
    [
        ("classify-text", ["a"] * (limits.MAX_INPUTS + 1), {}, 413, "at most 256"),
        ("classify-text", ["a" * (MAX_TEXT_LENGTH + 1)], {}, 413, "at most 20000"),
        ("classify-text", ["a" * 10_000] * 60, {}, 413, "524,288 bytes"),
        ("classify-images", [__file__], {}, 422, "not a path or a URL"),
        ("classify-images", ["http://localhost/a.png"], {}, 422, "not a path or a URL"),
        ("classify-images", [in_base64(__file__.encode())], {}, 422, "image 1 is not a readable"),
        ("classify-images", [in_base64(PNG), in_base64(PNG[:99])], {}, 422, "image 2 is damaged"),
        ("classify-images", [in_base64(claiming(6000))] * 2, {}, 413, "too many pixels"),
        ("classify-images", [in_base64(claiming(50_000))], {}, 413, "too many pixels"),
        ("classify-images", [], {"top_k": 0}, 422, "top_k: input should be greater"),
        ("classify-images", [], {"top_k": 1001}, 422, "less than or equal to 1000"),
        ("classify-images", [], {"layer": "embedding"}, 422, "there is no field layer"),
        ("translate", [], dict.fromkeys(map(str, range(999))), 422, "the body: there are 1,000"),
        ("translate", ["a " * 9000] * 4, {}, 413, "too many tokens to translate"),
        ("translate", ["a"], {"beam": 999}, 422, "less than or equal to 20"),
        ("tag", [["a", 1]], {}, 422, "inputs[0][1]: input should be a valid string"),
        ("recommend", [{"user": 1}], {}, 422, "give either an item"),
        ("recommend", [{"user": 1, "item": 1}], {"top_k": 2}, 422, "give either an item"),
        ("recommend", [{"user": " ", "item": 1}], {}, 422, "inputs[0].user: the id is empty"),
        ("series", [{"y": [1]}], {}, 422, f"inputs[0].{MARKUP} is missing"),
        ("series", [{"y": [1, 2], MARKUP: [1]}], {}, 422, "lengths differ: 2, 1"),
        ("series", [{"y": [1e39], MARKUP: [1]}], {}, 422, "inputs[0].y[0]"),
        ("custom", [{"words": [1, 9]}], {}, 422, "inputs[0].words: 9 is not from 0 to 8"),
        ("custom", [{"words": [1, [2]]}], {}, 422, "nested equally deep"),
        ("custom", [{"words": [[[[[[[[[1]]]]]]]]]}], {}, 422, "at most 8 deep"),
        ("custom", [{"words": [0] * 5000}], {}, 413, "too many steps"),
        ("network", [[1, 2]], {}, 422, f"takes 'x' float32 (batch, {WIDTH}), not (2)"),
        ("network", [__file__], {}, 422, "expected numbers"),
        ("network", [{"x": __file__}], {}, 422, "expected numbers"),
        ("network", [[0] * MAX_VALUES], {}, 413, "too many JSON values"),
    ],
)
def test_an_unsuitable_input_is_explained(serve, task, inputs, options, status, message):
    reply = serve(task).post("/predict", json={"inputs": inputs, **options})
    assert_refused(reply, status, message)
    assert "skip_unreadable" not in reply.text


ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    3e38,
    0.5,
    "",
    " ",
    "\0",
    "\n",
    "é字",
    "QQ==",
    [],
    [[]],
    {},
    [None],
]


def mutated(value, rng):
    if isinstance(value, list | dict) and value and rng.random() < 0.85:
        value = copy.copy(value)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], rng)
        return value
    if isinstance(value, str) and value and rng.random() < 0.6:
        at = rng.randrange(len(value))
        return value[:at] + rng.choice("A/z\0 \u0301\n") + value[at + 1 :]
    return rng.choice([*ODD, [value], [value, value]])


@pytest.mark.parametrize("task", CASES)
def test_no_input_is_a_fault_of_the_server(serve, task):
    client, rng, draws = serve(task), random.Random(0), np.random.default_rng(0)
    assert outputs(client) == []
    for _ in range(examples(20)):
        body = mutated({"inputs": [CASES[task][1](draws), CASES[task][1](draws)]}, rng)
        reply = client.post("/predict", content=json.dumps(body))
        assert reply.status_code in (200, 413, 422), body
        assert reply.status_code != 200 or len(reply.json()["outputs"]) == len(body["inputs"])


def test_a_byte_order_mark_and_wrapped_base64_are_read(serve):
    client, plain = serve("classify-images"), in_base64(PNG)
    body = json.dumps({"inputs": [re.sub("(.{76})", "\\1\r\n", plain)]}).encode("utf-8-sig")
    assert client.post("/predict", content=body).json()["outputs"] == outputs(client, plain)


@sp.batch_invariant()  # as the server rounds
def test_the_other_forms_of_input(serve):
    model, client = make("recommend"), serve("recommend")
    assert outputs(client, {"user": 2}, top_k=3) == model.predict([{"user": "2"}], top_k=3)

    pair = {"columns": ("premise", "claim"), "several": True}
    model, client = make("classify-text", **pair), serve("classify-text", **pair)
    assert outputs(client, ["the", "boat"], threshold=0) == model.predict(
        [("the", "boat")], threshold=0
    )
    assert_refused(client.post("/predict", json={"inputs": [["a"] * 3]}), 422, "must be 2 texts")

    assert outputs(serve("tag"), ["the", "boat"]) == outputs(serve("tag"), "the boat")
    rows = [["the", "boat"], ["at", "dawn"]]
    assert outputs(serve("tag", columns=2), rows) == make("tag", columns=2).predict([rows])

    past = [1, None, 3]
    assert outputs(serve("series", inputs=()), past) == make("series", inputs=()).predict([past])

    model, client = make("network", **OF_IMAGES), serve("network", **OF_IMAGES)
    zeros = np.zeros((3, 4, 4)).tolist()
    assert outputs(client, in_base64(PNG), zeros) == model.predict([PNG, zeros])


def test_text_is_generated_as_in_python(serve):
    client, wanted = serve("language-model"), {"prompt": "the", "length": 9, "seed": 3, "top_k": 4}
    text = make("language-model").generate(**wanted)
    assert client.post("/generate", json=wanted).json() == {"text": text}
    assert_refused(client.post("/generate", json={"length": 2001}), 413, "the limit is 2,000")
    assert_refused(client.post("/generate", json={"prompt": "字"}), 422, "not in the model's")
    assert_refused(client.post("/generate", content=b'{"temperature": 1e999}'), 422, "finite")
    assert serve("tag").post("/generate", json={}).status_code == 404


@pytest.mark.parametrize(("task", "options"), [("classify-images", {}), ("network", OF_IMAGES)])
def test_an_upload_is_answered_as_by_singa(serve, task, options):
    reply = serve(task, **options).post("/api", files={"image": ("../a.txt", PNG)})
    (answer,) = make(task, **options).predict([PNG], top_k=5)
    top = answer["probabilities"].items()
    assert reply.text == "".join("%s:%f <br/>" % (html.escape(x), p) for x, p in top)  # noqa: UP031
    assert "&lt;img" in reply.text
    assert reply.headers["content-type"] == "text/html; charset=utf-8"


def test_an_upload_is_turned_upright(serve):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = NOISE.transpose(Image.Transpose.ROTATE_90)
    files = [PNG, encoded(turned, exif=exif), encoded(turned)]
    replies = [serve("classify-images").post("/api", files={"image": x}).text for x in files]
    assert replies[0] == replies[1] != replies[2]


def test_a_bad_upload_is_explained(serve):
    client = serve("classify-images")
    assert_refused(client.post("/api", content=PNG), 400, "curl -F image=@")
    assert_refused(client.post("/api", files={"photo": PNG}), 422, "the multipart field 'image'")
    assert_refused(client.post("/api", files={"image": (None, __file__)}), 422, "one file")
    assert_refused(client.post("/api", files=[("image", PNG)] * 9), 400, "form is malformed")
    assert_refused(client.post("/api", files={"image": b""}), 422, "is empty")
    assert_refused(client.post("/api", files={"image": claiming(8500)}), 413, "pixels")

    good, rng = client.build_request("POST", "/api", files={"image": PNG}), random.Random(0)
    body, kind = good.read(), good.headers["content-type"]
    for ending in ["", "; boundary=", "; boundary=" + "b" * 9999, kind[19:] + "; charset=hex"]:
        headers = {"content-type": kind[:19] + ending}
        assert client.post("/api", content=body, headers=headers).status_code in (200, 400, 422)
    statuses = set()
    for _ in range(examples(40)):
        at = rng.randrange(len(body))
        damaged = body[:at] + rng.randbytes(2) + body[at + rng.choice([0, 2, 999]) :]
        statuses.add(
            client.post("/api", content=damaged, headers={"content-type": kind}).status_code
        )
    assert {400, 422} <= statuses <= {200, 400, 413, 422}


@pytest.mark.parametrize("task", CASES)
def test_openapi_defines_all_that_it_refers_to(serve, task):
    reply = serve(task).get("/openapi.json")
    schemas = reply.json()["components"]["schemas"]
    assert set(re.findall(r'"\$ref": "#/components/schemas/(\w+)"', reply.text)) == schemas.keys()
    assert schemas["Question"]["properties"]["inputs"]["items"]
    assert schemas["Answers"]["properties"]["outputs"]["items"]


@pytest.mark.parametrize("task", ["network", "custom"])
def test_a_flood_of_unknown_inputs_gets_a_short_refusal(serve, task):
    reply = serve(task).post("/predict", json={"inputs": [dict.fromkeys(range(5000), 0)]})
    assert (reply.status_code, len(reply.content) < 300) == (422, True)


def test_a_networks_answer_has_a_limit(serve, monkeypatch):
    monkeypatch.setattr("sampan.tasks.network.model.MAX_ANSWERED", 4)
    client, row = serve("network"), [0] * WIDTH
    assert len(outputs(client, row, row)) == 2
    assert_refused(client.post("/predict", json={"inputs": [row] * 3}), 413, "in the answer")


@pytest.mark.parametrize("task", ["network", "custom"])
def test_a_model_that_declares_a_huge_input_is_not_served_or_traced(task, tmp_path):
    layers, size = [{"name": "y", "type": "ReLU", "inputs": "x"}], 2 * 10**9
    if task == "network":
        body = sp.FeedForwardNet([{"name": "x", "shape": ["batch", size]}], layers)
        model = network.NetworkModel(network.Settings(), body)
    else:
        types = dict.fromkeys("xy", dense_vector(size))
        model = custom.CustomModel(custom.Settings(network={"layers": layers}), types)
    with pytest.raises(ValueError, match="one input has 2,000,000,000 numbers"):
        create_app(model)
    with pytest.raises(ValueError, match="an example of it may have at most"):
        model.export(tmp_path / "a.onnx")
