"""Time and peak memory of the corpus stage as its input grows.

    python benchmarks/corpus_scale.py BENCH [--mb 100 1000] [--formats jsonl parquet]

Needs about four times the largest size in temporary disk space. Exits 1 if a run needs 1 GB, if memory grows
by half from the smallest size to the largest, or if the time per megabyte does.
"""

import argparse
import csv
import json
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

from runner import read_documents

FORMATS = ("jsonl", "json", "csv", "txt", "parquet")


def documents(bench: Path, megabytes: int) -> Iterator[str]:
    """The bench's training text over and over, numbered so that no document is dropped as a duplicate."""
    files = sorted(bench.glob("corpora/*/train.jsonl"))
    texts = [text for file in files for text in read_documents(file)]
    size = 0
    for number, text in enumerate(cycle(texts)):
        yield f"{number} {text}"
        if (size := size + len(text.encode())) >= megabytes * 1e6:
            return


def write(bench: Path, megabytes: int, path: Path) -> None:
    texts = documents(bench, megabytes)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        # One row group, as pandas writes it: the hardest case for a reader's memory.
        pq.write_table(pa.table({"text": pa.array(texts, pa.large_string())}), path, row_group_size=10**7)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["id", "text"])
            csv.writer(file).writerows(enumerate(texts))
        elif path.suffix == ".txt":  # short documents, where the cost of each one shows
            file.writelines(f"{i} {line}\n" for i, line in enumerate(x for text in texts for x in text.splitlines()))
        elif path.suffix == ".json":
            file.writelines("[,"[i > 0] + json.dumps({"text": t}, ensure_ascii=False) for i, t in enumerate(texts))
            file.write("]")
        else:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def build(path: Path) -> tuple[int, float, float]:
    """Training documents, CPU seconds and peak megabytes."""
    from tokengraft.pipeline.config.stages import CorpusSettings
    from tokengraft.pipeline.corpus.build import build_corpus

    logging.disable(logging.WARNING)  # the repeated text overlaps itself
    start = time.process_time()
    report = build_corpus(CorpusSettings(train=[str(path)]), {}, 0, path.parent / "out")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return report["train"]["documents"], time.process_time() - start, peak / 1e6


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bench", type=Path)
    parser.add_argument("--mb", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["jsonl", "parquet"])
    options = parser.parse_args()
    print("| format | text, MB | documents | CPU seconds | peak memory, MB |\n|---|---|---|---|---|")
    missed = []
    for suffix in options.formats:
        paces, peaks = [], []
        for megabytes in sorted(options.mb):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"text.{suffix}"
                in_fresh_process(write, options.bench, megabytes, path)
                count, seconds, peak = in_fresh_process(build, path)
            print(f"| {suffix} | {megabytes:,} | {count:,} | {seconds:.1f} | {peak:.0f} |", flush=True)
            paces.append(seconds / megabytes)
            peaks.append(peak)
        if max(peaks) >= 1000 or peaks[-1] > 1.5 * peaks[0] or paces[-1] > 1.5 * paces[0]:
            missed.append(suffix)
    if missed:
        sys.exit(f"Time or memory grew too fast for {', '.join(missed)}.")


if __name__ == "__main__":
    main()
