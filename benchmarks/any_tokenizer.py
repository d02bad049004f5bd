"""Hypernetworks, dynamic tokenization, tokens that are only read, and a teacher with another vocabulary."""

import math
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from runner import (
    GRANITE,
    NO_GRADIENT,
    PYTHIA,
    SIZES,
    SMOL,
    Bench,
    Json,
    best_seconds,
    main,
    print_table,
    read_documents,
)
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tokengraft.pipeline import DynamicTokenizer, transplant
from tokengraft.pipeline.evaluate.passages import choose_passages, halves
from tokengraft.pipeline.evaluate.score import score_passages
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.model.loading import use_fast_matmul
from tokengraft.pipeline.vocab.files import as_vocabulary

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PASSAGES, _PROMPTS_PER_BATCH, _SENTENCES, _SENTENCES_PER_BATCH = 24, 8, 256, 32
_RETAINED_DOCUMENTS = 40
_SAVINGS = (0.0, 0.2, 0.3)
_TAUGHT_TOKENS = 16384


def _network(bench: Bench, model: str, language: str = "de") -> Path:
    folder = bench.outputs / "hypernetworks" / f"{Path(model).name}-{language}"
    if not folder.exists():
        made = bench.command("hypernetwork", model, "--corpus", bench.text(language, "train"), "--out", folder)
        print(f"{model}: trained in {made['seconds'] / 60:.1f} minutes", file=sys.stderr)
    return folder


def _loaded(name: str, kind: Any = AutoModelForCausalLM) -> PreTrainedModel:
    use_fast_matmul(model := kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False))
    return model


def hypernetwork(bench: Bench) -> None:
    """Trained on German, and given tokenizers that it never saw. Seconds are those of `transplant`."""
    retain = read_documents(bench.text("en", "train"))[:_RETAINED_DOCUMENTS]

    def row(name: str, language: str, method: str) -> list[Any]:
        tokenizers = [AutoTokenizer.from_pretrained(one) for one in (name, bench.tokenizer(language))]
        model, given = (
            _loaded(name),
            {
                "retok": {},
                "fitted": {"texts": read_documents(bench.text(language, "train")), "retain": retain},
                "hypernetwork": {"settings": {"init.hypernetwork": str(_network(bench, name))}},
            }[method],
        )
        began = time.perf_counter()
        result = transplant(model, *tokenizers, method, **given)
        seconds, passages = (
            time.perf_counter() - began,
            choose_passages(read_documents(bench.text(language)), _PASSAGES),
        )
        score = score_passages(Scorer(result, as_vocabulary(tokenizers[1])), passages)["bits_per_byte"]
        return [Path(name).name, language, method, score, f"{seconds:.1f}"]

    methods = "retok", "fitted", "hypernetwork"
    rows = (row(name, language, method) for name in (PYTHIA, SMOL) for language in ("de", "uk") for method in methods)
    print_table(["model", "language", "method", "bits per byte", "seconds"], rows)


def _batches(texts: list[str], size: int) -> list[list[str]]:
    return [texts[first : first + size] for first in range(0, len(texts), size)]


def _timed(model: PreTrainedModel, folder: Path, batches: list[list[str]], saving: float) -> tuple[float, float]:
    """Of the body's passes with the tokenizing and the composing; and of those two alone. The cache starts empty."""

    def read(merging: DynamicTokenizer, runs: bool) -> None:
        merging._cache.clear()
        for batch in map(partial(merging, saving=saving), batches):
            if runs:
                model.base_model(**batch)

    merging = DynamicTokenizer.load(folder, model)
    return best_seconds(partial(read, merging, True), 2), best_seconds(partial(read, merging, False), 2)


