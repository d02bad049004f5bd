"""Everything that is measured of one model."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from tokengraft.pipeline.config.eval import EvalSettings
from tokengraft.pipeline.evaluate import context, generation
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import choose_passages, halves
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.evaluate.speed import speed
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, count_lossy
from tokengraft.pipeline.vocab.boundaries import encode_after

log = logging.getLogger(__name__)


def score_passages(reader: Reader, passages: Sequence[str]) -> Json:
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


def score_model(
    reader: Reader,
    test: Sequence[str],
    retain: Sequence[str],
    languages: Mapping[str, Sequence[str]],
    settings: EvalSettings,
) -> Json:
    def aside(passages: Sequence[str]) -> Json:
        return {key: value for key, value in score_passages(reader, passages).items() if key != "token_costs"}

    passages = choose_passages(test, settings.passages)
    scores = score_passages(reader, passages) | {"parameters": reader.model.num_parameters()}
    scores["retain"] = aside(choose_passages(retain, settings.passages)) if retain else None
    if languages:
        scores["languages"] = {name: aside(choose_passages(own, settings.passages)) for name, own in languages.items()}
    if not reader.kind.generates:
        return scores | {"masked": True}
    scores |= context.echo(reader, passages[::3]).summary("echo")
    scores |= context.context_gain(reader, passages[::2]).summary("context_gain")
    mentioned, unmentioned = context.name_recall(reader, passages[::6])
    scores |= mentioned.summary("name_recall") | unmentioned.summary("name_unseen")
    if settings.long_context:
        scores["long_context"] = context.long_context(reader, test, passages, settings.long_context)
    return scores | {
        "read_only": bool(reader.unmerge),
        "samples": generation.samples(reader, passages, settings.samples),
        "speed": speed(reader, passages, scores["bytes_per_token"]),
    }
