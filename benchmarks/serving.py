"""Bytes a second at batch size 1, as source → result. The models are those of quality.py, whose runs are reused."""

import json
import subprocess
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import quality
import results
import torch
from runner import Bench, Benchmark, Case, Measured, main
from scoring import Scores, passages_of
from transformers import AutoModelForCausalLM

from tokengraft.pipeline.export.card import CardFacts
from tokengraft.pipeline.export.gguf import export_gguf

_PREFILL_BYTES, _DECODED_TOKENS, _REPEATS = 1200, 32, 3
_PROMPTS, _PROMPT_TOKENS = 16, 8

Engine = Callable[[Path, int], tuple[float, float]]
"""From a model and a prompt's length, the tokens a second of prefill and of decode."""


def _in_transformers(folder: Path, tokens: int) -> tuple[float, float]:
    model, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.arange(tokens)[None] % 256

    def seconds(prompt: torch.Tensor, new: int) -> float:
        options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": new, "max_new_tokens": new}
        return min(timeit.repeat(lambda: model.generate(prompt, do_sample=False, **options), repeat=_REPEATS, number=1))

    return tokens / seconds(ids, 1), _DECODED_TOKENS / seconds(ids[:, :1], _DECODED_TOKENS)


def _in_llama_cpp(folder: Path, tokens: int) -> tuple[float, float]:
    with TemporaryDirectory() as scratch:
        export_gguf(folder, out := Path(scratch, "gguf"), CardFacts(folder.name), "q8_0")
        options = ("-p", tokens, "-n", _DECODED_TOKENS, "-t", torch.get_num_threads(), "-r", _REPEATS, "-o", "json")
        line = ["llama-bench", "-m", out / "model.gguf", *options]
        prefill, decode = json.loads(subprocess.run(list(map(str, line)), capture_output=True, check=True).stdout)
    return max(prefill["samples_ts"]), max(decode["samples_ts"])


def _bytes_per_generated_token(scores: Scores, text: Path) -> float:
    """Of the model's own samples, since it may spell out what its tokenizer would merge."""
    model, vocabulary = AutoModelForCausalLM.from_pretrained(scores.folder, dtype=torch.float32), scores.vocabulary
    openings = [ids[:_PROMPT_TOKENS] for ids in vocabulary.encode(passages_of(text)[:_PROMPTS])]
    prompts = torch.tensor([[vocabulary.start, *ids] for ids in openings])
    torch.manual_seed(0)
    options = {"min_new_tokens": _DECODED_TOKENS, "max_new_tokens": _DECODED_TOKENS, "pad_token_id": vocabulary.end}
    ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, **options)
    return float(vocabulary.lengths[ids[:, prompts.shape[1] :].numpy()].mean())


def _speed(engine: Engine, precision: str, bench: Bench, case: Case) -> Measured:
    source, text, rates = Scores.of_source(bench, case), bench.text(case.language), []
    for model in (source, source.of(bench.run(case).model)):
        size = model.bytes_per_token(text)
        prefill, decode = engine(model.folder, round(_PREFILL_BYTES / size))
        rates.append((prefill * size, decode * _bytes_per_generated_token(model, text)))
    cells = [f"{old:,.0f} → {new:,.0f} ({new / old:.2f}×)" for old, new in zip(*rates, strict=True)]
    return Measured(cells, results.hardware(precision))


_ROWS = {
    "Granite extended for German": quality.TABLES["extend"].rows["Granite on German"],
    "Granite pruned for German": quality.TABLES["prune"].rows["Granite on German"],
    "SmolLM2 extended for Ukrainian": quality.TABLES["extend"].rows["SmolLM2 on Ukrainian"],
}
TABLES = {
    name: Benchmark([f"Bytes a second in {name}", "Prefill", "Decode"], _ROWS, partial(_speed, engine, precision))
    for name, engine, precision in (("llama.cpp", _in_llama_cpp, "Q8_0"), ("transformers", _in_transformers, "fp32"))
}

if __name__ == "__main__":
    main(__doc__, TABLES)
