"""Finding copies of test text: edited, or cut into documents otherwise."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from scipy import sparse

from tokengraft.pipeline.corpus.split_files import GROUP_BYTES

_WINDOW_BYTES = 32
_CLOSEST_WINDOWS = 3
_MOST_HOLDERS = 10
_ROW_BITS = 16
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_copies(test: Iterable[pa.Table], others: Iterable[pa.Table]) -> tuple[np.ndarray, np.ndarray]:
    """The rows on each side that share most of a document with the other.

    What many documents hold, such as a licence or a system prompt, is nobody's own text, and does not count as shared.
    """
    if not (parts := list(_windows(test))):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    hashes, test_rows, test_sizes = map(np.concatenate, zip(*parts, strict=True))
    wanted, test_windows, holders = np.unique(hashes, return_inverse=True, return_counts=True)
    documents, hits = len(test_sizes), [np.zeros((3, 0), np.int64)]
    for found, rows, sizes in _windows(others) if len(wanted) else ():
        nearest = np.searchsorted(wanted, found).clip(max=len(wanted) - 1)
        shared = np.flatnonzero(wanted[nearest] == found)
        np.add.at(holders, nearest[shared], 1)
        shared = shared[holders[nearest[shared]] <= _MOST_HOLDERS]
        hits.append(np.stack([nearest[shared], rows[shared], sizes[rows[shared] - documents + len(test_sizes)]]))
        documents += len(sizes)
    windows, rows, sizes = np.concatenate(hits, axis=1)
    suspects, first, rows = np.unique(rows, return_index=True, return_inverse=True)
    sizes, is_own = sizes[first], holders <= np.clip(documents // 4, 2, _MOST_HOLDERS)

    held = sparse.csr_array((is_own[windows], (rows, windows)), (len(suspects), len(wanted)), np.int32)
    tested = sparse.csr_array((is_own[test_windows], (test_windows, test_rows)), (len(wanted), len(test_sizes)))
    pairs = (held @ tested).tocoo()
    copied = pairs.data * (2 * pairs.data > np.minimum(sizes[pairs.row], test_sizes[pairs.col]))
    # One short line in a long document is chance.
    is_copy = np.bincount(pairs.row, copied, len(suspects)) >= np.minimum(2, sizes)
    return np.unique(pairs.col[(copied > 0) & is_copy[pairs.row]]), suspects[is_copy]


def without(tables: Iterable[pa.Table], rows: np.ndarray) -> Iterator[pa.Table]:
    """`rows` are counted through all of the tables."""
    start = 0
    for table in tables:
        yield table.filter(~np.isin(np.arange(start, start + len(table)), rows))
        start += len(table)


def _windows(tables: Iterable[pa.Table]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For a few megabytes at a time: each document's distinct hashes, sorted, their rows, and how many each row has."""
    start = 0
    for table in filter(len, tables):
        step = min(1 << _ROW_BITS, 1 + len(table) * GROUP_BYTES // table.nbytes)
        for first in range(0, len(table), step):
            text = table["text"].slice(first, step).combine_chunks()
            keys = np.sort(_keys(text))
            keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
            rows = (keys & np.uint64((1 << _ROW_BITS) - 1)).astype(np.int64)
            yield keys >> np.uint64(_ROW_BITS), rows + start, np.bincount(rows, minlength=len(text))
            start += len(text)


def _keys(text: pa.StringArray) -> np.ndarray:
    """A hash, above the row's number, for the opening of each line and for about one in eight of its other windows.

    The bytes themselves say where a window starts, so a copied passage gives the same ones wherever it stands.
    """
    offsets = np.frombuffer(text.buffers()[1], np.int32)[text.offset :][: len(text) + 1]
    data = np.frombuffer(text.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    document_ends, breaks = offsets[1:] - offsets[0], np.flatnonzero(data == ord("\n"))
    line_ends = np.sort(np.concatenate([document_ends, breaks]))
    line_starts = np.sort(np.concatenate([[0], document_ends[:-1], breaks + 1]))
    starts = np.flatnonzero(data[:-2] * np.uint8(167) + data[1:-1] * np.uint8(59) + data[2:] * np.uint8(101) < 48)
    starts = starts[np.diff(starts, prepend=-_CLOSEST_WINDOWS) >= _CLOSEST_WINDOWS]
    starts = starts[starts + _WINDOW_BYTES <= line_ends[np.searchsorted(line_ends, starts)]]
    filled = line_starts < line_ends
    lengths = np.concatenate([np.full(len(starts), _WINDOW_BYTES), (line_ends - line_starts)[filled]])
    starts = np.concatenate([starts, line_starts[filled]])

    padded = np.append(data, np.zeros(_WINDOW_BYTES + 8, np.uint8))
    words = np.ndarray(len(data) + _WINDOW_BYTES, "<u8", padded, strides=(1,))
    hashes = np.zeros(len(starts), np.uint64)
    for at in range(0, _WINDOW_BYTES, 8):
        hashes ^= (hashes >> np.uint64(29)) ^ (words[starts + at] & _FIRST_BYTES[(lengths - at).clip(0, 8)])
        hashes *= _MULTIPLIER
    rows = np.searchsorted(document_ends, starts, side="right").astype(np.uint64)
    return hashes >> np.uint64(_ROW_BITS) << np.uint64(_ROW_BITS) | rows
