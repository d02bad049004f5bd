"""Printing. Users' text is never read as markup, and its control characters never reach the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Controls, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPED_WIDTH = 10_000


def visible(value: Any) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def short(path: Any) -> str:
    """The path as given, or from the working folder if that is shorter."""
    return min(str(path), os.path.relpath(path), key=len)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(visible(text), style), soft_wrap=True)


def warn(text: str) -> None:
    console(stderr=True).print(Text(visible(text)), soft_wrap=True)


def print_json(document: Any) -> None:
    # ASCII, so that it is safe in any terminal and any locale.
    sys.stdout.write(json.dumps(document, indent=2) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], right: Iterable[int] = ()) -> None:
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
