"""What is kept of a step as it runs: its log, its warnings, its time and its peak memory."""

import logging
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tokengraft.pipeline.config.credentials import redact

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_CENSUS = 20


@dataclass
class Observed:
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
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
    began = time.perf_counter()
    watcher.start()
    try:
        with warnings.catch_warnings():
            # Libraries' warnings are for us, not for users.
            warnings.showwarning = lambda message, category, *_, **__: logger.info("%s: %s", category.__name__, message)
            yield observed
    finally:
        observed.seconds = round(time.perf_counter() - began, 2)
        finished.set()
        watcher.join()
        logger.removeHandler(handler)
        logger.setLevel(level)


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
