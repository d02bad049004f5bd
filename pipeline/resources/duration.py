"""How long a run will take, from its steps' multiplications and how fast this machine does them."""

import time
from collections.abc import Iterable
from functools import cache

import torch

from tokengraft.pipeline.init.fitted.probe import held_out_tokens
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.resources.machine import Machine
from tokengraft.pipeline.resources.sizes import Sizes
from tokengraft.pipeline.system.runtime import Runtime

_REPEATS = 8
# Counting and merging text takes one core, whatever the model. From default runs, as are the tokens below.
_SECONDS_PER_MB = {"corpus": 0.2, "forecast": 3.0, "tokenizer": 3.0, "signal": 0.3, "tokens": 0.5, "init": 1.0}
_FORECAST_MB = 8
_SHORTLIST = 16384


@cache
def multiply_adds_per_second(runtime: Runtime) -> float:
    is_cuda = runtime.device.type == "cuda"
    # A CPU's bf16 units speed up large products far more than they do a run.
    tokens, width, dtype = (2048, 2048, runtime.dtype) if is_cuda else (256, 768, torch.float32)
    states, weight = (torch.ones(size, width, device=runtime.device, dtype=dtype) for size in (tokens, 4 * width))

    def timed() -> float:
        began = time.perf_counter()
        float(linear(states, weight)[0, 0])  # reading a value waits for the device
        return time.perf_counter() - began

    # A GPU gets small batches, and spends most of its time on other things than such products.
    return tokens * 4 * width**2 / min(timed() for _ in range(_REPEATS)) / (3 if is_cuda else 1)


def run_seconds(steps: Iterable[str], sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    """`steps` are their names."""
    return sum(_step_seconds(name, sizes, machine, is_chat) for name in steps)


def _step_seconds(name: str, sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    workflow, (kind, _, which) = sizes.workflow, name.partition(":")
    is_source = which in ("source", "control") or kind in ("generated", "surprisal", "replies", "reading")
    rows = 0 if sizes.is_task else sizes.source_rows if is_source else sizes.target_rows
    if kind == "train" and workflow.tokenizer.mode == "extend":
        rows = min(rows, sizes.in_play // sizes.row + _SHORTLIST)
    work = _forward_tokens(kind, sizes, is_chat) * (sizes.body + sizes.row * rows)
    work += sizes.teacher * workflow.train.tokens if name == "train" else 0
    spread = len(machine.gpus) if kind in ("surprisal", "init", "reading", "score") else 1
    devices = workflow.train.processes if kind == "train" and machine.gpus else max(1, spread)
    most_mb = {"corpus": float("inf"), "forecast": _FORECAST_MB}.get(kind, workflow.tokenizer.sample_mb)
    is_learned = not (kind == "tokenizer" and workflow.tokenizer.mode == "adopt")
    text = _SECONDS_PER_MB.get(kind, 0) * min(most_mb, sizes.text_bytes / 1e6) * is_learned
    return work / (machine.speed * devices) + text + _writing_seconds(kind, sizes, machine, is_chat)


def _forward_tokens(kind: str, sizes: Sizes, is_chat: bool) -> float:
    """A step's work, as the tokens that forward passes would read in its time."""
    workflow = sizes.workflow
    train, passages, mode = workflow.train, workflow.eval.passages, workflow.tokenizer.mode
    is_taught = mode == "extend" or train.read_tokens is not None
    work = {
        "generated": (4 if is_chat else 2.2) * workflow.generated_tokens,
        "surprisal": workflow.tokenizer.priced_tokens,
        "init": 4 * held_out_tokens(sizes.row) * (sizes.runs_model and mode != "prune"),
        "replies": 1.5 * min(train.tokens, 1 << 20),
        # In the other modes it turns out only later whether the source teaches.
        "reading": (1.2 if is_taught else 0.5) * train.reading_size,
        "train": ((4 if train.body == "frozen" else 5) + 3 * sizes.is_task) * train.tokens,
        "probe": 4 * workflow.init.probe_tokens,
        "score": 1100 * (100 if passages == "all" else passages),
        "generation": (2200 if is_chat else 800) * workflow.eval.prompts,
    }
    return work.get(kind, 0)


def _writing_seconds(kind: str, sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    """On a GPU a written token takes about a millisecond for each block, however many texts are written at once."""
    passes = {"generated": 300, "replies": 300, "score": 150, "generation": 600 if is_chat else 300}.get(kind, 0)
    blocks = getattr(sizes.model.config.get_text_config(), "num_hidden_layers", 1)
    return passes * blocks * 1e-3 if machine.gpus and not sizes.is_task else 0
