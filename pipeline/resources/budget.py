"""The budget of a run that sets no `train.tokens`. Planning imports this, so it needs no torch.

It goes by a nominal speed and never by a timing, so that runs on one kind of device share their artifacts.
"""

from typing import NamedTuple

from tokengraft.pipeline.config.stages import FEWEST_TOKENS, TrainSettings
from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.train.spec import PASSES, SOFTMAX_TOKENS, Passes

SOURCE_TOKENS_PER_TOKEN = 1.25
_SECONDS = 720
"""What the `train` stage may take of a run of 20 minutes."""
_CPU_SPEEDS, _GPU_SPEEDS = {"fp32": 1e11, "bf16": 2e11}, {"fp32": 1.5e13, "bf16": 8e13}
"""Multiply-adds a second in training: on two cores of a server, and on one GPU of a data centre."""
_LAUNCH_SECONDS_PER_BLOCK = 2.5e-3
_TOKENS_PER_NEW_TOKEN, _EPOCHS, _WEIGHTS_PER_TOKEN = 256, 3, 16
_TOKENS_FOR_THE_BACKBONE = 1 << 15
"""However few the new tokens are, it must learn to read them."""


class Budget(NamedTuple):
    tokens: int
    reason: str


def default_budget(
    cost: ModelCost, settings: TrainSettings, on_gpu: bool, precision: str, new_tokens: int, corpus_tokens: float
) -> Budget:
    """A power of two: what the device affords, unless less is enough. `new_tokens` are those whose rows must learn."""
    work = SOURCE_TOKENS_PER_TOKEN * cost.prefill()  # the teacher's
    work += sum(multiply_adds(passes, cost, 2 * SOFTMAX_TOKENS) for passes in PASSES.values())
    seconds = work / _CPU_SPEEDS[precision]
    if on_gpu:
        seconds = max(work / _GPU_SPEEDS[precision] / settings.processes, launch_seconds(cost.blocks, settings))
    gpus = "a GPU" if settings.processes == 1 else f"{settings.processes} GPUs"
    device = gpus if on_gpu else "two fast CPU cores"
    enough = max(_TOKENS_PER_NEW_TOKEN * new_tokens, _TOKENS_FOR_THE_BACKBONE)
    most, reason = min(
        (_SECONDS / seconds, f"a run of this model should take about 20 minutes at most on {device}"),
        (enough, f"that is enough for {new_tokens:,} new tokens"),
        (_EPOCHS * corpus_tokens, f"the corpus has only about {round(corpus_tokens):,}"),
        (cost.backbone / _WEIGHTS_PER_TOKEN, "the model is small"),
    )
    if most < FEWEST_TOKENS:
        return Budget(FEWEST_TOKENS, "that is the least that a run chooses")
    return Budget(1 << (int(most).bit_length() - 1), reason)


def multiply_adds(passes: Passes, cost: ModelCost, logits: int) -> float:
    return passes.backbone * cost.prefill() + passes.lm_head * (cost.decode(logits) - cost.prefill())


def launch_seconds(blocks: int, settings: TrainSettings) -> float:
    """The least that a token takes on GPUs, which wait for Python to launch a small batch's kernels."""
    return _LAUNCH_SECONDS_PER_BLOCK * blocks / (settings.batch_size * settings.sequence_length)
