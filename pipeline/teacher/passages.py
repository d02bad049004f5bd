"""Passages with what the source paid for each token, as they are stored. Reading them back needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokengraft.pipeline.system.files import Json, read_json, write_json

_FILE = "surprisal.json"


@dataclass(frozen=True)
class Passage:
    text: str
    ids: np.ndarray
    bits: np.ndarray
    """What each of the source's `ids` cost it."""


@dataclass(frozen=True)
class Surprisal:
    choosing: Sequence[Passage]
    held_out: Sequence[Passage]
    """For the estimate alone. On the text that chose the merges it is far too hopeful."""

    def save(self, folder: Path) -> None:
        def stored(one: Passage) -> Json:
            return {"text": one.text, "ids": one.ids.tolist(), "bits": one.bits.astype(float).round(2).tolist()}

        write_json(folder / _FILE, {name: list(map(stored, part)) for name, part in vars(self).items()})

    @classmethod
    def load(cls, folder: Path) -> "Surprisal":
        def passage(one: Json) -> Passage:
            return Passage(one["text"], np.array(one["ids"], np.int64), np.array(one["bits"]))

        return cls(**{name: list(map(passage, part)) for name, part in read_json(folder / _FILE).items()})
