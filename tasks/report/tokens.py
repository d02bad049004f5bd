"""A run's tokens as the report shows them: which are new, how they cut its text, and where loss remains."""

import base64
import math
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import regex

from tokengraft.pipeline.config.catalog import SIGNALS
from tokengraft.pipeline.corpus.folder import opening, read_groups, read_test, read_test_by_language, sizes_of
from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.hub.model_config import SPM_FILES, translator_class
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.alignment import Alignment, load_alignments
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.steps.evaluate import TOKEN_COSTS
from tokengraft.tasks.steps.init import WEIGHTS

# tokens.js spells a search the same way.
_BLANKS = {" ": "␣", "\n": "⏎", "\t": "⇥"}
_UNSEEN = {"Cc", "Cf", "Cs", "Zs", "Zl", "Zp"}
# Controls, and the marks that reorder the text around them. Joiners stay: Persian and Indic spelling needs them.
_DISRUPTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STRAY_BYTES = range(0xDC80, 0xDD00)  # as surrogateescape decodes them
_SAMPLE_BYTES = 1_000_000
_SENTENCES = 3
_SENTENCE_BYTES = 220
_CURVE_PASSAGES, _CURVE_POINTS = 100, 40
_BANDS = {"never": 0, "1–9": 1, "10–99": 10, "100–999": 100, "1,000+": 1000}
_WORST = 12
_MOST_PER_CELL = 4
_BUDGET_BYTES = 9_000_000
_BYTES_PER_ENTRY = 5.4  # packed and in base64, when ids and values are as good as random
_BYTES_PER_PIECE = 3.4
_HUNDREDTHS = 100
WEIGHT_TITLES = {"input": "embedding weights", "head": "LM head weights"}


def readable(text: str) -> str:
    """Running text, which can then neither hide nor reorder what stands beside it. The templates escape HTML."""
    return _DISRUPTIVE.sub(lambda match: _code(match[0]), text)


def token_label(raw: bytes) -> str:
    """A token by itself, with every byte visible."""
    text = raw.decode(errors="surrogateescape").replace(" ", _BLANKS[" "])
    if not text.isprintable():
        text = "".join(_BLANKS.get(c) or (_code(c) if unicodedata.category(c) in _UNSEEN else c) for c in text)
    return "◌" + text if text and unicodedata.category(text[0]).startswith("M") else text


def labels_of(vocabulary: Vocabulary, ids: Sequence[int]) -> list[str]:
    return [token_label(_bytes_of(vocabulary, i)) for i in ids]


@dataclass
class Stretch:
    """Text that cannot be cut without breaking a character or a cluster, and the tokens that spell it."""

    first: int
    """The place of its first token in the sentence."""
    tokens: list[bytes]

    @property
    def text(self) -> str:
        return b"".join(self.tokens).decode(errors="surrogateescape")

    @property
    def labels(self) -> list[str]:
        return [token_label(token) for token in self.tokens]


def stretches(vocabulary: Vocabulary, text: str) -> list[Stretch]:
    tokens = [_bytes_of(vocabulary, i) for i in vocabulary.encode([text])[0]]
    clusters = regex.findall(r"\X", b"".join(tokens).decode(errors="surrogateescape"))
    cuts = {0, *accumulate(len(cluster.encode(errors="surrogateescape")) for cluster in clusters)}
    found: list[Stretch] = []
    for place, (token, end) in enumerate(zip(tokens, accumulate(map(len, tokens)), strict=True)):
        if token and end - len(token) in cuts:
            found.append(Stretch(place, [token]))
        elif token:
            found[-1].tokens.append(token)
    return found


