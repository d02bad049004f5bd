"""Progress on stderr: bars on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokengraft.cli.terminal import console, format_seconds, visible, warn
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import Listener, listener
from tokengraft.tasks.commission import Observer
from tokengraft.tasks.step import Step

_SECONDS_BETWEEN_LINES = 20


class Display(Observer):
    def __init__(self, name: str, workers: int) -> None:
        self.name, self.draws_bars = name, sys.stderr.isatty() and workers == 1

    @contextmanager
    def step(self, run: str, step: Step) -> Iterator[None]:
        label = step.stage if step.name == step.stage else f"{step.stage} ({step.name})"
        label, began = visible(label if run == self.name else f"{run}: {label}"), time.monotonic()
        with _bar(label) if self.draws_bars else _lines(label) as report:
            earlier = listener.set(report)
            try:
                yield
            finally:
                listener.reset(earlier)
        warn(f"{label}: done in {format_seconds(time.monotonic() - began)}")

    def estimate(self, run: str, estimate: Json) -> None:
        titles = {"host_gb": "memory", "gpu_gb": "GPU memory", "disk_gb": "disk", "download_gb": "download"}
        if run == self.name:
            warn(
                "Estimate: "
                + ", ".join(f"{estimate[key]} GB {title}" for key, title in titles.items() if estimate[key])
            )

    def refusal(self, run: str, problem: str) -> None:
        warn(f"{run} cannot run: {problem}")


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