def dynamic_decoder(bench: Bench) -> None:
    """Each passage's first half is the prompt. Its second half is scored, in the source's own tokens."""
    folder, model, tokenizer = _network(bench, SMOL), _loaded(SMOL), AutoTokenizer.from_pretrained(SMOL)
    merging, embed = DynamicTokenizer.load(folder, model), model.get_input_embeddings()
    prompts, rests = zip(*map(halves, choose_passages(read_documents(bench.text("de")), _PASSAGES)), strict=True)
    batches, start = _batches(list(prompts), _PROMPTS_PER_BATCH), embed(torch.tensor([as_vocabulary(tokenizer).start]))

    def bits_per_byte(read: list[torch.Tensor]) -> float:
        nats = 0.0
        for prompt, rest in zip(read, rests, strict=True):
            ids = torch.tensor(tokenizer(rest, add_special_tokens=False)["input_ids"])
            logits = model(
                inputs_embeds=torch.cat([start, prompt, embed(ids[:-1])])[None], logits_to_keep=len(ids)
            ).logits
            nats += float(torch.nn.functional.cross_entropy(logits[0], ids, reduction="sum"))
        return nats / math.log(2) / len("".join(rests).encode())

    def rows() -> Iterator[list[Any]]:
        for saving in _SAVINGS:
            merged = [merging(batch, saving=saving) for batch in batches]
            read = [row[mask > 0] for one in merged for row, mask in zip(*one.values(), strict=True)]
            yield [f"{saving:.0%}", sum(map(len, read)), bits_per_byte(read), *_timed(model, folder, batches, saving)]
        yield ["no prompt", 0, bits_per_byte([start[:0]] * len(rests)), "", ""]

    print_table(["saving", "tokens", "bits per byte", "seconds", "of them tokenizing"], rows())


def dynamic_encoder(bench: Bench) -> None:
    """One that cuts the language finely, and one that has tokens for most of its words."""
    _merged_sentences(bench, ENGLISH_ENCODER, "de")
    _merged_sentences(bench, ENCODER, "uk")


def _merged_sentences(bench: Bench, name: str, language: str) -> None:
    folder, model = _network(bench, name, language), _loaded(name, AutoModel)
    sentences = choose_passages(read_documents(bench.text(language, "other")), _SENTENCES, 300)
    merging, batches = DynamicTokenizer.load(folder, model), _batches(sorted(sentences, key=len), _SENTENCES_PER_BATCH)

    def embedded(saving: float) -> tuple[torch.Tensor, int]:
        merged = [merging(batch, saving=saving) for batch in batches]
        sums = [(model(**one).last_hidden_state * one["attention_mask"][..., None]).sum(1) for one in merged]
        return torch.cat(sums), sum(int(one["attention_mask"].sum()) for one in merged)

    def row(saving: float) -> list[Any]:
        vectors, tokens = embedded(saving)
        cosine = float(torch.cosine_similarity(vectors, wanted).mean())
        return [f"{saving:.0%}", tokens, cosine, *_timed(model, folder, batches, saving)]

    wanted = embedded(0)[0]
    print_table(["saving", "tokens", "cosine to the source", "seconds", "of them tokenizing"], map(row, _SAVINGS))


def read_only(bench: Bench) -> None:
    settings = {"tokenizer.mode": "extend", "tokenizer.read_only": True, "tokenizer.vocab_size": SIZES[GRANITE] + 4096}
    settings |= {"corpus.retain": str(bench.text("en", "train")), "eval.prompts": 4}
    metrics = bench.run(bench.learning(GRANITE, "de") | settings).metrics
    measures = ["bytes_per_token", "bits_per_byte", "change_interval", "echo"]
    print_table(["", *measures], ([name, *map(metrics[name].get, measures)] for name in ("source", "init", "trained")))


def teacher(bench: Bench) -> None:
    """Ordinary training gets as many tokens as fit into the time that the taught one took."""
    own = bench.learning(PYTHIA, "en") | {"tokenizer.mode": "adopt", "tokenizer.from": PYTHIA, "eval.prompts": 0}
    own |= {"corpus.retain": str(bench.text("de", "train")), "corpus.retain_share": 0, "train.read_tokens": 0}
    own |= {"train.body": "lora", "train.body_start": 0, "train.tokens": _TAUGHT_TOKENS}

    def row(title: str, settings: Json) -> list[Any]:
        result = bench.run(own | settings)
        seconds = result.stages["train"]["seconds"]
        return [title, result.settings["train.tokens"], round(seconds), result.scores["bits_per_byte"]]

    taught, plain = row("taught", {"train.teacher": SMOL}), row("ordinary", {})
    longer = row(
        "ordinary, as long",
        {"train.tokens": round(plain[1] * max(1, taught[2]) / max(1, plain[2]) / 1024) * 1024 or 1024},
    )
    print_table(["training", "tokens", "seconds", "bits per byte"], [row("none", NO_GRADIENT), plain, longer, taught])


if __name__ == "__main__":
    main(__doc__, hypernetwork, dynamic_decoder, dynamic_encoder, read_only, teacher)
