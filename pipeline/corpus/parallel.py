"""Sentence pairs, for methods that learn from translations."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tokengraft.pipeline.json_files import Json

FILE = "parallel.parquet"


def write_pairs(records: list[list[str | None]], folder: Path) -> Json:
    pairs = [(source, target) for source, target in records if source and target and source.strip() and target.strip()]
    pq.write_table(pa.table({"source": [p[0] for p in pairs], "target": [p[1] for p in pairs]}), folder / FILE)
    return {"pairs": len(pairs), "dropped": {"empty": len(records) - len(pairs)}}


def read_pairs(folder: Path) -> list[tuple[str, str]]:
    table = pq.read_table(folder / FILE)
    return list(zip(table["source"].to_pylist(), table["target"].to_pylist(), strict=True))
