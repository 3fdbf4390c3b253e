"""The task's settings. docs/tasks/translate.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.settings import MAX_LAYERS, TaskSettings, setting

MAX_BEAM = 999
_TOKENIZERS = ("13a", "intl", "zh", "char", "none")  # those of sacrebleu's that need no download


@dataclass(frozen=True)
class Settings(TaskSettings):
    text: str | None = setting(None, "files")
    label: str | None = setting(None, "files")
    max_vocabulary: int = setting(20_000, at_least=3)
    min_count: int = setting(2, at_least=1)
    max_length: int = setting(100, "use", at_least=1)

    model: str = setting("lstm", "network", choices=("lstm",))
    hidden: int = setting(256, "network", at_least=2)
    layers: int = setting(1, "network", at_least=1, below=MAX_LAYERS + 1)
    dropout: float = setting(0.2, at_least=0, below=1)

    batch_size: int = setting(64, at_least=1)
    lr: float = setting(0.004, at_least=0)
    weight_decay: float = setting(0.1, at_least=0)
    label_smoothing: float = setting(0.1, at_least=0, below=1)
    max_grad_norm: float = setting(1.0, at_least=0)  # 0 turns clipping off

    beam: int = setting(5, "use", at_least=1, below=MAX_BEAM + 1)
    length_penalty: float = setting(1.0, "use", at_least=0, below=10)
    bleu_tokenizer: str = setting("auto", "use", choices=("auto", *_TOKENIZERS))
