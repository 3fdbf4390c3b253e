"""The workloads in PyTorch, eager and compiled, with fused Adam and the library's own RNNs."""

from __future__ import annotations

import itertools

import torch
import torch._dynamo  # any optimizer loads it; here its memory counts as import, not as training
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import workloads
from benchmarks.contenders.training import Training


class Mlp(nn.Module):
    def __init__(self, spec: workloads.Mlp) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(spec.widths))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, head = self.layers
        for layer in hidden:
            x = layer(x).relu_()
        return head(x)


class NormLstm(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.from_input = nn.Linear(inputs, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width, bias=False)
        self.gate_norm = nn.LayerNorm(4 * width)
        self.memory_norm = nn.LayerNorm(width)

    def forward(self, xs: Tensor) -> Tensor:
        hidden = memory = xs.new_zeros(xs.shape[1], self.width)
        outputs = []
        # One product projects every step. Indexing it would cost a full-size gradient a step.
        for projected in self.from_input(xs).unbind():
            gates = self.gate_norm(torch.addmm(projected, hidden, self.from_hidden.weight.T))
            admit, forget, candidate, output = gates.chunk(4, dim=1)
            memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
            hidden = output.sigmoid() * self.memory_norm(memory).tanh()
            outputs.append(hidden)
        return torch.stack(outputs)


class LanguageModel(nn.Module):
    def __init__(self, spec: workloads.LanguageModel) -> None:
        super().__init__()
        self.is_custom = spec.cell == "custom"
        self.embedding = nn.Embedding(spec.vocabulary, spec.embedding)
        self.recurrent: nn.Module
        if self.is_custom:
            self.recurrent = nn.Sequential(*(NormLstm(n, spec.width) for n in spec.layer_inputs))
        else:
            kind = nn.LSTM if spec.cell == "lstm" else nn.GRU
            self.recurrent = kind(spec.embedding, spec.width, spec.layers)
        self.head = nn.Linear(spec.width, spec.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        result = self.recurrent(self.embedding(tokens))
        hidden = result if self.is_custom else result[0]  # (time, batch, width)
        return self.head(hidden.flatten(0, 1))


MODELS = {workloads.Mlp: Mlp, workloads.LanguageModel: LanguageModel}


class EagerTraining(Training):
    def __init__(self, workload: workloads.Workload) -> None:
        super().__init__(workload)
        model = MODELS[type(workload)](workload)
        model.load_state_dict(
            {name: self.tensor(x) for name, x in workloads.initial_weights(workload).items()}
        )
        self.loss = lambda inputs, targets: F.cross_entropy(model(inputs), targets)
        self.optimizer = torch.optim.Adam(model.parameters(), workloads.LEARNING_RATE, fused=True)

    @classmethod
    def tune_process(cls) -> None:
        torch.set_flush_denormal(True)  # before its threads start, so that they inherit it

    def tensor(self, array: workloads.Array) -> Tensor:
        return torch.from_numpy(array)

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(inputs, targets)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class CompiledTraining(EagerTraining):
    """The model and loss are compiled, forward and backward. Adam is already one fused kernel."""

    def __init__(self, workload: workloads.Workload) -> None:
        super().__init__(workload)
        self.loss = torch.compile(self.loss, dynamic=False)
