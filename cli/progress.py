"""Progress on stderr: one bar for each step on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokengraft.cli.terminal import console, visible, warn
from tokengraft.pipeline.system.progress import Listener, listener
from tokengraft.tasks.formatting import format_seconds
from tokengraft.tasks.step import Step

_SECONDS_BETWEEN_LINES = 20
_TELLING_SHARE = 0.1
"""Less of a step says little about its pace."""


@contextmanager
def show_step(name: str, workers: int, run: str, step: Step) -> Iterator[None]:
    """`name` is what the command was given: that of `run`, or of its sweep."""
    label = step.stage if step.name == step.stage else f"{step.stage} ({step.name})"
    label, began = visible(label if run == name else f"{run}: {label}"), time.monotonic()
    with _bar(label) if sys.stderr.isatty() and workers == 1 else _lines(label) as report:
        earlier = listener.set(report)
        try:
            yield
        finally:
            listener.reset(earlier)
    warn(f"{label}: done in {format_seconds(time.monotonic() - began)}")


@dataclass
class Pace:
    """Of a whole step. One that cannot tell how much of it is done gets no time left, rather than one loop's."""

    share: float | None = None
    _first: tuple[float, float] | None = field(default=None, init=False)

    def describe(self, now: float, activity: str, done: int, total: int, share: float | None = None) -> str:
        if share is None:
            self.share = None
            return f"{activity}, {done:,} done" if done else activity
        self.share = max(share, self.share or 0)
        self._first = began, first = self._first or (now, share)  # loading a model is not part of the pace
        if self.share - first < _TELLING_SHARE * (1 - first) or self.share >= 1:
            return f"{activity}, {self.share:.0%}"
        left = (now - began) * (1 - self.share) / (self.share - first)
        return f"{activity}, {self.share:.0%}, {format_seconds(left)} left"


@contextmanager
def _bar(label: str) -> Iterator[Listener]:
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    columns = (SpinnerColumn(), BarColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task, pace = progress.add_task(label, total=None), Pace()

        def report(activity: str, done: int, total: int, share: float | None = None) -> None:
            words = f"{label}: {pace.describe(time.monotonic(), activity, done, total, share)}"
            progress.update(task, description=words, completed=pace.share, total=None if pace.share is None else 1)

        yield report


@contextmanager
def _lines(label: str) -> Iterator[Listener]:
    pace, printed = Pace(), time.monotonic()

    def report(activity: str, done: int, total: int, share: float | None = None) -> None:
        nonlocal printed
        words = pace.describe(now := time.monotonic(), activity, done, total, share)
        if now - printed > _SECONDS_BETWEEN_LINES and done < total:
            warn(f"{label}: {words}")
            printed = now

    yield report
