"""Making one artifact: under its lock and watched, in a work folder that is published or else records the failure."""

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
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from tokengraft.pipeline.system.errors import InputError, Unavailable, first_line, redact
from tokengraft.pipeline.system.files import write_json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.system.progress import listener
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.steps.inputs import check_unchanged
from tokengraft.tasks.steps.step import Job, Step
from tokengraft.tasks.store.artifacts import LOG, REPORT, Failure, Manifest, WorkFolder

log = logging.getLogger(__name__)

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_OWN_MODELS = ("init", "probe", "train", "hypernetwork")
"""The other steps share theirs."""
_LIBRARIES = ("tokengraft", "torch", "transformers", "tokenizers", "datasets", "accelerate", "numpy")
_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_CENSUS = 20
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


def build_step(plan: Plan, step: Step, run: str, invocation: str) -> None:
    """The manifest names the run and the invocation that asked, so that each can tell what it found cached."""
    key, ingredients = plan.key(step), plan.ingredients(step)
    assert key and ingredients, "the scheduler runs parents first"
    work = plan.store.work_folder(key)
    with plan.store.locks.hold(work.lock, lambda: listener.get()("waiting for another run", 0, 1)):
        if plan.artifact(step):
            return
        plan.store.free_work(work)
        try:
            work.failure.unlink(missing_ok=True)
            made = Manifest(stage=step.stage, ingredients=ingredients, built_by={"run": run, "invocation": invocation})
            plan.store.publish(key, made | _make(plan, step, work, run))
        except BaseException as error:
            shutil.rmtree(work.out, ignore_errors=True)  # first, since the disk may be full
            with suppress(OSError):
                write_json(work.failure, describe_failure(error, step) | {"left": work.left(plan.store.hashes)})
            raise
        finally:
            give_back_memory(cycles=step.kind in _OWN_MODELS)


def job_for(plan: Plan, step: Step, work: WorkFolder, run: str) -> Job:
    parents = {alias: found.folder for alias, one in step.parents.items() if (found := plan.artifact(one.step))}
    return Job(step, plan.inputs, parents, work.out, work.checkpoints, plan.store.runs / run)


def describe_failure(error: BaseException, step: Step) -> Failure:
    return Failure(
        error=explain(error, step.kind),
        bad_input=isinstance(error, InputError) and not (isinstance(error, Unavailable) or _system_fault(error)),
        interrupted=isinstance(error, KeyboardInterrupt),
        time=time.time(),
    )


def explain(error: BaseException, kind: str = "") -> str:
    """One sentence that names the cause and the mend, with no secret in it. `kind` is that of the step which failed."""
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    if fault := _system_fault(error, kind):
        return redact(fault)
    if isinstance(error, InputError | FloatingPointError | ChildProcessError):
        return redact(str(error))
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return redact(
            f"{error.filename} is read-only or not yours ({error.strerror}); allow writing, or set --outputs."
        )
    if isinstance(error, FileNotFoundError) and error.filename:
        return redact(f"{error.filename} or its folder does not exist; check the path.")
    return redact(f"{type(error).__name__}: {first_line(error)}.")


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    is_users = isinstance(error, InputError | OSError) and not isinstance(error, ChildProcessError)
    return BAD_INPUT if is_users and not _system_fault(error) else FAILED


def _system_fault(error: BaseException | None, kind: str = "") -> str | None:
    """The machine's fault and not the input's, even where a reader has reported it as bad input."""
    while error:
        text = "" if isinstance(error, InputError) else str(error)
        if _FULL.search(text):
            return f"The disk is full ({first_line(error)}); free some space, perhaps with `tokengraft gc`."
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
            return f"The machine ran out of memory; {_SAVES_MEMORY.get(kind, 'free some, or set precision to bf16')}."
        error = error.__cause__
    return None


def _make(plan: Plan, step: Step, work: WorkFolder, run: str) -> Manifest:
    shutil.rmtree(work.out, ignore_errors=True)
    work.out.mkdir()
    with _watched(work.log) as observed:
        log.info("%s began, with %s", step.name, step.ingredients["settings"])
        try:
            report = step.build(job_for(plan, step, work, run))
        except BaseException:
            log.exception("%s stopped", step.name)
            raise
        log.info("%s is done", step.name)
    check_unchanged(plan.inputs, plan.store.hashes, step.inputs)
    write_json(work.out / REPORT, report)
    shutil.copyfile(work.log, work.out / LOG)
    libraries = {name: version for name in _LIBRARIES if name in sys.modules and (version := _version(name))}
    return observed | Manifest(created=datetime.now(UTC).isoformat(timespec="seconds"), libraries=libraries)


@cache  # since it parses a package's whole description
def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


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
def _watched(path: Path) -> Iterator[Manifest]:
    """Logs to `path`, and fills in the warnings, the time and the peak memory."""
    observed, logger = Manifest(notes=[], peak_memory_bytes=0), logging.getLogger("tokengraft")
    handler, level, finished = _Log(path, observed["notes"]), logger.level, threading.Event()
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
        observed["seconds"] = round(time.perf_counter() - began, 2)
        observed["cpu_seconds"] = round(_cpu_seconds() - cpu_before, 2)
        finished.set()
        watcher.join()
        logger.removeHandler(handler)
        logger.setLevel(level)


def _cpu_seconds() -> float:
    """User and system time, with that of the child processes that have ended."""
    return sum(os.times()[:4])


def _watch_memory(observed: Manifest, finished: threading.Event) -> None:
    """Sampled, because the system's own peak is the whole process's and never falls."""
    process = psutil.Process()
    while True:
        family = [process, *process.children(recursive=True)]
        for _ in range(_SAMPLES_PER_CENSUS):
            with suppress(psutil.Error):
                used = sum(member.memory_info().rss for member in family)
                observed["peak_memory_bytes"] = max(observed["peak_memory_bytes"], used)
            if finished.wait(_SAMPLE_SECONDS):
                return
