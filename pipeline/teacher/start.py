"""The token that text is read after. A declared BOS is no evidence that the model reads one: Granite 4 collapses."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

from transformers import PreTrainedModel

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.teacher.surprisal import sample_passages, surprisal
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_TOKENS = 384
_LINE_END = "\n"
# The declared token is what other tools start with, so it gives way only to one that is clearly better.
_CLEARLY_BETTER = 0.9
# Of the bits that guessing among all tokens would take.
_ABSURD = 0.7
_WITHOUT_TEXT = (
    "The river rises in the hills and flows north for two hundred miles. Several towns stand on its banks, and most "
    "of them grew up around a bridge or a mill. In spring the water is high, and the lower fields are often flooded."
)


def choose_start(model: PreTrainedModel, source: Vocabulary, texts: Sequence[str]) -> Json:
    """`text` is for `Vocabulary.starting_with`; it is None for the tokenizer's own start token."""
    passages = sample_passages(model, source, texts, _TOKENS) or sample_passages(model, source, [_WITHOUT_TEXT], 1)
    sequences, size = source.encode(passages), max(1, sum(len(passage.encode()) for passage in passages))
    own, line_end = source.start, source.starting_with(_LINE_END).start
    is_added = _is_added(source)
    scores = {
        start: sum(float(bits.sum()) for bits in surprisal(model, start, sequences)) / size
        for start in ({own} if is_added else {own, line_end})
    }
    is_own_poor = not is_added and not _CLEARLY_BETTER * scores[own] <= scores[line_end]  # or not a number
    chosen = line_end if is_own_poor else own
    guessing = math.log2(len(source)) * sum(map(len, sequences)) / size
    if scores[chosen] > _ABSURD * guessing:
        log.warning(
            "The source itself scores %.2f bits per byte on this text, where guessing scores %.2f, so a gain over it "
            "says little. Check that the tokenizer is the model's own, and that the corpus is plain text.",
            *(scores[chosen], guessing),
        )
    return {
        "text": None if chosen == own else _LINE_END,
        "token": source.label(chosen),
        "chosen_by": "tokenizer" if is_added else "measurement",
        "bits_per_byte": {source.label(start): round(score, 3) for start, score in sorted(scores.items())},
    }


def _is_added(source: Vocabulary) -> bool:
    """Whether the tokenizer, or its chat template, puts the start token in front by itself."""
    chat, openings = ChatEncoder(source), [source.tokenizer.encode("a").ids]
    with suppress(InputError):
        openings += [chat.encode([{"role": "user", "content": "a"}]).tolist()] if chat.has_template else []
    return bool(source.special[source.start]) and any(ids[:1] == [source.start] for ids in openings)
