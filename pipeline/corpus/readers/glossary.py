"""A glossary: one term a line, or a table with a column of them."""

import csv
import logging
import re
import unicodedata
from pathlib import Path

from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.corpus.readers.decoding import read_lines, undecodable
from tokengraft.pipeline.corpus.readers.delimited import MOST_TITLE_ROWS, ONE_COLUMN, declared_separator
from tokengraft.pipeline.system.errors import InputError

log = logging.getLogger(__name__)

_LONGEST = 100
_TERM = (
    "terms?|termes?|t[ée]rminos?|termin[ei]|termos?|termen|(fach)?begriffe?|benennung|терм[іи]н[иы]?|术语|術語|用語|용어"
    "|glossary|glossar|glossaire|glosario|глосарій|глоссарий"
)
_WORD = "(key)?words?|phrases?|entry|wort|wörter|stichwort|mots?|palabras?|parol[ae]|слов[оа]|词|単語|단어|शब्द"
_HEADS_A_LIST = re.compile(rf"({_TERM}):?", re.IGNORECASE)
_HEADS_A_COLUMN = re.compile(rf"({_TERM}|{_WORD}):?( ?\(.*\))?", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand )?totals?|totale|totaal|sum|summe|gesamt(summe)?|всього|разом|итого|всего|合計|合计|总计)"
    r"(?P<count>:| ?[:(] ?\d.*| \d+)?",
    re.IGNORECASE,
)
_INVISIBLE = re.compile("[\u200b\u2060\ufeff\x1a]")
_COMMENT = re.compile(r"#+ .*|[-=_*: ]{3,}")
_BULLET = re.compile(r"^[-*•–] ")
_NUMBER = re.compile(r"^\(?\d+[.)] ")
_Row = tuple[int, list[str]]
"""A line's number, and its cells."""
_Cell = tuple[int, str]


def read_glossary(path: Path, encoding: str = "utf-8") -> list[str]:
    """Each term once, in order. Blank lines, `# comments`, a list's marks, titles, header and total are left out."""
    lines = list(read_lines(path, encoding))
    if flaw := undecodable("".join(lines)):
        raise InputError(f"{path}, line {flaw[0] + 1} {flaw[1]}.")
    if lines and (declared := declared_separator(lines[0])):
        separators, lines[0] = [declared], "\n"
    else:
        separators = ["\t", ";", ",", "|"]
    is_table = kind_of(path) == "table"
    if (cells := _headed_column(path, lines, separators, is_table)) is None:
        cells = _bare_column(path, lines, separators, is_table)
    for number, term in cells:
        if len(term) > _LONGEST or term.startswith(('["', '{"')) or term in ("[", "{"):
            raise InputError(f"{path}, line {number} is no term; write one term a line, with no definitions or JSON.")
    terms = [_BULLET.sub("", term) for _, term in cells]
    if not terms:
        raise InputError(f"{path} holds no terms; write one a line.")
    if 2 * sum(map(bool, map(_NUMBER.match, terms))) > len(terms):  # or else the number is a name's: 1. FC Köln
        terms = [_NUMBER.sub("", term) for term in terms]
    if doubtful := [term for term in terms if re.search("[,;:] | [-–—] ", term)]:
        log.warning(
            "%r is taken as one term; if it is several, or has a definition, give one term a line.", doubtful[0]
        )
    return list(dict.fromkeys(terms))


