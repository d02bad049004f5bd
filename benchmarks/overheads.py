"""Time against a baseline: a cached run, a training step against the bare body, and tokenadapt against its encoder."""

import time
from itertools import starmap
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from runner import INSTRUCT, NO_GRADIENT, PYTHIA, SMOL, Bench, Json, as_flags, best_seconds, main, print_table
from transformers import AutoModel, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.config.stages import AlignSettings
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.train.trainer import Trainer
from tokengraft.pipeline.vocab.files import load_vocabulary

ENCODER = AlignSettings().encoder
_AS_THE_BASELINES = {"device": "cpu", "precision": "fp32"}
_STEPS = 16
_STRINGS_PER_BATCH, _TIMED_ONE_IN = 16, 50


def cached(bench: Bench) -> None:
    result = bench.run(bench.adopting(PYTHIA, "de"))

    def row(command: str, *words: str) -> list[str | float]:
        return [command, best_seconds(lambda: bench.command(command, *words), 3)]

    rows = [row("run", *as_flags(result.settings), "--name", result.name), row("status", result.name)]
    print_table(["command", "seconds"], rows)


def step_seconds(settings: Json, outputs: Path) -> tuple[float, float]:
    """The medians of a training's steps, and of the bare body's two passes over as many tokens after each."""
    take, times = Trainer.step, []

    def timed(trainer: Trainer, step: int) -> Any:
        began, loss = time.perf_counter(), take(trainer, step)
        table, runtime = trainer.model.get_input_embeddings().weight, trainer.ranks.runtime
        float(next(iter(trainer.trained.values())).sum())  # reading a value waits for the device
        between = time.perf_counter()
        shape = trainer.schedule.windows_per_step, trainer.schedule.length, table.shape[1]
        embedded = torch.randn(shape, dtype=table.dtype, device=runtime.device, requires_grad=True)
        with runtime.autocast():
            trainer.model.base_model(inputs_embeds=embedded, use_cache=False).last_hidden_state.sum().backward()
        float(embedded.grad.sum())
        times.append((between - began, time.perf_counter() - between))
        return loss

    with patch.object(Trainer, "step", timed):
        tasks.run({}, settings=settings, name="step", outputs=outputs, until="train", force="train")
    return tuple(np.median(times, 0).tolist())


def step(bench: Bench) -> None:
    def row(mode: str, settings: Json) -> list[Any]:
        whole, bare = step_seconds(settings | {"train.tokens": _STEPS * 256}, bench.outputs)
        return [mode, whole, bare, whole / bare]

    cases = {
        "extend": bench.learning(INSTRUCT, "hi") | {"tokenizer.mode": "extend"},
        "replace": bench.adopting(SMOL, "de"),
    }
    print_table(["mode", "a step, seconds", "the frozen body's passes alone", "ratio"], starmap(row, cases.items()))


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
