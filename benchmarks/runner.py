"""What the benchmarks share: the folder that prepare.py builds, runs of the command, and measuring row by row."""

import argparse
import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow.parquet as pq
import results

from tokengraft.pipeline.config.workflow import STAGES

Json = dict[str, Any]
SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA, GPT2 = "EleutherAI/pythia-70m", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
COMMAND = [sys.executable, "-m", "tokengraft.cli"]
_ESTIMATE = re.compile(r"([\d.]+) GB (memory|GPU memory)|about ([\d.]+) (s|min|h)\b")
_SECONDS = {"s": 1, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Case:
    """A run on one of the benchmarks' corpora. In a setting, `{bench}` stands for their folder."""

    model: str
    language: str
    settings: Json

    def workflow(self, bench: Path) -> Json:
        files = {f"corpus.{split}": f"{{bench}}/corpora/{self.language}/{split}.jsonl" for split in ("train", "test")}
        given = {"model": self.model, "language": self.language} | files | self.settings
        return {key: one.format(bench=bench) if isinstance(one, str) else one for key, one in given.items()}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


@dataclass(frozen=True)
class Finished:
    """A run's folder."""

    folder: Path
    until: str = "eval"

    @property
    def model(self) -> Path:
        return (self.folder / "model").resolve()

    @property
    def precision(self) -> str:
        return self.read("run.json")["inputs"]["precision"]

    @cached_property
    def hardware(self) -> str:
        import torch

        return results.hardware(self.precision, torch.cuda.get_device_name() if torch.cuda.is_available() else None)

    def text(self, split: str) -> Path:
        return (self.folder / "corpus").resolve() / f"{split}.parquet"

    def read(self, name: str) -> Json:
        return json.loads((self.folder / name).read_bytes())

    def check(self) -> list[Json]:
        line = [*COMMAND, "check", self.folder.name, "--json", "--outputs", self.folder.parents[1]]
        return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=False).stdout)["checks"]

    def cost(self, *stages: str) -> Cost:
        """Of these stages, or of all that were asked for. A cached step counts for what it cost when it was built.

        The CPU seconds of `train` include the models that the run gave up.
        """
        stages = stages or STAGES[: STAGES.index(self.until) + 1]
        paths = {
            path.resolve() for pattern in ("*", "steps/*") for path in self.folder.glob(f"{pattern}/manifest.json")
        }
        manifests = [json.loads(path.read_bytes()) for path in paths]
        # The copy of the source's tokenizer has a manifest too, but is no step.
        steps = [one for one in manifests if "seconds" in one and one["stage"] in stages]
        seconds, cpu_seconds = (sum(step[key] for step in steps) for key in ("seconds", "cpu_seconds"))
        given_up = self.read("run.json")["inputs"]["retries"]["cpu_seconds"] if "train" in stages else 0
        return Cost(seconds, cpu_seconds + given_up, max(step["peak_memory_bytes"] for step in steps) / 1e9)


@dataclass(frozen=True)
class Bench:
    folder: Path
    outputs: Path
    asks_questions: bool = True

    def text(self, language: str, split: str = "test") -> Path:
        return self.folder / "corpora" / language / f"{split}.jsonl"

    def run(self, case: Case, until: str = "train") -> Finished:
        """`eval` takes half as long as all that comes before it, so by default it is left out."""
        settings = case.workflow(self.folder)
        name = f"{Path(case.model).name}-{case.language}-{digest(settings, until)}"
        command("run", *as_flags(settings), "--until", until, "--name", name, "--outputs", self.outputs)
        return Finished(self.outputs / "runs" / name, until)


def command(*words: object) -> None:
    """In a process of its own, so that its peak memory is its own."""
    subprocess.run([*COMMAND, *map(str, words)], stdout=sys.stderr, check=True)


def announced(settings: Json, until: str, *recipe: str) -> dict[str, float]:
    """The estimate that a run gives with nothing cached: GB of `memory` and of `GPU memory`, and `seconds`."""
    with TemporaryDirectory() as outputs:
        line = [*COMMAND, "run", *recipe, *as_flags(settings), "--until", until, "--dry-run", "--outputs", outputs]
        said = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    found = _ESTIMATE.findall(" ".join(said.partition("Estimate:")[2].split()))
    # The first of each is the estimate's.
    return {kind or "seconds": float(size or time) * _SECONDS.get(unit, 1) for size, kind, time, unit in found[::-1]}


def verdict(checks: Sequence[Json]) -> str:
    failed = dict.fromkeys(one["name"] for one in checks if one["passed"] is False)
    return f"fails {', '.join(failed)}" if failed else "passes"


def as_flags(settings: Json) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:12]


def read_documents(path: Path) -> list[str]:
    if path.suffix == ".parquet":
        return pq.read_table(path)["text"].to_pylist()
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]


class Measured(NamedTuple):
    cells: results.Cells
    hardware: str


@dataclass(frozen=True)
class Benchmark:
    """A table. Its first column names the rows, and `measure` fills the others from what `rows` holds for one."""

    header: Sequence[str]
    rows: Mapping[str, Any]
    measure: Callable[[Bench, Any], Measured]


def main(description: str | None, tables: Mapping[str, Benchmark]) -> None:
    listed = (f"  {name}: {', '.join(map(repr, table.rows))}" for name, table in tables.items())
    parser = argparse.ArgumentParser(
        description=description,
        epilog="\n".join(["tables and their rows:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("bench", type=Path, help="the folder that prepare.py builds")
    parser.add_argument("table", nargs="?", choices=tables, help="by default, all")
    parser.add_argument("rows", nargs="*", help="names, or patterns with *; by default, all")
    parser.add_argument("--no-f1", action="store_true", help="leave F1 empty; the same command without this adds it")
    parser.add_argument(
        "--outputs",
        type=Path,
        default=results.ROOT / "outputs/benchmarks" / results.COMMIT,
        help="where rows share their runs; by default a folder for each commit, so that no cached step is older code's",
    )
    given = parser.parse_args()
    if not (given.bench / "corpora").is_dir():
        parser.error(f"{given.bench} has no corpora; run `python benchmarks/prepare.py {given.bench}` first")
    picked = {one: [row for row in tables[given.table].rows if fnmatchcase(row, one)] for one in given.rows}
    if unknown := [pattern for pattern, rows in picked.items() if not rows]:
        parser.error(f"{given.table} has no row {unknown[0]!r}; --help lists them")
    bench = Bench(given.bench.resolve(), given.outputs.resolve(), not given.no_f1)
    for name in [given.table] if given.table else tables:
        table, line = tables[name], f"python benchmarks/{parser.prog} BENCH {name}"
        for row in [row for rows in picked.values() for row in rows] or table.rows:
            cells, hardware = table.measure(bench, table.rows[row])
            results.record(name, table.header, [[row, *cells]], command=line, hardware=hardware, among=list(table.rows))
