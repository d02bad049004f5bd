"""Finding copies of test text: edited, or cut into documents otherwise."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tokengraft.pipeline.corpus.folder import GROUP_BYTES

_WINDOW_BYTES = 32
_CLOSEST_WINDOWS = 3
_MOST_HOLDERS = 10
_LINE_WINDOWS = 8
"""About what a heading or a footer has."""
_ROW_BITS = 16
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_copies(test: Iterable[pa.Table], others: Callable[[], Iterable[pa.Table]]) -> tuple[np.ndarray, np.ndarray]:
    """The rows on each side that share most of a document with the other. `others` may be read twice.

    What many documents hold, such as a licence or a system prompt, is nobody's own text. It counts as shared only
    where it leaves a test document nothing to tell it from the other.
    """
    if not (tables := list(filter(len, test))):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    hashes, test_rows, test_sizes = map(np.concatenate, zip(*_windows(tables), strict=True))
    wanted, test_windows, holders = np.unique(hashes, return_inverse=True, return_counts=True)
    documents, hits = len(test_sizes), [np.zeros((3, 0), np.int64)]
    for windows, rows, sizes, start in _hits(wanted, others()):
        np.add.at(holders, windows, 1)
        hits.append(np.stack([windows, rows + start, sizes[rows]])[:, holders[windows] <= _MOST_HOLDERS])
        documents += len(sizes)
    windows, rows, sizes = np.concatenate(hits, axis=1)
    suspects, first, rows = np.unique(rows, return_index=True, return_inverse=True)
    sizes, is_own = sizes[first], holders <= np.clip(documents // 4, 2, _MOST_HOLDERS)

    held = sparse.csr_array((is_own[windows], (rows, windows)), (len(suspects), len(wanted)), np.int32)
    tested = sparse.csr_array(
        (np.ones(len(hashes), np.int32), (test_windows, test_rows)), (len(wanted), len(test_sizes))
    )
    pairs = (held @ tested).tocoo()
    copied = pairs.data * (2 * pairs.data > np.minimum(sizes[pairs.row], test_sizes[pairs.col]))
    # One short line in a long document is chance.
    is_copy = np.bincount(pairs.row, copied, len(suspects)) >= np.minimum(2, sizes)
    seen, copies = [pairs.col[(copied > 0) & is_copy[pairs.row]]], [suspects[is_copy]]

    # One short line is only a label on a plain document, but may be all that a conversation asks.
    is_chat, own = np.concatenate(list(map(_is_conversation, tables))), is_own @ tested
    is_bare = own <= ~is_chat
    is_doubtful = is_bare.copy()
    is_doubtful[pairs.col[2 * pairs.data > own[pairs.col]]] = True
    # Whoever says more than a line after a system prompt, or after what most of the corpus holds, is no copy of it.
    is_template = 2 * ((2 * holders > documents) @ tested) > test_sizes
    most_added = np.select([is_bare & is_chat, is_bare & is_template], [1, _LINE_WINDOWS], np.inf)
    if len(doubtful := np.flatnonzero(is_doubtful & (test_sizes - own >= _LINE_WINDOWS))):
        tested = tested[:, doubtful]
        for windows, rows, sizes, start in _hits(wanted, others()):
            held = sparse.csr_array((np.ones(len(rows), np.int32), (rows, windows)), (len(sizes), len(wanted)))
            pairs = (held @ tested).tocoo()
            row, column = pairs.row, doubtful[pairs.col]
            shared_own = (held.multiply(is_own).tocsr() @ tested).toarray()[row, pairs.col]
            is_copy = 2 * pairs.data > np.maximum(sizes[row], test_sizes[column])
            is_copy &= (is_bare[column] | (2 * shared_own > own[column])) & (
                sizes[row] - pairs.data <= most_added[column]
            )
            seen.append(np.unique(column[is_copy]))
            copies.append(np.unique(row[is_copy]).astype(np.int64) + start)
    return np.unique(np.concatenate(seen)), np.unique(np.concatenate(copies))


def without(tables: Iterable[pa.Table], rows: np.ndarray) -> Iterator[pa.Table]:
    """`rows` are counted through all of the tables."""
    start = 0
    for table in tables:
        yield table.filter(~np.isin(np.arange(start, start + len(table)), rows))
        start += len(table)


def _is_conversation(table: pa.Table) -> np.ndarray:
    return table["messages"].is_valid().to_numpy() if "messages" in table.column_names else np.zeros(len(table), bool)


def _hits(wanted: np.ndarray, tables: Iterable[pa.Table]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
    """For each batch of `_windows`: places in `wanted`, the batch's rows that hold them, sizes, and its first row."""
    start = 0
    for found, rows, sizes in _windows(tables) if len(wanted) else ():
        nearest = np.searchsorted(wanted, found).clip(max=len(wanted) - 1)
        shared = wanted[nearest] == found
        yield nearest[shared], rows[shared] - start, sizes, start
        start += len(sizes)


def _windows(tables: Iterable[pa.Table]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For a few megabytes at a time: each document's distinct hashes, sorted, their rows, and how many each row has."""
    start = 0
    for table in filter(len, tables):
        step = min(1 << _ROW_BITS, 1 + len(table) * GROUP_BYTES // table.nbytes)
        for first in range(0, len(table), step):
            text = pc.utf8_lower(table["text"].slice(first, step).combine_chunks())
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
