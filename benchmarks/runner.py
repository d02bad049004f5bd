"""What the benchmarks share: the folder that prepare.py builds, and runs of the command, scored by its `eval`."""

import argparse
import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokengraft.tasks.plan.preflight import preflight
from tokengraft.tasks.plan.request import read_request
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.store.artifacts import Store

Json = dict[str, Any]
SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA, GPT2 = "EleutherAI/pythia-70m", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
SIZES = {GRANITE: 100352, SMOL: 49152, PYTHIA: 50277}
NO_GRADIENT = {"train.tokens": 0}
COMMAND = [sys.executable, "-m", "tokengraft.cli"]


@dataclass(frozen=True)
class Result:
    name: str
    settings: Json
    model: Path
    stages: Json
    metrics: Json

    @property
    def scores(self) -> Json:
        """Of `model`, whether or not it was trained."""
        return self.metrics["trained"]

    @property
    def seconds(self) -> float:
        """Of align, init and train, when they were built."""
        return sum(self.stages[stage]["seconds"] for stage in ("align", "init", "train"))

    @property
    def gigabytes(self) -> float:
        """The peak of making the model."""
        return max(state["peak_memory_bytes"] for stage, state in self.stages.items() if stage != "eval") / 1e9


@dataclass(frozen=True)
class Bench:
    folder: Path
    outputs: Path

    def text(self, language: str, split: str = "test") -> Path:
        return self.folder / "corpora" / language / f"{split}.jsonl"

    def tokenizer(self, language: str) -> str:
        return GPT2 if language == "en" else str(self.folder / "tokenizers" / language)

    def adopting(self, model: str, language: str) -> Json:
        """Settings for the fixed tokenizer of a language; for English that is GPT-2's."""
        return self.learning(model, language) | {"tokenizer.mode": "adopt", "tokenizer.from": self.tokenizer(language)}

    def learning(self, model: str, language: str) -> Json:
        files = {"corpus.train": str(self.text(language, "train")), "corpus.test": str(self.text(language))}
        return {"model": model, "language": language, "tokenizer.mode": "replace", "eval.samples": 0} | files

    def command(self, *words: Any) -> Json:
        line = [*COMMAND, *map(str, words), "--outputs", str(self.outputs), "--json"]
        return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)

    def run(self, settings: Json) -> Result:
        name = f"{Path(settings['model']).name}-{settings['language']}-{digest(settings)}"
        described = self.command("run", *as_flags(settings), "--name", name)
        return Result(name, settings, Path(described["model"]).resolve(), described["stages"], described["metrics"])

    def bits_per_byte(self, result: Result, text: Path, model: str = "trained") -> float | str:
        """Of one of a run's models on other text, if there is any. Only `corpus` and `eval` run again."""
        if not text.exists():
            return ""
        return self.run(result.settings | {"corpus.test": str(text)}).metrics[model]["bits_per_byte"]


def announced(settings: Json) -> Json:
    """The estimate that a run would give with nothing cached."""
    with TemporaryDirectory() as outputs:
        (workflow,) = read_request(None, settings, "estimated").cells.values()
        return preflight(Run(Store(Path(outputs)), "estimated", workflow).plan, None)


def as_flags(settings: Json) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def read_documents(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    def timed() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(timed() for _ in range(repeats))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, each row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)


def main(description: str | None, *parts: Callable[[Bench], None]) -> None:
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("bench", type=Path, help="the folder that prepare.py builds")
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--outputs", type=Path, default=Path("outputs/benchmarks"))
    arguments = parser.parse_args()
    if not (arguments.bench / "corpora").is_dir():
        parser.error(f"{arguments.bench} has no corpora; run `python benchmarks/prepare.py {arguments.bench}` first")
    for name in arguments.only:
        by_name[name](Bench(arguments.bench.resolve(), arguments.outputs.resolve()))
