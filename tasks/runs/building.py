"""Making one artifact: under its lock, watched, in a work folder that is published when whole."""

import errno
import logging
import os
import re
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from tokengraft.pipeline.system.errors import InputError, Unavailable, first_line, redact
from tokengraft.pipeline.system.files import Json, write_json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.system.progress import listener
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.steps.inputs import check_unchanged
from tokengraft.tasks.steps.step import Job, Step
from tokengraft.tasks.store.artifacts import LOG, REPORT, WorkFolder

log = logging.getLogger(__name__)

# Errors as one sentence that names the cause and the mend, with no secret in it.

# Libraries in Rust and C++ pass the system's errors on as text.
_FULL = re.compile(r"No space left|Disk quota|File too large|file write failed|unexpected pos", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc|Unable to allocate", re.IGNORECASE)
_SAVES_MEMORY = {
    "tokenizer": "lower tokenizer.sample_mb",
    "signal": "lower align.sample_mb",
    "init": "lower tokenizer.vocab_size, or set precision to bf16",
    "train": "lower train.batch_size or train.sequence_length, set train.gradient_checkpointing, "
    "or set precision to bf16",
}
"""By kind of step."""


def explain(error: BaseException, kind: str = "") -> str:
    """`kind` is that of the step which failed."""
    return redact(_explain(error, kind))


def is_system_fault(error: BaseException) -> bool:
    """The machine's fault and not the input's, even where a reader has reported it as bad input."""
    return _system_cause(error) is not None


def _explain(error: BaseException, kind: str) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    if cause := _system_cause(error, kind):
        return cause
    if isinstance(error, InputError | FloatingPointError | ChildProcessError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return f"{error.filename} is read-only or not yours ({error.strerror}); allow writing, or set --outputs."
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} or its folder does not exist; check the path."
    return f"{type(error).__name__}: {first_line(error)}."


def _system_cause(error: BaseException | None, kind: str = "") -> str | None:
    while error:
        text = "" if isinstance(error, InputError) else str(error)
        if _FULL.search(text):
            return f"The disk is full ({first_line(error)}); free some space, perhaps with `tokengraft gc`."
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
            mend = _SAVES_MEMORY.get(kind, "free some, or set precision to bf16")
            return f"The machine ran out of memory; {mend}."
        error = error.__cause__
    return None


# What is kept of a step as it runs: its log, its warnings, its time and its peak memory.

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_CENSUS = 20


@dataclass
class Observed:
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0


class _Log(logging.Handler):
    def __init__(self, path: Path, notes: list[str]) -> None:
        super().__init__()
        self.path, self.notes = path, notes
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and (note := redact(record.getMessage())) not in self.notes:
            self.notes.append(note)
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(redact(self.format(record)) + "\n")


@contextmanager
def monitor(log: Path) -> Iterator[Observed]:
    observed, logger = Observed(), logging.getLogger("tokengraft")
    handler, level, finished = _Log(log, observed.notes), logger.level, threading.Event()
    watcher = threading.Thread(target=_watch_memory, args=(observed, finished), daemon=True)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    began, cpu_before = time.perf_counter(), _cpu_seconds()
    watcher.start()
    try:
        with warnings.catch_warnings():
            # Libraries' warnings are for us, not for users.
            warnings.showwarning = lambda message, category, *_, **__: logger.info("%s: %s", category.__name__, message)
            yield observed
    finally:
        observed.seconds = round(time.perf_counter() - began, 2)
        observed.cpu_seconds = round(_cpu_seconds() - cpu_before, 2)
        finished.set()
        watcher.join()
        logger.removeHandler(handler)
        logger.setLevel(level)


def _cpu_seconds() -> float:
    """User and system time, with that of the child processes that have ended."""
    return sum(os.times()[:4])


def _watch_memory(observed: Observed, finished: threading.Event) -> None:
    """Sampled, because the system's own peak is the whole process's and never falls."""
    process = psutil.Process()
    while True:
        family = [process, *process.children(recursive=True)]
        for _ in range(_SAMPLES_PER_CENSUS):
            with suppress(psutil.Error):
                used = sum(member.memory_info().rss for member in family)
                observed.peak_memory_bytes = max(observed.peak_memory_bytes, used)
            if finished.wait(_SAMPLE_SECONDS):
                return


# Making one artifact: under its lock, in a work folder that is published when whole, or records the failure.

_OWN_MODELS = ("init", "probe", "train", "hypernetwork")
"""The other steps share theirs."""
_LIBRARIES = ("tokengraft", "torch", "transformers", "tokenizers", "datasets", "accelerate", "numpy")
_version = cache(metadata.version)  # which parses a package's whole description


def build_step(plan: Plan, step: Step, run: str, invocation: str) -> None:
    """The manifest names the run and the invocation that asked, so that each can tell what it found cached."""
    key = plan.key(step)
    assert key, "the scheduler runs parents first"
    work = plan.store.work_folder(key)
    with plan.store.locks.hold(work.lock, lambda: listener.get()("waiting for another run", 0, 1)):
        if plan.artifact(step):
            return
        plan.store.free_work(work)
        try:
            work.failure.unlink(missing_ok=True)
            manifest = _make(plan, step, work, run)
            plan.store.publish(key, manifest | {"built_by": {"run": run, "invocation": invocation}})
        except BaseException as error:
            shutil.rmtree(work.out, ignore_errors=True)  # first, since the disk may be full
            with suppress(OSError):
                write_json(work.failure, describe_failure(error, step) | {"left": work.left(plan.store.hashes)})
            raise
        finally:
            give_back_memory(cycles=step.kind in _OWN_MODELS)


def describe_failure(error: BaseException, step: Step) -> Json:
    return {
        "error": explain(error, step.kind),
        "bad_input": isinstance(error, InputError) and not (isinstance(error, Unavailable) or is_system_fault(error)),
        "interrupted": isinstance(error, KeyboardInterrupt),
        "time": time.time(),
    }


def job_for(plan: Plan, step: Step, work: WorkFolder, run: str) -> Job:
    parents = {alias: found.folder for alias, need in step.parents.items() if (found := plan.artifact(need.step))}
    return Job(step, plan.inputs, parents, work.out, work.checkpoints, plan.store.runs / run)


def _make(plan: Plan, step: Step, work: WorkFolder, run: str) -> Json:
    shutil.rmtree(work.out, ignore_errors=True)
    work.out.mkdir()
    with monitor(work.log) as observed:
        log.info("%s began, with %s", step.name, step.settings)
        try:
            report = step.build(job_for(plan, step, work, run))
        except BaseException:
            log.exception("%s stopped", step.name)
            raise
        log.info("%s is done", step.name)
    check_unchanged(plan.inputs, plan.store.hashes, step.inputs)
    write_json(work.out / REPORT, report)
    shutil.copyfile(work.log, work.out / LOG)
    return {
        "stage": step.stage,
        "ingredients": plan.ingredients(step),
        "notes": observed.notes,
        "seconds": observed.seconds,
        "cpu_seconds": observed.cpu_seconds,
        "peak_memory_bytes": observed.peak_memory_bytes,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": _library_versions(),
    }


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        if name in sys.modules:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = _version(name)
    return versions
