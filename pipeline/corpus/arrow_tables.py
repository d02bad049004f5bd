"""Records from Parquet and Arrow files and from Hub datasets, streamed by `datasets`."""

import glob
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from tokengraft.pipeline.config.corpus import HubDataset
from tokengraft.pipeline.config.credentials import without_credentials
from tokengraft.pipeline.corpus.columns import CERTAIN_NAMES, folded
from tokengraft.pipeline.corpus.decoding import open_bytes, opening_of
from tokengraft.pipeline.corpus.records import Record
from tokengraft.pipeline.errors import InputError, first_line
from tokengraft.pipeline.hub import Pin

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

_ROWS = 256


def read_arrow_file(path: Path, kind: str, wanted: Sequence[str]) -> Iterator[Record]:
    try:
        with _plain_copy(path) as plain:
            options: dict[str, Any] = {}
            if kind == "parquet":
                # Read by pages, since one row group may be the whole file.
                paged = pyarrow.dataset.ParquetFragmentScanOptions(
                    use_buffered_stream=True, buffer_size=1 << 20, pre_buffer=False
                )
                columns = _needed(pq.read_schema(plain).names, wanted)
                options = {"columns": columns, "batch_size": _ROWS, "fragment_scan_options": paged}
            files = glob.escape(str(plain.absolute()))
            rows = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **options)
            yield from _records(rows, wanted)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole {kind.title()} file ({first_line(error)}); write it again.") from error


@contextmanager
def _plain_copy(path: Path) -> Iterator[Path]:
    """The file itself, unless it is compressed as a whole: these formats are not read from front to back."""
    with path.open("rb") as file:
        is_plain = file.read(4) == opening_of(path)[:4]
    if is_plain:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with open_bytes(path) as packed, (Path(folder) / "table").open("wb") as plain:
            shutil.copyfileobj(packed, plain)
        yield Path(folder) / "table"


def read_hub_dataset(dataset: HubDataset, pin: Pin, wanted: Sequence[str], seed: int | None) -> Iterator[Record]:
    """With a seed, shards come in mixed order, so that the start of the stream is not all of one kind."""
    try:
        rows = datasets.load_dataset(
            pin.reference, dataset.config, split=dataset.split, revision=pin.revision, streaming=True
        )
        yield from _records(rows if seed is None else rows.shuffle(seed=seed, buffer_size=1), wanted)
    except MemoryError:
        raise
    except Exception as error:  # those of the client, its transport and the readers share no base class
        cause = first_line(RuntimeError(without_credentials(str(error) or type(error).__name__)))
        raise InputError(
            f"The dataset {dataset.dataset} could not be read ({cause}); "
            "check its config and split and your connection, or give local text with --corpus."
        ) from None  # a traceback could show a signed address


def _needed(names: list[str], wanted: Sequence[str]) -> list[str]:
    """The columns that settle it by their names, or else all."""
    if not wanted:
        has_text = "text" in map(folded, names)
        return [name for name in names if not has_text or folded(name) in CERTAIN_NAMES]
    asked = set(map(folded, wanted))
    return [name for name in names if folded(name) in asked] if asked <= set(map(folded, names)) else names


def _records(rows: datasets.IterableDataset, wanted: Sequence[str]) -> Iterator[Record]:
    # As Arrow, so that `datasets` decodes no images or sound.
    number = 1
    for table in rows.with_format("arrow").iter(_ROWS):
        yield from enumerate(table.select(_needed(table.column_names, wanted)).to_pylist(), number)
        number += len(table)
