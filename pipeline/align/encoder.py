"""Tokens' meanings, as vectors from a multilingual text encoder."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModel

from tokengraft.pipeline.model.products import use_fast_products
from tokengraft.pipeline.system.kept import kept
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary

_TOKENS_PER_BATCH = 2048
_LONGEST = 64


@torch.inference_mode()
def embed_texts(encoder: Path, texts: Sequence[str | None], runtime: Runtime) -> np.ndarray:
    """Unit-length means of the last hidden states; zeros where there is no text.

    Texts that the encoder reads alike (" the" and "the") are run once, in batches of one length and no padding.
    """
    path = encoder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path)) if path.exists() else load_vocabulary(encoder).tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(_LONGEST)
    readings = [tuple(encoding.ids) for encoding in tokenizer.encode_batch_fast([text or "" for text in texts])]
    readings = [ids if text else () for ids, text in zip(readings, texts, strict=True)]
    distinct = sorted({(), *readings}, key=lambda ids: (len(ids), ids))

    batches: list[torch.Tensor] = []
    for length, alike in groupby(distinct[1:], len):
        batches += torch.tensor(list(alike)).split(max(1, _TOKENS_PER_BATCH // length))
    model = kept("model", (encoder, runtime, "encoder"), lambda: _load(encoder, runtime))
    means = [torch.zeros(1, model.config.hidden_size, dtype=torch.half)]
    for ids in track(batches, "embedding tokens"):
        states = model(input_ids=ids.to(runtime.device)).last_hidden_state
        means.append(torch.nn.functional.normalize(states.float().mean(1), dim=1).to("cpu", torch.half))
    place = {ids: i for i, ids in enumerate(distinct)}
    return torch.cat(means).numpy()[[place[ids] for ids in readings]]


def _load(encoder: Path, runtime: Runtime) -> Any:
    model = AutoModel.from_pretrained(encoder, dtype=runtime.dtype).to(runtime.device).eval()
    use_fast_products(model)
    return model
