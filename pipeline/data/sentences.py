"""Documents as the short inputs that encoders and classifiers are given."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from textwrap import wrap

import regex

from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.system.json_files import Json, write_json

SENTENCES = "sentences.json"
_VALIDATION_SENTENCES = 128
_LONGEST = 400
_SHORTEST = 20
# Not after an initial or an ordinal.
_END = regex.compile(r"\n+|(?<=(?:\w{3}|\W)[.!?…।؟][\p{Pf}\"')]?)\s+(?!\p{Ll})|(?<=[。！？])")


def sentences_in(documents: Iterable[str]) -> Iterator[str]:
    """A scrap joins the sentence after it, and a very long sentence is cut."""
    for document in documents:
        held = ""
        for part in _END.split(document):
            if len(held := f"{held} {part}".strip()) >= _SHORTEST:
                yield from wrap(held, _LONGEST, break_on_hyphens=False) if len(held) > _LONGEST else [held]
                held = ""
        yield from filter(None, [held])


def spread_sentences(documents: Sequence[str], count: int, run: int = 4) -> list[str]:
    """In runs of neighbours, from all over the documents."""
    sample = documents[:: max(1, len(documents) // count)]
    found = list(islice(sentences_in(sample), 256 * count))
    if len(found) <= count:
        return found
    runs = -(-count // run)
    starts = (max(i * run, i * len(found) // runs) for i in range(runs))
    return [sentence for start in starts for sentence in found[start : start + run]][:count]


def write_sentences(texts: CorpusSample, retain_share: float, out: Path, contexts: Sequence[str] = ()) -> Json:
    """For training. Retained text is repeated or cut to its share, and terms' contexts weigh as much as the corpus."""
    own, retained = list(sentences_in(texts.train)), list(sentences_in(texts.retain))
    own += islice(cycle(contexts), len(own))
    replayed = list(islice(cycle(retained), round(len(own) * retain_share / (1 - retain_share))))
    validation = spread_sentences(texts.validation or texts.train, _VALIDATION_SENTENCES)
    write_json(out / SENTENCES, {"train": own + replayed, "validation": validation})
    return {"sentences": {"corpus": len(own), "retain": len(replayed), "validation": len(validation)}}
