"""A corpus as counted words, which is all that a learner of tokens needs of it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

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
    holders: np.ndarray | None = None
    """For each word, a bit for each lot of documents that holds it. None where the words are no secret."""


def count_words(definition: Json, texts: Sequence[str]) -> dict[str, int]:
    """The pre-tokens that this tokenizer's model would be given, in its own spelling and in sorted order."""
    starts = track(range(0, len(texts), _DOCUMENTS_PER_BATCH), "counting words")
    return dict(sorted(_counted(definition, (texts[at : at + _DOCUMENTS_PER_BATCH] for at in starts)).items()))


def spell_lots(definition: Json, model: Json, lots: Sequence[Sequence[str]]) -> Spelled:
    """The words of all the lots of documents, with the lots that hold each."""
    numbers: defaultdict[str, int] = defaultdict(count().__next__)
    found = []
    for lot in track(lots, "counting words"):
        own = _counted(definition, [lot]) if lot else {}
        found.append((np.fromiter(map(numbers.__getitem__, own), np.int32), np.fromiter(own.values(), np.int64)))
    counts, holders = np.zeros(len(numbers), np.int64), np.zeros(len(numbers), np.min_scalar_type(2 ** len(lots) - 1))
    for bit, (ids, own_counts) in enumerate(found):
        counts[ids] += own_counts
        holders[ids] |= 1 << bit
    words = sorted(numbers)
    order = np.fromiter(map(numbers.__getitem__, words), np.int32)
    return replace(spell(model, dict(zip(words, counts[order].tolist(), strict=True))), holders=holders[order])


def _counted(definition: Json, batches: Iterable[Sequence[str]]) -> dict[str, int]:
    markers = [token for token in definition["added_tokens"] if not token["special"]]
    cutter = {key: definition[key] for key in ("normalizer", "pre_tokenizer")} | {"added_tokens": markers}
    tokenizer = Tokenizer.from_str(json.dumps(cutter | {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}))
    trainer = trainers.WordLevelTrainer(vocab_size=1, show_progress=False)
    tokenizer.train_from_iterator(map(list, batches), trainer)
    # The trainer counts on every core, and shows its counts only in its saved state.
    counts = json.loads(trainer.__getstate__())["WordLevelTrainer"]["words"]
    for token in markers:
        counts.pop(token["content"], None)
    return counts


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
