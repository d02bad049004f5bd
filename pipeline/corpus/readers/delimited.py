"""Records from CSV and TSV as spreadsheets and scripts save them. Every cell stays the text that it was."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from statistics import mode

from tokengraft.pipeline.corpus.readers.decoding import (
    LONGEST_RECORD,
    checked,
    read_lines,
    require_decoded,
    sample_lines,
)
from tokengraft.pipeline.corpus.readers.records import ROLES, TEXT_NAMES, Broken, Record, folded, is_exchange
from tokengraft.pipeline.system.errors import InputError

csv.field_size_limit(LONGEST_RECORD)

ONE_COLUMN = "\ud800"
"""As a separator: none, since no decoded text holds half of a surrogate pair."""
MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 200
_NAME = re.compile(r"(?![\d\W]*$)\S{1,30}( \S{1,30}){0,3}(?<![.!?。।])")
_NUMBER_SIGN = re.compile(r"[#№＃]{1,2}\.?|(s[rl]?\. ?)?(no|nr|n|lp|núm|num)\.", re.IGNORECASE)
_SHAPES = re.compile(
    r"(?P<empty>[-–—?.]*|n/?a|nan|null|none)|(?P<year>(19|20)\d\d)|(?P<number>\W*\d[\d\W]*)|(?P<signs>\W{1,3})"
    r"|(?P<words>\D+)",
    re.IGNORECASE,
)
_NUMBERS = ("year", "number")


@dataclass(frozen=True)
class _Table:
    """How a file reads with one separator."""

    separator: str
    padded: bool = False
    """Whether a space follows each separator."""
    header: list[str] | None = None
    width: int = 1
    first_line: int = 1
    """Of the data."""
    fit: tuple[bool, bool, float, int] = (False, False, 0, 0)
    """Ranks separators: a known name in the header, several columns, the share of rows that agree, the width."""
    is_certain: bool = False
    """Whether enough rows agree on several columns, for a file whose name does not say that it is a table."""


def read_table(path: Path, encoding: str, wanted: Sequence[str]) -> Iterator[Record]:
    """Without a header, the columns are named by position, from 1."""
    sample = sample_lines(path, encoding)
    table = _table_in(sample, wanted)
    require_decoded(path, "".join(sample[: table.first_line - 1]))
    names = table.header or [""] * table.width
    positions = {int(name) for name in wanted if name.isdecimal() and name not in names}
    names = [name if name.strip() and i not in positions else str(i) for i, name in enumerate(names, 1)]
    counts = Counter(map(folded, names))
    fields = ROLES if is_exchange(counts) and "text" not in counts else ()
    for name, count in counts.items():
        if count > 1 and name in (list(map(folded, wanted)) or (*TEXT_NAMES, *fields)):
            raise InputError(f"{path} has {count} columns named {name!r}; rename all but one.")
    quoted = table.separator not in ("\t", ONE_COLUMN) or _uses_quotes(path, encoding, table)
    for first, written, cells in _rows(path, encoding, table, quoted):
        if isinstance(cells, Broken) and "\n" in written[:-1]:  # skipping it would lose an unknown number of records
            raise InputError(f"{path}, line {first} {cells}.")
        number, row = checked(first, written, cells)
        if isinstance(row, Broken):
            yield number, row
        elif any(map(str.strip, row[table.width :])):
            fix = "quote text that holds the separator" if quoted else "replace the tabs in its text by spaces"
            yield number, Broken(f"has {len(row)} fields, not {table.width}; {fix}")
        elif not any(map(str.strip, row)):
            yield number, None
        # Files that were joined end to end repeat their header. In a single column, it may as well be a document.
        elif table.width == 1 or [row[0].lstrip("\ufeff"), *row[1:]] != table.header:
            yield number, dict(zip(names, row, strict=False))


def header_of(sample: list[str], wanted: Sequence[str]) -> list[str] | None:
    """None unless these lines agree on several columns. Empty if they do and there is no header."""
    table = _table_in(sample, wanted)
    return (table.header or []) if table.is_certain else None


def names_text(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether these cells are a header that says where the text is, or that numbers its rows."""
    names = [folded(cell) for cell in cells]
    known = {*TEXT_NAMES, *(folded(name) for name in wanted if not name.isdecimal())}
    is_named = not known.isdisjoint(names) or is_exchange(names) or any(map(_NUMBER_SIGN.fullmatch, names))
    return is_named and _are_names([name for name in names if name not in known])


def separators_for(lines: list[str]) -> tuple[Sequence[str], list[str]]:
    """Those that the lines may have, and the lines with Excel's `sep=` line left blank."""
    if declared := re.fullmatch(r'"?sep=([^"\n])"?\s*', "".join(lines[:1])):
        return [declared[1]], ["\n", *lines[1:]]
    return ("\t", ",", ";", "|", ONE_COLUMN), lines


def is_header(row: list[str], below: Sequence[list[str]], by_names: bool = True) -> bool:
    """Whether the row is unlike the data below it, and has words above numbers or else, `by_names`, only names."""
    columns = zip_longest(*(other for other in below if other != row), fillvalue="")
    above_numbers = set()
    for shape, column in zip(map(_shape, row), columns, strict=False):
        shapes = [found for found in map(_shape, column) if found != "empty"]
        if shape != "words" and shape in shapes:
            return False
        if shape not in ("empty", *_NUMBERS) and shapes and mode(shapes) in _NUMBERS:
            above_numbers.add(shape)
    if _are_names(row) and any(_NAME.fullmatch(cell.strip()) for cell in row):
        return by_names or bool(above_numbers)
    return not above_numbers.isdisjoint(("words", "signs"))


