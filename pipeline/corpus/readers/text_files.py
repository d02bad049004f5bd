"""Documents from text files: plain, numbered, with columns, or between WikiExtractor's `<doc>` tags."""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby
from pathlib import Path
from statistics import mode
from typing import Literal
from xml.sax.saxutils import unescape

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.corpus.readers.columns import is_prose
from tokengraft.pipeline.corpus.readers.decoding import (
    LONGEST_RECORD,
    SAMPLE_CHARACTERS,
    checked,
    read_lines,
    sample_lines,
    too_long,
)
from tokengraft.pipeline.corpus.readers.delimited import header_of, names_text, read_table
from tokengraft.pipeline.corpus.readers.records import Record, Tally, advise_columns

_MANY_FILES = {"code": 3, "markup": 10}
_MANY_OTHER_FILES = 20
_LINES_OF_A_SHARD = 100
_FEWEST_PARAGRAPHS = 5
_MOST_LINES_PER_PARAGRAPH = 30
_LINE_THAT_IS_A_DOCUMENT = 300
_FIRST_LINES = 200
_MOST_TITLE_LINES = 5

# Not `1.` or `2.3`, which number the lists and clauses of ordinary text.
_NUMBERED = re.compile(r"[ \ufeff]*(?![\d.]*\.[\d.]*\t)(?=[^\s]{0,80}\d)[\w.:/#-]{1,80}\t")
_QUOTED = re.compile(r'[^\t]*\t"[^"]*(""[^"]*)+"\t*\n?')
_SEPARATOR = re.compile(r"\t|[,;|](?! )")
_COUNTED = re.compile(rf'"?\d+"?({_SEPARATOR.pattern})')

_OPENING = re.compile(r'[\s\ufeff]*<doc(\s+[\w-]+=(".*"|[^>]*))?\s*>', re.IGNORECASE)
_CLOSING = re.compile(r"</doc>\s*$", re.IGNORECASE)
_ATTRIBUTES = re.compile(r'[\s\ufeff]*<doc(\s+[\w-]+="[^"]*")*\s*>', re.IGNORECASE)
_TITLE = re.compile(r' title="(.*?)"(?=\s*>|\s+[\w-]+=")')
_TAG = re.compile(r"[\s\ufeff]*<(\?xml|!doctype|[a-z][\w:-]*)(\s[^<>]*)?>", re.IGNORECASE)

_Lines = Iterator[tuple[int, str]]
"""Each with its number."""


def read_text_file(path: Path, settings: CorpusSettings, files: int, key: str, tally: Tally) -> Iterator[Record]:
    """Of one of so many files whose names promise no records. `key` is the setting or flag that names columns."""
    unit, kind, sample = settings.documents, kind_of(path), sample_lines(path, settings.encoding)
    lines = enumerate(read_lines(path, settings.encoding), 1)
    opening = [line for line in sample[:_FIRST_LINES] if line.strip() and kind in ("text", "unknown")]
    if has_articles := _holds_articles(opening):
        if unit != "file":
            tally.read_as[f"a document per {'<doc>' if unit == 'auto' else unit}"] += 1
            return _read_articles(path, lines, unit, tally)
        tally.warn("articles", f"{path} is read with its <doc> tags; set corpus.documents to auto to drop them.")
    layout = _columns_in(sample, opening, settings.columns)
    if layout in ("numbered", "table") and (unit == "auto" or (unit == "line" and settings.columns)):
        if layout == "table":
            return read_table(path, settings.encoding, settings.columns)
        tally.read_as["a document per line, without its id"] += 1
        return _cut(path, ((number, _without_id(line)) for number, line in lines), "line")
    if layout in ("numbered", "table"):
        tally.warn("columns", f"{path} has ids or columns, which are read as text; set corpus.documents to auto.")
    elif layout and unit == "auto":
        tally.warn(
            "tabs",
            f"{path} has columns parted by tabs, and all are read as text; to read one, name its position, "
            f"as in: {advise_columns(key, ['2'])}.",
        )
    cut_by = _unit_of(sample, kind, files) if unit == "auto" else unit
    # Whole files of XML are what a source tree holds.
    if cut_by != "file" and not has_articles and _holds_markup(opening):
        tally.warn("markup", f"{path} is XML or HTML, and its tags are read as text; extract the text first.")
    tally.read_as[f"a document per {cut_by}"] += 1
    return _cut(path, lines, cut_by)


