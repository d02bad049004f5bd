"""The parts of an audit that read the model's weights: under-trained tokens, and what the text costs the model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.audit.measures import listing
from tokengraft.pipeline.checkpoint.embeddings import under_trained
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.hub.model_config import is_bf16
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.teacher.surprisal import choose_start, measure_surprisal
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

UNREPEATABLE = 0.01
_MOST_VERIFIED = 256
_BATCH = 16
# The token goes between the parts, and should come again after the last.
_PROMPTS = (
    ("Copy each word.\nword: river\ncopy: river\nword: 42\ncopy: 42\nword:", "\ncopy:"),
    ("The password is", ". Remember it. The password is"),
    ("", "\n", "\n", "\n", "\n"),
)


def score_text(folder: Path, request: Request) -> Surprisal:
    """As a run does before it chooses merges by their cost."""
    model, texts = _load(folder), request.texts
    source = request.source.starting_with(choose_start(model, request.source, texts.validation)["text"])
    return measure_surprisal(model, source, texts, request.settings.priced_tokens)


def find_under_trained(folder: Path, vocabulary: Vocabulary, verify: bool) -> Json:
    embeddings = read_layout(folder).stored_rows()
    ids = np.flatnonzero(under_trained(vocabulary, embeddings))
    report = listing(vocabulary, ids.tolist()) | {"ids": ids.tolist()}
    if verify:
        ids = ids[ids < len(embeddings)]
        ids = ids[np.linspace(0, len(ids), min(len(ids), _MOST_VERIFIED), endpoint=False).astype(int)]
        is_verified = repeat_probability(_load(folder), vocabulary, ids.tolist()) < UNREPEATABLE
        report |= {"prompted": len(ids), "verified": listing(vocabulary, ids[is_verified].tolist())}
    return report


@torch.inference_mode()
def repeat_probability(model: PreTrainedModel, vocabulary: Vocabulary, ids: Sequence[int]) -> np.ndarray:
    """Each token's highest probability under any prompt to repeat it, which is low if it was never learned."""
    best = torch.zeros(len(ids))
    for parts in track(_PROMPTS, "prompting"):
        first, *rest = (part.tolist() for part in vocabulary.encode(parts))
        prompt = torch.tensor([vocabulary.start, *first, *(i for part in rest for i in (-1, *part))])
        for start in range(0, len(ids), _BATCH):
            tokens = torch.tensor(ids[start : start + _BATCH])[:, None]
            logits = model(input_ids=torch.where(prompt < 0, tokens, prompt).to(model.device)).logits[:, -1]
            probabilities = logits.float().softmax(-1).cpu().gather(1, tokens)[:, 0]
            best[start : start + _BATCH] = best[start : start + _BATCH].maximum(probabilities)
    return best.numpy()


def _load(folder: Path) -> PreTrainedModel:
    return load_model(folder, Runtime.choose(stored_in_bf16=is_bf16(read_json(folder / "config.json"))))
