"""A glossary: one term a line, or a table with a column of them."""

import csv
import logging
import re
import unicodedata
from pathlib import Path

from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.corpus.readers.decoding import read_lines, require_decoded
from tokengraft.pipeline.corpus.readers.delimited import MOST_TITLE_ROWS, ONE_COLUMN, is_header, separators_for
from tokengraft.pipeline.system.errors import InputError

log = logging.getLogger(__name__)

_LONGEST = 100
_GLOSSARY = re.compile("(glossary|glossar|glossaire|glosario|глосарій|глоссарий):?", re.IGNORECASE)
_TERM = (
    "terms?|termes?|t[ée]rminos?|termin[ei]|termos?|termen|(fach)?begriffe?|benennung|терм[іи]н[иы]?|术语|術語|用語|용어"
    f"|{_GLOSSARY.pattern}"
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
_COMMENT = re.compile(r"#+ .*|```\w*|[-=_*: ]{3,}")
_BULLET = re.compile(r"^[-*•–] ")
_NUMBER = re.compile(r"^\(?\d+[.)] ")
_Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def read_glossary(path: Path, encoding: str = "utf-8") -> list[str]:
    """Each term once, in order. Blank lines, `# comments`, a list's marks, titles, header and footer are left out."""
    separators, lines = separators_for(list(read_lines(path, encoding)))
    require_decoded(path, "".join(lines))
    is_table = kind_of(path) == "table"
    parting = [one for one in separators if _parts_cells(lines, one, is_table)]
    # Prose in a cell may hold another separator, above all a comma, so one that gives a header comes first.
    separator = max(parting, key=lambda one: (_is_headed(_rows(lines, one)), one != ","), default=ONE_COLUMN)
    is_table = is_table or separator not in ("\t", ONE_COLUMN)
    rows = _rows(lines, separator, quoted=is_table or _is_headed(_rows(lines, separator)))
    terms = []
    for number, term in _term_cells(path, _without_footer(path, rows, is_table), separator, is_table):
        if len(term) > _LONGEST or term.startswith(('["', '{"')) or term in ("[", "{"):
            raise InputError(f"{path}, line {number} is no term; write one term a line, with no definitions or JSON.")
        terms.append(_BULLET.sub("", term))
    if not terms:
        raise InputError(f"{path} holds no terms; write one a line.")
    if 2 * sum(map(bool, map(_NUMBER.match, terms))) > len(terms):  # or else the number is a name's: 1. FC Köln
        terms = [_NUMBER.sub("", term) for term in terms]
    if doubtful := [term for term in terms if re.search("[,;:] | [-–—] ", term)]:
        log.warning(
            "%r is taken as one term; if it is several, or has a definition, give one term a line.", doubtful[0]
        )
    return list(dict.fromkeys(terms))


def _parts_cells(lines: list[str], separator: str, is_table: bool) -> bool:
    """A few terms may hold the separator, but not half of the rows below the titles."""
    rows = _rows(lines, separator)
    # A spreadsheet pads its rows with separators, but quotes a comma only where that is its separator.
    wide = [len(row) > 1 if is_table or separator == "\t" else _is_wide(row) for _, row in rows]
    if separator == "\t" or (is_table and separator == ";") or not any(wide):
        return any(wide)
    unquoted = (re.sub('"[^"]*"', "_", lines[number - 1]) for number, row in rows if len(row) > 1)
    marks = re.findall(rf"{re.escape(separator)} ?", _OWN_COMMAS.sub("_", "".join(unquoted)))
    if all(mark == ", " for mark in marks):  # as in Diabetes, Type 2
        is_one_column = not wide[0] and _HEADS_A_COLUMN.fullmatch(rows[0][1][0])
        return bool(marks) and (is_table or _is_headed(rows)) and not is_one_column and 2 * sum(wide) > len(wide)
    below = wide[min(wide.index(True), MOST_TITLE_ROWS) :]
    return _is_headed(rows[:1]) or (2 * sum(below) >= len(below) and (sum(wide) > 1 or all(wide)))


def _is_headed(rows: list[_Row]) -> bool:
    return any(_is_wide(row) and any(map(_HEADS_A_COLUMN.fullmatch, row)) for _, row in rows[:MOST_TITLE_ROWS])


def _term_cells(path: Path, rows: list[_Row], separator: str, is_table: bool) -> list[tuple[int, str]]:
    """Those of the column that the header names, or else of the only one with letters; each with its line."""
    place = _header_place(rows, is_table)
    header, start = ([], _title_length(rows)) if place is None else (rows[place][1], place + 1)
    if not _is_wide(header):
        for number, row in rows[: start - (is_table and bool(header))]:
            log.warning("%s, line %d is taken for a title; if %r is a term, move it down.", path, number, _first(row))
    below = [(number, row) for number, row in rows[start:] if not (row == header and _is_wide(row))]
    if _is_wide(header) and (named := [i for i, cell in enumerate(header) if _HEADS_A_COLUMN.fullmatch(cell)]):
        column = min(named, key=lambda i: not _HEADS_A_LIST.match(header[i]))
        if wide := [number for number, row in below if any(row[len(header) :])]:
            raise InputError(f"{path}, line {wide[0]} has too many fields; quote what holds a {separator!r}.")
    elif wide := [number for number, row in rows[start - bool(header) :] if _is_wide(row)]:
        lettered = {i for _, row in below for i, cell in enumerate(row) if any(map(str.isalpha, cell))}
        # With no header between them, what is above the columns may be terms.
        if len(lettered) != 1 or len(wide) < 2 or not _is_wide(header or rows[0][1]):
            raise InputError(
                f"{path}, line {wide[0]} has several columns; head the terms' column with `term`, "
                f"or quote each term that holds a {separator!r}."
            )
        (column,) = lettered
    else:
        return [(number, _first(row)) for number, row in below]
    return [(number, row[column]) for number, row in below if any(row[column : column + 1])]


def _header_place(rows: list[_Row], is_table: bool) -> int | None:
    """A row that names the terms' column, or else one with words above numbers. Above columns, it has several cells."""
    cells = [row for _, row in rows[:MOST_TITLE_ROWS]]
    places = [i for i in range(len(cells)) if _names_terms(rows, i, is_table)]
    if wide := [i for i, row in enumerate(cells) if _is_wide(row)]:
        heads_numbers = is_header(cells[wide[0]], cells[wide[0] + 1 :], by_names=False)
        places = [i for i in places if i in wide] or (wide if heads_numbers else places)[:1]
    if len(places) > 1:  # the first may be a title, as `Glossary;Version 3` is over `Term;Definition`
        first, second = places[:2]
        if any(map(_GLOSSARY.fullmatch, cells[first])) or (second == first + 1 and _follows_gap(rows, second)):
            return second
    return next(iter(places), None)


def _names_terms(rows: list[_Row], place: int, is_table: bool) -> bool:
    """`word` may be a term and `Wort;word` a row, so they count only if what is above them may be a title."""
    row, title = rows[place][1], " ".join(rows[0][1]).strip()
    names, is_wide = list(filter(_HEADS_A_COLUMN.fullmatch, row)), _is_wide(row)
    is_sure = any(map(_HEADS_A_LIST.match, names))
    if not (names and (is_sure or is_table or is_wide)) or (place == len(rows) - 1 and not is_wide):
        return False
    opens = place == 0 or [i for i in range(place + 1) if _follows_gap(rows, i)] == [place]
    if is_wide and (is_sure or not any(_is_wide(above) for _, above in rows[:place])):
        return True
    if _TITLE.search(title) and (is_sure or " " in title or _GLOSSARY.match(title)):
        is_clear = is_sure or (is_wide and is_header(row, [below for _, below in rows[place + 1 :]]))
        return opens or place <= (_MOST_NOTES if is_clear else 1)
    return opens or (is_sure and place == 1 and " " in title and names[0][0].isupper())


def _title_length(rows: list[_Row]) -> int:
    """With no header, a title stands apart from the list by the list's marks, or by the only gap."""
    marks = [bool(_BULLET.match(_first(row)) or _NUMBER.match(_first(row))) for _, row in rows]
    if sum(marks) > 1 and all(marks[marks.index(True) :]) and marks.index(True) < _MOST_NOTES:
        return marks.index(True)
    gaps = [i for i in range(len(rows)) if _follows_gap(rows, i)]
    return int(gaps == [1] and len(rows) > 2 and bool(_TITLE.search(_first(rows[0][1]))))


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
                    cell = _first(row)
                    log.warning("%s, line %d is taken for a footer; if %r is a term, move it up.", path, number, cell)
                return rows[:place]
        if rest or not re.search(r"[ :]", label):  # a note is a phrase in one cell
            break
    return rows[:end]


def _first(row: list[str]) -> str:
    return next(filter(None, row))


def _is_wide(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1


def _follows_gap(rows: list[_Row], place: int) -> bool:
    return place > 0 and rows[place][0] > rows[place - 1][0] + 1


def _rows(lines: list[str], separator: str, quoted: bool = True) -> list[_Row]:
    """Those that are neither blank nor comments."""
    reader = csv.reader(lines, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True)
    rows = ((reader.line_num, list(map(_tidied, row))) for row in reader)
    return [(number, row) for number, row in rows if any(row) and not _COMMENT.fullmatch(_first(row))]


def _tidied(cell: str) -> str:
    # NFC also takes apart some letters that keyboards give whole, such as Hindi's ज़.
    composed = min(cell, unicodedata.normalize("NFC", cell), key=len)
    return " ".join(_INVISIBLE.sub("", composed).split())
