"""Articles between `<doc>` tags, as WikiExtractor writes them."""

import html
import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from xml.sax.saxutils import unescape

from tokengraft.pipeline.corpus.readers.decoding import LONGEST_RECORD, read_lines, too_long
from tokengraft.pipeline.corpus.readers.plain_text import Lines, cut
from tokengraft.pipeline.corpus.readers.records import Record, Tally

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
