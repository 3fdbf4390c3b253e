"""With real kernels, each task answers as `predict` does, whoever else is asking."""

import base64
import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import examples
from pydantic import TypeAdapter
from served import running, wait_for_queue
from tiny_models import CASES, make

import sampan as sp
from sampan.core.deferred.programs import backend_at
from sampan.serving import create_app
from sampan.tasks.registry import TASKS

PROVIDER = """
import json
from sampan.data import integer_value_sequence, provider

@provider({"words": integer_value_sequence(9)})
def samples(settings, filename):
    with open(filename) as file:
        yield json.load(file)
"""


def from_file(model, given, folder):
    """The last line of `predict --json` for a file that holds one input, less the file's name."""
    task, path, settings = model.task, folder / "input.txt", {}
    if task in ("classify-images", "rbm"):
        (path := folder / "input.png").write_bytes(base64.b64decode(given))
    elif task in ("recommend", "series"):
        rows = zip(*given.values(), strict=True) if task == "series" else [given.values()]
        with (path := folder / "input.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(given), *rows])
    elif task == "network":
        np.save(path := folder / "input.npy", given["x"])
    elif task == "custom":
        path.write_text(json.dumps(given))
        (folder / "code.py").write_text(PROVIDER)
        settings = {"provider": f"{folder / 'code.py'}:samples"}
    else:
        path.write_text(f"{given}\n")
        settings = {"format": "text"} if task in ("tag", "classify-text") else {}
    with sp.batch_invariant():
        *_, line = model.predict_files([path], **settings).json_lines()
    return {name: x for name, x in json.loads(line).items() if name not in ("image", "input")}


def test_every_task_is_served():
    assert set(TASKS) == CASES.keys()


@pytest.mark.parametrize("task", CASES)
def test_mixed_requests_get_their_solo_answers(task, gate, monkeypatch, tmp_path):
    model, rng = make(task), np.random.default_rng(0)
    bodies = [{"inputs": [CASES[task][1](rng) for _ in range(1 + n // 12)]} for n in range(16)]
    with running(create_app(model)) as client, ThreadPoolExecutor(16) as pool:

        def ask(body):
            reply = client.post("/predict", json=body)
            assert reply.status_code == 200, reply.text
            return reply.content

        with monkeypatch.context() as patch:  # a build after the warming up would fail
            patch.setattr(backend_at(None), "load", None)
            solo = list(map(ask, bodies))
            for _ in range(examples(1)):
                with gate.shut(client, bodies[0]):
                    mixed = pool.map(ask, bodies)
                    wait_for_queue(client, 16)
                assert list(mixed) == solo
                sizes = [1] * 12 + [2] * 4 if task == "custom" else [20]  # it may mix its rows
                assert sorted(map(len, gate.batches)) == sizes
        described = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
        ask(described["requestBody"]["content"]["application/json"]["example"])

    assert len(set(solo)) > 8
    (output,) = json.loads(solo[0])["outputs"]
    assert output == from_file(model, bodies[0]["inputs"][0], tmp_path)
    schema = TypeAdapter(model.interface().answer)
    assert (
        schema.dump_python(schema.validate_python(output), by_alias=True, exclude_unset=True)
        == output
    )
