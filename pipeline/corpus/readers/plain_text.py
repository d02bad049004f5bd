"""Documents from files that have no columns: one a line, a paragraph or a file."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from tokengraft.pipeline.corpus.paths import kind_of
from tokengraft.pipeline.corpus.readers.decoding import LONGEST_RECORD, sample_lines, too_long, undecodable
from tokengraft.pipeline.corpus.readers.records import Broken, Record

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
