"""One model's audit, and the text that it measures. torch is imported only if the weights are asked for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from glob import iglob
from itertools import islice
from pathlib import Path

import numpy as np

from tokengraft.pipeline.audit.measures import compare_languages, describe_vocabulary, measure_fit, token_premiums
from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import format_of, read_columns, read_documents, read_records
from tokengraft.pipeline.corpus.readers.records import COLUMN_FLAG, Tally, text_of
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE
from tokengraft.pipeline.tokenizer.modes import FORECAST_MB, MODES, WORTHWHILE_SAVING, choose_mode
from tokengraft.pipeline.tokenizer.pretokenizers import cuts_at_marks
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, saving, size_in_bytes, within_budget
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_READ_BYTES = FORECAST_MB * 1_000_000
_MEASURED_BYTES = 1_000_000
_TRIAL_BYTES, _FEWEST_TRIAL_BYTES, _HELD_OUT_BYTES = 500_000, 2000, 100_000
_TRIAL_TOKENS = {"replace": 8192, "extend": 4096}
_PIECE_CHARACTERS = 4000
_MOST_SENTENCES = 2000
_MOST_COMPARED = 20
"""Columns of a parallel file, whose pairs soon outnumber what anybody reads."""
_NOT_LANGUAGES = ("id", "url", "source", "domain", "topic")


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
    kind, vocabulary = folder_kind(folder), read_vocabulary(folder)
    modes = [mode for mode in _TRIAL_TOKENS if mode == "replace" or vocabulary.family in EXTENDABLE]
    can_try = size_in_bytes(texts) >= _FEWEST_TRIAL_BYTES
    if verify and kind != "causal":
        raise InputError(f"--verify prompts a causal model, which {folder} is not; use --weights alone.")
    if price and not (kind == "causal" and "extend" in modes and can_try):
        raise InputError("--price needs a causal model whose tokenizer can be extended, and a few pages of --corpus.")

    report = describe_vocabulary(vocabulary)
    if texts:
        report |= {"corpus": measure_fit(vocabulary, _first_bytes(texts, _MEASURED_BYTES)), "trials": {}}
    if parallel:
        report["premiums"] = token_premiums(vocabulary, parallel)
    if languages:
        each = _MEASURED_BYTES // len(languages)
        report |= compare_languages(vocabulary, {name: _first_bytes(own, each) for name, own in languages.items()})
    elif 0 < len(parallel) <= _MOST_COMPARED:
        report |= compare_languages(vocabulary, parallel)
    if weights or verify:
        from tokengraft.pipeline.audit.weights import find_under_trained

        report["under_trained"] = find_under_trained(folder, vocabulary, verify)
    if not can_try:
        ask = "Give --corpus with a few pages of your text to see what a transplant would save."
        return report | {"recommendation": {"mode": None, "text": ask}}

    config = read_json(folder / "config.json")
    request = Request(vocabulary, _split(texts), TokenizerSettings(), config, kind or "causal")
    report["trials"] = {mode: _describe_trial(request, _trial(request, mode).target) for mode in modes}
    if price:
        from tokengraft.pipeline.audit.weights import score_text

        request = replace(request, surprisal=score_text(folder, request))
        report["prices"] = trade["points"] if (trade := _trial(request, "extend").trade) else []
    return report | {"recommendation": _recommend(request, report["trials"])}


def measured_bytes(texts: Sequence[str]) -> int:
    """More is read than is measured, to choose the mode."""
    return size_in_bytes(_first_bytes(texts, _MEASURED_BYTES))


def read_corpus(patterns: Sequence[str], column: str | list[str] | None = None, room: int = _READ_BYTES) -> list[str]:
    """As much as a run's forecast reads."""
    files = list(dict.fromkeys(file for pattern in patterns for file in expand(pattern, "--corpus")))
    documents = filter(None, read_documents(files, CorpusSettings(column=column), Tally(), COLUMN_FLAG))
    if not (texts := _first_bytes(map(text_of, documents), room)):
        raise InputError("--corpus holds no text; give files with at least one document.")
    return texts