def _unit_of(sample: list[str], kind: str, files: int) -> str:
    """What `documents: auto` means for one of so many files."""
    lengths = [0 if line.isspace() else len(line) for line in sample]
    lines = sum(map(bool, lengths))
    paragraphs = sum(is_filled for is_filled, _ in groupby(lengths, bool))
    is_structured, is_small = kind in _MANY_FILES, sum(map(len, sample)) < SAMPLE_CHARACTERS
    is_shard = not is_structured and paragraphs == 1 and lines >= _LINES_OF_A_SHARD
    if files >= _MANY_FILES.get(kind, _MANY_OTHER_FILES) and is_small and not is_shard:
        return "file"
    # A few stray blank lines, or blank lines among very long ones, do not make paragraphs.
    regular = lines <= paragraphs * _MOST_LINES_PER_PARAGRAPH and sum(lengths) < lines * _LINE_THAT_IS_A_DOCUMENT
    return "paragraph" if paragraphs >= _FEWEST_PARAGRAPHS and (regular or is_structured) else "line"


def _cut(path: Path, lines: _Lines, unit: str) -> Iterator[Record]:
    """A record for each `unit`: a line, a paragraph or the file."""
    for number, text in lines if unit == "line" else _blocks(path, lines, unit):
        yield checked(number, text, text if unit == "file" else text.removesuffix("\n"))


def _blocks(path: Path, lines: _Lines, unit: str) -> _Lines:
    for is_text, block in groupby(lines, lambda numbered: unit == "file" or not numbered[1].isspace()):
        if is_text:
            first, opening = next(block)
            kept, size = [opening], len(opening)
            for _, line in block:
                kept.append(line)
                if (size := size + len(line)) > LONGEST_RECORD:
                    raise too_long(path, first, "set corpus.documents to line")
            yield first, "".join(kept)


def _columns_in(
    sample: list[str], opening: list[str], wanted: Sequence[str]
) -> Literal["numbered", "table", "unclear"] | None:
    """`opening` is the first lines that are not blank. `unclear` has tabs, but nothing to say which part is text."""
    tops = (_SEPARATOR.split(line.strip().replace('"', "")) for line in opening[:_MOST_TITLE_LINES])
    named = [cells for cells in tops if len(cells) > 1 and names_text(cells, wanted)]
    is_counted = _nearly_all(sum(bool(_COUNTED.match(line)) for line in opening), len(opening))
    header = header_of(sample, wanted) if named or is_counted else None
    if header and (is_counted or names_text(header, wanted)):
        return "table"
    tabbed = [line for line in opening if "\t" in line.lstrip()]
    if not _nearly_all(len(tabbed), len(opening)):
        # Numbered rows with another separator, unlike a list of figures such as `1,5`.
        is_table = is_counted and header is not None and is_prose([_COUNTED.sub("", line, 1) for line in opening])
        return "table" if is_table else None
    rows = [line.strip().split("\t") for line in tabbed]
    width = mode(map(len, rows))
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


def _without_id(line: str) -> str:
    """Quotes and tabs inside the line are text, and so is a line that has no id."""
    return line[number.end() :].rstrip("\t\n") if (number := _NUMBERED.match(line)) else line


def _holds_articles(opening: list[str]) -> bool:
    """From a file's first lines. One that was cut from a longer file may begin inside an article."""
    starts = [i for i, line in enumerate(opening) if _OPENING.match(line)]
    return bool(starts) and (
        starts[0] == 0 or (len(starts) > 1 and all(_CLOSING.search(opening[i - 1]) for i in starts))
    )


def _holds_markup(opening: list[str]) -> bool:
    """Whether most of these lines begin with an XML tag, or the first says that they are XML."""
    declared = opening[0].lstrip().startswith(("<?xml", "<mediawiki")) if opening else False
    return declared or (2 * sum(bool(_TAG.match(line)) for line in opening) > len(opening) and "</" in "".join(opening))


def _read_articles(path: Path, lines: _Lines, unit: str, tally: Tally) -> Iterator[Record]:
    """Without tags, titles or the escapes of `&`, `<` and `>`. With the unit `auto`, each is one document."""
    for i, article in enumerate(_articles(path, lines)):
        if i == 0 and any(_TAG.fullmatch(line.rstrip()) or line.startswith("<seg") for _, line in article):
            tally.warn("markup", f"{path} has tags inside its <doc> tags, which are read as text; remove them.")
        if not article:
            yield 0, None
        for number, text in _cut(path, iter(article), "file" if unit == "auto" else unit):
            yield number, unescape(text.rstrip("\n")) if isinstance(text, str) else text


def _articles(path: Path, lines: _Lines) -> Iterator[list[tuple[int, str]]]:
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
