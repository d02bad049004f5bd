"""Corpora that need no path: a language's Wikipedia, and the demo's text."""

import re
from collections.abc import Iterator
from importlib import metadata

from tokengraft.pipeline.config.corpus import HubDataset
from tokengraft.pipeline.system.errors import InputError

UA_GEC = "ua-gec"
"""As a `dataset`: the corpus in the package of that name (Grammarly, CC BY 4.0)."""
WIKIPEDIA = "wikimedia/wikipedia"
WIKIPEDIA_MB = 100


def wikipedia(language: str | None) -> HubDataset:
    if not language:
        raise InputError("There is no text to train a tokenizer on; give --corpus, or --language for its Wikipedia.")
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z]+)*|simple", language.lower()):
        raise InputError(f"{language!r} is not the code of a Wikipedia; give your own text with --corpus.")
    return HubDataset(dataset=WIKIPEDIA, config=f"20231101.{language.lower()}")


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
