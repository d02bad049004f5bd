"""The multilingual MiniLM in ONNX Runtime on one thread, beside what `shrink-encoder` makes of it for German."""

import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnxruntime
import psutil
import results
import runner
from runner import Bench, Benchmark, Case, Measured, main, read_documents
from tokenizers import Tokenizer

_SENTENCES, _BATCH, _REPEATS = 96, 16, 2
_GERMAN = Case(
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "de",
    {"tokenizer.mode": "prune", "train.tokens": 0, "corpus.test": []},
)


class Row(NamedTuple):
    case: Case
    is_source: bool
    quantize: str | None


class Served(NamedTuple):
    load_seconds: float
    memory: int
    sentences_per_second: float
    vectors: np.ndarray


def _serve(folder: Path, limit: int, sentences: list[str], searched: list[str]) -> Served:
    """In a process without torch. Times are of the CPU, and they and the memory include the tokenizer."""
    memory, began = psutil.Process().memory_info().rss, time.process_time()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    load_seconds = time.process_time() - began
    tokenizer.enable_truncation(limit)
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> np.ndarray:
        order, vectors = np.argsort(list(map(len, texts))), []
        for first in range(0, len(texts), _BATCH):
            encoded = tokenizer.encode_batch([texts[i] for i in order[first : first + _BATCH]])
            fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
            feed = {one.name: [getattr(own, fields[one.name]) for own in encoded] for one in session.get_inputs()}
            vectors += session.run(["sentence_embedding"], feed)
        return np.concatenate(vectors)[np.argsort(order)]

    def seconds() -> float:
        began = time.process_time()
        embed(sentences)
        return time.process_time() - began

    rate = len(sentences) / min(seconds() for _ in range(_REPEATS))
    return Served(load_seconds, psutil.Process().memory_info().rss - memory, rate, embed(searched))


def _export(bench: Bench, row: Row, scratch: Path) -> Path:
    """The source's fp32 graph is kept, and quantized as `export` would, since converting takes most of the time."""
    import onnx

    from tokengraft.pipeline.export.card import CardFacts
    from tokengraft.pipeline.export.onnx import FILE, export_onnx, save_graph
    from tokengraft.pipeline.export.onnx_int8 import quantize_graph
    from tokengraft.pipeline.hub.repository import fetch, pin_model

    if not row.is_source:
        flags = [
            "--format",
            "onnx",
            "--outputs",
            bench.outputs,
            *(["--quantize", row.quantize] if row.quantize else []),
        ]
        runner.command("export", bench.run(row.case).folder.name, scratch, *flags)
        return scratch
    if not (source := bench.outputs / f"onnx-{runner.digest(row.case.model)}").exists():
        export_onnx(fetch(pin_model(row.case.model, "model"), "weights"), scratch / "hf", CardFacts(row.case.model))
        (scratch / "hf").rename(source)
    if not row.quantize:
        return source
    quantize_graph((proto := onnx.load(source / FILE)).graph)
    save_graph(proto, scratch / FILE)
    for path in source.glob("*.json"):
        (scratch / path.name).symlink_to(path)
    return scratch


def _measure(bench: Bench, row: Row) -> Measured:
    from tokengraft.pipeline.evaluate.retrieval import Retrieval
    from tokengraft.pipeline.hub.model_config import sentence_settings

    language = row.case.language
    retrieval = Retrieval.read(bench.folder / f"tasks/questions-{language}.jsonl", "embedding", "utf-8")
    searched = [*retrieval.judged.grades, *retrieval.judged.passages]
    sentences = re.findall(r"\w[^.!?\n]+[.!?]", "\n".join(read_documents(bench.text(language))))
    sentences = sentences[:: max(1, len(sentences) // _SENTENCES)][:_SENTENCES]
    bench.outputs.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=bench.outputs) as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        folder = _export(bench, row, Path(scratch))
        size, limit = (folder / "onnx/model.onnx").stat().st_size, sentence_settings(folder).get("max_seq_length", 128)
        served = pool.submit(_serve, folder, limit, sentences, searched).result()
    vectors = dict(zip(searched, served.vectors, strict=True))
    found = retrieval.search(lambda texts: np.array([vectors[text] for text in texts]), {})
    cells = [
        f"{size / 1e6:.1f}",
        f"{served.load_seconds:.2f}",
        round(served.memory / 1e6),
        round(served.sentences_per_second),
        *(found[key] for key in ("recall_at_1", "recall_at_10", "ndcg_at_10")),
    ]
    return Measured(cells, results.hardware(f"ONNX Runtime {onnxruntime.__version__}"))


TABLES = {
    "onnx": Benchmark(
        ["MiniLM", "File, MB", "Load, s", "Memory, MB", "Sentences a second", "Recall@1", "Recall@10", "nDCG@10"],
        {
            "Source, fp32": Row(_GERMAN, True, None),
            "Source, int8": Row(_GERMAN, True, "int8"),
            "German, int8": Row(_GERMAN, False, "int8"),
        },
        _measure,
    )
}

if __name__ == "__main__":
    main(__doc__, TABLES)
