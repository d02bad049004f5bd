"""What the model benchmarks share: running the command, and scoring its result with the independent referee."""

import argparse
import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA, GPT2 = "EleutherAI/pythia-70m", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
COMMAND = [sys.executable, "-m", "tokengraft.cli"]


@dataclass(frozen=True)
class Result:
    name: str
    model: Path
    stages: Json

    @property
    def seconds(self) -> float:
        """Of align, init and train, when they were built."""
        return sum(self.stages[stage]["seconds"] for stage in ("align", "init", "train"))

    @property
    def gigabytes(self) -> float:
        return max(stage["peak_memory_bytes"] for stage in self.stages.values()) / 1e9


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
        return {"model": model, "language": language} | files

    def command(self, *words: Any) -> Json:
        line = [*COMMAND, *map(str, words), "--outputs", str(self.outputs), "--json"]
        return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)

    def run(self, settings: Json, until: str = "train") -> Result:
        name = f"{Path(settings['model']).name}-{settings.get('language')}-{_digest(settings)}"
        flags = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        described = self.command("run", *flags, "--name", name, "--until", until)
        return Result(name, Path(described["model"]).resolve(), described["stages"])

    def referee(self, model: Path | str, text: Path, quick: bool = True, newline: bool = False) -> Json:
        line = [sys.executable, str(self.folder.parent / "tools/referee.py"), str(model), str(text)]
        line += ["--newline"] * newline

        def score(*options: str) -> Json:
            return json.loads(subprocess.run([*line, *options], capture_output=True, check=True).stdout)

        full = self.remembered([str(model), str(text), "full"], None if quick else score)
        return full or self.remembered([str(model), str(text)], lambda: score("--quick"))

    def remembered(self, key: Any, measure: Callable[[], Json] | None) -> Json:
        """Kept in the outputs folder, so that a benchmark that was stopped goes on where it was."""
        path = self.outputs / "measurements" / f"{_digest(key)}.json"
        if measure and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text()) if path.exists() else {}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, each row as soon as it is measured."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )


def main(description: str | None, parts: dict[str, Callable[[Bench], None]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("bench", type=Path, help="holds corpora/ and tokenizers/, with tools/ and reference/ beside it")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--outputs", type=Path, default=Path("outputs/benchmarks"))
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](Bench(arguments.bench.resolve(), arguments.outputs.resolve()))
