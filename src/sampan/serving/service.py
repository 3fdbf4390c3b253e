"""A model behind its task's interface, and the one thread that runs it on batches of requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field, create_model

from sampan.core.jit.compile import repeatable
from sampan.ir.node import batch_invariant
from sampan.serving import limits
from sampan.serving.limits import RefusalError
from sampan.tasks import TaskModel
from sampan.tasks.interface import (
    EXAMPLE_LENGTH,
    Strict,
    Text,
    TooLargeError,
    TopK,
    json_control,
    list_of,
)

Outputs: TypeAlias = Future[list[Any]]


class Generation(Strict):
    prompt: Text = ""
    length: int = Field(500, ge=0, json_schema_extra={"maximum": limits.MAX_GENERATED})
    temperature: float = Field(1.0, ge=0, description="Lower is safer; 0 takes the likeliest")
    top_k: TopK | None = None
    seed: int | None = Field(None, ge=0, description="Equal seeds give equal texts")


class Service:
    def __init__(self, model: TaskModel[Any, Any]) -> None:
        if not isinstance(model, TaskModel):
            raise TypeError(
                f"expected a model from sampan.tasks.load, not a {type(model).__name__}"
            )
        self._model = model
        self.interface = interface = model.interface()
        self.example = interface.sample(EXAMPLE_LENGTH)
        fields: dict[str, Any] = {"inputs": (list_of(interface.input, limits.MAX_INPUTS), ...)}
        fields.update(interface.options)
        self.request = create_model("Question", __base__=Strict, **fields)

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        return self.interface.check(inputs, **options) if self.interface.check else inputs

    @repeatable()
    def run(self, inputs: list[Any], **options: Any) -> Sequence[Mapping[str, Any]]:
        predict = self.interface.predict or self._model.predict
        with batch_invariant(), np.errstate(all="ignore"):
            return predict(inputs, **options) if inputs else []

    def warm_up(self) -> None:
        """Compile now what the first requests would wait for."""
        interface = self.interface
        samples = [{"inputs": [interface.sample(size)] * n} for n, size in interface.warm_up_sizes]
        allowed = () if interface.takes_any_sample else (ValueError, ArithmeticError, TooLargeError)
        for body in [*samples, *interface.warm_up_requests]:
            with suppress(*allowed):
                options = dict(self.request.model_validate(body))
                self.run(self.check(options.pop("inputs"), **options), **options)
        if interface.generate:
            interface.generate(length=2)

    def describe(self) -> dict[str, Any]:
        interface = self.interface
        form = interface.form or [json_control("input", self.example)]
        return {
            "task": self._model.task,
            "form": [control._asdict() for control in form],
            "packing": interface.packing,
            "options": {name: default for name, (_, default) in interface.options.items()},
            "generates": interface.generate is not None,
        }


class Job(NamedTuple):
    function: Callable[[list[Any]], Sequence[Any]]  # gives an output for each input
    inputs: Sequence[Any]
    key: Hashable  # jobs with equal keys have the same function, and may share a call of it


class Batcher:
    def __init__(self) -> None:
        self._waiting: dict[Outputs, Job] = {}  # the oldest first
        self._lock = threading.Lock()
        self._is_working = False
        self._thread = ThreadPoolExecutor(1, "sampan-model")

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> Outputs:
        """Cancelling the result gives up the job's place in the queue."""
        outputs: Outputs = Future()
        outputs.add_done_callback(self._forget)
        with self._lock:
            if len(self._waiting) >= limits.MAX_WAITING:
                raise RefusalError(503, f"{len(self._waiting)} requests are already waiting")
            self._waiting[outputs] = job
            if not self._is_working:
                self._is_working = True
                self._thread.submit(self._work)
        return outputs

    def _forget(self, outputs: Outputs) -> None:
        with self._lock:
            self._waiting.pop(outputs, None)

    def _work(self) -> None:
        while batch := self._next_batch():
            if wanted := [(x, job) for x, job in batch.items() if x.set_running_or_notify_cancel()]:
                _run(wanted)

    def _next_batch(self) -> dict[Outputs, Job]:
        """The oldest job, and those that can join it."""
        with self._lock:
            if not self._waiting:
                self._is_working = False
                return {}
            (oldest, first), *others = self._waiting.items()
            batch, room = {oldest: first}, limits.BATCH_INPUTS - len(first.inputs)
            for outputs, job in others:
                if job.key == first.key and len(job.inputs) <= room:
                    batch[outputs] = job
                    room -= len(job.inputs)
            for outputs in batch:
                del self._waiting[outputs]
            return batch


def _run(batch: list[tuple[Outputs, Job]]) -> None:
    """A batch that fails is halved until the jobs at fault are alone."""
    first_outputs, first = batch[0]
    try:
        found = iter(first.function([x for _, job in batch for x in job.inputs]))
    except BaseException as error:  # whatever it is, the thread must go on
        if len(batch) == 1:
            first_outputs.set_exception(error)
            return
    else:
        for outputs, job in batch:
            outputs.set_result(list(islice(found, len(job.inputs))))
        return
    # Outside the handler, whose traceback holds all that the failed call had made
    _run(batch[: len(batch) // 2])
    _run(batch[len(batch) // 2 :])
