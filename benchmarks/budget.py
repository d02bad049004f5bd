"""What a larger budget buys, beside mean initialization with ordinary training, and the source given that training."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ordinary_training import OrdinaryTraining
from plot import MEAN, OURS, SOURCE
from quality import TABLES as QUALITY
from runner import Bench, Benchmark, Case, Finished, Measured, digest, main, read_documents
from scoring import Scores

from tokengraft.pipeline.system.runtime import Runtime

_BUDGETS = [16_384 * 4**k for k in range(4)]
_CASES = {
    "SmolLM2": QUALITY["extend"].rows["SmolLM2 on Ukrainian"],
    "Granite": QUALITY["extend"].rows["Granite on German"],
}
_RATES = (1e-4, 3e-4, 1e-3, 3e-3)
_RATE = {("SmolLM2", MEAN): 3e-4, ("SmolLM2", SOURCE): 3e-4, ("Granite", MEAN): 3e-4, ("Granite", SOURCE): 3e-4}
"""Of the new tokens, in ordinary training. The table `budget-rates` tries the others on validation text."""
# 32,768 tokens.
_FINE_TUNE = {"max_steps": 64, "per_device_train_batch_size": 2, "max_length": 256, "learning_rate": 1e-4}
_FINE_TUNE_DOCUMENTS = 512


@dataclass(frozen=True)
class Point:
    case: Case
    series: str
    tokens: int
    rate: float | None = None


class Trained(NamedTuple):
    model: Path
    cpu_seconds: float
    run: Finished


def _trained(bench: Bench, point: Point) -> Trained:
    """The seconds leave out the corpus and the tokenizer, which every series shares."""
    case = point.case
    if point.series == OURS:
        run = bench.run(replace(case, settings=case.settings | {"train.tokens": point.tokens}))
        return Trained(run.model, run.cost("align", "init", "train").cpu_seconds, run)
    run = bench.run(replace(case, settings=case.settings | {"init.method": "retok"}), "init")
    source, is_source = Scores.of_source(bench, case), point.series == SOURCE
    model, seconds = (source.folder, 0.0) if is_source else (run.model, run.cost("align", "init").cpu_seconds)
    if not point.tokens:
        return Trained(model, seconds, run)
    training = OrdinaryTraining(
        source.folder, run.model, run.text("train"), source.vocabulary.start, run.precision, point.rate, is_source
    )
    model, more = training.until(point.tokens, _BUDGETS, bench.outputs / "ordinary-training")
    return Trained(model, seconds + more, run)


def _budget(bench: Bench, point: Point) -> Measured:
    model, seconds, run = _trained(bench, point)
    score = Scores.of_source(bench, point.case).of(model).bits_per_byte(bench.text(point.case.language))
    rate = f"{point.rate:g}" if point.rate and point.tokens else ""
    return Measured([score, round(seconds), rate], run.hardware)


def _rate(bench: Bench, point: Point) -> Measured:
    model, _, run = _trained(bench, point)
    return Measured([Scores.of_source(bench, point.case).of(model).bits_per_byte(run.text("validation"))], run.hardware)


def _fine_tune(bench: Bench, point: Point) -> Measured:
    model, _, run = _trained(bench, point)
    tuned = bench.outputs / "fine-tunes" / digest(model, _FINE_TUNE)
    if not tuned.exists():
        _sft(model, run, tuned)
    source, test = Scores.of_source(bench, point.case), bench.text(point.case.language)
    return Measured([source.of(folder).bits_per_byte(test) for folder in (model, tuned)], run.hardware)


def _sft(model: Path, run: Finished, out: Path) -> None:
    """The guide's continued pretraining, cut short. It is given only a sample, since it tokenizes all that it gets."""
    documents = read_documents(run.text("train"))
    rows = (json.dumps({"text": text}) for text in documents[:: max(1, len(documents) // _FINE_TUNE_DOCUMENTS)])
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as scratch:
        (text := Path(scratch, "text")).mkdir()
        (text / "train.jsonl").write_text("\n".join(rows))
        flags = _FINE_TUNE | {"packing": True, "packing_strategy": "wrapped", "shuffle_dataset": True}
        flags |= {"model_name_or_path": model, "dataset_name": text, "output_dir": Path(scratch, "model")}
        flags |= {"use_cpu": Runtime.choose().device.type == "cpu", "bf16": run.precision == "bf16"}
        flags |= {"activation_checkpointing": False, "save_strategy": "no"}
        line = [sys.executable, "-m", "trl.scripts.sft", *(f"--{flag}={value}" for flag, value in flags.items())]
        local = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(Path(scratch, "cache"))}
        subprocess.run(line, stdout=sys.stderr, env=os.environ | local, check=True)
        Path(scratch, "model").rename(out)


_POINTS = {
    f"{model}, {series}, {tokens:,} tokens": Point(case, series, tokens, _RATE.get((model, series)))
    for model, case in _CASES.items()
    for series in (OURS, MEAN, SOURCE)
    for tokens in [0] * (series == SOURCE) + _BUDGETS
}
_FIRST = {name.rpartition(", ")[0]: point for name, point in _POINTS.items() if point.tokens == _BUDGETS[0]}
TABLES = {
    "budget": Benchmark(["Budget", "Bits per byte", "CPU seconds", "Learning rate"], _POINTS, _budget),
    "budget-rates": Benchmark(
        ["Learning rate", "Bits per byte on validation text"],
        {f"{name}, {rate:g}": replace(one, rate=rate) for name, one in _FIRST.items() if one.rate for rate in _RATES},
        _rate,
    ),
    "fine-tune": Benchmark(
        ["Bits per byte", "Before the fine-tune", "After it"],
        {name: point for name, point in _FIRST.items() if point.series != SOURCE},
        _fine_tune,
    ),
}

if __name__ == "__main__":
    main(__doc__, TABLES)