def read_languages(given: Sequence[str], column: str | list[str] | None = None) -> dict[str, list[str]]:
    """From `NAME=PATH`s, an equal share of the text for each name. Empty if they are plain paths."""
    patterns: dict[str, list[str]] = {}
    for one in given:
        is_path = Path(one).exists() or any(iglob(one, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        named = None if is_path else re.fullmatch(r"([\w-]+)=(.+)", one)
        patterns.setdefault(named[1] if named else "", []).append(named[2] if named else one)
    if "" in patterns and len(patterns) > 1:
        raise InputError(f"--corpus {patterns[''][0]} names no language, as others do; write it as NAME=PATH.")
    return {name: read_corpus(own, column, _READ_BYTES // len(patterns)) for name, own in patterns.items() if name}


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


def _split(texts: Sequence[str]) -> CorpusSample:
    """Nine tenths to learn from, and the last to judge by. In pieces, so that one long document serves too."""
    step = max(1, min(_PIECE_CHARACTERS, sum(map(len, texts)) // 10))
    pieces = [text[start : start + step] for text in texts for start in range(0, len(text), step)]
    ends = np.cumsum([len(piece) for piece in pieces])
    cut = int(np.searchsorted(ends, 0.9 * ends[-1]))
    return CorpusSample(pieces[:cut], within_budget(pieces[cut:], _HELD_OUT_BYTES))


def _trial(request: Request, mode: str) -> Built:
    """At a fixed size and whatever the model, so that tokenizers can be compared."""
    source, train = request.source, within_budget(request.texts.train, _TRIAL_BYTES)
    settings = TokenizerSettings.model_validate(
        {
            "mode": mode,
            "vocab_size": _TRIAL_TOKENS[mode] + (len(source) if mode == "extend" else 0),
            "pretokenizer": "marks" if cuts_at_marks(source, train) else "auto",
        }
    )
    return MODES[mode](Request(source, replace(request.texts, train=train), settings, surprisal=request.surprisal))


def _describe_trial(request: Request, target: Vocabulary) -> Json:
    return {
        "vocab_size": len(target),
        "bytes_per_token": round(bytes_per_token(target, request.texts.validation), 3),
        "saving": round(saving(request.source, target, request.texts.validation), 3),
    }


def _recommend(request: Request, trials: Json) -> Json:
    """What `auto` would do. `mode` is None where it would refuse."""
    try:
        found = choose_mode(request)
    except InputError as error:
        return {"mode": None, "text": str(error)}
    mode, possible = found["best"], trials.get("extend", {}).get("saving", 0)
    text = f"A run would choose {mode}, because {found['reason']}."
    if trial := found["modes"].get(mode):
        text += f" Expect about {trial['saved']:.0%} fewer tokens."
    elif possible >= WORTHWHILE_SAVING:
        text += f" With a size of your own, extend saved {possible:.0%} in a quick trial."
    if cuts_at_marks(request.source, request.texts.train):
        text += " The source cuts words at combining marks, so the trial set tokenizer.pretokenizer to marks."
    return {"mode": mode, "text": text}


def _first_bytes(texts: Iterable[str], room: int) -> list[str]:
    taken = []
    for raw in map(str.encode, texts):
        taken.append(raw[:room].decode(errors="ignore"))
        if (room := room - len(raw)) <= 0:
            break
    return taken


def _text_columns(path: Path) -> list[str]:
    records = read_records(path, format_of(path, "utf-8"), "utf-8", [])
    first = next((record for _, record in islice(records, 100) if isinstance(record, dict)), {})
    if isinstance(first.get("translation"), dict):
        first = first["translation"]
    return [name for name, value in first.items() if type(value) is str and name.lower() not in _NOT_LANGUAGES]
