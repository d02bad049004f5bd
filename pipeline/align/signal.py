"""What a signal is given and gives back, and the signals that need only the tokens' spellings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.config.catalog import SIGNALS
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.read_only import Unmerger
from tokengraft.pipeline.vocab.shared import match_shared, pieces_in
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


@dataclass
class TokenizerPair:
    """Two vocabularies and the evidence for aligning them.

    Read only the inputs and workflow keys that your catalog entry declares: a step is given no others.
    """

    source: Vocabulary
    target: Vocabulary
    settings: Workflow
    texts: CorpusSample = field(default_factory=CorpusSample)
    encoder: Path | None = None
    source_vectors: Callable[[], np.ndarray] | None = None
    """The encoder's vectors for the source tokens, where they are cached."""

    @cached_property
    def shared(self) -> np.ndarray:
        """The source id of each target token, or -1."""
        return match_shared(self.source, self.target)

    @cached_property
    def new(self) -> np.ndarray:
        """Which target tokens are text that the source has no token for."""
        return (self.shared < 0) & (self.target.lengths > 0)

    @cached_property
    def extends(self) -> bool:
        """Whether the target is the source with tokens added, so that the old embeddings are to stay as they are."""
        drops_nothing = np.isin(np.flatnonzero(self.source.lengths), self.shared).all()
        return bool(drops_nothing) or self.settings.tokenizer.mode == "extend"

    @property
    def added(self) -> int:
        """The tokens that an extension adds. None are counted for any other change."""
        return int((self.shared < 0).sum()) if self.extends else 0

    @cached_property
    def unmerge(self) -> Unmerger | None:
        """Only where some new tokens are read-only and others are written, so that the LM head has to learn."""
        written = self.target.written
        return Unmerger(self.target) if written < len(self.target) and (self.shared[:written] < 0).any() else None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.target), len(self.source)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.choose(self.settings.device, self.settings.precision)


@dataclass(frozen=True)
class Signal:
    links: dict[str, Alignment]
    report: Json = field(default_factory=dict)


def compute_signal(name: str, pair: TokenizerPair) -> Signal:
    return SIGNALS[name].load()(pair)


def align_pieces(pair: TokenizerPair) -> Signal:
    """Each target token as the source tokenizer would spell it."""
    source, target, shared = pair.source, pair.target, pair.shared
    pieces = pieces_in(source, target, shared)
    new = shared < 0
    report = {
        "shared_tokens": int((~new).sum()),
        "new_tokens": int(new.sum()),
        "pieces_per_new_token": round(float(pieces.counts[new].mean()), 2) if new.any() else None,
        "tokens_without_pieces": int((pieces.counts == 0).sum()),
        "special_tokens": {
            target.label(i): source.label(shared[i]) if shared[i] >= 0 else None
            for i in target.special.nonzero()[0].tolist()
        },
    }
    return Signal({"pieces": pieces}, report)


def align_containers(pair: TokenizerPair) -> Signal:
    """The source tokens whose spelling contains each new token's."""
    new = {pair.target.tokens[i]: i for i in np.flatnonzero(pair.new).tolist()}
    rows: list[list[int]] = [[] for _ in range(len(pair.target))]
    for token, source in pair.source.index.items() if new else ():
        for target in {found for _, _, found in tokens_within(token, new)}:
            rows[target].append(source)
    containers = Alignment.from_lists(rows, len(pair.source))
    return Signal({"containers": containers}, {"tokens_with_containers": int((containers.counts > 0).sum())})


def tokens_within(raw: bytes, index: Mapping[bytes, int]) -> list[tuple[int, int, int]]:
    """The start, end and id of every occurrence of a token of `index`, by start and then by end."""
    return [
        (start, end, found)
        for start in range(len(raw))
        for end in range(start + 1, len(raw) + 1)
        if (found := index.get(raw[start:end])) is not None
    ]


def new_or_piece(pair: TokenizerPair, pieces: Alignment) -> np.ndarray:
    """Which target tokens are new, or spell a new one and so must give up some of their probability to it."""
    is_new = pair.shared < 0
    if pair.unmerge:
        is_new[pair.target.written :] = False
    return is_new | (np.isin(pair.shared, pieces.sources[is_new[pieces.targets]]) & ~pair.target.special)


@dataclass(frozen=True)
class Families:
    """The tokens that begin with the same source token, and so share the probability that it had."""

    numbers: Tensor
    """Each token's family."""
    shares: Tensor
    """Each token's share of its family's occurrences."""

    @classmethod
    def of(cls, pieces: Alignment, counts: Tensor) -> "Families":
        """A token with no pieces is a family of its own. `counts` are positive."""
        firsts = -1 - np.arange(len(counts))
        firsts[pieces.counts > 0] = pieces.sources[pieces.positions == 0]
        numbers = torch.from_numpy(np.unique(firsts, return_inverse=True)[1]).to(counts.device)
        return cls(numbers, counts / cls(numbers, counts).summed(counts))

    def summed(self, values: Tensor) -> Tensor:
        """For each token, the sum over its family."""
        return torch.zeros_like(values).index_add_(0, self.numbers, values)[self.numbers]

    def centred(self, rows: Tensor) -> Tensor:
        """Added to an LM head, these move probability within families, and to first order none between them."""
        return rows - self.summed(rows * self.shares[:, None])
