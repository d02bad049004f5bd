"""What a model writes, and how fast it reads and writes."""

from collections.abc import Sequence

import torch

from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import track

_PROMPT_BYTES = 120
_NEW_TOKENS = 24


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


def samples(reader: Reader, passages: Sequence[str], count: int) -> list[Json]:
    """Greedy continuations of passages' first words."""
    return [
        {"prompt": text, "continuation": reader.vocabulary.decode(_continue(reader, _prompt(reader, text)))}
        for text in track(choose_passages(passages, count, _PROMPT_BYTES), "writing samples")
    ]