@dataclass
class TokenUsage:
    """For a run whose `tokenizer` stage is done."""

    record: Record
    target: Vocabulary

    @cached_property
    def source(self) -> Vocabulary | None:
        """None if it is out of reach, or if only transformers could read it."""
        try:
            folder = self.record.source_folder()
            is_plain = folder and ((folder / "tokenizer.json").exists() or translator_class(folder) in SPM_FILES)
            return read_vocabulary(folder) if folder and is_plain else None
        except (InputError, OSError):
            return None

    @cached_property
    def alignments(self) -> dict[str, Alignment]:
        """By title: the signals, then the weights that `init` gave to the source's embeddings."""
        aligned, initialized = self.record.artifact("align"), self.record.artifact("init")
        signals = load_alignments(aligned.folder) if aligned else {}
        weights = load_alignments(initialized.folder / WEIGHTS) if initialized else {}
        signals = {name.replace("cooccurrence", "co-occurrence"): signals[name] for name in SIGNALS if name in signals}
        return signals | {title: weights[side] for side, title in WEIGHT_TITLES.items() if side in weights}

    @cached_property
    def is_new(self) -> np.ndarray:
        if self.source:
            return match_shared(self.source, self.target) < 0
        # A shared token is its own one piece.
        return self.alignments["pieces"].counts != 1 if "pieces" in self.alignments else np.ones(len(self.target), bool)

    @cached_property
    def sample(self) -> list[str]:
        """The start of the training text, which is shuffled."""
        corpus = self.record.artifact("corpus")
        table = next(read_groups(corpus.folder / "train.parquet"), None) if corpus else None
        if table is None:
            return []
        count = max(1, int(np.searchsorted(sizes_of(table).cumsum(), _SAMPLE_BYTES)))
        return [opening(text, _SAMPLE_BYTES) for text in table["text"][:count].to_pylist()]

    @cached_property
    def frequencies(self) -> np.ndarray:
        """Of each token in `sample`."""
        return self.count(self.sample)

    def count(self, texts: list[str]) -> np.ndarray:
        ids = np.concatenate([np.zeros(0, np.int64), *self.target.encode(texts)])
        return np.bincount(ids, minlength=len(self.target))

    @cached_property
    def test(self) -> list[str]:
        corpus = self.record.artifact("corpus")
        return read_test(corpus.folder) if corpus else []

    def sentences(self) -> list[Json]:
        """Held-out text as each tokenizer cuts it."""
        corpus, generated = self.record.artifact("corpus"), self.record.artifact("generated")
        retain = self.record.artifact("retain") or (generated if generated != corpus else None)
        languages = read_test_by_language(corpus.folder) if corpus and self.record.workflow.corpus.languages else {}
        texts = [(name, documents, 1) for name, documents in languages.items()] or [("", self.test, _SENTENCES)]
        texts += [("retained text", read_test(retain.folder), 1)] if retain else []
        return [
            {"title": title, "sides": self.cuts(text)}
            for title, documents, count in texts
            for text in choose_passages(documents, count, _SENTENCE_BYTES)
        ]

    def cuts(self, text: str) -> dict[str, list[Stretch]]:
        return {side: stretches(own, text) for side, own in (("old", self.source), ("new", self.target)) if own}


def compression_curve(usage: TokenUsage) -> Json:
    """Bytes per token by vocabulary size.

    It is the curve that chose an automatic size, or else what fewer merges would have made of held-out text.
    """
    record, target = usage.record, usage.target
    if stored := record.read("tokenizer", "curve.json"):
        points = [(point["vocab_size"], point["bytes_per_token"]) for point in stored["points"]]
        source = record.read("tokenizer")["source"]["bytes_per_token"]
        return {"points": points, "chosen": stored["chosen"], "source": source, "automatic": True}
    passages = choose_passages(usage.test, _CURVE_PASSAGES)
    size, counts = sum(len(text.encode()) for text in passages), usage.count(passages)
    savings = merge_savings(target, counts)
    if record.workflow.tokenizer.mode == "extend":
        savings = savings[max(0, len(savings) - int(usage.is_new.sum())) :]
    if not (len(savings) and counts.sum()):
        return {}
    sizes = np.unique(np.geomspace(len(target) - len(savings), len(target), _CURVE_POINTS).round().astype(int))
    tokens = counts.sum() + np.append(0, savings[::-1].cumsum())[len(target) - sizes]
    return {
        "points": list(zip(sizes.tolist(), (size / tokens).tolist(), strict=True)),
        "chosen": len(target),
        "source": size / max(1, sum(map(len, usage.source.encode(passages)))) if usage.source else None,
        "automatic": False,
    }


def merge_savings(vocabulary: Vocabulary, counts: np.ndarray) -> np.ndarray:
    """The tokens that each merge saved, in the merges' order, on a text with these counts. Empty unless it is BPE.

    Of several merges that make one token, the first gets the credit.
    """
    model = vocabulary.definition["model"]
    prefix = model.get("continuing_subword_prefix") or ""
    parts: dict[str, tuple[str, str]] = {}
    for left, right in model.get("merges", []):
        parts.setdefault(left + right.removeprefix(prefix), (left, right))
    made = dict.fromkeys(parts, 0)
    # Each use of a token is also a use of the merges that made its halves.
    waiting = [(vocabulary.names[i], int(counts[i])) for i in np.flatnonzero(counts)]
    while waiting:
        name, count = waiting.pop()
        if name in parts:
            made[name] += count
            waiting += [(half, count) for half in parts[name] if half != name]
    return np.fromiter(made.values(), np.int64, len(made))


