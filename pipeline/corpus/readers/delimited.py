"""Records from CSV and TSV as spreadsheets and scripts save them. Every cell stays the text that it was."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tokengraft.pipeline.corpus.readers.columns import USUAL_NAMES
from tokengraft.pipeline.corpus.readers.decoding import LONGEST_RECORD, read_lines, sample_lines, undecodable
from tokengraft.pipeline.corpus.readers.records import CERTAIN_NAMES, ROLES, Broken, Record, folded, is_exchange
from tokengraft.pipeline.system.errors import InputError

csv.field_size_limit(LONGEST_RECORD)

ONE_COLUMN = "\ud800"
"""As a separator: none, since no decoded text holds half of a surrogate pair."""
_SEPARATORS = ("\t", ",", ";", "|", ONE_COLUMN)
_SAMPLE_CHARACTERS = 1 << 20
_SAMPLE_ROWS = 200
MOST_TITLE_ROWS = 20
_NAME = re.compile(r"(?![\d\W]*$)\S{1,30}( \S{1,30}){0,3}(?<![.!?。।])")
_NUMBER_SIGN = re.compile(r"[#№＃]{1,2}\.?|(s[rl]?\. ?)?(no|nr|n|lp|núm|num)\.", re.IGNORECASE)
_SIGNS = re.compile(r"\W{1,3}")
_NUMBER = re.compile(r"\W*\d[\d\W]*")  # or a date
_NO_VALUE = re.compile(r"[-–—?.]*|n/?a|nan|null|none", re.IGNORECASE)


@dataclass(frozen=True)
class _Layout:
    separator: str
    padded: bool
    """Whether a space follows each separator."""
    header: list[str] | None
    width: int
    first_line: int
    """Of the data."""
    fit: tuple[bool, bool, float, int]
    """Ranks separators: a known name in the header, several columns, the share of rows that agree, the width."""
    rows: int = 0
    """In the sample, from the header on."""


def read_table(path: Path, encoding: str, wanted: Sequence[str]) -> Iterator[Record]:
    """Without a header, the columns are named by position, from 1."""
    layout = _layout_of(path, encoding, wanted)
    names = layout.header or [""] * layout.width
    positions = {int(name) for name in wanted if name.isdecimal() and name not in names}
    names = [name if name.strip() and i not in positions else str(i) for i, name in enumerate(names, 1)]
    counts = Counter(map(folded, names))
    fields = ROLES if is_exchange(counts) and "text" not in counts else ()
    for name, count in counts.items():
        if count > 1 and name in (list(map(folded, wanted)) or (*CERTAIN_NAMES, *USUAL_NAMES, *fields)):
            raise InputError(f"{path} has {count} columns named {name!r}; rename all but one.")
    quoted = layout.separator not in ("\t", ONE_COLUMN) or _uses_quotes(path, encoding, layout)
    for number, _, row in _rows(path, encoding, layout, quoted):
        if isinstance(row, Broken):
            yield number, row
        elif any(map(str.strip, row[layout.width :])):
            fix = "quote text that holds the separator" if quoted else "replace the tabs in its text by spaces"
            yield number, Broken(f"has {len(row)} fields, not {layout.width}; {fix}")
        elif not any(map(str.strip, row)):
            yield number, None
        elif not _repeats_header(row, layout):
            yield number, dict(zip(names, row, strict=False))


def header_of(path: Path, encoding: str, wanted: Sequence[str]) -> list[str] | None:
    """None unless the file's rows agree on several columns. Empty if they do and there is no header."""
    layout = _layout_of(path, encoding, wanted)
    _, splits, agreeing, _ = layout.fit
    return layout.header or [] if splits and agreeing > 0.9 and layout.rows > 2 else None


