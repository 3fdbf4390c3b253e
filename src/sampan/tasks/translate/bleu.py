"""BLEU, as sacrebleu computes it."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from sampan.extras import install_advice
from sampan.tasks.model import Scores

TOKENIZERS = ("13a", "intl", "zh", "char", "none")  # those of sacrebleu's that need no download

_HAN = re.compile("[\u4e00-\u9fff]")


def is_available() -> bool:
    """Whether sacrebleu is installed. If not, says how to get it."""
    try:
        import sacrebleu  # noqa: F401
    except ImportError:
        print(f"BLEU needs sacrebleu; {install_advice('translate')}", file=sys.stderr)
        return False
    return True


def scores(translations: Sequence[str], references: Sequence[str], tokenizer: str) -> Scores:
    """The "bleu" of a corpus, from 0 to 100, and a signature that says how it was counted."""
    from sacrebleu.metrics.bleu import BLEU

    if tokenizer == "auto":
        is_chinese = 2 * sum(bool(_HAN.search(line)) for line in references) > len(references)
        tokenizer = "zh" if is_chinese else "13a"
    metric = BLEU(tokenize=tokenizer, force=True)  # or it warns of text that came tokenised
    bleu = metric.corpus_score(list(translations), [list(references)]).score
    return {"bleu": bleu, "bleu_signature": str(metric.get_signature())}
