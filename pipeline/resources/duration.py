"""How long a run will take, from how fast this machine multiplies the model's matrices."""

import time

import torch

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.tokenizer.sizing import ModelCost

_TOKENS, _REPEATS = 256, 8
_WIDEST = 2048


def seconds_per_token(cost: ModelCost, rows: int, runtime: Runtime) -> float:
    """Of a forward pass through the body and a head of `rows` rows."""
    width = min(int(cost.row), _WIDEST)
    # A CPU's bf16 units speed up large products far more than they do a run.
    dtype = torch.float32 if runtime.device.type == "cpu" else runtime.dtype
    states, weight = (torch.ones(size, width, device=runtime.device, dtype=dtype) for size in (_TOKENS, 4 * width))

    def timed() -> float:
        began = time.perf_counter()
        float(torch.nn.functional.linear(states, weight)[0, 0])  # reading a value waits for the device
        return time.perf_counter() - began

    return min(timed() for _ in range(_REPEATS)) / (_TOKENS * 4 * width**2) * (cost.body + cost.row * rows)


def forward_tokens(kind: str, workflow: Workflow) -> float:
    """A step's work, as the tokens that forward passes would read in its time. From default runs on a CPU."""
    train, passages = workflow.train, workflow.eval.passages
    work = {
        "generated": 2.2 * workflow.corpus.generated_tokens,
        "surprisal": workflow.tokenizer.priced_tokens,
        "init": 24_000 if workflow.init.method in ("fitted", "auto") else 0,
        "replies": train.tokens,
        "reading": 0.7 * train.reading_size,
        "train": (3 if train.body == "frozen" else 5) * train.tokens,
        "probe": 3 * workflow.init.probe_tokens,
        "score": 1000 * (100 if passages == "all" else passages),
        "generation": 1400 * workflow.eval.prompts,
    }
    return work.get(kind, 0)
