"""One model's audit, and the text that it measures. torch is imported only if the weights are asked for."""

import re
from collections.abc import Mapping, Sequence
from glob import iglob
from itertools import islice
from pathlib import Path

import numpy as np

from tokengraft.pipeline.audit.advice import recommend, try_transplants
from tokengraft.pipeline.audit.measures import (
    compare_languages,
    describe_vocabulary,
    listing,
    measure_fit,
    token_premiums,
)
from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import format_of, read_columns, read_documents, read_records
from tokengraft.pipeline.corpus.readers.records import COLUMN_FLAG, Tally, text_of
from tokengraft.pipeline.hub.model_config import folder_kind, is_bf16
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# The text that an audit measures.

CORPUS_BYTES = 1_000_000
_MOST_SENTENCES = 2000
_NOT_LANGUAGES = ("id", "url", "source", "domain", "topic")


def read_corpus(patterns: Sequence[str], column: str | list[str] | None = None, room: int = CORPUS_BYTES) -> list[str]:
    """The first megabyte, which is enough for every measure."""
    files = list(dict.fromkeys(file for pattern in patterns for file in expand(pattern, "--corpus")))
    texts = []
    for document in filter(None, read_documents(files, CorpusSettings(column=column), Tally(), COLUMN_FLAG)):
        raw = text_of(document).encode()
        texts.append(raw[:room].decode(errors="ignore"))
        if (room := room - len(raw)) <= 0:
            break
    if not texts:
        raise InputError("--corpus holds no text; give files with at least one document.")
    return texts


def read_languages(given: Sequence[str], column: str | list[str] | None = None) -> dict[str, list[str]]:
    """From `NAME=PATH`s, an equal share of the megabyte for each name. Empty if they are plain paths."""
    patterns: dict[str, list[str]] = {}
    for one in given:
        is_path = Path(one).exists() or any(iglob(one, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        named = None if is_path else re.fullmatch(r"([\w-]+)=(.+)", one)
        patterns.setdefault(named[1] if named else "", []).append(named[2] if named else one)
    if "" in patterns and len(patterns) > 1:
        raise InputError(f"--corpus {patterns[''][0]} names no language, as others do; write it as NAME=PATH.")
    return {name: read_corpus(own, column, CORPUS_BYTES // len(patterns)) for name, own in patterns.items() if name}


def interleaved(languages: dict[str, list[str]]) -> list[str]:
    """Any stretch of the result has each language's share, whatever order they were named in."""
    placed = [((i + 0.5) / len(own), name, text) for name, own in languages.items() for i, text in enumerate(own)]
    return [text for _, _, text in sorted(placed)]


def read_parallel(pattern: str, languages: Sequence[str] = ()) -> dict[str, list[str]]:
    """The sentences that every language has. The first language is the reference: by default English, if present."""
    files = expand(pattern, "--parallel")
    names = list(dict.fromkeys(languages)) or sorted(_text_columns(files[0]), key=lambda name: name != "en")
    if len(names) < 2:
        raise InputError(
            f"--parallel needs two or more languages, and {files[0]} gives {len(names)}; "
            "use one column for each language, and name them with --language."
        )
    rows = (row for file in files for row in read_columns(file, names, "utf-8", "--language"))
    whole = list(islice(filter(all, rows), _MOST_SENTENCES))
    if not whole:
        raise InputError(f"No record of {pattern} has text in all of {', '.join(names)}; name fewer with --language.")
    return {name: [row[i] or "" for row in whole] for i, name in enumerate(names)}


def _text_columns(path: Path) -> list[str]:
    records = read_records(path, format_of(path, "utf-8"), "utf-8", [])
    first = next((record for _, record in islice(records, 100) if isinstance(record, dict)), {})
    if isinstance(first.get("translation"), dict):
        first = first["translation"]
    return [name for name, value in first.items() if type(value) is str and name.lower() not in _NOT_LANGUAGES]


# One model's audit. torch is imported only if its weights are asked for.

_MOST_VERIFIED = 256

_MOST_COMPARED = 20
"""Columns of a parallel file, whose pairs soon outnumber what anybody reads."""


def audit_model(
    folder: Path,
    texts: Sequence[str],
    parallel: Mapping[str, Sequence[str]],
    weights: bool = False,
    verify: bool = False,
    price: bool = False,
    languages: Mapping[str, Sequence[str]] | None = None,
) -> Json:
    """`languages` is the corpus by language, where it has several."""
    kind = folder_kind(folder)
    is_causal = kind == "causal"
    if verify and not is_causal:
        raise InputError(f"--verify prompts a causal model, which {folder} is not; use --weights alone.")
    vocabulary = read_vocabulary(folder)
    report = describe_vocabulary(vocabulary)
    trials = try_transplants(vocabulary, texts)
    if texts:
        report |= {"corpus": measure_fit(vocabulary, texts), "trials": trials}
    if price:
        if not (is_causal and "extend" in trials):
            raise InputError(
                "--price needs a causal model whose tokenizer can be extended, and a few pages of --corpus."
            )
        from tokengraft.pipeline.audit.price import price_extension

        report["prices"] = price_extension(folder, vocabulary, texts)
    if parallel:
        report["premiums"] = token_premiums(vocabulary, parallel)
    if compared := languages or (parallel if len(parallel) <= _MOST_COMPARED else {}):
        report |= compare_languages(vocabulary, compared)
    if weights or verify:
        report["under_trained"] = _audit_weights(folder, vocabulary, verify)
    return report | {"recommendation": recommend(vocabulary, kind or "causal", texts, trials)}


def _audit_weights(folder: Path, vocabulary: Vocabulary, verify: bool) -> Json:
    from tokengraft.pipeline.audit.verify import UNREPEATABLE, repeat_probability
    from tokengraft.pipeline.checkpoint.embeddings import under_trained
    from tokengraft.pipeline.checkpoint.layout import read_layout
    from tokengraft.pipeline.model.loading import load_model
    from tokengraft.pipeline.system.runtime import Runtime

    rows = read_layout(folder).stored_rows()
    ids = np.flatnonzero(under_trained(vocabulary, rows))
    report = listing(vocabulary, ids.tolist()) | {"ids": ids.tolist()}
    if verify:
        ids = ids[ids < len(rows)]
        ids = ids[np.linspace(0, len(ids), min(len(ids), _MOST_VERIFIED), endpoint=False).astype(int)]
        runtime = Runtime.choose(stored_in_bf16=is_bf16(read_json(folder / "config.json")))
        chances = repeat_probability(load_model(folder, runtime), vocabulary, ids.tolist())
        report |= {"prompted": len(ids), "verified": listing(vocabulary, ids[chances < UNREPEATABLE].tolist())}
    return report
