"""How much of a model's score is only segmentation: probability that it gives to other spellings of the same text."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import halves, opening
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.model.covers import ByteModel
from tokengraft.pipeline.system.json_files import Json

# Spellings multiply with a text's length, so a few beams hold the likely ones only for a short text.
_BYTES, _TEXTS = 96, 8
_BEAMS, _MARGIN = 6, 7.0


def score_spellings(reader: Reader, passages: Sequence[str]) -> Json:
    """The nats of some passages' openings: in the tokenizer's own ids, and summed over the spellings that are found."""
    vocabulary, size = reader.vocabulary, min(_BYTES, reader.window - 2)
    texts = [halves(opening(text, 2 * size))[0] or text[:1] for text in passages[:: -(-len(passages) // _TEXTS)]]
    encoded = [ids[vocabulary.lengths[ids] > 0][:size] for ids in vocabulary.encode(texts)]
    found = ByteModel(reader.model, vocabulary, _BEAMS, _MARGIN).cover(np.array([vocabulary.start]), encoded)
    return {
        "bytes": [len(text.encode()) for text in texts],
        "canonical": [-one.canonical for one in found],
        "summed": [-max(one.spelled, one.canonical) for one in found],
    }


def describe_spellings(scored: Json) -> Json:
    canonical, summed = (Costs(scored[name], scored["bytes"]) for name in ("canonical", "summed"))
    figures = {"canonical_bits_per_byte": canonical.bits_per_byte, "summed_bits_per_byte": summed.bits_per_byte}
    rounded = {name: round(figure, 4) for name, figure in figures.items()}
    return rounded | canonical.minus(summed).summary("gap") | {"bytes": sum(scored["bytes"])}
