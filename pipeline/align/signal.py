"""What a signal is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path

import numpy as np

from tokengraft.pipeline.config.catalog import SIGNALS
from tokengraft.pipeline.config.graft import GraftSettings
from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


@dataclass
class Pairing:
    """Two vocabularies and the evidence for linking them.

    Read only the inputs and workflow keys that your catalog entry declares: the cache knows of no others.
    """

    source: Vocabulary
    target: Vocabulary
    settings: GraftSettings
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
        """Whether the target is the source with tokens added, so that the old input rows are to stay as they are."""
        drops_nothing = np.isin(np.flatnonzero(self.source.lengths), self.shared).all()
        return bool(drops_nothing) or self.settings.mode == "extend"

    @property
    def added(self) -> int:
        """The tokens that an extension adds. None are counted for any other change."""
        return int((self.shared < 0).sum()) if self.extends else 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.target), len(self.source)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.choose(self.settings.device, self.settings.precision)


@dataclass(frozen=True)
class Signal:
    links: dict[str, Links]
    report: Json = field(default_factory=dict)


def compute_signal(name: str, pairing: Pairing) -> Signal:
    return import_module(f"tokengraft.pipeline.align.{SIGNALS[name].module or name}").compute(pairing)
