import struct
import sys

import pytest
from training_cases import At, Crash, Scores, batch, crash, fit_stateful, shifting_trainer

from sampan.training import Callback, EarlyStopping, LearningCurve, TensorBoard

NO_EXTRA = "install the plot extra"


class Log(Callback, list):
    def on_start(self, run):
        self.append("start")

    def on_step(self, run, loss):
        self.append(("step", run.epoch, run.step, loss))

    def on_record(self, run, record):
        self.append(record["event"])

    def on_score(self, run, score):
        self.append(("score", score, run.best))

    def on_end(self, run):
        self.append("end")

    def close(self, run):
        self.append("close")


def test_hooks_come_in_order_and_a_stop_ends_the_epoch():
    log = Log()
    trainer = shifting_trainer(callbacks=[log, At(3, lambda run: run.stop())])
    trainer.fit([batch(1), batch(2)], Scores(5, 6), epochs=9)
    first = [("step", 1, 1, 1), ("step", 1, 2, 2), "epoch", ("score", 5, 5)]
    assert log == ["start", *first, ("step", 2, 3, 1), "epoch", ("score", 6, 5), "end", "close"]


def test_a_run_that_fails_is_closed_but_does_not_end():
    log = Log()
    with pytest.raises(Crash):
        shifting_trainer(callbacks=[At(1, crash), log]).fit([batch(1)])
    assert log == ["start", "close"]


@pytest.mark.parametrize(
    ("scores", "maximize", "min_delta"),
    [([5, 6, 4, 4, 7], False, 0), ([5, 4, 6, 6, 3], True, 0), ([5, 4.5, 3.5, 3, 2.5], False, 1)],
)
def test_early_stopping_waits_afresh_after_each_improvement(scores, maximize, min_delta):
    trainer = shifting_trainer(callbacks=[EarlyStopping(2, min_delta)], maximize=maximize)
    for _ in range(2):  # a second run starts with a clean slate
        assert len(trainer.fit([batch(0)], Scores(*scores, 0, 0), epochs=7)) == 5


def events_in(folder):
    from tensorboardX.proto.event_pb2 import Event

    for path in folder.iterdir():
        data = path.read_bytes()
        while data:  # a length, its checksum, an event, and its checksum
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            yield from ((event.step, x.tag, x.simple_value) for x in event.summary.value)


def test_tensorboard_gets_each_value_once_across_a_resumption(tmp_path):
    pytest.importorskip("tensorboardX", reason=NO_EXTRA)
    data, options = ([batch(1)] * 2, [batch(3)]), {"epochs": 2, "statistics_every": 1}
    with pytest.raises(Crash):
        shifting_trainer(callbacks=[TensorBoard(), At(3, crash)]).fit(
            *data, out=tmp_path, **options
        )
    shifting_trainer(callbacks=[TensorBoard()]).fit(*data, out=tmp_path, resume=True, **options)
    events = list(events_in(tmp_path / "tensorboard"))
    assert [x for x in events if x[1].startswith("epoch/")] == [
        (step, *value) for step in (2, 4) for value in [("epoch/loss", 1), ("epoch/valid_loss", 3)]
    ]
    assert [step for step, tag, _ in events if tag == "gradient/shift/mean"] == [1, 2, 3, 4]


def test_the_learning_curve_has_a_panel_for_each_quantity(tmp_path):
    image = pytest.importorskip("matplotlib.image", reason=NO_EXTRA)
    fit_stateful(tmp_path, trainer={"callbacks": [LearningCurve()]})
    pixels = (image.imread(tmp_path / "curve.png")[..., :3] * 255).round()
    training, validation = ((pixels == rgb).all(-1) for rgb in [(31, 119, 180), (255, 127, 14)])
    middle = pixels.shape[1] // 2
    assert [x[:, :middle].any() for x in (training, validation)] == [True, True]  # the loss
    assert [x[:, middle:].any() for x in (training, validation)] == [False, True]  # the accuracy


@pytest.mark.parametrize(
    ("callback", "module"), [(TensorBoard, "tensorboardX"), (LearningCurve, "matplotlib.figure")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, callback, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"install the plot extra"):
        callback()
