"""Text as training reads it: flat files of token ids, or sentences for task models."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from textwrap import wrap

import numpy as np
import regex

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.folder import CorpusSample, read_texts, stream_training
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.vocab.chat import ChatEncoder, Conversation
from tokengraft.pipeline.vocab.files import load_vocabulary

_INDEX = "streams.json"
_DTYPE = np.dtype("<u4")
_VALIDATION_MB = 2
_COUNTED_TOKENS = 1 << 24

SENTENCES = "sentences.json"
_VALIDATION_SENTENCES = 128
_LONGEST = 400
_SHORTEST = 20
# Not after an initial or an ordinal.
_END = regex.compile(r"\n+|(?<=(?:\w{3}|\W)[.!?…।؟][\p{Pf}\"')]?)\s+(?!\p{Ll})|(?<=[。！？])")


@dataclass(frozen=True)
class TokenFiles:
    corpus: list[np.ndarray]
    """One stream for each language. A stream is documents end to end, each followed by the end token."""
    weights: list[float]
    retain: np.ndarray
    validation: np.ndarray
    conversations: Sequence[np.ndarray] = ()
    """Each through the chat template."""

    def openings(self) -> list[np.ndarray]:
        """As much of the corpus as is worth counting."""
        return [np.asarray(stream[: _COUNTED_TOKENS // len(self.corpus)], np.int64) for stream in self.corpus]

    def counts(self, tokens: int) -> np.ndarray:
        """Of each token, in the corpus's openings and in the replayed text's."""
        return np.bincount(np.concatenate([*self.openings(), self.retain[:_COUNTED_TOKENS]]), minlength=tokens)

    @classmethod
    def open(cls, folder: Path) -> "TokenFiles":
        def stream(name: str) -> np.ndarray:
            path = folder / f"{name}.tokens"
            return np.memmap(path, _DTYPE, "r") if path.stat().st_size else np.zeros(0, _DTYPE)

        index = read_json(folder / _INDEX)
        weights, ends = index["weights"], index.get("conversation_ends")
        corpus = [stream(f"corpus-{i}") for i in range(len(weights))]
        conversations = np.split(stream("chat"), ends[:-1]) if ends else []
        return cls(corpus, weights, stream("retain"), stream("validation"), conversations)


def write_token_files(
    tokenizer: Path,
    corpus: Path,
    retain: Path | None,
    settings: CorpusSettings,
    most: int,
    out: Path,
    conversations: Sequence[Conversation] = (),
    contexts: Sequence[str] = (),
) -> Json:
    """Up to about `most` tokens of each stream. Splits are shuffled, so a stream's opening is a fair sample.

    Terms' `contexts` are a stream of their own, which weighs as much as the corpus.
    """
    vocabulary = load_vocabulary(tokenizer)
    chat = ChatEncoder(vocabulary)
    weights: dict[str | None, float] = {name: one.weight for name, one in sorted(settings.languages.items())}
    names = {language: f"corpus-{i}" for i, language in enumerate(weights or [None])}
    written = dict.fromkeys([*names.values(), "retain", "validation"], 0)

    def append(name: str, documents: Sequence[str | Conversation]) -> None:
        texts = iter(vocabulary.encode([document for document in documents if isinstance(document, str)]))
        encoded = (next(texts) if isinstance(document, str) else chat.encode(document) for document in documents)
        ids = vocabulary.joined(encoded)
        with (out / f"{name}.tokens").open("ab") as file:
            written[name] += file.write(ids.astype(_DTYPE).tobytes()) // _DTYPE.itemsize

    def fill(
        batches: Iterable[tuple[str | None, Sequence[str | Conversation]]], streams: dict[str | None, str]
    ) -> None:
        for language, documents in batches:
            if written[streams[language]] < most:
                append(streams[language], documents)
            if all(written[name] >= most for name in streams.values()):
                return

    for name in written:
        append(name, [])
    fill(stream_training(corpus, settings), names)
    if retain:
        fill(stream_training(retain, settings), {None: "retain"})
    held = read_texts(corpus, None, None, settings, _VALIDATION_MB)
    append("validation", [held.conversations.get(text, text) for text in held.validation])
    index: Json = {"weights": list(weights.values()) or [1.0]}
    if contexts:
        written[name := f"corpus-{len(names)}"] = 0
        append(name, [contexts[i] for i in np.random.default_rng(0).permutation(len(contexts))])
        index["weights"].append(sum(index["weights"]))
    if conversations:
        encoded = [chat.encode(messages) for messages in conversations]
        np.concatenate(encoded).astype(_DTYPE).tofile(out / "chat.tokens")
        index["conversation_ends"] = np.cumsum([len(ids) for ids in encoded]).tolist()
        written["chat"] = index["conversation_ends"][-1]
    write_json(out / _INDEX, index)
    return {"tokens": written}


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
