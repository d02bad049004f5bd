"""A glossary: one term a line."""

import csv
import re
import unicodedata
from pathlib import Path

from tokengraft.pipeline.corpus.readers.decoding import read_lines
from tokengraft.pipeline.system.errors import InputError

_LONGEST = 100
_HEADERS = ("term", "terms", "word", "words")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff\x1a]")
_BULLET = re.compile(r"^[-*•] ")


def read_glossary(path: Path, encoding: str = "utf-8") -> list[str]:
    """Each term once, in order. Blank lines, `# comments`, bullets and a table's header are left out."""
    lines, is_table = read_lines(path, encoding), path.suffix.lower() in (".csv", ".tsv")
    rows = csv.reader(lines, delimiter="," if path.suffix.lower() == ".csv" else "\t") if is_table else None
    terms = []
    for number, row in enumerate(rows or (line.split("\t") for line in lines), 1):
        cells = list(filter(None, (_tidied(cell.strip(";") if is_table else cell) for cell in row)))
        if not cells or cells[0].startswith("# "):
            continue
        if len(cells) > 1 or (is_table and ";" in cells[0]):
            raise InputError(f"{path}, line {number} has several columns; save the column of terms alone.")
        if len(cells[0]) > _LONGEST:
            raise InputError(
                f"{path}, line {number} is too long for a term; write one term a line, and no definitions."
            )
        terms.append(_BULLET.sub("", cells[0]))
    if is_table and terms and terms[0].casefold() in _HEADERS:
        del terms[0]
    if not terms:
        raise InputError(f"{path} holds no terms; write one a line.")
    return list(dict.fromkeys(terms))


def _tidied(cell: str) -> str:
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", cell)).split())