def _headed_column(path: Path, lines: list[str], separators: list[str], is_table: bool) -> list[_Cell] | None:
    """None unless a row of several cells names the column of terms. Whatever is above that row is a title."""
    for separator in separators:
        rows = _rows(lines, separator, quoted=True)
        for place, (_, header) in enumerate(rows[:MOST_TITLE_ROWS]):
            named = [i for i, cell in enumerate(header) if _HEADS_A_COLUMN.fullmatch(cell)]
            # A title fills one cell of its row.
            if named and sum(map(bool, header)) > 1 and (is_table or not any(len(row) > 1 for _, row in rows[:place])):
                column = min(named, key=lambda i: not _HEADS_A_LIST.match(header[i]))
                body = _without_total(path, [row for row in rows[place + 1 :] if row[1] != header], True)
                if wide := [number for number, row in body if any(row[len(header) :])]:
                    raise InputError(f"{path}, line {wide[0]} has too many fields; quote what holds a {separator!r}.")
                return [(number, row[column]) for number, row in body if any(row[column : column + 1])]
    return None


def _bare_column(path: Path, lines: list[str], separators: list[str], is_table: bool) -> list[_Cell]:
    """A spreadsheet pads its rows with separators, but quotes a comma only where that is its separator."""
    separator = next((one for one in separators if _parts_cells(lines, one)), ONE_COLUMN) if is_table else "\t"
    rows = _without_total(path, _rows(lines, separator, quoted=is_table), is_table)
    cells = [(number, next(filter(None, row))) for number, row in rows]
    is_header = (_HEADS_A_COLUMN if is_table else _HEADS_A_LIST).fullmatch
    # What opens the file and stands apart from the list is its title: by a header, by the list's marks or by a gap.
    gaps = [i for i in range(1, len(cells)) if cells[i][0] > cells[i - 1][0] + 1]
    marks = [bool(_BULLET.match(cell) or _NUMBER.match(cell)) for _, cell in cells]
    headers = [i for i in (0, *gaps[:1]) if i < min(MOST_TITLE_ROWS, len(cells) - 1) and is_header(cells[i][1])]
    if headers:
        first = headers[-1] + 1
    elif sum(marks) > 1 and all(marks[marks.index(True) :]) and marks.index(True) < 3:
        first = marks.index(True)
    else:
        first = int(gaps == [1] and len(cells) > 2 and bool(re.search(f"{_TERM}|list|report|:$", cells[0][1], re.I)))
    for i, (number, cell) in enumerate(cells[:first]):
        if not (is_table and i in headers):
            log.warning("%s, line %d is taken for a title; if %r is a term, move it down.", path, number, cell)
    if wide := [number for number, row in rows[first:] if sum(map(bool, row)) > 1]:
        raise InputError(f"{path}, line {wide[0]} has several columns; head the terms' column with `term`.")
    return cells[first:]


def _parts_cells(lines: list[str], separator: str) -> bool:
    """A comma or a bar may be a term's own, as in 1,3-Butadien, unless every row has one."""
    widths = [len(row) for _, row in _rows([re.sub(r"(?<=\d),(?=\d)", "", line) for line in lines], separator, True)]
    return (any if separator in "\t;" else all)(width > 1 for width in widths)


def _without_total(path: Path, rows: list[_Row], is_table: bool) -> list[_Row]:
    label, *rest = filter(None, rows[-1][1]) if len(rows) > 1 else [""]
    total = _TOTAL.fullmatch(label)
    if not total or not (is_table or total["count"]) or not all(re.search(r"\d", cell) for cell in rest):
        return rows
    if not (rest or total["count"]):
        log.warning("%s, line %d is taken for a total; if %r is a term, move it up.", path, rows[-1][0], label)
    return rows[:-1]


def _rows(lines: list[str], separator: str, quoted: bool) -> list[_Row]:
    """Those that are neither blank nor comments."""
    reader = csv.reader(
        lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, skipinitialspace=True
    )
    rows = ((reader.line_num, list(map(_tidied, row))) for row in reader)
    return [(number, row) for number, row in rows if any(row) and not _COMMENT.fullmatch(next(filter(None, row)))]


def _tidied(cell: str) -> str:
    # NFC also takes apart some letters that keyboards give whole, such as Hindi's ज़.
    composed = min(cell, unicodedata.normalize("NFC", cell), key=len)
    return " ".join(_INVISIBLE.sub("", composed).split())
