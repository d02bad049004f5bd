"""Bytes a second on one thread at batch size 1, as source → result, and what Q4_K_M does to a served model."""

import json
import re
import shutil
import subprocess
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import quality
import results
import torch
from llama_cpp_build import built_in
from runner import COMMAND, GRANITE, INSTRUCT, Bench, Benchmark, Case, Measured, digest, main, verdict
from scoring import Scores, passages_of
from transformers import AutoModelForCausalLM

from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.evaluate.metrics import quality_lost, tokens_saved
from tokengraft.pipeline.export.card import CardFacts
from tokengraft.pipeline.export.gguf import export_gguf
from tokengraft.pipeline.export.gguf_architectures import architecture_of
from tokengraft.pipeline.export.gguf_tensors import gguf_tensors
from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.vocab.shared import match_shared

_PREFILL_BYTES, _DECODED_TOKENS, _REPEATS = 1200, 64, 15
_PROMPTS, _PROMPT_TOKENS = 24, 8
_AT_8B = ModelCost(6.98e9, 4096)
"""Llama 3's backbone and width."""

Engine = Callable[[Bench, Path, int], tuple[float, float]]
"""From a model and a prompt's length, the seconds of prefill and of decode."""


def _in_transformers(bench: Bench, folder: Path, tokens: int) -> tuple[float, float]:
    model, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.arange(tokens)[None] % 256

    def seconds(prompt: torch.Tensor, new: int) -> float:
        options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": new, "max_new_tokens": new}
        return timeit.timeit(
            lambda: model.generate(prompt, do_sample=False, **options), timer=time.process_time, number=1
        )

    return seconds(ids, 1), seconds(ids[:, :1], _DECODED_TOKENS)


def _in_llama_cpp(bench: Bench, folder: Path, tokens: int) -> tuple[float, float]:
    options = "-m", _gguf(bench, folder, "Q8_0"), "-p", tokens, "-n", _DECODED_TOKENS, "-t", 1, "-r", 1, "-o", "json"
    prefill, decode = json.loads(_llama(bench, "llama-bench", *options, "--no-warmup"))
    return prefill["avg_ns"] / 1e9, decode["avg_ns"] / 1e9


def _llama(bench: Bench, program: str, *words: object) -> bytes:
    return subprocess.run([built_in(bench.outputs) / program, *map(str, words)], capture_output=True, check=True).stdout


def _gguf(bench: Bench, folder: Path, kind: str) -> Path:
    if not (path := bench.outputs / f"gguf/{digest(folder)}-{kind}.gguf").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(draft := path.with_suffix(""), ignore_errors=True)
        made = draft / "model.gguf"
        export_gguf(folder, draft, CardFacts(folder.name), "q8_0" if kind == "Q8_0" else None)
        if kind != "Q8_0":
            _llama(bench, "llama-quantize", made, made := draft / path.name, kind, 1)
        made.rename(path)
        shutil.rmtree(draft)
    return path


def _bytes_per_generated_token(source: Scores, result: Scores, text: Path) -> np.ndarray:
    """Of the result's own samples, since it may spell out what its tokenizer would merge.

    The source's figure is for the same text: its own samples would differ by chance about as much as the models do.
    """
    model, vocabulary = AutoModelForCausalLM.from_pretrained(result.folder, dtype=torch.float32), result.vocabulary
    openings = [ids[:_PROMPT_TOKENS] for ids in vocabulary.encode(passages_of(text)[:_PROMPTS])]
    prompts = torch.tensor([[vocabulary.start, *ids] for ids in openings])
    torch.manual_seed(0)
    options = {"min_new_tokens": _DECODED_TOKENS, "max_new_tokens": _DECODED_TOKENS, "pad_token_id": vocabulary.end}
    ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, **options)
    generated = ids[:, prompts.shape[1] :].numpy()
    spell = Retokenizer(source.vocabulary, vocabulary)
    tokens = sum(len(spell(own).ids) for own in generated), generated.size
    return vocabulary.lengths[generated].sum() / np.array(tokens)


def _rates(engine: Engine, bench: Bench, models: tuple[Scores, Scores], text: Path) -> tuple[np.ndarray, np.ndarray]:
    """(Source, result) × (prefill, decode), and their bytes per generated token.

    They take turns. Other work on the machine only ever adds time, so the fastest turn counts.
    """
    tokens = [round(_PREFILL_BYTES / model.bytes_per_token(text)) for model in models]
    seconds = [[engine(bench, one.folder, n) for one, n in zip(models, tokens, strict=True)] for _ in range(_REPEATS)]
    generated = _bytes_per_generated_token(*models, text)
    sizes = np.stack([np.full(len(models), _PREFILL_BYTES), _DECODED_TOKENS * generated], 1)
    return sizes / np.min(seconds, 0), generated


def _gains(rates: np.ndarray) -> list[str]:
    return [f"{old:,.0f} → {new:,.0f} ({new / old:.2f}×)" for old, new in rates.T]


def _hardware(precision: str) -> str:
    return re.sub(r"\d+ cores?", "1 thread", results.hardware(precision))


def _speed(engine: Engine, precision: str, bench: Bench, case: Case) -> Measured:
    source = Scores.of_source(bench, case)
    rates, _ = _rates(engine, bench, (source, source.of(bench.run(case).model)), bench.text(case.language))
    return Measured(_gains(rates), _hardware(precision))


