"""Everything that is measured of one language model, and the models' scores side by side."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from tokengraft.pipeline.config.stages import EvalSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.data.bigrams import bigram_nats
from tokengraft.pipeline.evaluate import generation, scorer
from tokengraft.pipeline.evaluate.checks import quality_lost
from tokengraft.pipeline.evaluate.passages import PASSAGE_BYTES, Costs, HeldOut, choose_passages, halves
from tokengraft.pipeline.evaluate.scorer import PASSAGES, Scorer, answering
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, count_lossy
from tokengraft.pipeline.vocab.shared import encode_after
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# How fast a model reads and writes.

_PROMPT_BYTES = 500
_NEW_TOKENS = 12


def _prompt(reader: Scorer, text: str) -> torch.Tensor:
    ids = reader.encode(text)[: max(1, reader.window - _NEW_TOKENS - 1)]
    return torch.tensor([[reader.vocabulary.start, *ids]], device=reader.model.device)


def _continue(reader: Scorer, prompt: torch.Tensor, tokens: int = _NEW_TOKENS) -> list[int]:
    ids = reader.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=reader.vocabulary.end,
    )
    return ids[0, prompt.shape[1] :].tolist()


def speed(reader: Scorer, passages: Sequence[str], bytes_per_token: float) -> Json:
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


# The floor: a bigram table counted on the training text. A model that does not beat it has kept little.


def bigram_costs(vocabulary: Vocabulary, train: Sequence[str], passages: Sequence[str]) -> Costs:
    return Costs(bigram_nats(vocabulary, train, passages), [len(text.encode()) for text in passages])


# Everything that is measured of one model.

_WRITING_BYTES = 2000
"""Writing a few texts alone takes about as long as reading this much."""


def score_passages(reader: Scorer, passages: Sequence[str]) -> Json:
    """`costs` is by passage; `token_costs` by token, for the tokens that occur."""
    vocabulary, whole = reader.vocabulary, reader.vocabulary.encode(passages)
    if reader.unmerge:  # as it is used: a merged prompt, and a continuation in the old tokens
        prompts, scored = zip(*map(halves, passages), strict=True)
        given = vocabulary.encode(prompts)
        encoded = [encode_after(reader.unmerge.source, *pair)[1] for pair in zip(prompts, scored, strict=True)]
    else:
        given, encoded, scored = [ids[:0] for ids in whole], whole, tuple(passages)
    nats = reader.each(list(zip(given, encoded, strict=True)), "scoring")
    costs = Costs([float(part.sum()) for part in nats], [len(text.encode()) for text in scored])
    if not math.isfinite(sum(costs.nats)):
        raise FloatingPointError("The model's scores are not finite; check its weights, or set precision to fp32.")
    ids, places, counts = np.unique(np.concatenate(encoded), return_inverse=True, return_counts=True)
    tokens = max(1, len(places))
    if lossy := count_lossy(reader.vocabulary, passages):
        log.warning(
            "A tokenizer changes or drops text in %d of %d passages, which flatters its score.", lossy, len(passages)
        )
    return costs.summary("bits_per_byte") | {
        "perplexity": round(math.exp(min(sum(costs.nats) / tokens, 700)), 2),
        "bytes_per_token": round(bytes_per_token(vocabulary, passages), 3),
        "bytes": sum(costs.bytes),
        "lossy_passages": lossy,
        "text_sha256": hashlib.sha256(json.dumps(list(passages)).encode()).hexdigest(),
        "costs": asdict(costs),
        "token_costs": {
            "ids": ids.tolist(),
            "counts": counts.tolist(),
            "nats": np.bincount(places, np.concatenate(nats)).round(4).tolist(),
        },
    }


def score_model(reader: Scorer, text: HeldOut, settings: EvalSettings, brief: bool = False) -> Json:
    """A model that training has yet to improve is scored in `brief`: nothing is checked of it."""
    passages, generates = text.test.first, reader.kind.generates
    others = {"retain": text.retain and text.retain.first}
    if not brief:
        others |= {"inside": text.test.inside, "validation": text.validation and text.validation.first}
    others |= {f"languages.{name}": own.first for name, own in text.languages.items()}

    def aside(name: str, own: list[str]) -> Json:
        return {name: {key: value for key, value in score_passages(reader, own).items() if key != "token_costs"}}

    def recall() -> Json:
        mentioned, unmentioned = scorer.name_recall(reader, passages[::6])
        return mentioned.summary("name_recall") | unmentioned.summary("name_unseen")

    def size(texts: Sequence[str], most: int = PASSAGE_BYTES) -> int:
        return sum(min(most, len(one.encode())) for one in texts)

    # Each with the bytes that it reads, for the progress bar.
    work: list[tuple[int, Callable[[], Json]]] = [(size(passages), partial(score_passages, reader, passages))]
    work += [(size(own), partial(aside, name, own)) for name, own in others.items() if own]
    if generates:
        work.append((2 * size(passages[::3], 300), lambda: scorer.echo(reader, passages[::3]).summary("echo")))
    if generates and not brief:
        work += [
            (size(text.test.spare[:PASSAGES]), lambda: answering(reader, text.test.spare).summary("answering")),
            (size(passages[::4]), lambda: scorer.context_gain(reader, passages[::4]).summary("context_gain")),
            (2 * size(passages[::6], 400), recall),
            (_WRITING_BYTES, lambda: {"samples": generation.samples(reader, passages, settings.samples)}),
            (_WRITING_BYTES, lambda: {"speed": speed(reader, passages, scores["bytes_per_token"])}),
        ]
        if tokens := settings.long_context:
            long = partial(scorer.long_context, reader, text.test.spare, passages, tokens)
            work.append((16 * tokens, lambda: {"long_context": long()}))
    scores: Json = {"parameters": reader.model.num_parameters(), "retain": None}
    for part, (_, measure) in zip(parts(*(cost for cost, _ in work)), work, strict=True):
        with part:
            scores |= measure()
    if text.languages:
        scores["languages"] = {name: scores.pop(f"languages.{name}") for name in text.languages}
    return scores | ({"read_only": bool(reader.unmerge)} if generates else {"masked": True})


# Models' scores side by side, with what changed against the source, and the bigram floor.


def compare_scores(
    scores: dict[str, Json], target: Vocabulary, texts: CorpusSample, held_out: HeldOut, max_loss: float | None
) -> Json:
    """`scores` holds `source`, `init` and `trained`, and perhaps `control`."""
    metrics = {name: _against(own, scores["source"]) for name, own in scores.items()}
    metrics["bigram"] = bigram_costs(target, texts.train, held_out.test.first).summary("bits_per_byte")
    if held_out.retain:
        metrics["bigram"]["retain"] = bigram_costs(target, texts.retain, held_out.retain.first).summary("bits_per_byte")
    return metrics if max_loss is None else metrics | {"budget": _budget(metrics, max_loss)}


def _budget(metrics: Json, max_loss: float) -> Json:
    losses = {"test": quality_lost(metrics)}
    if metrics["trained"].get("validation"):
        losses["validation"] = quality_lost({name: metrics[name]["validation"] for name in ("source", "trained")})
    kept = max(losses.values()) <= max_loss
    return {"max_loss": max_loss, "kept": kept} | {split: round(loss, 4) for split, loss in losses.items()}


def _against(own: Json, source: Json) -> Json:
    compared = {key: value for key, value in own.items() if key != "costs"}
    compared |= Costs(**own["costs"]).minus(Costs(**source["costs"])).summary("change")
    compared["perplexity_ratio"] = round(own["perplexity"] / source["perplexity"], 3)
    compared |= {key: _against(own[key], source[key]) for key in ("inside", "retain", "validation") if own.get(key)}
    if "languages" in own:
        compared["languages"] = {
            name: _against(part, source["languages"][name]) for name, part in own["languages"].items()
        }
    return compared
