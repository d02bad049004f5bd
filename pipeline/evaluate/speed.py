"""How fast a model reads and writes."""

import time
from collections.abc import Sequence

import torch

from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.system.json_files import Json

_PROMPT_BYTES = 500
_NEW_TOKENS = 12


def _prompt(reader: Reader, text: str) -> torch.Tensor:
    ids = reader.encode(text)[: max(1, reader.window - _NEW_TOKENS - 1)]
    return torch.tensor([[reader.vocabulary.start, *ids]], device=reader.model.device)


def _continue(reader: Reader, prompt: torch.Tensor, tokens: int = _NEW_TOKENS) -> list[int]:
    ids = reader.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=reader.vocabulary.end,
    )
    return ids[0, prompt.shape[1] :].tolist()


def speed(reader: Reader, passages: Sequence[str], bytes_per_token: float) -> Json:
    """Bytes a second at batch size 1, each the best of a few timings.

    Tokens count at the test text's bytes per token, so that a model stuck on one long word does not look fast.
    """

    def seconds(prompt: torch.Tensor, tokens: int) -> float:
        began = time.perf_counter()
        _continue(reader, prompt, tokens)
        return time.perf_counter() - began

    prompts = [_prompt(reader, text) for text in choose_passages(passages, 2, _PROMPT_BYTES)]
    prefill = max(prompt.numel() / seconds(prompt, 1) for prompt in prompts)
    writing = max(_NEW_TOKENS / seconds(prompt[:, :2], _NEW_TOKENS) for prompt in prompts)
    ids = reader.encode(*passages)
    written = bytes_per_token * len(ids) / max(1, len(reader.written(ids)))
    return {
        "prefill_bytes_per_second": round(prefill * bytes_per_token),
        "generation_bytes_per_second": round(writing * written, 1),
        "device": hardware_of(reader.model.device),
    }


def hardware_of(device: torch.device) -> str:
    """Scores are cached, so two speeds compare only if this is the same for both."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type
