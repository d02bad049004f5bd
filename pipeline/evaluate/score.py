"""Everything that is measured of one model."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np

from tokengraft.pipeline.config.eval import EvalSettings
from tokengraft.pipeline.evaluate import context, generation
from tokengraft.pipeline.evaluate.answering import PASSAGES, answering
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.held_out import HeldOut
from tokengraft.pipeline.evaluate.passages import PASSAGE_BYTES, halves
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.evaluate.speed import speed
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, count_lossy
from tokengraft.pipeline.vocab.boundaries import encode_after

log = logging.getLogger(__name__)

_WRITING_BYTES = 2000
"""Writing a few texts alone takes about as long as reading this much."""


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


def score_model(reader: Reader, text: HeldOut, settings: EvalSettings, brief: bool = False) -> Json:
    """A model that training has yet to improve is scored in `brief`: nothing is checked of it."""
    passages, generates = text.test.first, reader.kind.generates
    others = {"retain": text.retain and text.retain.first}
    if not brief:
        others |= {"inside": text.test.inside, "validation": text.validation and text.validation.first}
    others |= {f"languages.{name}": own.first for name, own in text.languages.items()}

    def aside(name: str, own: list[str]) -> Json:
        return {name: {key: value for key, value in score_passages(reader, own).items() if key != "token_costs"}}

    def recall() -> Json:
        mentioned, unmentioned = context.name_recall(reader, passages[::6])
        return mentioned.summary("name_recall") | unmentioned.summary("name_unseen")

    def size(texts: Sequence[str], most: int = PASSAGE_BYTES) -> int:
        return sum(min(most, len(one.encode())) for one in texts)

    # Each with the bytes that it reads, for the progress bar.
    work: list[tuple[int, Callable[[], Json]]] = [(size(passages), partial(score_passages, reader, passages))]
    work += [(size(own), partial(aside, name, own)) for name, own in others.items() if own]
    if generates:
        work.append((2 * size(passages[::3], 300), lambda: context.echo(reader, passages[::3]).summary("echo")))
    if generates and not brief:
        work += [
            (size(text.test.spare[:PASSAGES]), lambda: answering(reader, text.test.spare).summary("answering")),
            (size(passages[::4]), lambda: context.context_gain(reader, passages[::4]).summary("context_gain")),
            (2 * size(passages[::6], 400), recall),
            (_WRITING_BYTES, lambda: {"samples": generation.samples(reader, passages, settings.samples)}),
            (_WRITING_BYTES, lambda: {"speed": speed(reader, passages, scores["bytes_per_token"])}),
        ]
        if tokens := settings.long_context:
            long = partial(context.long_context, reader, text.test.spare, passages, tokens)
            work.append((16 * tokens, lambda: {"long_context": long()}))
    scores: Json = {"parameters": reader.model.num_parameters(), "retain": None}
    for part, (_, measure) in zip(parts(*(cost for cost, _ in work)), work, strict=True):
        with part:
            scores |= measure()
    if text.languages:
        scores["languages"] = {name: scores.pop(f"languages.{name}") for name in text.languages}
    return scores | ({"read_only": bool(reader.unmerge)} if generates else {"masked": True})
