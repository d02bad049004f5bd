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
_GLOSSARY = "glossary|glossar|glossaire|glosario|глосарій|глоссарий"
_TERM = (
    "terms?|termes?|t[ée]rminos?|termin[ei]|termos?|termen|(fach)?begriffe?|benennung|терм[іи]н[иы]?|术语|術語|用語|용어"
    f"|{_GLOSSARY}"
)
_WORD = "(key)?words?|phrases?|entry|wort|wörter|stichwort|mots?|palabras?|parol[ae]|слов[оа]|词|単語|단어|शब्द"
_HEADS_A_LIST = re.compile(rf"({_TERM}):?", re.IGNORECASE)
_HEADS_A_COLUMN = re.compile(rf"({_TERM}|{_WORD}):?( ?\(.*\))?", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand )?totals?|totale|totaal|sum|summe|gesamt(summe)?|всього|разом|итого|всего|合計|合计|总计)"
    r"(?P<count>:| ?[:(,;] ?\d.*| \d+)?",
    re.IGNORECASE,
)
_TITLE = re.compile(rf"({_TERM}|liste?|report)(?![a-z])|:$", re.IGNORECASE)
_FOOTER = re.compile(
    r"(exported|generated|created|printed|(last )?updated|exportiert|erstellt|stand)\b.*\d{4}.*|(source|quelle): .*",
    re.IGNORECASE,
)
_MOST_NOTES = 3
"""Lines of a title or of a footer, where nothing else shows that they are no terms."""
# As in 0,9% and 1,3-Butadien, or in N,N-Dimethylamin and (2R,3S)-Weinsäure.
_OWN_COMMAS = re.compile(r"\b\d+(,\d+)+|\b(\d*[^\W\d]|\d+)['′]*(,(\d*[^\W\d]|\d+)['′]*)+\)?-")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff\x1a]")
_COMMENT = re.compile(r"#+ .*|[-=_*: ]{3,}")
_BULLET = re.compile(r"^[-*•–] ")
_NUMBER = re.compile(r"^\(?\d+[.)] ")
_Row = tuple[int, list[str]]
"""A line's number, and its cells."""
_Cell = tuple[int, str]


def read_glossary(path: Path, encoding: str = "utf-8") -> list[str]:
    """Each term once, in order. Blank lines, `# comments`, a list's marks, titles, header and footer are left out."""
    lines = list(read_lines(path, encoding))
    if flaw := undecodable("".join(lines)):
        raise InputError(f"{path}, line {flaw[0] + 1} {flaw[1]}.")
    if lines and (declared := declared_separator(lines[0])):
        separators, lines[0] = [declared], "\n"
    else:
        separators = ["\t", ";", ",", "|"]
    is_table = kind_of(path) == "table"
    if (cells := _headed_column(path, lines, separators)) is None:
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


def _headed_column(path: Path, lines: list[str], separators: list[str]) -> list[_Cell] | None:
    """None unless a row of several cells names the column of terms. Whatever is above that row is a title."""
    for separator in separators:
        rows = _rows(lines, separator, quoted=True)
        places = [i for i in range(min(len(rows), MOST_TITLE_ROWS)) if _is_header(rows, i, lines, separator)]
        if not places:
            continue
        place = places[1] if len(places) > 1 and _is_title_over(rows, *places[:2]) else places[0]
        header = rows[place][1]
        named = [i for i, cell in enumerate(header) if _HEADS_A_COLUMN.fullmatch(cell)]
        column = min(named, key=lambda i: not _HEADS_A_LIST.match(header[i]))
        body = _without_footer(path, [row for row in rows[place + 1 :] if row[1] != header], True)
        if wide := [number for number, row in body if any(row[len(header) :])]:
            raise InputError(f"{path}, line {wide[0]} has too many fields; quote what holds a {separator!r}.")
        return [(number, row[column]) for number, row in body if any(row[column : column + 1])]
    return None


def _is_header(rows: list[_Row], place: int, lines: list[str], separator: str) -> bool:
    """`Entry, Viral` is a term and `Word;Wort` may be a row, so the rows around it must agree."""
    number, row = rows[place]
    # A title fills one cell of its row.
    if not (_is_wide(row) and (named := list(filter(_HEADS_A_COLUMN.fullmatch, row)))):
        return False
    is_sure = any(map(_HEADS_A_LIST.match, named))
    is_titled = place <= _MOST_NOTES and bool(_TITLE.search(" ".join(rows[0][1]).strip()))
    opens = place == 0 or is_titled or (_follows_gap(rows, place) and (is_sure or place <= _MOST_NOTES))
    below = [len(cells) > 1 for _, cells in rows[place + 1 :]]
    fits = 2 * sum(below) >= len(below) > 0
    if separator == "," and ", " in lines[number - 1]:
        return opens and fits and (is_sure or all(below))
    return (opens and (fits or is_sure or place == 0)) or (
        fits and (is_sure or not any(_is_wide(cells) for _, cells in rows[:place]))
    )


def _is_title_over(rows: list[_Row], first: int, second: int) -> bool:
    """As `Glossary;Version 3` is over `Term;Definition`."""
    if second - first > _MOST_NOTES or rows[first][1] == rows[second][1]:
        return False
    if any(re.fullmatch(f"({_GLOSSARY}):?", cell, re.IGNORECASE) for cell in rows[first][1]):
        return True
    return _follows_gap(rows, second) and any(map(_HEADS_A_LIST.fullmatch, rows[second][1]))