def _shape(cell: str) -> str:
    """A group of _SHAPES, or else the cell with its numbers alike, so that ids such as `s1` and `s2` share one."""
    found = _SHAPES.fullmatch(cell.strip())
    return str(found.lastgroup) if found else re.sub(r"\d+", "0", cell.strip())


def _are_names(row: list[str]) -> bool:
    cells = (cell.strip() for cell in row if _shape(cell) not in ("empty", "year", "signs"))
    return all(_NAME.fullmatch(cell) or _NUMBER_SIGN.fullmatch(cell) for cell in cells)


def _table_in(sample: list[str], wanted: Sequence[str]) -> _Table:
    separators, sample = separators_for(sample)
    names = {folded(name) for name in wanted or TEXT_NAMES if not name.isdecimal()}
    return max((_try_separator(sample, separator, names) for separator in separators), key=lambda table: table.fit)


def _try_separator(sample: list[str], separator: str, names: set[str]) -> _Table:
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows, spans, line = [], [], 0
    for row in islice(reader, _SAMPLE_ROWS):
        if any(map(str.strip, row)):
            rows.append(row)
            spans.append(range(line, reader.line_num))
        line = reader.line_num
    if not rows:
        return _Table(separator)

    usual_width = mode(map(len, rows))
    header, is_known = _find_header(rows[:MOST_TITLE_ROWS], usual_width, names)
    place, has_header = header or 0, header is not None
    width = len(rows[place]) if has_header else usual_width
    agreeing = sum(len(row) == width for row in rows[place:]) / len(rows[place:])
    written = sample[spans[place].start]
    # Prose is full of commas, though not of tabs, so without a header nearly every row must agree on a comma.
    unquoted = re.sub(r'"[^"]*"', '""', written)
    is_regular = agreeing > 0.7 if separator == "\t" else agreeing > 0.9 and f"{separator} " not in unquoted
    splits = width > 1 and (has_header or is_regular)
    return _Table(
        separator,
        padded=has_header and 0 < written.count(separator) == written.count(f"{separator} "),
        header=rows[place] if has_header else None,
        width=width,
        first_line=1 + (spans[place].stop if has_header else spans[0].start),
        fit=(is_known, splits, agreeing if splits else separator == ONE_COLUMN, width),
        is_certain=splits and agreeing > 0.9 and len(rows) - place > 2,
    )


def _find_header(rows: list[list[str]], width: int, names: set[str]) -> tuple[int | None, bool]:
    """Its place among the first rows, under any titles, and whether it holds one of the names looked for."""
    # A title fills one cell of its row.
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    first = next((i for i, row in enumerate(rows) if len(row) == width and filled[i] >= min(2, width)), 0)
    known = [i for i, row in enumerate(rows) if names & {*map(folded, row)} and (i <= first or _are_names(row))]
    if known:
        return next((i for i in known if len(rows[i]) == width), known[0]), True
    # pandas leaves the cell above its index empty.
    if first and width == 2 and not rows[first - 1][0] and _are_names(rows[first - 1]) and rows[first][0].isdecimal():
        return first - 1, False
    row, below = rows[first], rows[first + 1 :]
    # Group names above the column names leave gaps, or repeat.
    are_groups = len({*row[1:]} - {""}) < width - 1 or row[0] in row[1:]
    if are_groups and below and len(below[0]) == width > 1 and is_header(below[0], below[1:], by_names=True):
        return first + 1, False
    return first if is_header(row, below) and (width > 1 or " " not in row[0].strip()) else None, False


def _rows(path: Path, encoding: str, table: _Table, quoted: bool) -> Iterator[tuple[int, str, list[str] | Broken]]:
    """Each row's first line number, its text as written, and its cells."""
    written: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(read_lines(path, encoding), table.first_line - 1, None):
            written.append(line)
            yield line

    quote = '"' if quoted else None
    reader = csv.reader(lines(), delimiter=table.separator, quotechar=quote, skipinitialspace=table.padded, strict=True)
    while True:
        number = table.first_line + reader.line_num
        written.clear()
        row: list[str] | Broken
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            row = Broken(f"is badly quoted ({error}); close the quotation, and double each quote inside it")
        yield number, "".join(written), row


def _uses_quotes(path: Path, encoding: str, table: _Table) -> bool:
    """Half of all TSV files are written with no quoting, and there a quote is part of the text."""
    for _, text, row in _rows(path, encoding, table, quoted=True):
        if isinstance(row, Broken):
            return False
        if '"' in text and table.separator.join(row) == text.removesuffix("\n"):
            return False  # a writer that quotes would have quoted this row
        if sum(bool(re.match(r"\d+\t", line)) for line in text.split("\n")) > 1:
            return False  # a quotation that runs over numbered rows is the text's own
        if any('"' in cell and '"' + cell.replace('"', '""') + '"' in text for cell in row):
            return True
    return True
