"""The terminal: shared options, text, errors and progress. Users' text is never read as markup or as control codes."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokengraft.pipeline.config.workflow import STAGES
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import Listener, listener
from tokengraft.tasks.runs.building import INTERRUPTED, exit_status, explain
from tokengraft.tasks.runs.states import format_seconds
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.artifacts import SWEEP, Store

# Controls, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPED_WIDTH = 10_000
_SECONDS_BETWEEN_LINES = 20
_TELLING_SHARE = 0.1
"""Less of a step says little about its pace."""


def visible(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def short(path: object) -> str:
    """The path as given, or from the working folder if that is shorter."""
    return min(str(path), os.path.relpath(str(path)), key=len)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(visible(text), style), soft_wrap=True)


def warn(text: str) -> None:
    console(stderr=True).print(Text(visible(text)), soft_wrap=True)


def print_json(document: object) -> None:
    # ASCII, so that it is safe in any terminal and any locale.
    sys.stdout.write(json.dumps(document, indent=2) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """`right` numbers the columns that are aligned to the right. A cell that is a rich Text keeps its style."""
    table, right = Table(box=None, pad_edge=False, header_style="bold", show_header=any(header)), set(right)
    for i, title in enumerate(header):
        table.add_column(Text(visible(title)), justify="right" if i in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(visible(cell)) for cell in row))
    screen = console()
    with screen.capture() as captured:
        screen.print(table)
    sys.stdout.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def with_exit_statuses(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("TOKENGRAFT_TRACEBACK"):
                raise
            message, status = explain(error), exit_status(error)
            if status == INTERRUPTED:
                message = "Interrupted. Finished stages are kept, and the same command goes on from them."
            warn(message if status == INTERRUPTED else f"Error: {message}")
            if arguments.get("as_json"):
                print_json({"error": message})
            raise typer.Exit(status) from None

    return guarded


@contextmanager
def show_step(name: str, workers: int, run: str, step: Step) -> Iterator[None]:
    """A bar on a terminal, and an occasional line in a log.

    `name` is what the command was given: that of `run`, or of its sweep.
    """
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


OUTPUTS = Path("outputs")


def complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        store = Store(Path(ctx.params.get("outputs") or OUTPUTS))
    except InputError:
        return []
    return [name for name in store.names() + store.names(SWEEP) if name.startswith(incomplete)]


def complete_stage(incomplete: str) -> list[str]:
    return [stage for stage in STAGES if stage.startswith(incomplete)]


Outputs = Annotated[Path, typer.Option("--outputs", metavar="DIR", help="Where runs and artifacts are kept.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RunName = Annotated[str, typer.Argument(metavar="NAME", help="A run's name.", autocompletion=complete_name)]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="Runs or sweeps.", autocompletion=complete_name)]
Language = Annotated[str | None, typer.Option(metavar="L", help="A language code, or a label for a domain.")]
Corpus = Annotated[list[str] | None, typer.Option(metavar="PATH", help="A file, folder or glob; repeatable.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any dotted workflow key; repeatable.")
]
