"""Which texts have a say in the new tokens, and how much."""

import bz2
import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokengraft.pipeline.corpus.folder import FEWEST_HOLDERS, CorpusSample, Language, longest_document, opening
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Which texts have a say in the new tokens, and how much.

_MOST_HELD_OUT_BYTES = 2_000_000
_CONTENT_SAMPLE_BYTES = 400_000
_LOTS = 16


def size_in_bytes(texts: Sequence[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def within_budget(texts: Sequence[str], budget: float, seed: int = 0) -> Sequence[str]:
    """All of the documents if they fit, and if not a seeded sample, in which the longest and the last are cut short."""
    if size_in_bytes(texts) <= budget:
        return texts
    order, longest = np.random.default_rng(seed).permutation(len(texts)), longest_document(budget, len(texts))
    sample = [opening(texts[i], longest) for i in order]
    ends = np.cumsum([0, *(len(text.encode()) for text in sample)])
    whole = int(np.searchsorted(ends, budget, "right")) - 1
    # A part of a repeated document would count as another document.
    if whole == len(sample) or sample[whole] in sample[:whole]:
        return sample[:whole]
    return [*sample[:whole], *filter(None, [opening(sample[whole], int(budget - ends[whole]))])]


def warn_of_few_documents(texts: CorpusSample) -> None:
    if (count := len(set(texts.train))) < FEWEST_HOLDERS:
        log.warning(
            "A new token must occur in %d documents, so that it gives away no private text, and the corpus leaves "
            "only %d to train on; give more, or set corpus.documents to paragraph or line.",
            *(FEWEST_HOLDERS, count),
        )


def sample_texts(texts: CorpusSample, budget: float, seed: int) -> CorpusSample:
    """The texts within a budget of bytes, which the languages share equally."""
    each = budget / max(1, len(texts.languages))
    languages = {
        name: Language(within_budget(own.train, each, seed), _held_out(own.validation), own.weight)
        for name, own in texts.languages.items()
    }
    return replace(
        texts,
        train=within_budget(texts.train, budget, seed),
        validation=_held_out(texts.validation or texts.train),
        retain=within_budget(texts.retain, budget / 4, seed),
        retain_validation=_held_out(texts.retain_validation),
        languages=languages,
        is_sampled=texts.is_sampled or size_in_bytes(texts.train) > budget,
    )


def _held_out(texts: Sequence[str]) -> Sequence[str]:
    return within_budget(texts, _MOST_HELD_OUT_BYTES)


@dataclass(frozen=True)
class Mixture:
    """Groups of text: the voters, then the retained text, then the held-out text, which is only measured."""

    voters: Sequence[Sequence[str]]
    """The texts that choose merges: the training text as one, or for parity each language's."""
    retain: Sequence[str] = ()
    held_out: Sequence[str] = ()
    retain_share: float = 0.0
    known: Container[bytes] = ()
    """The source's tokens."""
    cut: Callable[[Sequence[str]], Sequence[str]] = list
    """Makes of documents the texts that are learned from."""
    never_first: Container[bytes] = ()
    """Tokens with which no merge may begin."""

    def lots(self) -> list[list[Sequence[str]]]:
        """Each group that is learned from, dealt into lots. A document's copies fall together, so a string that is in
        some number of lots is in at least as many documents."""
        numbers: dict[str, int] = {}
        groups: list[list[Sequence[str]]] = []
        for texts in (*self.voters, self.retain):
            lots: list[list[str]] = [[] for _ in range(_LOTS)]
            for text in texts:
                lots[numbers.setdefault(text, len(numbers)) % _LOTS].append(text)
            groups.append(list(map(self.cut, lots)))
        return groups

    def retain_weights(self) -> list[float]:
        """For each voter, what one retained byte must count for if retained text is to have its share."""
        odds = self.retain_share / (1 - self.retain_share) / max(1, size_in_bytes(self.retain))
        return [odds * size_in_bytes(texts) for texts in self.voters]

    def retained_vote(self, token: bytes, count: float, weight: float) -> float:
        """A small retained text, scaled up by `weight`, would make tokens of its accidents. So only repeats are scaled,
        and only of the source's tokens, which keep their trained rows, or of parts of characters."""
        if weight <= 1 or not count:
            return weight * count
        is_partial = "\ufffd" in token.decode(errors="replace")
        return 1 + weight * (count - 1) if is_partial or token in self.known else count

    def compressed_sizes(self) -> np.ndarray:
        """How much each voter's text says, as its compressed size, which varies far less by script than bytes do."""
        if len(self.voters) == 1:
            return np.ones(1)
        # Longer samples and repeated documents compress better, so the samples are of one size and have no repeats.
        distinct = [list(dict.fromkeys(texts)) for texts in self.voters]
        size = min(_CONTENT_SAMPLE_BYTES, *map(size_in_bytes, distinct))
        samples = ["\n".join(within_budget(texts, size)).encode() + b"\n" for texts in distinct]
        rates = np.array([len(bz2.compress(sample)) / len(sample) for sample in samples])
        return rates * [size_in_bytes(texts) for texts in self.voters]


# Text that a tokenizer reads as its unknown token. One token for a whole word looks like good compression.

_MOST_UNKNOWN = 0.05
_SAMPLE_BYTES = 200_000


def token_costs(vocabulary: Vocabulary, text: str) -> np.ndarray:
    """One for each token. An unknown one costs what fallback bytes would: a token for each byte that it hides."""
    encoding = vocabulary.tokenizer.encode(text, add_special_tokens=False)
    costs, offsets = np.ones(len(encoding), np.int64), encoding.offsets
    for i in np.flatnonzero(np.array(encoding.ids) == vocabulary.unknown):
        costs[i] = max(1, len(text[slice(*offsets[i])].encode()))
    return costs


def count_tokens(vocabulary: Vocabulary, texts: Sequence[str]) -> int:
    """With unknown tokens at their cost."""
    known, hidden = _count(vocabulary, texts)
    return known + hidden


def unknown_share(vocabulary: Vocabulary, texts: Sequence[str]) -> float:
    """Of the texts' bytes."""
    return _count(vocabulary, texts)[1] / max(1, size_in_bytes(texts))


def _count(vocabulary: Vocabulary, texts: Sequence[str]) -> tuple[int, int]:
    """The known tokens, and the bytes behind the others."""
    known = hidden = 0
    for text, ids in zip(texts, vocabulary.encode(texts), strict=True):
        is_unknown = ids == vocabulary.unknown
        known += len(ids) - int(is_unknown.sum())
        hidden += int(token_costs(vocabulary, text)[is_unknown].sum()) if is_unknown.any() else 0
    return known, hidden


def why_unteachable(source: Vocabulary, kind: str, texts: Sequence[str]) -> str | None:
    """A language model learns from the text itself. Any other has only its source's outputs to go by."""
    if kind in LANGUAGE_MODELS or source.unknown is None:
        return None
    if (share := unknown_share(source, within_budget(texts, _SAMPLE_BYTES))) <= _MOST_UNKNOWN:
        return None
    return (
        f"This model reads {share:.0%} of the text as {source.names[source.unknown]}, and a new tokenizer cannot mend "
        "that: a model of this kind is taught by its source's outputs, and the source never sees those characters. "
        "Start from a model that reads them, such as mT5 for T5 or XLM-R for BERT. Or set tokenizer.mode to extend "
        "and train.tokens to 0, which gives it the tokens, and fine-tune the export on labelled text of your own."
    )


def check_teachable(source: Vocabulary, kind: str, texts: Sequence[str]) -> None:
    if reason := why_unteachable(source, kind, texts):
        raise InputError(reason)
