"""From labelled files to a trained classifier."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from sampan.core.random import manual_seed
from sampan.data import Dataset
from sampan.data.files import Files
from sampan.metrics import F1, Accuracy
from sampan.optim.lr_scheduler import LambdaLR
from sampan.tasks import run
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.method import Method
from sampan.tasks.classify_text.model import (
    TextClassifier,
    method_for,
    read_like,
    require_fitting,
    require_threshold,
)
from sampan.tasks.classify_text.settings import NETWORKS, Settings
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.model import Scores
from sampan.training.directory import MODEL, REFIT

_WARM_UP = 0.1  # of the steps
_MOST_TO_REFIT = 50_000  # with more examples, another tenth is not worth twice the time


@run.recipe(TextClassifier, REFIT)
def train(
    files: Files,
    out: str | Path,
    valid: Files | None = None,
    *,
    resume: bool = False,
    **overrides: Any,
) -> tuple[TextClassifier, Scores]:
    """Train on `files`, and leave the run in the directory `out`. Keywords override settings.

    Returns the model and its scores on `valid`, or without that on a tenth of the examples that is
    held out. With the setting `refit`, the model is then trained afresh on all the examples, and
    the scores stay those of the first. With `resume`, a run that `out` holds is carried on.
    """
    given, earlier = settings_and_earlier(TextClassifier, overrides)
    known = earlier._labels if earlier else Labels(())
    read = read_like(files, given, earlier.settings if earlier else Settings(), known.classes)
    examples, labels = read.examples, known.extended(read.examples["labels"])
    is_cheap = given.model == "bow" and len(examples) <= _MOST_TO_REFIT
    refit = valid is None and (is_cheap if given.refit is None else given.refit)
    settings = dataclasses.replace(given, text=read.text, label=read.label, refit=refit)
    _require_classes(examples, labels, read.label)
    if not resume:  # a run that has begun goes on as it is
        _refuse_idle(given, labels, earlier, has_valid=valid is not None)
    if valid is None:
        by = None if labels.several else "labels"  # most combinations are too rare to stratify
        learnt, held_out = examples.split(settings.held_out, settings.seed, stratify=by)
    else:
        learnt, held_out = examples, read_like(valid, given, settings, labels.classes).examples
        require_fitting(held_out, labels)

    training = _Training(settings, labels, earlier, Path(out, MODEL), resume)
    model, scores, epochs = training.fit(learnt, held_out, Path(out))
    if settings.refit:
        training = dataclasses.replace(training, settings=model.settings)  # with their steps
        model, _, _ = training.fit(examples, None, Path(out, REFIT), epochs)
    return model, scores


@dataclasses.dataclass(frozen=True)
class _Training:
    settings: Settings
    labels: Labels
    earlier: TextClassifier | None
    model_file: Path
    resume: bool

    def fit(
        self, examples: Dataset, held_out: Dataset | None, out: Path, epochs: float = 0
    ) -> tuple[TextClassifier, Scores, float]:
        """A new model, its scores if anything is held out, and how many epochs it took."""
        settings, labels = self.settings, self.labels
        weights = labels.weights(settings.class_weights, examples["labels"])
        model = self._start(examples)
        method = model._method
        encoded = method.encode(examples["texts"], settings.max_length)
        targets = labels.targets(examples["labels"])
        batches = encoded.batches(settings.batch_size, targets, shuffle=True, seed=settings.seed)
        steps = round(epochs * len(batches)) or _count_steps(settings, method, len(batches))

        data, valid_batches = {"training": run.fingerprint(examples)}, None
        if held_out:
            valid = method.encode(held_out["texts"], settings.max_length)
            valid_batches = valid.batches(settings.batch_size, labels.targets(held_out["labels"]))
            data["validation"] = run.fingerprint(held_out)
        summary = (
            f"{len(examples):,} examples to learn from ({encoded.truncated:,} truncated), "
            f"{f'{len(held_out):,}' if held_out else 'none'} held out; "
            f"text from {', '.join(map(repr, settings.text))}; {len(labels.classes):,} classes "
            f"from {', '.join(map(repr, settings.label))}; {method.summary}; "
            f"{run.count_weights(model.network):,} weights"
        )
        optimizer = method.optimizer(settings)
        records = run.fit(
            model,
            optimizer,
            labels.loss(weights).to(settings.device),
            batches,
            valid_batches,
            out=out,
            resume=self.resume,
            steps=steps,
            static=True,
            summary=summary,
            data=data,
            keep_best=not settings.refit,  # a refit can repeat a schedule, but not a lucky epoch
            save_as=self.model_file,
            scheduler=LambdaLR(optimizer, run.rise_and_fall(steps, _WARM_UP)),
            max_grad_norm=method.max_grad_norm,
            **self._judging(len(held_out or ())),
        )
        scores = model._score(valid, held_out["labels"], settings) if held_out else {}
        return model, scores, (records[-1]["step"] if records else steps) / len(batches)

    def _start(self, examples: Dataset) -> TextClassifier:
        settings, earlier = self.settings, self.earlier
        manual_seed(settings.seed)
        before = earlier._method if earlier else None
        method = method_for(settings).start(settings, examples, self.labels, before)
        if earlier:
            carry_over(earlier.network, method.network)
        method.network.to(settings.device)
        return TextClassifier(settings, self.labels, method)

    def _judging(self, held_out: int) -> dict[str, Any]:
        """The Trainer's options that say what counts, and which epoch is best."""
        if self.labels.several:
            return {"count": len}
        # Those who weigh their classes care about the small ones.
        score = "f1" if self.settings.class_weights else "accuracy"
        return {"metrics": [Accuracy(), F1()], **run.best_by(score, held_out)}


def _count_steps(settings: Settings, method: Method, batches: int) -> int:
    """A small file gets up to five times the usual epochs, and a huge one at least one."""
    fewest, most = method.step_limits
    fewest = min(fewest, 5 * method.epochs * batches)
    return run.count_steps(settings, batches, method.epochs, fewest, max(most, batches))


def _refuse_idle(
    given: Settings, labels: Labels, earlier: TextClassifier | None, has_valid: bool
) -> None:
    """Refuse the settings that would have no effect on this run."""
    require_threshold(given, earlier.settings if earlier else Settings(), labels)
    if given.refit and has_valid:
        given.refuse("refit", "has no use with --valid, whose files are never trained on")
    if given.vectors and not earlier:
        given.refuse("embedding", "has no use with vectors, whose width the embeddings take")
    if given.model not in NETWORKS:
        given.refuse("max_vocabulary", "is not for a pretrained encoder, which has its own")


def _require_classes(examples: Dataset, labels: Labels, columns: tuple[str, ...]) -> None:
    """Refuse what is most likely the wrong column."""
    count, where = len(labels.classes), f"{examples.where(0)}, column {columns[0]!r}"
    if count < (1 if labels.several else 2):
        found = f"the label {labels.classes[0]!r}" if count else "no label"
        raise ValueError(f"{where}: every example has {found}; a classifier needs two classes")
    present = len({label for row in examples["labels"] for label in row})
    if not labels.several and present > max(0.9 * len(examples), 20):
        raise ValueError(
            f"{where}: {len(examples):,} examples have {present:,} different labels, too many to "
            "learn; name the right column with --label"
        )