def _served(bench: Bench, case: Case) -> Measured:
    """Scores and checks are the run's own, before quantizing."""
    run, source = bench.run(case, "eval"), Scores.of_source(bench, case)
    metrics, models = run.read("eval/metrics.json"), (source, source.of(run.model))
    rates, generated = _rates(_in_llama_cpp, bench, models, bench.text(case.language))
    sizes, plan = (
        [_gguf(bench, model.folder, "Q8_0").stat().st_size for model in models],
        run.read("tokenizer/trade.json"),
    )
    projected = generated / [_AT_8B.decode(len(model.vocabulary)) for model in models]
    cells = [
        "{dropped:,}, {written:,}, {read_only:,}".format(**plan["chosen"]),
        f"{tokens_saved(metrics):.1%}",
        *_gains(rates),
        f"{metrics['trained']['parameters'] / metrics['source']['parameters']:.2f}×",
        f"{sizes[1] / sizes[0]:.2f}×",
        *(f"{quality_lost(metrics, text):+.1%}" for text in ("", "retain")),
        " → ".join(f"{metrics[name]['answering']:.2f}" for name in ("source", "trained")),
        verdict(run.check()),
        f"{projected[1] / projected[0]:.2f}×",
    ]
    return Measured(cells, _hardware("Q8_0"))


@torch.no_grad()
def _dequantized(bench: Bench, folder: Path) -> tuple[Path, np.ndarray]:
    """A folder with the Q4_K_M file's weights, and the relative error of each token's embedding and LM head row.

    The file holds the folder's rows in other orders and under other names, so each is found by its bytes.
    """
    layout, model = read_layout(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact, rounded = gguf_tensors(layout, architecture_of(layout.model.config.get_text_config())), {}
    for part in gguf.GGUFReader(_gguf(bench, folder, "Q4_K_M")).tensors:
        if (values := gguf.dequantize(part.data, part.tensor_type)).ndim == 2:
            keys = (
                (part.name == "output.weight", hash(row.tobytes())) for row in exact[part.name].load().float().numpy()
            )
            rounded.update(zip(keys, values, strict=True))
    tables, errors = (model.get_input_embeddings().weight, model.get_output_embeddings().weight), {}
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        is_head = weight is tables[1] and weight is not tables[0]
        values = torch.from_numpy(np.stack([rounded[is_head, hash(row.tobytes())] for row in weight.numpy()]))
        errors[weight] = (values - weight).norm(dim=1) / weight.norm(dim=1)
        weight.copy_(values)
    model.save_pretrained(out := bench.outputs / f"gguf/{digest(folder)}-dequantized")
    for path in (path for pattern in ("tokenizer*", "chat_template*") for path in folder.glob(pattern)):
        shutil.copyfile(path, out / path.name)
    return out, np.stack([errors[table].numpy() for table in tables])


def _quantized(bench: Bench, case: Case) -> Measured:
    """The file's weights are run by transformers, and `check` compares them with the unquantized source."""
    run, source, text = bench.run(case, "eval"), Scores.of_source(bench, case), bench.text(case.language)
    (old, _), (new, errors) = (_dequantized(bench, folder) for folder in (source.folder, run.model))
    vocabulary = source.of(new).vocabulary
    is_new = match_shared(source.vocabulary, vocabulary) < 0
    # A read-only token's row of the LM head only silences it.
    kinds = [(np.flatnonzero(~is_new), np.flatnonzero(is_new[:end])) for end in (None, vocabulary.written)]
    line = [*COMMAND, "eval", run.folder.name, str(new), "--json", "--outputs", str(bench.outputs)]
    checks = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)["checks"]

    def change(*folders: Path) -> str:
        return " → ".join(f"{replace(source.of(one), unmerged=one).bits_per_byte(text):.3f}" for one in folders)

    cells = [
        *(", ".join(f"{np.nanmedian(side[ids]):.1%}" for ids in own) for side, own in zip(errors, kinds, strict=True)),
        change(source.folder, old),
        change(run.model, new),
        verdict(checks),
    ]
    return Measured(cells, run.hardware)


_ROWS = {
    "Granite extended for German": quality.TABLES["extend"].rows["Granite on German"],
    "Granite pruned for German": quality.TABLES["prune"].rows["Granite on German"],
    "SmolLM2 extended for Ukrainian": quality.TABLES["extend"].rows["SmolLM2 on Ukrainian"],
}
_SERVE = {"tokenizer.mode": "extend", "tokenizer.reading_share": 0.5, "corpus.retain_share": 0.2}
_SERVED = {
    name: Case(model, language, _SERVE | {"corpus.retain": "{bench}/corpora/en/train.jsonl"})
    for name, model, language in (
        ("Granite on German", GRANITE, "de"),
        ("Granite on Japanese", GRANITE, "ja"),
        ("SmolLM2-Instruct on German", INSTRUCT, "de"),
    )
}
_PLAN = ["Dropped, written, read-only", "Prompt tokens saved", "Prefill", "Decode", "Parameters", "GGUF size"]
_QUALITY = ["Bits per byte", "English", "Answering", "`check`", "Decode at 8B (projected)"]
_ROUNDED = ["Embeddings' error: old, new", "LM head's error: old, new", "Source", "Result", "`check`"]
TABLES = {
    "serve": Benchmark(["`serve`", *_PLAN, *_QUALITY], _SERVED, _served),
    "serve-q4": Benchmark(["After Q4_K_M", *_ROUNDED], _SERVED, _quantized),
} | {
    name: Benchmark([f"Bytes a second in {name}", "Prefill", "Decode"], _ROWS, partial(_speed, engine, precision))
    for name, engine, precision in (("llama.cpp", _in_llama_cpp, "Q8_0"), ("transformers", _in_transformers, "fp32"))
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    main(__doc__, TABLES)
