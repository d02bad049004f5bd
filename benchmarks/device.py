"""Proves a device: every stage against the CPU's result, kill and resume, and the memory estimate.

The text is UA-GEC, from the demo's extra, so no network is needed once the models are fetched.
"""

import argparse
import multiprocessing
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import results
import torch
from runner import COMMAND, PYTHIA, SMOL, Json, announced, as_flags

from tokengraft import tasks
from tokengraft.pipeline.system.hardware import configure_libraries

_SMALL = {
    "language": "uk",
    "corpus.train": {"dataset": "ua-gec"},
    "corpus.max_mb": 1,
    "corpus.generated_tokens": 2048,
    "tokenizer.priced_tokens": 2048,
    "train.tokens": 2048,
    "eval.passages": 4,
    "eval.prompts": 2,
    "eval.samples": 0,
    "precision": "fp32",
}
_REPLACE = _SMALL | {"model": PYTHIA, "tokenizer.mode": "replace", "tokenizer.vocab_size": 2048}
_EXTEND = _SMALL | {"model": SMOL, "tokenizer.mode": "extend", "tokenizer.vocab_size": 49152 + 512, "eval.prompts": 0}


class Check(NamedTuple):
    title: str
    figure: float
    least: float
    most: float

    @property
    def passed(self) -> bool:
        return self.least <= self.figure <= self.most


def _near(title: str, found: float, wanted: float, share: float) -> Check:
    return Check(title, found / wanted, 1 - share, 1 + share)


def _fresh(work: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that peaks are its own and it leaves the device empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def _run(settings: Json, outputs: Path) -> Json:
    result = tasks.run({}, settings=settings, name="run", outputs=outputs)
    host = max(stage["peak_memory_bytes"] for stage in result["stages"].values())
    return result | {"peak_gb": (torch.cuda.max_memory_reserved() if settings["device"] != "cpu" else host) / 1e9}


def _score(result: Json, model: str = "trained") -> float:
    return result["metrics"][model]["bits_per_byte"]


def _against_cpu(title: str, found: Json, wanted: Json, share: float) -> Iterator[Check]:
    """Sampled text forks at the first rounding that differs, so the later stages cannot agree exactly."""
    yield _near(f"{title}: the source's score", _score(found, "source"), _score(wanted, "source"), share / 2)
    sizes = (result["metrics"]["trained"]["bytes_per_token"] for result in (found, wanted))
    yield _near(f"{title}: bytes per token", *sizes, share)
    yield _near(f"{title}: score after `init`", _score(found, "init"), _score(wanted, "init"), share)
    yield _near(f"{title}: score after `train`", _score(found), _score(wanted), share)


def _resumed(settings: Json, outputs: Path, unbroken: Json, devices: int) -> Iterator[Check]:
    """Killed as several FSDP ranks, if there are devices for them, and resumed as one process."""
    settings = settings | {"train.checkpoint_steps": 1}
    flags = as_flags(settings | {"train.processes": min(2, devices), "train.strategy": "fsdp"})
    line = [*COMMAND, "run", *flags, "--name", "run", "--outputs", str(outputs), "--force", "train"]
    with subprocess.Popen(line, stdout=sys.stderr) as command:
        while command.poll() is None and not any(outputs.glob("work/train-*/checkpoints/step-[2-9]")):
            time.sleep(0.02)
        command.kill()
    result = _fresh(_run, settings, outputs)
    training = result["stages"]["train"]
    yield Check("kill and resume: the step resumed from", training["resumed_from_step"], 2, 7)
    yield _near("kill and resume: score", _score(result), _score(unbroken), 0.002)


def checks(device: str, scratch: Path) -> Iterator[Check]:
    """The device is in no artifact's key, so each has its own outputs."""
    on_cpu, on_device, is_cpu = {"device": "cpu"}, {"device": device}, device == "cpu"
    found = _fresh(_run, _REPLACE | on_device, scratch / "replace")
    yield from _against_cpu("replace, fp32", found, _fresh(_run, _REPLACE | on_cpu, scratch / "cpu"), 0.02)
    yield from _resumed(_REPLACE | on_device, scratch / "replace", found, 2 if is_cpu else torch.cuda.device_count())

    settings = _EXTEND | on_device | {"precision": "bf16"}
    found = _fresh(_run, settings, scratch / "extend")
    yield from _against_cpu("extend, bf16", found, _fresh(_run, _EXTEND | on_cpu, scratch / "cpu"), 0.03)
    shutil.rmtree(scratch / "cpu")
    estimate = announced(settings, "eval")["memory" if is_cpu else "GPU memory"]
    yield Check("peak memory over the estimate", found["peak_gb"] / estimate, 0.7, 1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries the checks themselves")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here. `make test-gpu DEVICE=cpu` runs the same checks on the CPU.")
    configure_libraries()  # for the processes that do the work
    with TemporaryDirectory() as scratch:
        made = list(checks(device, Path(scratch)))
    results.record(
        f"device-{device}",
        ["Check", "Figure", "Limits", "Result"],
        ([one.title, one.figure, f"{one.least:g}–{one.most:g}", "pass" if one.passed else "FAIL"] for one in made),
        command=f"make test-gpu DEVICE={device}",
        hardware=results.hardware("fp32 and bf16", torch.cuda.get_device_name() if device == "cuda" else None),
    )
    sys.exit(not all(one.passed for one in made))


if __name__ == "__main__":
    main()
