"""The recipe `8b` on one GPU: each stage's time and memory, beside the estimate.

Its source is Granite, widened to 8B by copying each unit. That computes the same function, so the run takes the paths
of a real model, as random weights would not, and nothing large is downloaded. It needs about 60 GB in TMPDIR.
"""

import argparse
import gc
import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import results
import torch
from runner import GRANITE, Case, Json, announced
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tokengraft import tasks
from tokengraft.pipeline.config.workflow import STAGES

_RECIPE, _ADDED_TOKENS = "8b", 8192
_WIDTH, _MLP_WIDTH = 4, 9
# As at the recipe's own budget, where the source teaches most steps live.
_TRAINED_PER_CACHED = 15


@torch.no_grad()
def widened(model: PreTrainedModel, width: int, mlp_width: int) -> PreTrainedModel:
    """With so many copies of each unit of the residual stream and of the MLPs. A sum over copies is divided by them."""
    config = deepcopy(model.config)
    for name in ("hidden_size", "num_attention_heads", "num_key_value_heads", "mamba_n_heads"):
        setattr(config, name, getattr(config, name) * width)
    config.intermediate_size = config.shared_intermediate_size = config.shared_intermediate_size * mlp_width
    with model.device:
        wide = AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    for name, weight in wide.named_parameters():
        own = model.get_parameter(name)
        copies = [ours // theirs for ours, theirs in zip(weight.shape, own.shape, strict=True)]
        halves = own.chunk(2 if "input_linear" in name else 1)  # the gate, and what it gates
        weight.copy_(torch.cat([half.repeat(copies) for half in halves]))
        if weight is wide.base_model.norm.weight or (weight.dim() == 2 and "embed_tokens" not in name):
            weight /= copies[-1]  # the last norm's, since the LM head is tied
    return wide


def _save_source(folder: Path) -> int:
    """The size of its vocabulary."""
    model = widened(AutoModelForCausalLM.from_pretrained(GRANITE, use_kernels=False).cuda(), _WIDTH, _MLP_WIDTH)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)
    return model.config.vocab_size


def _stages(settings: Json, outputs: Path) -> Iterator[tuple[str, float, float, float]]:
    """Each one's minutes, and its peak GB on the GPU and on the host."""
    for stage in STAGES:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        own = tasks.run(_RECIPE, settings=settings, name="large", outputs=outputs, until=stage)["stages"][stage]
        row = f"`{stage}`", own["seconds"] / 60, torch.cuda.max_memory_reserved() / 1e9, own["peak_memory_bytes"] / 1e9
        print(*row, file=sys.stderr)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the folder that prepare.py builds")
    parser.add_argument("--tokens", type=int, default=262_144, help="the budget, in place of the recipe's")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here.")
    with TemporaryDirectory() as scratch:
        size = _save_source(source := Path(scratch, "source"))
        changed = {"tokenizer.vocab_size": size + _ADDED_TOKENS, "train.tokens": given.tokens}
        changed["train.read_tokens"] = given.tokens // _TRAINED_PER_CACHED
        settings = Case(str(source), "de", changed).workflow(given.bench.resolve())
        estimate = announced(settings, "eval", _RECIPE)
        rows = list(_stages(settings, Path(scratch, "outputs")))
    _, minutes, on_gpu, on_host = zip(*rows, strict=True)
    rows.append(("The whole run", sum(minutes), max(on_gpu), max(on_host)))
    rows.append(("Its estimate", estimate["seconds"] / 60, estimate["GPU memory"], estimate["memory"]))
    results.record(
        "large",
        [f"8B, {given.tokens:,} tokens", "Minutes", "GPU GB", "Host GB"],
        ([name, *(f"{figure:.1f}" for figure in figures)] for name, *figures in rows),
        command=f"python benchmarks/large.py BENCH --tokens {given.tokens}",
        hardware=results.hardware("bf16", torch.cuda.get_device_name()),
    )


if __name__ == "__main__":
    main()
