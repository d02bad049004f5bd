"""Progress on stderr: bars on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokengraft.cli.terminal import console, visible, warn
from tokengraft.pipeline.system.progress import Listener, listener
from tokengraft.tasks.formatting import format_seconds
from tokengraft.tasks.step import Step

_SECONDS_BETWEEN_LINES = 20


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


@contextmanager
def _bar(label: str) -> Iterator[Listener]:
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(label, total=None)

        def report(activity: str, done: int, total: int) -> None:
            if not done:
                progress.reset(task, total=total)
            progress.update(task, description=f"{label}: {activity}", completed=done, total=total)

        yield report


@contextmanager
def _lines(label: str) -> Iterator[Listener]:
    began: dict[str, float] = {}
    printed = time.monotonic()

    def report(activity: str, done: int, total: int) -> None:
        nonlocal printed
        now = time.monotonic()
        if not done or activity not in began:
            began[activity] = now
        if now - printed > _SECONDS_BETWEEN_LINES and done < total:
            left = (
                f", {done}/{total}, {format_seconds((now - began[activity]) * (total / done - 1))} left" if done else ""
            )
            warn(f"{label}: {activity}{left}")
            printed = now

    yield report