def _bare_column(path: Path, lines: list[str], separators: list[str], is_table: bool) -> list[_Cell]:
    """A spreadsheet pads its rows with separators, but quotes a comma only where that is its separator."""
    separator = next((one for one in separators if _parts_cells(lines, one, is_table)), ONE_COLUMN)
    is_table = is_table or separator not in ("\t", ONE_COLUMN)
    rows = _without_footer(path, _rows(lines, separator, quoted=is_table), is_table)
    if beside_numbers := _column_beside_numbers(rows):
        return beside_numbers
    cells = [(number, next(filter(None, row))) for number, row in rows]
    is_header = (_HEADS_A_COLUMN if is_table else _HEADS_A_LIST).fullmatch
    # What opens the file and stands apart from the list is its title: by a header, by the list's marks or by a gap.
    gaps = [i for i in range(1, len(cells)) if _follows_gap(rows, i)]
    marks = [bool(_BULLET.match(cell) or _NUMBER.match(cell)) for _, cell in cells]
    is_titled = len(cells) > 2 and bool(_TITLE.search(cells[0][1]))
    places = {0, *gaps[:1]}
    if len(cells) > 2 and (" " in cells[0][1] or re.fullmatch(f"({_GLOSSARY}):?", cells[0][1], re.IGNORECASE)):
        if is_titled:
            places |= {1, *(i for i, (_, cell) in enumerate(cells[: _MOST_NOTES + 1]) if _HEADS_A_LIST.fullmatch(cell))}
        elif cells[1][1][0].isupper() and _HEADS_A_LIST.fullmatch(cells[1][1]):
            places.add(1)
    headers = [i for i in sorted(places) if i < min(MOST_TITLE_ROWS, len(cells) - 1) and is_header(cells[i][1])]
    if headers:
        first = headers[-1] + 1
    elif sum(marks) > 1 and all(marks[marks.index(True) :]) and marks.index(True) < _MOST_NOTES:
        first = marks.index(True)
    else:
        first = int(gaps == [1] and is_titled)
    for i, (number, cell) in enumerate(cells[:first]):
        if not (is_table and i in headers):
            log.warning("%s, line %d is taken for a title; if %r is a term, move it down.", path, number, cell)
    if wide := [number for number, row in rows[first:] if _is_wide(row)]:
        raise InputError(
            f"{path}, line {wide[0]} has several columns; head the terms' column with `term`, "
            f"or quote each term that holds a {separator!r}."
        )
    return cells[first:]


def _column_beside_numbers(rows: list[_Row]) -> list[_Cell]:
    """The only column with letters, where the others number or count its terms. It may have a title and a header."""
    start = next((i for i, (_, row) in enumerate(rows[:MOST_TITLE_ROWS]) if _is_wide(row)), len(rows))
    lettered = [{i for i, cell in enumerate(row) if any(map(str.isalpha, cell))} for _, row in rows[start:]]
    columns = set().union(*lettered[1:])
    if len(columns) != 1 or not any(_is_wide(row) for _, row in rows[start + 1 :]):
        return []
    if start and lettered[0] == columns:  # with no header between them, what is above may be terms
        return []
    (column,) = columns
    body = rows[start + (lettered[0] != columns) :]
    return [(number, row[column]) for number, row in body if any(row[column : column + 1])]


def _parts_cells(lines: list[str], separator: str, is_table: bool) -> bool:
    """A few terms may hold the separator, but not half of the rows below the titles."""
    rows = _rows(lines, separator, quoted=True)
    is_padded = is_table or separator == "\t"
    wide = [len(row) > 1 if is_padded else _is_wide(row) for _, row in rows]
    if separator == "\t" or (is_table and separator == ";") or not any(wide):
        return any(wide)
    unquoted = (re.sub('"[^"]*"', "_", lines[number - 1]) for number, row in rows if len(row) > 1)
    marks = re.findall(rf"{re.escape(separator)} ?", _OWN_COMMAS.sub("_", "".join(unquoted)))
    if all(mark == ", " for mark in marks):  # as in Diabetes, Type 2
        is_headed = not wide[0] and _HEADS_A_COLUMN.fullmatch(rows[0][1][0])
        return is_table and bool(marks) and not is_headed and 2 * sum(wide) > len(wide)
    below = wide[min(wide.index(True), MOST_TITLE_ROWS) :]
    return 2 * sum(below) >= len(below) and (sum(wide) > 1 or all(wide))


def _without_footer(path: Path, rows: list[_Row], is_table: bool) -> list[_Row]:
    """A total, and notes such as the date of an export."""
    end = len(rows)
    while end > 1 and _FOOTER.fullmatch(" ".join(filter(None, rows[end - 1][1]))):
        end -= 1
    for place in reversed(range(max(1, end - 1 - _MOST_NOTES), end)):
        label, *rest = filter(None, rows[place][1])
        total = _TOTAL.fullmatch(label)
        if total and all(re.search(r"\d", cell) for cell in rest):
            is_counted = bool(rest or total["count"])
            if rest or re.search("[:(,;]", label) or (place == end - 1 and (is_table or is_counted)):
                for number, row in rows[place + is_counted : end]:
                    cell = next(filter(None, row))
                    log.warning("%s, line %d is taken for a footer; if %r is a term, move it up.", path, number, cell)
                return rows[:place]
        if rest or not re.search(r"[ :]", label):  # a note is a phrase in one cell
            break
    return rows[:end]


def _is_wide(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1


def _follows_gap(rows: list[_Row], place: int) -> bool:
    return place > 0 and rows[place][0] > rows[place - 1][0] + 1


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
