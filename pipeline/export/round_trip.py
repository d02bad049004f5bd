"""Does text come back from its tokens, and does an export, loaded the stock way, compute what the run made?"""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tokengraft.pipeline.export.hf import copy_model
from tokengraft.pipeline.model.loading import context_limit, shared_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_CHARACTERS = 40


def tokenizer_round_trip(source: Vocabulary, target: Vocabulary, passages: Sequence[str]) -> Json:
    """A passage is changed if it comes back neither as it was nor as the source gives it back."""

    def is_changed(text: str, theirs: str, ours: str) -> bool:
        if theirs.strip() == text:
            return ours.strip() != text
        return "".join(ours.split()) not in ("".join(text.split()), "".join(theirs.split()))

    returned = (map(vocabulary.decode, vocabulary.encode(passages)) for vocabulary in (source, target))
    changed = sum(map(is_changed, passages, *returned))
    return {"changed_passages": round(changed / len(passages), 4), "reads_bytes": target.reads_bytes}


def export_round_trip(folder: Path, scratch: Path, passages: Sequence[str], runtime: Runtime) -> Json:
    """`scratch` does not exist yet. The difference is a share of the largest output."""
    try:
        copy_model(folder, scratch)
        tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
        stock = tokenizer(list(passages), add_special_tokens=False)["input_ids"]
        own = deepcopy(load_vocabulary(folder).tokenizer)
        own.encode_special_tokens = tokenizer.split_special_tokens
        ours = [one.ids for one in own.encode_batch_fast(list(passages), add_special_tokens=False)]
        framed = own.encode(passages[0][:_CHARACTERS]).ids
        exported, made = (_outputs(one, framed, runtime) for one in (scratch, folder))  # later steps read the second
    except InputError as error:
        return {"export_problem": str(error)}
    difference = (made - exported).abs().max() / made.abs().max().clamp(min=1e-12)
    return {
        "other_ids": round(sum(a != b for a, b in zip(stock, ours, strict=True)) / len(ours), 4),
        "output_difference": float(difference.nan_to_num(1.0)),
    }


@torch.inference_mode()
def _outputs(folder: Path, ids: list[int], runtime: Runtime) -> torch.Tensor:
    model = shared_model(folder, runtime)
    read = torch.tensor([ids[-context_limit(model) :]], device=model.device)
    return (
        model(input_ids=read, **{"decoder_input_ids": read} if model.config.is_encoder_decoder else {})[0].float().cpu()
    )
