"""What each initializer, signal and export format needs, apart from their code so that planning imports no torch.

Raise an entry's version when its result changes: that is what makes cached artifacts stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, Literal

from tokengraft.pipeline.system.errors import InputError

Input = Literal["corpus", "retain", "parallel", "donor", "encoder", "start", "hypernetwork"]


@dataclass(frozen=True)
class Entry:
    code: str
    """`module:function`, under tokengraft.pipeline."""
    version: int = 1
    needs: tuple[Input, ...] = ()
    """Inputs it cannot work without."""
    uses: tuple[Input, ...] = ()
    """Inputs it reads if there are any."""
    signals: tuple[str, ...] = ()
    """For a method: the signals it reads besides `pieces`, which every method gets."""
    settings: tuple[str, ...] = ()
    """The dotted workflow keys that affect its result."""

    def load(self) -> Any:
        return resolve_name(f"tokengraft.pipeline.{self.code}")

    def reads(self, name: Input) -> bool:
        return name in self.needs or name in self.uses


SIGNALS = {
    "pieces": Entry("align.signal:align_pieces"),
    "neighbours": Entry(
        "align.neighbours:align_neighbours", needs=("encoder",), settings=("align.neighbours", "precision")
    ),
    "cooccurrence": Entry(
        "align.distributional:align_cooccurrence",
        needs=("corpus",),
        settings=("align.cooccurrence", "align.sample_mb", "seed"),
    ),
    "usage": Entry("align.distributional:align_usage", needs=("corpus",), settings=("align.sample_mb", "seed")),
    "translations": Entry(
        "align.translations:align_translations", needs=("parallel",), settings=("align.translations", "align.sample_mb")
    ),
    "containers": Entry("align.signal:align_containers"),
}

METHODS = {
    "fitted": Entry(
        "init.fitted.method:initialize",
        version=7,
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
    "random": Entry("init.baselines.spelling:random", settings=("seed",)),
    "mean": Entry("init.baselines.spelling:mean"),
    "retok": Entry("init.baselines.spelling:retok"),
    "vipi": Entry("init.baselines.spelling:vipi"),
    "morphological": Entry("init.baselines.spelling:morphological", signals=("containers",)),
    "tokenadapt": Entry(
        "init.baselines.similarity:tokenadapt", signals=("neighbours",), settings=("init.tokenadapt", "seed")
    ),
    "tokalign": Entry(
        "init.baselines.similarity:tokalign",
        signals=("cooccurrence",),
        settings=("align.cooccurrence.assignment", "seed"),
    ),
    "focus": Entry("init.baselines.similarity:focus", signals=("usage",), settings=("seed",)),
    "transtokenizer": Entry("init.baselines.similarity:transtokenizer", version=2, signals=("translations",)),
    "omp": Entry("init.baselines.similarity:omp", needs=("donor",), settings=("init.omp",)),
    "hypernetwork": Entry(
        "experimental.stored_hypernetwork:initialize",
        needs=("hypernetwork",),
        settings=("init.untie", "tokenizer.keep_size"),
    ),
}


def signals_of(method: str, further: Sequence[str] = ()) -> tuple[str, ...]:
    """`further` is init.signals, which only `fitted` reads."""
    return tuple(dict.fromkeys(("pieces", *METHODS[method].signals, *(further if method == "fitted" else ()))))


def needs_of(method: str, further: Sequence[str] = ()) -> set[Input]:
    """What the method and its signals cannot work without."""
    entries = (METHODS[method], *(SIGNALS[name] for name in signals_of(method, further)))
    return {need for entry in entries for need in entry.needs}


@dataclass(frozen=True)
class Exporter:
    """A format of `export --format` and of the workflow's `export`. Its code is `module:function`, under export/."""

    check: str
    """Given a folder and the workflow, refuses what it cannot hold: the source before a run, then the result."""
    write: str
    """Given the model's folder, a new folder, the `CardFacts` and `--quantize`. Returns a report."""
    packages: tuple[str, ...] = ()
    """Optional ones that it imports. The extra of the format's name installs them."""
    quantizations: tuple[str, ...] = ()
    adapter: Literal["beside", "merged"] | None = None
    """Where it puts a PEFT adapter, if it takes one."""
    narrows: str | None = None
    """A format of which it is a stricter kind. A run that declares this one is exported so under either name."""
    llama_cpp: bool = False
    """Whether the tokenizer must be one that llama.cpp can run."""


EXPORTERS = {
    "hf": Exporter("hf:check_hf", "hf:export_hf", adapter="beside"),
    "gguf": Exporter("gguf:check_gguf", "gguf:export_gguf", ("gguf",), quantizations=("q8_0",), llama_cpp=True),
    "vllm": Exporter("hf:check_vllm", "hf:export_hf", adapter="merged", narrows="hf"),
    "onnx": Exporter(
        "onnx:check_onnx", "onnx:export_onnx", ("onnx", "onnxruntime", "onnxscript"), quantizations=("int8",)
    ),
}


def load_exporter(name: str, part: Literal["check", "write"]) -> Any:
    if lacking := [package for package in EXPORTERS[name].packages if not find_spec(package)]:
        raise InputError(f"The format {name} needs {lacking[0]}; install it with `pip install 'tokengraft[{name}]'`.")
    return resolve_name(f"tokengraft.pipeline.export.{getattr(EXPORTERS[name], part)}")
