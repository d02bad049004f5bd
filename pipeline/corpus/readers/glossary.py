"""A glossary: one term a line, or a table with a column of them."""

import csv
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tokengraft.pipeline.corpus.readers.decoding import read_lines
from tokengraft.pipeline.system.errors import InputError

log = logging.getLogger(__name__)

_LONGEST = 100
_HEADERS = ("term", "terms", "word", "words")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff\x1a]")
_BULLET = re.compile(r"^[-*•] ")
_NUMBER = re.compile(r"^\d+[.)] ")


def read_glossary(path: Path, encoding: str = "utf-8") -> list[str]:
    """Each term once, in order. Blank lines, `# comments`, a list's marks and a table's header are left out."""
    terms = []
    for number, term in _cells(path, encoding):
        if len(term) > _LONGEST or term.startswith(('["', '{"')) or term in ("[", "{"):
            raise InputError(f"{path}, line {number} is no term; write one term a line, with no definitions or JSON.")
        terms.append(_BULLET.sub("", term))
    if not terms:
        raise InputError(f"{path} holds no terms; write one a line.")
    if all(map(_NUMBER.match, terms)):
        terms = [_NUMBER.sub("", term) for term in terms]
    if doubtful := [term for term in terms if re.search("[,;:] | [-–—] ", term)]:
        log.warning(
            "%r is taken as one term; if it is several, or has a definition, give one term a line.", doubtful[0]
        )
    return list(dict.fromkeys(terms))


def _cells(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """With their line numbers."""
    lines = list(read_lines(path, encoding))
    opening = next((line for line in lines if line.strip()), "")
    is_csv = path.suffix.lower() == ".csv"
    delimiter = max(",;\t", key=opening.count) if is_csv else "\t"
    is_table = is_csv or path.suffix.lower() == ".tsv" or "\t" in opening.strip()
    rows = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if is_table else csv.QUOTE_NONE)
    column, may_be_header = None, is_table
    for row in rows:
        cells = list(map(_tidied, row))
        if not (filled := list(filter(None, cells))) or filled[0].startswith("# "):
            continue
        named = [i for i, cell in enumerate(cells) if may_be_header and cell.casefold() in _HEADERS]
        may_be_header = False
        if named:
            column = named[0]
        elif column is None and len(filled) > 1:
            raise InputError(f"{path}, line {rows.line_num} has several columns; head the terms' column with `term`.")
        else:
            yield from (
                (rows.line_num, cell) for cell in (filled if column is None else cells[column : column + 1]) if cell
            )


def _tidied(cell: str) -> str:
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", cell)).split())
