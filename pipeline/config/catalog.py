"""What each initializer and signal needs, kept apart from their code so that planning does not import torch.

Method NAME is `initialize` in init/methods/NAME.py, and signal NAME is `compute` in align/NAME.py. Raise an entry's
version when its result changes: that is what makes cached artifacts stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Input = Literal["corpus", "retain", "parallel", "donor", "encoder", "start", "hypernetwork"]


@dataclass(frozen=True)
class Entry:
    version: int = 1
    needs: tuple[Input, ...] = ()
    """Inputs it cannot work without."""
    uses: tuple[Input, ...] = ()
    """Inputs it reads if there are any."""
    signals: tuple[str, ...] = ()
    """For a method: the signals it reads besides `pieces`, which every method gets."""
    settings: tuple[str, ...] = ()
    """The dotted workflow keys that affect its result."""
    module: str | None = None
    """For a signal whose file has another name."""

    def reads(self, name: Input) -> bool:
        return name in self.needs or name in self.uses


SIGNALS = {
    "pieces": Entry(),
    "neighbours": Entry(needs=("encoder",), settings=("align.neighbours", "precision")),
    "cooccurrence": Entry(needs=("corpus",), settings=("align.cooccurrence", "align.sample_mb", "seed")),
    "usage": Entry(needs=("corpus",), settings=("align.sample_mb", "seed"), module="fasttext_neighbours"),
    "translations": Entry(needs=("parallel",), settings=("align.translations", "align.sample_mb")),
    "containers": Entry(module="superstrings"),
}

METHODS = {
    "fitted": Entry(
        version=6,
        uses=("corpus", "retain", "donor", "start"),
        settings=(
            "init.untie",
            "init.signals",
            "tokenizer.keep_size",
            "corpus.retain_share",
            "align.sample_mb",
            "precision",
            "seed",
        ),
    ),
    "random": Entry(settings=("seed",)),
    "mean": Entry(),
    "retok": Entry(),
    "vipi": Entry(),
    "morphological": Entry(signals=("containers",)),
    "tokenadapt": Entry(signals=("neighbours",), settings=("init.tokenadapt", "seed")),
    "tokalign": Entry(signals=("cooccurrence",), settings=("align.cooccurrence.assignment", "seed")),
    "focus": Entry(signals=("usage",), settings=("seed",)),
    "transtokenizer": Entry(version=2, signals=("translations",)),
    "omp": Entry(needs=("donor",), settings=("init.omp",)),
    "hypernetwork": Entry(needs=("hypernetwork",), settings=("init.untie", "tokenizer.keep_size")),
}


def signals_of(method: str, further: Sequence[str] = ()) -> tuple[str, ...]:
    """`further` is init.signals, which only `fitted` reads."""
    return tuple(dict.fromkeys(("pieces", *METHODS[method].signals, *(further if method == "fitted" else ()))))


def needs_of(method: str, further: Sequence[str] = ()) -> set[Input]:
    """What the method and its signals cannot work without."""
    entries = (METHODS[method], *(SIGNALS[name] for name in signals_of(method, further)))
    return {need for entry in entries for need in entry.needs}
