"""Finding test documents that are mostly, but not exactly, in the training text."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from tokengraft.pipeline.corpus.split_files import sizes_of

_WINDOW_BYTES = 96
_CLOSEST_WINDOWS = 8
_TEST_BYTES_CHECKED = 16_000_000
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**64, _WINDOW_BYTES // 8, np.uint64) | np.uint64(1)


def count_overlapping(test: Iterable[pa.Table], train: Iterable[pa.Table]) -> tuple[int, int]:
    """How many test documents have over half of their windows in the training text, and how many were checked."""
    hashes, owners, checked, size = [], [], 0, 0
    for table in test:
        found, rows = _windows(table)
        hashes.append(found)
        owners.append(rows + checked)
        checked += len(table)
        if (size := size + int(sizes_of(table).sum())) >= _TEST_BYTES_CHECKED:
            break
    wanted, places = np.unique(np.concatenate(hashes), return_inverse=True)
    if not len(wanted):
        return 0, checked
    seen = np.zeros(len(wanted), bool)
    for table in train:
        found = np.sort(_windows(table)[0])
        nearest = np.searchsorted(wanted, found).clip(max=len(wanted) - 1)
        seen[nearest[wanted[nearest] == found]] = True
    owner = np.concatenate(owners)
    return int((2 * np.bincount(owner, seen[places]) > np.bincount(owner)).sum()), checked


def _windows(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Hashes of about one window in 32, with their rows.

    The bytes themselves say where a window starts, so a copied passage gives the same ones wherever it stands.
    """
    text = table["text"].combine_chunks()
    offsets = np.frombuffer(text.buffers()[1], np.int32)[text.offset :][: len(text) + 1]
    data = np.frombuffer(text.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    if len(data) < _WINDOW_BYTES:
        return np.zeros(0, np.uint64), np.zeros(0, np.int64)
    starts = np.flatnonzero(data[:-2] * np.uint8(167) + data[1:-1] * np.uint8(59) + data[2:] * np.uint8(101) < 8)
    starts = starts[np.diff(starts, prepend=-_CLOSEST_WINDOWS) >= _CLOSEST_WINDOWS]
    ends = offsets[1:] - offsets[0]
    rows = np.searchsorted(ends, starts, side="right")
    inside = starts + _WINDOW_BYTES <= ends[rows]
    words = sliding_window_view(data, _WINDOW_BYTES)[starts[inside]].view(np.uint64)
    return (words ^ (words >> np.uint64(29))) @ _MULTIPLIERS, rows[inside]
