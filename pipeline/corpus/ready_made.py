"""Corpora that need no path: a language's Wikipedia, the demo's text, and sentences to carry listed words."""

import random
import re
from collections.abc import Iterator
from importlib import metadata
from itertools import product

from tokengraft.pipeline.config.corpus import HubDataset
from tokengraft.pipeline.system.errors import InputError

UA_GEC = "ua-gec"
"""As a `dataset`: the corpus in the package of that name (Grammarly, CC BY 4.0)."""
WIKIPEDIA = "wikimedia/wikipedia"
WIKIPEDIA_MB = 100
_OPENINGS = (
    *("Last week the team wrote about", "Nobody at the meeting had heard of", "This short guide explains"),
    *("Could you tell me more about", "A recent study compared it with", "We had serious trouble with"),
    *("She was very pleased with", "The second chapter deals with", "They decided to do without"),
)
_ENDINGS = (
    *("the new rules.", "an older method, which failed.", "the results from the first year."),
    *("a cheaper product and its risks.", "the usual treatment.", "one of the tools that we use every day."),
    *("his latest plan.", "the problem and its causes.", "two common mistakes."),
)


def wikipedia(language: str | None) -> HubDataset:
    if not language:
        raise InputError("There is no text to train a tokenizer on; give --corpus, or --language for its Wikipedia.")
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z]+)*|simple", language.lower()):
        raise InputError(f"{language!r} is not the code of a Wikipedia; give your own text with --corpus.")
    return HubDataset(dataset=WIKIPEDIA, config=f"20231101.{language.lower()}")


def carrier_documents() -> list[str]:
    """Model-written English sentences, in which a model that cannot write meets the listed words."""
    sentences = [" ".join(parts) for parts in product(_OPENINGS, _ENDINGS)]
    random.Random(0).shuffle(sentences)
    return [" ".join(sentences[i : i + 3]) for i in range(0, len(sentences), 3)]


def ua_gec_version() -> str:
    try:
        return metadata.version(UA_GEC)
    except metadata.PackageNotFoundError as error:
        raise InputError("The demo's text is not installed; run `pip install ua-gec`.") from error


def read_ua_gec() -> Iterator[str]:
    """The corrected side of each document that is not flagged as sensitive, from its first annotator."""
    from ua_gec import Corpus

    seen = set()
    for document in Corpus(partition="all"):
        if document.doc_id not in seen and not document.meta.is_sensitive:
            seen.add(document.doc_id)
            yield document.target
