"""What a user of the result gets: bytes a second in llama.cpp and transformers, and what is left of an adapter."""

import json
import math
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from runner import GRANITE, INSTRUCT, SIZES, SMOL, Bench, Result, best_seconds, main, print_table, read_documents
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.export.card import CardFacts
from tokengraft.pipeline.export.gguf import export_gguf
from tokengraft.pipeline.hub.repository import fetch, pin_model

_WRITTEN, _REPEATS = 32, 3
_STEPS, _PAIRS_PER_STEP, _SCORED_PAIRS = 64, 2, 64
_NAMES = {"de": "German", "en": "English"}


def _extended(bench: Bench, model: str, size: int) -> Result:
    return bench.run(bench.learning(model, "de") | {"tokenizer.mode": "extend", "tokenizer.vocab_size": size + 4096})


def _in_transformers(folder: Path, tokens: int) -> tuple[float, float]:
    """Tokens read and written a second."""
    model, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.arange(tokens)[None] % 256

    def seconds(prompt: torch.Tensor, new: int) -> float:
        options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": new, "max_new_tokens": new}
        return best_seconds(lambda: model.generate(prompt, do_sample=False, **options), _REPEATS)

    return tokens / seconds(ids, 1), _WRITTEN / seconds(ids[:, :1], _WRITTEN)


def _in_llama_cpp(folder: Path, tokens: int, scratch: Path) -> tuple[float, float]:
    shutil.rmtree(scratch, ignore_errors=True)
    export_gguf(folder, scratch, CardFacts(folder.name), "q8_0")
    options = ("-p", tokens, "-n", _WRITTEN, "-t", torch.get_num_threads(), "-r", _REPEATS, "-o", "json")
    line = ["llama-bench", "-m", scratch / "model.gguf", *options]
    reading, writing = json.loads(subprocess.run(list(map(str, line)), capture_output=True, check=True).stdout)
    return max(reading["samples_ts"]), max(writing["samples_ts"])


def speed(bench: Bench) -> None:
    """A written token counts for the bytes that the model's own sampled tokens hold."""

    def rows(result: Result) -> Iterator[list[Any]]:
        model, language = result.settings["model"], result.settings["language"]
        text = "\n".join(choose_passages(read_documents(bench.text(language)), 3, 400))
        folders = {"source": fetch(pin_model(model, "model"), "weights"), "trained": result.model}
        engines = {
            "llama.cpp, Q8_0": lambda folder, tokens: _in_llama_cpp(folder, tokens, bench.outputs / "gguf"),
            "transformers, fp32": _in_transformers,
        }
        for engine, measure in engines.items():
            rates = []
            for name, folder in folders.items():
                tokens = len(AutoTokenizer.from_pretrained(folder).encode(text))
                reading, writing = measure(folder, tokens)
                written = result.metrics[name]["generation"]["bytes_per_token"]
                rates.append((reading * len(text.encode()) / tokens, writing * written))
            cells = (f"{old:,.0f} → {new:,.0f} ({new / old:.2f}×)" for old, new in zip(*rates, strict=True))
            yield [Path(model).name, f"{result.settings['tokenizer.mode']}, {language}", engine, *cells]

    def results() -> Iterator[Result]:
        yield _extended(bench, GRANITE, SIZES[GRANITE])
        yield _extended(bench, INSTRUCT, SIZES[SMOL])
        replacing = {"tokenizer.mode": "replace", "tokenizer.vocab_size": 8192, "export": ["gguf"]}
        yield bench.run(bench.learning(INSTRUCT, "uk") | replacing)

    header = ["model", "change", "engine", "bytes read a second", "bytes written a second"]
    print_table(header, (row for result in results() for row in rows(result)))


def adapter(bench: Bench) -> None:
    """A LoRA of the source learns to translate from NTREX, and is scored on FLORES before and after it is carried."""
    result, directions = _extended(bench, INSTRUCT, SIZES[SMOL]), [("de", "en"), ("en", "de")]
    learned, scored = (
        [json.loads(line) for line in (bench.folder / f"corpora/{name}.jsonl").read_bytes().splitlines()]
        for name in ("ntrex", "flores")
    )

    def nats(model: Any, tokenizer: Any, pair: dict[str, str], given: str, wanted: str) -> torch.Tensor:
        prompt = f"{_NAMES[given]}: {pair[given]}\n{_NAMES[wanted]}:"
        ids = torch.tensor(tokenizer.encode(f"{prompt} {pair[wanted]}"))
        labels = ids[len(tokenizer.encode(prompt)) :]
        logits = model(input_ids=ids[None, :-1], logits_to_keep=len(labels)).logits[0]
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    @torch.no_grad()
    def score(model: Any, folder: Path | str) -> list[float]:
        tokenizer, pairs = AutoTokenizer.from_pretrained(folder), scored[:: max(1, len(scored) // _SCORED_PAIRS)]
        return [
            sum(float(nats(model, tokenizer, pair, given, wanted)) for pair in pairs)
            / (math.log(2) * sum(len(pair[wanted].encode()) + 1 for pair in pairs))
            for given, wanted in directions
        ]

    torch.manual_seed(0)
    source = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    plain, tokenizer = score(source, INSTRUCT), AutoTokenizer.from_pretrained(INSTRUCT)
    source = get_peft_model(source, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([weight for weight in source.parameters() if weight.requires_grad], 5e-4)
    for batch in torch.randint(len(learned), (_STEPS, _PAIRS_PER_STEP)).tolist():
        for i in batch:
            for direction in directions:
                nats(source, tokenizer, learned[i], *direction).backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted, out = score(source, INSTRUCT), bench.outputs / "adapted"
    source.save_pretrained(bench.outputs / "adapter")
    shutil.rmtree(out, ignore_errors=True)
    bench.command("export", result.name, out, "--adapter", bench.outputs / "adapter")
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    carried = score(model, out)
    bare = score(AutoModelForCausalLM.from_pretrained(result.model, dtype=torch.float32), result.model)
    rows = (
        [" → ".join(direction), a, b, c, d, f"{(c - d) / (a - b):.0%}"]
        for direction, a, b, c, d in zip(directions, plain, adapted, bare, carried, strict=True)
    )
    print_table(["bits per byte", "source", "with the adapter", "result", "with the adapter", "gain kept"], rows)


if __name__ == "__main__":
    main(__doc__, speed, adapter)
