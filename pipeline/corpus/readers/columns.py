"""Finding the columns that hold the text, from a sample of records."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokengraft.pipeline.corpus.readers.records import (
    COLUMN_FLAG,
    COLUMN_KEY,
    CONVERSATION_NAMES,
    MISSING,
    REQUEST_NAMES,
    ROLES,
    SYSTEM_NAMES,
    USUAL_NAMES,
    Broken,
    Columns,
    Tally,
    advise_columns,
    document_in,
    folded,
    is_exchange,
    listed,
    text_of,
    turns_in,
    unnamed_turns_in,
    value_at,
)
from tokengraft.pipeline.system.errors import InputError

# As often the name of an author, a label or a count, and so fields of instruction data only where they hold prose.
_DOUBTFUL_FIELDS = ("user", "human", "answers", "generation", "target", "targets", "chosen", "instances")
_CHOICE_NAMES = ("choices", "options")
_WORDS = re.compile(r"[^\W\d]\S*\s+\S|[^\x00-\u052f]{4}")  # several words, or a script that may need no spaces
_SHORTEST_PROSE = 12
_DEEPEST_COLUMN = 3


def choose_columns(
    sample: Sequence[dict[str, Any]], wanted: Sequence[str], origin: str, key: str, tally: Tally
) -> Columns:
    """Those that are wanted, or else found. Notes the choice in the tally, and warns of text that it leaves out."""
    finder = _ColumnFinder(sample, origin, key, tally)
    columns = finder.named(wanted) if wanted else finder.found()
    read = columns.names or finder.in_turn_order(columns.fields)
    tally.read_as[f"column {' and '.join(map(folded, read))}"] += 1
    with_text = (record for record in sample if any(value_at(record, name) is not MISSING for name in read))
    return replace(columns, passed_over={name for record in with_text for name in record})


def warn_of_late_columns(record: dict[str, Any], columns: Columns, origin: str, tally: Tally) -> None:
    """Of prose in instruction data, under a name that the sampled records lacked."""
    late = [name for name in record if name not in columns.passed_over and folded(name) not in ROLES]
    if late := [name for name in late if type(record[name]) is str and is_prose([record[name]])]:
        read = [name for name in record if folded(name) in columns.fields or name in late]
        _warn_of_unread(late, advise_columns(columns.key, read), origin, tally)


def is_prose(values: Sequence[str]) -> bool:
    """Unlike ids, dates, labels and addresses."""
    worded = sum(bool(_WORDS.search(value[:200])) for value in values)
    return 2 * worded >= len(values) and sum(map(len, values)) >= _SHORTEST_PROSE * len(values)


class _ColumnFinder:
    def __init__(self, sample: Sequence[dict[str, Any]], origin: str, key: str, tally: Tally) -> None:
        self.sample, self.origin, self.key, self.tally = sample, origin, key, tally
        self.values = defaultdict(list)
        for record in sample:
            for name, value in _leaves(record):
                self.values[name].append(value)
        texts = {name: [v for v in found if type(v) is str and v.strip()] for name, found in self.values.items()}
        self.texts = [name for name, found in texts.items() if found]
        self.chats = [name for name, found in self.values.items() if any(turns_in(value, name) for value in found)]
        if not self.chats and "text" not in map(folded, self.values):
            self.chats = [n for n, found in self.values.items() if any(unnamed_turns_in(value, n) for value in found)]
        self.prose = [n for n in self.values if n in self.chats or (texts[n] and is_prose(texts[n]))]
        self.worded = [name for name in self.texts if any(map(str.isalpha, "".join(texts[name])))]
        self.lists = [n for n, found in self.values.items() if n not in self.chats and any(map(_is_texts, found))]

    def named(self, wanted: Sequence[str]) -> Columns:
        # Hub translation sets nest their languages in one column.
        places = {name: next(filter(self._has, (name, f"translation.{name}")), None) for name in wanted}
        columns = Columns(self.key, [place or name for name, place in places.items()], joined=len(places) > 1)
        absent = [name for name, place in places.items() if not place]
        if not absent:
            return columns
        lacks = f"{self.origin} has no column {absent[0]!r}"
        if self.key not in (COLUMN_KEY, COLUMN_FLAG):
            raise InputError(f"{lacks}; set {self.key} to one of {listed(self.values)}.")
        # One setting serves all of a workflow's files, so a name may be meant for others. It may also be mistyped.
        if "text" in self.values and self.values.keys() <= {"text", "language", "messages"}:
            self.tally.warn("only text", f"{lacks}, so its only text column was read.")
            return self.found()
        present = [place for place in places.values() if place]
        unread = [name for name in self.values if folded(name) not in map(folded, present)]
        meant = {name: difflib.get_close_matches(name, unread, 1, 0.8) for name in absent}
        loses_text = any(name in self.prose for name in unread) and "text" not in map(folded, present)
        if present and not loses_text and not any(meant.values()):
            self.tally.warn("absent column", f"{lacks} in its first records; check {self.key} if it should have.")
            return columns
        if all(meant.values()):
            raise InputError(f"{lacks}; {advise_columns(self.key, [meant.get(name, [name])[0] for name in wanted])}.")
        fix = f"set {self.key} to one or several of {listed(self.values)}"
        if "text" in self.values:
            others = advise_columns(self.key, [*wanted, "text"])
        else:
            others = "give the columns here the same names as there"
        raise InputError(f"{lacks}; {fix}, or if other files have that column, {others}.")

    def found(self) -> Columns:
        prose = set(map(folded, self.prose))
        fields = [name for name in ROLES if name in prose or name not in _DOUBTFUL_FIELDS]
        instructs = any(is_exchange({folded(name) for name in record}.intersection(fields)) for record in self.sample)
        # A keyword and a label beside a passage are no exchange.
        instructs = instructs and not (prose and prose.isdisjoint(ROLES) and not self.chats)
        columns = Columns(self.key, self._text_columns(instructs), fields=fields)
        # Beside a text, a title or a label is no loss.
        suspects = [name for name in self.prose if folded(name) in ROLES or not columns.names]
        if instructs or _asks(columns.names):
            suspects += self._answers()
        if not instructs and _asks(columns.names) and set(suspects) <= set(columns.names):
            suspects += self.worded  # the answer has a name of its own
        if lost := [name for name in self.values if name in suspects and self._is_lost(name, columns)]:
            read = columns.names or self.in_turn_order(fields)
            advice = advise_columns(self.key, self.in_turn_order([*read, *lost]))
            _warn_of_unread(lost, advice, self.origin, self.tally)
        return columns

    def in_turn_order(self, names: Sequence[str]) -> list[str]:
        """Those of them that the sample has: a system prompt, requests, any others, and answers."""
        order = [name for name, role in ROLES.items() if role != "assistant"]
        order += [folded(name) for name in self.values if folded(name) not in ROLES] + list(ROLES)
        present = [name for name in self.values if folded(name) in map(folded, names)]
        return sorted(present, key=lambda name: order.index(folded(name)))

    def _answers(self) -> list[str]:
        """What belongs with a request, however short it is: its input, its choices and its answer."""
        return [
            name
            for name in (*self.texts, *self.lists)
            if not {*ROLES, *_CHOICE_NAMES}.isdisjoint(parts := folded(name).split("."))
            and parts[0] not in ("user", "human")
        ]

    def _text_columns(self, instructs: bool) -> list[str]:
        """None for instruction data, and two where conversations and plain texts are mixed."""
        chats = [name for name in self.chats if folded(name) in CONVERSATION_NAMES]
        if certain := chats[:1] + [name for name in self.values if folded(name) == "text"][:1]:
            return certain
        if instructs:
            usual = [name for name in self.prose if folded(name) in USUAL_NAMES]
            return usual if len(usual) == 1 else []
        candidates = [n for n in self.prose if not (self.chats and folded(n) in SYSTEM_NAMES)]
        # Numbers and dates are the text only if nothing else could be.
        candidates = candidates or (self.worded if len(self.values) > 1 else self.texts)
        usual = [name for name in candidates if folded(name) in USUAL_NAMES]
        if len(usual or candidates) == 1:
            return usual or candidates
        if not candidates:
            raise InputError(
                f"{self.origin} has no column of text among {listed(self.values)}; add one named text, "
                f"or if one is empty only in its first records, name it with {self.key}."
            )
        if _asks(candidates):
            candidates += self._answers()
        raise InputError(
            f"{self.origin} has several columns that may hold the text; "
            f"{advise_columns(self.key, self.in_turn_order(candidates))} to read them all, or name fewer."
        )

    def _has(self, column: str) -> bool:
        return any(value_at(record, column) is not MISSING for record in self.sample)

    def _is_lost(self, name: str, columns: Columns) -> bool:
        """Whether some record's document lacks what this column says."""
        for record in self.sample:
            value = value_at(record, name)
            said = "\n".join(value) if _is_texts(value) else value
            if isinstance(said, str) and turns_in(value, name) is None:
                with suppress(Broken):  # it is reported when its turn comes
                    if said.strip() not in text_of(document_in(record, columns) or said):
                        return True
        return False


def _warn_of_unread(names: Sequence[str], advice: str, origin: str, tally: Tally) -> None:
    tally.warn("unread column", f"{origin} was read without the text in {listed(names)}; to read that too, {advice}.")


def _asks(names: Sequence[str]) -> bool:
    return any(folded(name).rpartition(".")[2] in (*REQUEST_NAMES, "q") for name in names)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is str for item in value)


def _leaves(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and depth < _DEEPEST_COLUMN:
            yield from _leaves(value, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, value
