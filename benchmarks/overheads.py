"""Time against a baseline: a cached run, a training step against the bare body, and tokenadapt against its encoder."""

import time
from pathlib import Path

import torch
from runner import NO_GRADIENT, SMOL, Bench, as_flags, best_seconds, main, print_table
from transformers import AutoModel, AutoTokenizer

from tokengraft.pipeline.config.align import AlignSettings
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.vocab.files import load_vocabulary

ENCODER = AlignSettings().encoder
_AS_THE_BASELINES = {"device": "cpu", "precision": "fp32"}
_STEPS, _WINDOWS, _WINDOW_TOKENS = 32, 2, 128
_STRINGS_PER_BATCH, _TIMED_ONE_IN = 16, 50


def cached(bench: Bench) -> None:
    result = bench.run(bench.adopting(SMOL, "de") | {"eval.control": True, "eval.long_context": 2000})

    def row(command: str, *words: str) -> list[str | float]:
        return [command, best_seconds(lambda: bench.command(command, *words), 3)]

    rows = [row("run", *as_flags(result.settings), "--name", result.name), row("status", result.name)]
    print_table(["command", "seconds"], rows)


def step(bench: Bench) -> None:
    """A step's time is the difference between two trainings, so that loading, validating and saving cancel out."""
    shape = {"train.batch_size": _WINDOWS, "train.sequence_length": _WINDOW_TOKENS}
    only_steps = {"train.read_tokens": 0, "train.validation_steps": 2 * _STEPS}
    settings = bench.adopting(SMOL, "de") | _AS_THE_BASELINES | shape | only_steps
    short, long = (bench.run(settings | {"train.tokens": n * _WINDOWS * _WINDOW_TOKENS}) for n in (_STEPS, 2 * _STEPS))
    whole = (long.stages["train"]["seconds"] - short.stages["train"]["seconds"]) / _STEPS

    body = AutoModel.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    embedded = torch.randn(_WINDOWS, _WINDOW_TOKENS, body.config.hidden_size, requires_grad=True)
    bare = best_seconds(lambda: body(inputs_embeds=embedded, use_cache=False).last_hidden_state.sum().backward(), 4)
    print_table(["a step, seconds", "the frozen body's passes alone", "ratio"], [[whole, bare, whole / bare]])


def tokenadapt(bench: Bench) -> None:
    """The whole method, against only embedding the same strings."""
    settings = {"init.method": "tokenadapt", "align.encoder": ENCODER}
    ours = bench.run(bench.adopting(SMOL, "de") | NO_GRADIENT | _AS_THE_BASELINES | settings).seconds
    folders = fetch(pin_model(SMOL, "model"), "tokenizer"), Path(bench.tokenizer("de"))
    strings = sorted({text for folder in folders for text in load_vocabulary(folder).texts if text})
    theirs = _embedding_seconds(strings)
    header = ["strings", "tokenadapt, seconds", "embedding them in alphabetical batches", "ratio"]
    print_table(header, [[len(strings), ours, theirs, ours / theirs]])


@torch.inference_mode()
def _embedding_seconds(strings: list[str]) -> float:
    """To load the encoder and embed the strings as TokenAdapt's authors do, scaled up from a sample of the batches."""
    start = time.perf_counter()
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER, dtype=torch.float32)
    loading = time.perf_counter() - start
    batches = [strings[i : i + _STRINGS_PER_BATCH] for i in range(0, len(strings), _STRINGS_PER_BATCH)]
    sample = batches[_TIMED_ONE_IN // 2 :: _TIMED_ONE_IN]
    start = time.perf_counter()
    for batch in sample:
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        sums = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        torch.nn.functional.normalize(sums, dim=1)
    return loading + (time.perf_counter() - start) * len(batches) / len(sample)


if __name__ == "__main__":
    main(__doc__, cached, step, tokenadapt)