def remaining_loss(usage: TokenUsage) -> Json:
    """By kind of token, by frequency, and the worst tokens."""
    (counts, bits), (_, initial) = _token_bits(usage), _token_bits(usage, "init")
    sizes = counts * usage.target.lengths
    if not (sizes.any() and bits.any()):
        return {}

    def rows(groups: dict[str, np.ndarray]) -> list[Json]:
        return [
            {
                "name": name,
                "tokens": int(counts[members].sum()),
                "text_share": sizes[members].sum() / sizes.sum(),
                "loss_share": bits[members].sum() / bits.sum(),
                "init": initial[members].sum() / sizes[members].sum(),
                "trained": bits[members].sum() / sizes[members].sum(),
            }
            for name, members in groups.items()
            if sizes[members].any()
        ]

    bands = np.digitize(usage.frequencies, list(_BANDS.values())) - 1
    # One unlucky place says little about a token.
    candidates = np.flatnonzero(counts >= min(2, counts.max()))
    worst = candidates[np.argsort(-bits[candidates] / counts[candidates], kind="stable")[:_WORST]].tolist()
    return {
        "by_kind": rows({"shared": ~usage.is_new, "new": usage.is_new}),
        "by_frequency": rows({name: bands == i for i, name in enumerate(_BANDS)}),
        "worst": [
            {
                "label": label,
                "kind": "new" if usage.is_new[i] else "shared",
                "count": int(counts[i]),
                "init": initial[i] / counts[i],
                "trained": bits[i] / counts[i],
            }
            for i, label in zip(worst, labels_of(usage.target, worst), strict=True)
        ],
    }


def token_table(usage: TokenUsage) -> Json:
    """Packed in columns for tokens.js, which draws only the rows in view."""
    target, source = usage.target, usage.source
    alignments = {title: part.keep(usage.is_new[part.targets]) for title, part in usage.alignments.items()}
    alignments = {title: part for title, part in alignments.items() if len(part.sources)}
    counts, bits = _token_bits(usage)
    columns = {
        "labels": _pack_lines(labels_of(target, range(len(target)))),
        "sourceLabels": _pack_lines(labels_of(source, range(len(source))) if source and alignments else []),
        "isNew": _pack_numbers(usage.is_new),
        "frequency": _pack_numbers(usage.frequencies),
        "bits": _pack_numbers(np.where(counts, np.rint(_HUNDREDTHS * bits / np.maximum(counts, 1)), -1)),
    }
    most = _entries_per_cell(alignments, _BUDGET_BYTES - sum(map(len, columns.values())))
    packed = [_pack_alignment(part, None if title == "pieces" else most) for title, part in alignments.items()]
    return {
        "data": columns | {"alignments": packed},
        "titles": list(alignments),
        "most_per_cell": most,
        "new_tokens": int(usage.is_new.sum()),
        "is_scored": bool(counts.any()),
    }


def _code(character: str) -> str:
    return f"⟨{ord(character) - 0xDC00:02X}⟩" if ord(character) in _STRAY_BYTES else f"⟨U+{ord(character):04X}⟩"


def _bytes_of(vocabulary: Vocabulary, i: int) -> bytes:
    return vocabulary.names[i].encode() if vocabulary.special[i] else vocabulary.tokens[i]


def _token_bits(usage: TokenUsage, model: str = "trained") -> tuple[np.ndarray, np.ndarray]:
    """Each token's count in the scored passages, and the bits that they cost in all. Zeros before `eval`."""
    counts, bits = np.zeros(len(usage.target), np.int64), np.zeros(len(usage.target))
    if costs := usage.record.read("eval", TOKEN_COSTS).get(model):
        counts[costs["ids"]], bits[costs["ids"]] = costs["counts"], np.array(costs["nats"]) / math.log(2)
    return counts, bits


def _entries_per_cell(alignments: dict[str, Alignment], room: float) -> int:
    """As many as the page has room for."""
    room -= _BYTES_PER_PIECE * len(alignments["pieces"].sources) if "pieces" in alignments else 0
    counts = [part.counts for title, part in alignments.items() if title != "pieces"]
    for most in range(_MOST_PER_CELL, 1, -1):
        if _BYTES_PER_ENTRY * sum(np.minimum(own, most).sum() for own in counts) <= room:
            return most
    return 1


def _pack_alignment(part: Alignment, most: int | None) -> Json:
    """The strongest of each row, or with no limit all of them in their order and without values."""
    packed = {}
    if most:
        strength = np.abs(part.values).astype(np.float64)
        # One key that keeps rows apart sorts many times faster than two.
        order = np.argsort(part.targets - strength / (2 * strength.max() or 1), kind="stable")
        part = Alignment(part.offsets, part.sources[order], part.values[order], part.source_size).first(most)
        packed["values"] = _pack_numbers(np.rint(_HUNDREDTHS * part.values))
    return packed | {"counts": _pack_numbers(part.counts), "sources": _pack_numbers(part.sources)}


def _pack_numbers(numbers: np.ndarray) -> str:
    """As int32: every first byte, then every second, and so on, which compresses far better."""
    return _pack(numbers.astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes())


def _pack_lines(lines: list[str]) -> str:
    return _pack("\n".join(lines).encode())


def _pack(raw: bytes) -> str:
    return base64.b64encode(zlib.compress(raw, 4)).decode()
