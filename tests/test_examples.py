"""The scripts in `examples/` run, and the three ports are still PyTorch programs."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import arrays_in, assert_close, assert_same

import sampan as sp

EXAMPLES = Path(__file__).parent.parent / "examples"
# Each port's flags, its modules and optimizers, and a batch for its step
PORTS = {
    "vae": ([], ["model"], ["optimizer"], lambda x: [x.rings(64)]),
    "gan": (
        [],
        ["generator", "discriminator"],
        ["optimizer_g", "optimizer_d"],
        lambda x: [x.rings(x.BATCH)],
    ),
    "gpt": (["--length", "3"], ["model"], ["optimizer"], lambda x: x.get_batch("train")),
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs an example on the CPU, in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sp.cuda, "is_available", lambda: False)

    def run(name, *flags, edit=lambda source: source):
        path, variables = EXAMPLES / f"{name}.py", {"__name__": "__main__"}
        monkeypatch.setattr(sys, "argv", [str(path), *flags])
        exec(compile(edit(path.read_text("utf-8")), path, "exec"), variables)
        return SimpleNamespace(**variables)

    return run


def in_pytorch(source):
    return re.sub(r"(?m)^(import|from) sampan", r"\1 torch", source)


def borrow_draws(torch, patch):
    """PyTorch takes its random numbers from Sampan."""

    def randn(*size, device=None):
        return torch.tensor(sp.randn(*size).numpy())

    def dropout(x, p, training, inplace):
        return x * torch.tensor(sp.nn.functional.dropout(sp.ones(x.shape), p, training).numpy())

    patch.setattr(torch, "randn", randn)
    patch.setattr(torch, "randn_like", lambda x: randn(x.shape))
    patch.setattr(torch.nn.functional, "dropout", dropout)


def state_of(script, modules, optimizers):
    """The tensors that a step changes, in one order."""
    tensors = [x for name in modules for x in getattr(script, name).train().state_dict().values()]
    for optimizer in (getattr(script, name) for name in optimizers):
        for parameter in (x for group in optimizer.param_groups for x in group["params"]):
            tensors += [optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")]
    return tensors


@pytest.mark.parametrize("name", PORTS)
def test_a_port_runs_and_its_compiled_step_is_pytorchs(name, run, capsys, monkeypatch, request):
    flags, modules, optimizers, batch_of = PORTS[name]
    ours = run(name, "--steps", "3", *flags)
    assert re.search(r"step 3: \w+ \d+\.\d", capsys.readouterr().out)

    torch = request.getfixturevalue("torch")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    peer = run(name, "--steps", "3", *flags, edit=in_pytorch)
    own, theirs = (state_of(script, modules, optimizers) for script in (ours, peer))
    for source, target in zip(arrays_in(own), theirs, strict=True):
        target.copy_(torch.tensor(source))

    borrow_draws(torch, monkeypatch)
    batch, before = batch_of(ours), arrays_in(own)
    sp.manual_seed(1)
    losses = sp.compile(ours.step)(*batch)
    sp.manual_seed(1)
    assert_close(losses, peer.step(*map(torch.tensor, arrays_in(batch))))
    changes = [[x - y for x, y in zip(arrays_in(z), before, strict=True)] for z in (own, theirs)]
    assert_close(*changes, 2e-3)  # a change may be a ten-thousandth of its float32 tensor


@pytest.mark.on_numpy
def test_the_own_cell_learns(run):
    script = run("own_cell", "--steps", "1")
    first = script.loss.item()
    assert min(script.step().item() for _ in range(8)) < first / 2


@pytest.mark.on_numpy
def test_the_trainer_goes_on_where_it_was(run):
    run("trainer", "--epochs", "1", "--out", "broken")
    resumed = run("trainer", "--epochs", "2", "--out", "broken")
    whole = run("trainer", "--epochs", "2", "--out", "whole")
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.on_numpy
def test_the_served_answers_are_the_models(run, monkeypatch, capsys):
    for module in ("onnx", "fastapi", "uvicorn", "python_multipart"):
        pytest.importorskip(module, reason="install the onnx and serve extras")
    monkeypatch.setenv("SAMPAN_CC", "none")
    monkeypatch.delenv("SAMPAN_TOKEN", raising=False)
    run("export_and_serve", "--steps", "2")
    here, served = (json.loads(x.split(":", 1)[1]) for x in capsys.readouterr().out.splitlines())
    assert_close(sp.tensor([x["outputs"]["output"] for x in served["outputs"]]), sp.tensor(here))
