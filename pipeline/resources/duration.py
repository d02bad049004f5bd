"""How long a run will take, from its steps' multiplications and how fast this machine does them."""

import time
from collections.abc import Iterable
from functools import cache

import torch

from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.hub.cost import ModelCost
from tokengraft.pipeline.init.fitted.probe import held_out_tokens
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.resources.sizes import Machine, Sizes
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.spec import DISTILLING, FITTING_HEAD, PASSES, SOFTMAX_TOKENS, TRAINING, Passes

_REPEATS = 8
# Counting and merging text takes one core, whatever the model. From default runs, as are the tokens below.
_SECONDS_PER_MB = {"corpus": 0.2, "forecast": 3.0, "tokenizer": 3.0, "signal": 0.3, "tokens": 0.5, "init": 1.0}
_FORECAST_MB = 8
_SHARE_OF_MATMUL_RATE = 0.7
_SOURCE_TOKENS_PER_TOKEN = 1.25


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
    cost = ModelCost(sizes.backbone, 0 if sizes.is_task else sizes.row)
    if kind in ("train", "probe"):
        settings = (
            workflow.train if kind == "train" else TrainSettings(tokens=workflow.init.probe_tokens, read_tokens=0)
        )
        work = _training_work(settings, sizes, cost)
    elif kind == "reading":  # where the source turns out not to teach, it reads only a trial
        read, budget = workflow.train.reading_size, _SOURCE_TOKENS_PER_TOKEN * workflow.train.tokens
        work = cost.prefill() * (min(read, budget) * 2 / 3 + read / 3) * (1 if _is_taught(sizes) else 0.5)
    else:
        is_source = which in ("source", "control") or kind in ("generated", "surprisal", "replies")
        work = _tokens_read(kind, sizes, is_chat) * cost.decode(sizes.source_rows if is_source else sizes.target_rows)
    spread = len(machine.gpus) if kind in ("surprisal", "init", "reading", "score") else 1
    devices = workflow.train.processes if kind == "train" and machine.gpus else max(1, spread)
    most_mb = {"corpus": float("inf"), "forecast": _FORECAST_MB}.get(kind, workflow.tokenizer.sample_mb)
    is_learned = not (kind == "tokenizer" and workflow.tokenizer.mode == "adopt")
    text = _SECONDS_PER_MB.get(kind, 0) * min(most_mb, sizes.text_bytes / 1e6) * is_learned
    return (
        work / (_SHARE_OF_MATMUL_RATE * machine.speed * devices)
        + text
        + _decoding_seconds(kind, sizes, machine, is_chat)
    )


def _is_taught(sizes: Sizes) -> bool:
    return sizes.workflow.tokenizer.mode == "extend" or sizes.workflow.train.read_tokens is not None


def _training_work(settings: TrainSettings, sizes: Sizes, cost: ModelCost) -> float:
    """The phases' own passes, and then those of the teachers that are not cached."""
    extends, read_only = sizes.workflow.tokenizer.mode == "extend", sizes.workflow.tokenizer.read_only
    cached = settings.reading_size / _SOURCE_TOKENS_PER_TOKEN if _is_taught(sizes) and not sizes.is_task else 0
    tokens = {DISTILLING: cached, FITTING_HEAD: min(cached, settings.tokens) * extends, TRAINING: settings.tokens}
    logits = min(sizes.target_rows, sizes.in_play // sizes.row + SOFTMAX_TOKENS)
    work = sum(count * multiply_adds(PASSES[phase], cost, logits) for phase, count in tokens.items())
    live = settings.tokens if read_only or sizes.is_task else max(0, settings.tokens - cached) * bool(cached)
    # A trained backbone's weights need a gradient too.
    passes = _SOURCE_TOKENS_PER_TOKEN * live + settings.tokens * (settings.body == "full")
    return work + passes * cost.prefill() + sizes.teacher * settings.tokens


def multiply_adds(passes: Passes, cost: ModelCost, logits: int) -> float:
    return passes.backbone * cost.prefill() + passes.lm_head * (cost.decode(logits) - cost.prefill())


def _tokens_read(kind: str, sizes: Sizes, is_chat: bool) -> float:
    """A step's work, as the tokens that forward passes would read in its time."""
    workflow = sizes.workflow
    work = {
        "generated": (3 if is_chat else 1.7) * workflow.generated_tokens,
        "surprisal": workflow.tokenizer.priced_tokens,
        "init": 3 * held_out_tokens(sizes.row) * (sizes.runs_model and workflow.tokenizer.mode != "prune"),
        "replies": 0.5 * min(workflow.train.tokens, 1 << 20),
        "score": 800 * (100 if workflow.eval.passages == "all" else workflow.eval.passages),
        "generation": (1700 if is_chat else 600) * workflow.eval.prompts,
    }
    return work.get(kind, 0)


def _decoding_seconds(kind: str, sizes: Sizes, machine: Machine, is_chat: bool) -> float:
    """On a GPU a decoded token takes about a millisecond for each block, however large the batch."""
    passes = {"generated": 300, "replies": 300, "score": 150, "generation": 600 if is_chat else 300}.get(kind, 0)
    blocks = getattr(sizes.model.config.get_text_config(), "num_hidden_layers", 1)
    return passes * blocks * 1e-3 if machine.gpus and not sizes.is_task else 0