def names_text(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether these cells are a header that says where the text is, or that numbers its rows."""
    names = [folded(cell) for cell in cells]
    known = {*CERTAIN_NAMES, *USUAL_NAMES, *(folded(name) for name in wanted if not name.isdecimal())}
    is_named = not known.isdisjoint(names) or is_exchange(names) or any(map(_NUMBER_SIGN.fullmatch, names))
    return is_named and all(_is_name(name) for name in names if name and name not in known)


def _is_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell) or _NUMBER_SIGN.fullmatch(cell))


def _repeats_header(row: list[str], layout: _Layout) -> bool:
    """As files that were joined end to end do. In a single column, the word may as well be a document."""
    return layout.width > 1 and [row[0].lstrip("\ufeff"), *row[1:]] == layout.header


def _rows(path: Path, encoding: str, layout: _Layout, quoted: bool) -> Iterator[tuple[int, str, list[str] | Broken]]:
    """Each row's first line number, its text as written, and its cells."""
    written: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(read_lines(path, encoding), layout.first_line - 1, None):
            written.append(line)
            yield line

    reader = csv.reader(
        lines(),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.padded,
        strict=True,
    )
    while True:
        number = layout.first_line + reader.line_num
        written.clear()
        row: list[str] | Broken
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            row = Broken(f"is badly quoted ({error}); close the quotation, and double each quote inside it")
            if len(written) > 1:  # skipping it would lose an unknown number of records
                raise _RunawayQuote(f"{path}, line {number} {row}.") from error
        text = "".join(written)
        flaw = undecodable(text)
        yield (number + flaw[0], text, Broken(flaw[1])) if flaw else (number, text, row)


class _RunawayQuote(InputError):
    """A quotation that goes wrong lines after it opens."""


def _uses_quotes(path: Path, encoding: str, layout: _Layout) -> bool:
    """Half of all TSV files are written with no quoting, and there a quote is part of the text."""
    try:
        for _, text, row in _rows(path, encoding, layout, quoted=True):
            if isinstance(row, Broken):
                if not undecodable(text):
                    return False
            elif '"' in text and layout.separator.join(row) == text.removesuffix("\n"):
                return False  # a writer that quotes would have quoted this row
            elif sum(bool(re.match(r"\d+\t", line)) for line in text.split("\n")) > 1:
                return False  # a quotation that runs over numbered rows is the text's own
            elif any('"' in cell and '"' + cell.replace('"', '""') + '"' in text for cell in row):
                return True
    except _RunawayQuote:
        return False
    return True


def declared_separator(line: str) -> str | None:
    """Excel's way to say it, on a file's first line."""
    declared = re.fullmatch(r'"?sep=([^"\n])"?\s*', line)
    return declared[1] if declared else None


def _layout_of(path: Path, encoding: str, wanted: Sequence[str]) -> _Layout:
    sample = list(sample_lines(path, encoding, _SAMPLE_CHARACTERS))
    if sample and (flaw := undecodable(sample[0])):
        raise InputError(f"{path}, line 1 {flaw[1]}.")
    separators: Sequence[str] = _SEPARATORS
    if sample and (declared := declared_separator(sample[0])):
        separators, sample[0] = [declared], "\n"
    names = {*map(folded, wanted)} or {*CERTAIN_NAMES, *USUAL_NAMES}
    return max((_try_separator(sample, separator, names) for separator in separators), key=lambda layout: layout.fit)


def _try_separator(sample: list[str], separator: str, names: set[str]) -> _Layout:
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows, starts, ends = [], [], [0]
    line = 0
    for row in islice(reader, _SAMPLE_ROWS):
        if any(map(str.strip, row)):
            rows.append(row)
            starts.append(line + 1)
            ends.append(reader.line_num)
        line = reader.line_num
    if not rows:
        return _Layout(separator, False, None, 1, 1, (False, False, 0, 0))

    usual_width = Counter(map(len, rows)).most_common(1)[0][0]
    header, is_known = _find_header(rows[:MOST_TITLE_ROWS], usual_width, names)
    place, has_header = header or 0, header is not None
    width = len(rows[place]) if has_header else usual_width
    agreeing = sum(len(row) == width for row in rows[place:]) / len(rows[place:])
    written = sample[starts[place] - 1]
    # Prose is full of commas, though not of tabs, so without a header nearly every row must agree on a comma.
    unquoted = re.sub(r'"[^"]*"', '""', written)
    is_regular = agreeing > 0.7 if separator == "\t" else agreeing > 0.9 and f"{separator} " not in unquoted
    splits = width > 1 and (has_header or is_regular)
    return _Layout(
        separator,
        padded=has_header and 0 < written.count(separator) == written.count(f"{separator} "),
        header=rows[place] if has_header else None,
        width=width,
        first_line=ends[place + 1] + 1 if has_header else starts[0],
        fit=(is_known, splits, agreeing if splits else separator == ONE_COLUMN, width),
        rows=len(rows) - place,
    )


def _find_header(rows: list[list[str]], width: int, names: set[str]) -> tuple[int | None, bool]:
    """Its place among the first rows, under any titles, and whether it holds one of the names looked for."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    only_names = [all(map(_is_name, cells)) for cells in filled]
    # A title fills one cell of its row.
    first = next((i for i, row in enumerate(rows) if len(row) == width and len(filled[i]) >= min(2, width)), 0)
    known = [
        i
        for i, cells in enumerate(filled)
        if (only_names[i] or i <= first) and any(folded(cell) in names and not cell.isdecimal() for cell in cells)
    ]
    if known:
        return next((i for i in known if len(rows[i]) == width), known[0]), True
    for i, row in enumerate(rows):
        if len(row) == width > 1 and _NUMBER_SIGN.fullmatch(row[0].strip()) and _heads_numbers(row, rows[i + 1 :]):
            return i, False
    # pandas leaves the cell above its index empty.
    if first and width == 2 and not rows[first - 1][0] and only_names[first - 1] and rows[first][0].isdecimal():
        return first - 1, False
    if not only_names[first] and not _has_signs_for_names(rows[first], rows[first + 1 :]):
        return first if width > 1 and _heads_numbers(rows[first], rows[first + 1 :]) else None, False
    if (width == 1 and " " in filled[first][0]) or _begins_a_series(rows[first:]):
        return None, False
    # Group names above the column names leave gaps, or repeat. (A first cell left empty is pandas' index.)
    are_groups = len({*rows[first][1:]} - {""}) < width - 1 or rows[first][0] in rows[first][1:]
    return first + (are_groups and only_names[first + 1 : first + 2] == [True]), False


def _heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Whether it has words or signs, and no number, above the columns that hold numbers."""
    heads = []
    for i, cell in enumerate(map(str.strip, row)):
        cells = [other[i].strip() for other in below if other != row and i < len(other) and other[i].strip()]
        if cells and _NUMBER.fullmatch(cells[0]) and sum(map(bool, map(_NUMBER.fullmatch, cells))) >= 0.8 * len(cells):
            heads.append(cell)
    is_data = any(_NUMBER.fullmatch(cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in heads)
    return not is_data and any(not (_NO_VALUE.fullmatch(cell) or re.search(r"\d", cell)) for cell in heads)


def _has_signs_for_names(row: list[str], below: list[list[str]]) -> bool:
    """Whether it is names, and signs such as `§` or `+/-` above columns that hold no bare signs."""
    signs = {
        i for i, cell in enumerate(row) if _SIGNS.fullmatch(cell.strip()) and not _NO_VALUE.fullmatch(cell.strip())
    }
    names = [cell.strip() for i, cell in enumerate(row) if i not in signs and cell.strip()]
    under = [cell.strip() for other in below if other != row for i, cell in enumerate(other) if i in signs]
    return bool(names and under) and all(map(_is_name, names)) and all(re.search(r"\w", cell) for cell in under)


def _begins_a_series(rows: list[list[str]]) -> bool:
    """An id such as `s1`, above `s2` and `s3`, is no column's name."""
    shapes = {re.sub(r"\d+", "0", row[0]) for row in rows[:3]}
    return len(rows) > 1 and len(shapes) == 1 and "0" in shapes.pop()
