"""What every reader yields, and what becomes of records that cannot be read."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokengraft.pipeline.system.errors import InputError

log = logging.getLogger(__name__)

Record = tuple[int, Any]
"""A line or row number, with a text, a mapping from column to value, or a `Broken`."""


def folded(name: str) -> str:
    """A column's name without case or outer blanks, for comparing."""
    return name.strip("\ufeff \t\u00a0\u200b").casefold()


class Broken(Exception):
    """A record that cannot be read. Its message, the cause and the fix, follows "FILE, line N" in a sentence."""


@dataclass
class Tally:
    """What happened while reading, for the stage's report."""

    skip_broken: bool | None = None
    """None for a command that has no such setting."""
    dropped: Counter[str] = field(default_factory=Counter)
    read_as: Counter[str] = field(default_factory=Counter)
    """How many files were cut by line, read by which column, and so on."""
    first_broken: str | None = None
    cut_short: bool = False
    warned: set[str] = field(default_factory=set)

    def warn(self, topic: str, message: str) -> None:
        """Once for each topic, since a thousand shards would all get the same warning."""
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning("%s", message)

    def broken(self, place: str, problem: Broken) -> None:
        if not self.skip_broken:
            offer = "" if self.skip_broken is None else " (corpus.skip_broken: true skips such records)"
            raise InputError(f"{place} {problem}{offer}.")
        self.dropped["broken"] += 1
        self.first_broken = self.first_broken or f"{place} {problem}"

    def warn_of_broken(self) -> None:
        if self.first_broken:
            log.warning("Broken records skipped: %d. The first: %s.", self.dropped["broken"], self.first_broken)
