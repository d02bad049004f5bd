"""A corpus as counted words, which is all that a learner of tokens needs of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from tokenizers import Tokenizer, trainers

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import track

_DOCUMENTS_PER_BATCH = 256
_WORDS_PER_BATCH = 16384


@dataclass(frozen=True)
class Spelled:
    """Distinct words as token ids, end to end."""

    ids: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray


def count_words(definition: Json, texts: Sequence[str]) -> dict[str, int]:
    """The pre-tokens that this tokenizer's model would be given, in its own spelling and in sorted order."""
    markers = [token for token in definition["added_tokens"] if not token["special"]]
    cutter = {key: definition[key] for key in ("normalizer", "pre_tokenizer")} | {"added_tokens": markers}
    tokenizer = Tokenizer.from_str(json.dumps(cutter | {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}))
    trainer = trainers.WordLevelTrainer(vocab_size=1, show_progress=False)
    starts = track(range(0, len(texts), _DOCUMENTS_PER_BATCH), "counting words")
    tokenizer.train_from_iterator((list(texts[start : start + _DOCUMENTS_PER_BATCH]) for start in starts), trainer)
    # The trainer counts on every core, and shows its counts only in its saved state.
    counts = json.loads(trainer.__getstate__())["WordLevelTrainer"]["words"]
    for token in markers:
        counts.pop(token["content"], None)
    return {word: counts[word] for word in sorted(counts)}


def spell(model: Json, words: dict[str, int]) -> Spelled:
    """The words under the `model` part of a tokenizer.json."""
    tokenizer = Tokenizer.from_str(json.dumps({"model": model}))
    names = list(words)
    ids, lengths = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
    for start in range(0, len(names), _WORDS_PER_BATCH):
        batch = [encoding.ids for encoding in tokenizer.encode_batch_fast(names[start : start + _WORDS_PER_BATCH])]
        ids.append(np.fromiter(chain.from_iterable(batch), np.int32))
        lengths.append(np.fromiter(map(len, batch), np.int64))
    return Spelled(np.concatenate(ids), np.concatenate(lengths), np.fromiter(words.values(), np.int64, len(words)))
