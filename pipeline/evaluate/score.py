"""Everything that is measured of one model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict

from tokengraft.pipeline.config.eval import EvalSettings
from tokengraft.pipeline.evaluate import context, generation
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.json_files import Json
from tokengraft.pipeline.progress import track
from tokengraft.pipeline.tokenizer.statistics import count_lossy

log = logging.getLogger(__name__)


def score_passages(reader: Reader, passages: Sequence[str]) -> Json:
    encoded = reader.vocabulary.encode(passages)
    costs = Costs([reader.nats(ids) for ids in track(encoded, "scoring")], [len(text.encode()) for text in passages])
    if not math.isfinite(sum(costs.nats)):
        raise FloatingPointError("The model's scores are not finite; check its weights, or set precision to fp32.")
    tokens = max(1, sum(map(len, encoded)))
    if lossy := count_lossy(reader.vocabulary, passages):
        log.warning(
            "A tokenizer changes or drops text in %d of %d passages, which flatters its score.", lossy, len(passages)
        )
    return costs.summary("bits_per_byte") | {
        "perplexity": round(math.exp(min(sum(costs.nats) / tokens, 700)), 2),
        "bytes_per_token": round(sum(costs.bytes) / tokens, 3),
        "bytes": sum(costs.bytes),
        "lossy_passages": lossy,
        "costs": asdict(costs),
    }


def score_model(reader: Reader, test: Sequence[str], retain: Sequence[str], settings: EvalSettings) -> Json:
    passages = choose_passages(test, settings.passages)
    scores = score_passages(reader, passages)
    scores |= context.echo(reader, passages[::3]).summary("echo")
    scores |= context.context_gain(reader, passages[::2]).summary("context_gain")
    mentioned, unmentioned = context.name_recall(reader, passages[::3])
    scores |= mentioned.summary("name_recall") | unmentioned.summary("name_unseen")
    if settings.long_context:
        scores["long_context"] = context.long_context(reader, test, passages, settings.long_context)
    return scores | {
        "retain": score_passages(reader, choose_passages(retain, settings.passages)),
        "samples": generation.samples(reader, passages, settings.samples),
        "speed": generation.speed(reader, passages, scores["bytes_per_token"]),
        "parameters": reader.model.num_parameters(),
    }
