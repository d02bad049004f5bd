"""Text files that have columns: numbered sentences, and tables saved as .txt."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from tokengraft.pipeline.corpus.readers.columns import is_prose
from tokengraft.pipeline.corpus.readers.decoding import read_lines
from tokengraft.pipeline.corpus.readers.delimited import header_of, names_text
from tokengraft.pipeline.corpus.readers.plain_text import cut
from tokengraft.pipeline.corpus.readers.records import Record

# Not `1.` or `2.3`, which number the lists and clauses of ordinary text.
_ID = r"[ \ufeff]*(?![\d.]*\.[\d.]*\t)(?=[^\s]{0,80}\d)[\w.:/#-]{1,80}"
_NUMBERED = re.compile(rf"{_ID}\t")
_QUOTED = re.compile(r'[^\t]*\t"([^"]|"")*""([^"]|"")*"\t*\n?')
_SEPARATOR = re.compile(r"\t|[,;|](?! )")
_COUNTED = re.compile(rf'"?\d+"?({_SEPARATOR.pattern})')
_MOST_TITLE_LINES = 5


def columns_in(
    path: Path, encoding: str, opening: list[str], wanted: Sequence[str]
) -> Literal["numbered", "table", "unclear"] | None:
    """From a file's first lines that are not blank. `unclear` has tabs, but nothing to say which part is the text."""
    tops = (_SEPARATOR.split(line.strip().replace('"', "")) for line in opening[:_MOST_TITLE_LINES])
    named = [cells for cells in tops if len(cells) > 1 and names_text(cells, wanted)]
    is_counted = _nearly_all(sum(bool(_COUNTED.match(line)) for line in opening), len(opening))
    header = header_of(path, encoding, wanted) if named or is_counted else None
    if header and (is_counted or names_text(header, wanted)):
        return "table"
    tabbed = [line for line in opening if "\t" in line.lstrip()]
    if not _nearly_all(len(tabbed), len(opening)):
        # Numbered rows with another separator, unlike a list of figures such as `1,5`.
        is_table = is_counted and header is not None and is_prose([_COUNTED.sub("", line, 1) for line in opening])
        return "table" if is_table else None
    rows = [line.strip().split("\t") for line in tabbed]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    by_position = bool(wanted) and all(name.isdecimal() and 0 < int(name) <= width for name in wanted)
    if not _nearly_all(sum(bool(_NUMBERED.match(line.replace('"', "", 2))) for line in tabbed), len(tabbed)):
        return "table" if by_position else "unclear" if width > 1 else None
    columns = list(zip(*(row[1:] for row in rows if len(row) == width), strict=True))
    is_bare = _NUMBERED.match(tabbed[0]) and not any(_QUOTED.fullmatch(line) for line in tabbed)
    if width == 2 and is_bare and (not by_position or list(wanted) == ["2"]):
        return "numbered" if any(map(str.isalpha, "".join(columns[0]))) else "unclear"
    return "table" if by_position or any(map(is_prose, columns)) else "unclear"


def _nearly_all(count: int, total: int) -> bool:
    """All but a title, a header or a few strays."""
    return count >= 2 and total - count <= max(min(2, count // 3), total // 10)


def read_numbered(path: Path, encoding: str) -> Iterator[Record]:
    """Each line without its id. Quotes and tabs inside it are text, and so is a line that has no id."""
    lines = (
        line[number.end() :].rstrip("\t\n") if (number := _NUMBERED.match(line)) else line
        for line in read_lines(path, encoding)
    )
    return cut(path, enumerate(lines, 1), "line")
