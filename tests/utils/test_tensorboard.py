"""`SummaryWriter`, by the events that it leaves."""

import struct
import subprocess
import sys

import pytest

SCRIPT = """
import sys, sampan as sp
with sp.utils.tensorboard.SummaryWriter(sys.argv[1]) as writer:
    x = sp.arange(4.0, requires_grad=True)
    writer.add_scalar("loss", (x * x).sum(), sp.tensor(7))
    writer.add_scalar("half", x[1].bfloat16(), global_step=8)
    writer.add_histogram("weights", values=x, global_step=1)
    writer.add_image("one", sp.rand(3, 4, 5))
    writer.add_images("many", sp.rand(2, 1, 4, 5))
    writer.add_text("note", "words")
    writer.add_scalars("pair", {"a": x[2]}, 1)
    writer.add_hparams({"lr": x[1]}, {"score": x[3]}, run_name="trial")
    writer.add_embedding(sp.rand(3, 2), metadata=["a", "b", "c"], label_img=sp.rand(3, 1, 2, 2))
    writer.add_pr_curve("curve", sp.tensor([0, 1]), sp.rand(2))
    writer.add_graph(sp.nn.Identity(), x)
assert "torch" not in sys.modules
"""


def summaries(folder, library):
    [path] = folder.glob("events.*")
    data, found = path.read_bytes(), {}
    while data:  # a length, a checksum, an event, a checksum
        [length] = struct.unpack_from("<Q", data)
        event = library.proto.event_pb2.Event.FromString(data[12 : 12 + length])
        found |= {x.tag: (event.step, x) for x in event.summary.value}
        data = data[16 + length :]
    return found


def test_it_takes_tensors_and_never_imports_pytorch(tmp_path):
    library = pytest.importorskip("tensorboardX")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "add_graph draws nothing" in done.stderr
    found = summaries(tmp_path, library)
    scalars = [(step, x.simple_value) for step, x in (found["loss"], found["half"])]
    assert scalars == [(7, 14), (8, 1)]
    assert found["weights"][1].histo.sum == 6
    assert [found[tag][1].image.width for tag in ("one", "many")] == [5, 10]
    assert summaries(tmp_path / "trial", library)["score"][1].simple_value == 3
