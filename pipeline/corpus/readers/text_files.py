"""Documents from text files: plain, with columns, or between `<doc>` tags."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Literal
from xml.sax.saxutils import unescape

from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.corpus.readers.columns import is_prose
from tokengraft.pipeline.corpus.readers.decoding import LONGEST_RECORD, read_lines, sample_lines, too_long, undecodable
from tokengraft.pipeline.corpus.readers.delimited import header_of, names_text
from tokengraft.pipeline.corpus.readers.records import Broken, Record, Tally

# Documents from files that have no columns: one a line, a paragraph or a file.

_MANY_FILES = {"code": 3, "markup": 10}
_MANY_OTHER_FILES = 20
_LARGEST_WHOLE_FILE = 1_000_000
_LINES_OF_A_SHARD = 100
_FEWEST_PARAGRAPHS = 5
_MOST_LINES_PER_PARAGRAPH = 30
_LINE_THAT_IS_A_DOCUMENT = 300

Lines = Iterator[tuple[int, str]]
"""Each with its number."""


def unit_of(path: Path, encoding: str, files: int) -> str:
    """What `documents: auto` means for one of so many plain files."""
    kind = kind_of(path)
    sample = list(sample_lines(path, encoding, _LARGEST_WHOLE_FILE))
    lengths, size = [0 if line.isspace() else len(line) for line in sample], sum(map(len, sample))
    lines = sum(map(bool, lengths))
    paragraphs = sum(is_filled for is_filled, _ in groupby(lengths, bool))
    is_structured = kind in _MANY_FILES
    is_shard = not is_structured and paragraphs == 1 and lines >= _LINES_OF_A_SHARD
    if files >= _MANY_FILES.get(kind, _MANY_OTHER_FILES) and size <= _LARGEST_WHOLE_FILE and not is_shard:
        return "file"
    # A few stray blank lines, or blank lines among very long ones, do not make paragraphs.
    regular = lines <= paragraphs * _MOST_LINES_PER_PARAGRAPH and sum(lengths) < lines * _LINE_THAT_IS_A_DOCUMENT
    return "paragraph" if paragraphs >= _FEWEST_PARAGRAPHS and (regular or is_structured) else "line"


def cut(path: Path, lines: Lines, unit: str) -> Iterator[Record]:
    """A record for each `unit`: a line, a paragraph or the file."""
    texts = lines if unit == "line" else _blocks(path, lines, unit)
    for number, text in texts:
        if flaw := undecodable(text):
            yield number + flaw[0], Broken(flaw[1])
        else:
            yield number, text if unit == "file" else text.removesuffix("\n")


def _blocks(path: Path, lines: Lines, unit: str) -> Lines:
    for is_text, block in groupby(lines, lambda numbered: unit == "file" or not numbered[1].isspace()):
        if is_text:
            first, opening = next(block)
            kept, size = [opening], len(opening)
            for _, line in block:
                kept.append(line)
                if (size := size + len(line)) > LONGEST_RECORD:
                    raise too_long(path, first, "set corpus.documents to line")
            yield first, "".join(kept)


# Text files that have columns: numbered sentences, and tables saved as .txt.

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


# Articles between `<doc>` tags, as WikiExtractor writes them.

_OPENING = re.compile(r'[\s\ufeff]*<doc(\s+[\w-]+=(".*"|[^>]*))?\s*>', re.IGNORECASE)
_CLOSING = re.compile(r"</doc>\s*$", re.IGNORECASE)
_ATTRIBUTES = re.compile(r'[\s\ufeff]*<doc(\s+[\w-]+="[^"]*")*\s*>', re.IGNORECASE)
_TITLE = re.compile(r' title="(.*?)"(?=\s*>|\s+[\w-]+=")')
_TAG = re.compile(r"[\s\ufeff]*<(\?xml|!doctype|[a-z][\w:-]*)(\s[^<>]*)?>", re.IGNORECASE)


def holds_articles(opening: list[str]) -> bool:
    """From a file's first lines. One that was cut from a longer file may begin inside an article."""
    starts = [i for i, line in enumerate(opening) if _OPENING.match(line)]
    return bool(starts) and (
        starts[0] == 0 or (len(starts) > 1 and all(_CLOSING.search(opening[i - 1]) for i in starts))
    )


def holds_markup(opening: list[str]) -> bool:
    """Whether most of these lines begin with an XML tag, or the first says that they are XML."""
    declared = opening[0].lstrip().startswith(("<?xml", "<mediawiki")) if opening else False
    return declared or (2 * sum(bool(_TAG.match(line)) for line in opening) > len(opening) and "</" in "".join(opening))


def read_articles(path: Path, encoding: str, unit: str, tally: Tally) -> Iterator[Record]:
    """Without tags, titles or the escapes of `&`, `<` and `>`. With the unit `auto`, each is one document."""
    for i, article in enumerate(_articles(path, enumerate(read_lines(path, encoding), 1))):
        if i == 0 and any(_TAG.fullmatch(line.rstrip()) or line.startswith("<seg") for _, line in article):
            tally.warn("markup", f"{path} has tags inside its <doc> tags, which are read as text; remove them.")
        if not article:
            yield 0, None
        for number, text in cut(path, iter(article), "file" if unit == "auto" else unit):
            yield number, unescape(text.rstrip("\n")) if isinstance(text, str) else text


def _articles(path: Path, lines: Lines) -> Iterator[list[tuple[int, str]]]:
    """A tag that is missing loses nothing: either one ends the article before it."""
    article: list[tuple[int, str]] = []
    title, size = "", 0
    for number, line in lines:
        # WikiExtractor does not escape the quotes in a title.
        if opening := _ATTRIBUTES.match(line) or _OPENING.match(line):
            if body := _body(article, title):
                yield body
            named = _TITLE.search(opening[0])
            article, title, size, line = [], named[1] if named else "", 0, line[opening.end() :]
        closing = _CLOSING.search(line) if line.rstrip().endswith(">") else None
        article.append((number, line[: closing.start()] if closing else line))
        if (size := size + len(line)) > LONGEST_RECORD:
            raise too_long(path, article[0][0], "cut it into several <doc> elements")
        if closing:
            yield _body(article, title)
            article, title, size = [], "", 0
    if body := _body(article, title):
        yield body


def _body(article: list[tuple[int, str]], title: str) -> list[tuple[int, str]]:
    body = list(dropwhile(lambda numbered: not numbered[1].strip(), article))
    if title and body and html.unescape(body[0][1].strip()) == html.unescape(title):
        return _body(body[1:], "")
    return body
