"""Every task on two ranks, with tiny data."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest

from sampan import tasks
from sampan.distributed import world
from sampan.nn import FeedForwardNet
from sampan.tasks import network
from sampan.tasks.job import Job
from sampan.tasks.registry import TASKS
from sampan.tasks.settings import Distribution

pytestmark = pytest.mark.slow

PROVIDER = """
from sampan.data import dense_vector, integer_value, provider

@provider(input_types={"x": dense_vector(2), "label": integer_value(2)})
def process(settings, filename):
    for n in range(30):
        yield {"x": [n % 3, n % 2], "label": n % 2}
"""
LAYERS = {"layers": [{"name": "scores", "type": "Linear", "inputs": "x", "out_features": 2}]}
STEADY = {"hidden": 4, "dropout": 0}
RUNS = {
    "language-model": (["text.txt"], STEADY | {"layers": 1, "embedding": 4, "window": 4}),
    "classify-text": (["reviews.csv"], {"dropout": 0}),
    "classify-images": (["images.npz"], {"model": "convnet"}),
    "tag": (["tags.conll"], STEADY | {"embedding": 4, "word_dropout": 0}),
    "translate": (["text.txt", "text.txt"], STEADY | {"beam": 2, "max_length": 3}),
    "recommend": (["ratings.csv"], {}),
    "series": (["series.csv"], STEADY | {"window": 3}),
    "rbm": (["images.npz"], {"hidden": 4}),
    "custom": (["text.txt"], {"provider": "provider.py:process", "network": LAYERS}),
    "network": (["rows.npz"], {"model": "imported.safetensors"}),
}


def write_files(folder):
    random = np.random.default_rng(0)
    words = random.choice(["ab", "cd", "ef", "gh"], (30, 2))
    texts = {
        "text.txt": map(" ".join, words),
        "reviews.csv": ["text,label", *(f"{a} {b},{a < b}" for a, b in words)],
        "tags.conll": (f"{a} B-X\n{b} O\n" for a, b in words),
        "ratings.csv": ["user,item,rating", *(f"u{n % 3},i{n // 3},{n % 5}" for n in range(30))],
        "series.csv": ["value", *map(str, random.random(40))],
        "provider.py": [PROVIDER],
    }
    for name, lines in texts.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    pixels = random.integers(256, size=(30, 8, 8), dtype=np.uint8)
    np.savez(folder / "images.npz", images=pixels, labels=np.arange(30) % 2)
    np.savez(folder / "rows.npz", x=random.random((30, 2)), labels=random.random((30, 2)))
    body = FeedForwardNet([{"name": "x", "shape": ["batch", 2]}], **LAYERS)
    network.NetworkModel(network.Settings(), body).save(folder / "imported.safetensors")


def train(task, out, resume=False, **settings):
    files, own = RUNS[task]
    settings = {"steps": 2, "batch_size": 4, "device": "cpu"} | own | settings
    return Job(task, list(map(Path, files)), (), Path(out), settings, resume).run()


def within_rounding(scores):
    return {k: pytest.approx(x, rel=1e-5) if type(x) is float else x for k, x in scores.items()}


def case_tasks():
    """Each rank names its own directory, which shows that only rank 0 makes any."""
    if world().rank == 0:
        write_files(Path())
    world().barrier()
    outcomes = {}
    for task in RUNS:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            model, scores = train(task, f"rank-{world().rank}/{task}", shares="3,1")
        weights = {name: x.numpy() for name, x in model.network.state_dict().items()}
        outcomes[task] = weights, json.dumps(scores), printed.getvalue()
    return outcomes


@pytest.fixture(scope="module")
def job(ranks):
    return ranks(2)


@pytest.mark.parametrize("task", TASKS)
def test_both_ranks_return_the_model_that_one_saved(job, task):
    first, second = (outcomes[task] for outcomes in job["tasks"])
    saved = tasks.load(job.folder / "rank-0" / task, "cpu").network.state_dict()
    for weights, _, _ in (first, second):
        np.testing.assert_equal(weights, {name: x.numpy() for name, x in saved.items()})
    assert first[1] == second[1]
    assert "saved" in first[2]
    assert second[2] == ""
    assert not (job.folder / "rank-1").exists()


@pytest.mark.parametrize("task", sorted(RUNS.keys() - {"classify-images", "rbm"}))
def test_the_scores_are_those_of_one_process(job, task, monkeypatch):
    """The two that are left out normalise by the batch, or draw samples."""
    monkeypatch.chdir(job.folder)
    _, scores = train(task, f"alone/{task}")
    assert json.loads(job["tasks"][0][task][1]) == within_rounding(scores)


def test_one_process_resumes_with_other_settings_of_distribution(job, monkeypatch):
    monkeypatch.chdir(job.folder)
    scaling = {"scaling": "sqrt", "batch_ratio": "4", "warm_up": "2"}
    _, scores = train("custom", "rank-0/custom", resume=True, **scaling)
    assert json.loads(job["tasks"][0]["custom"][1]) == within_rounding(scores)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "ring"}, "strategy must be one of allreduce, "),
        ({"stratgy": "hogwild"}, "did you mean 'strategy'"),
        ({"shares": "1,x"}, r"shares\[1\] must be a number, not 'x'"),
        ({"strategy": "hogwild", "warm_up": 3}, "warm_up is a setting of strategy=allreduce, not"),
    ],
)
def test_a_bad_setting_is_refused_before_the_files_are_read(settings, message):
    with pytest.raises(ValueError, match=message):
        train("series", "unused", **settings)


def test_one_page_describes_every_setting():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    assert [name for name in vars(Distribution()) if f"| `{name}` |" not in page] == []
