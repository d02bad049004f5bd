"""The tokenizers that a hypernetwork is trained on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.tokenizer.build import MODES
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE
from tokengraft.pipeline.tokenizer.mixture import within_budget
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Each recipe's settings, and the range of its number of learned tokens. The first is held out for validation.
_RECIPES: list[tuple[dict[str, object], int, int]] = [
    ({}, 6000, 12000),
    ({}, 1000, 3000),
    ({}, 3000, 6000),
    ({}, 6000, 12000),
    ({"pretokenizer": "qwen35"}, 6000, 12000),
    ({}, 12000, 32000),
    ({"algorithm": "unigram"}, 3000, 12000),
    ({"supertokens": True}, 6000, 16000),
    ({"mode": "extend"}, 2000, 8000),
]
_SAMPLE_BYTES = 1.5e6
_BYTES_PER_LEARNED_TOKEN = 32


def sample_tokenizers(request: Request) -> Iterator[Vocabulary]:
    """Each is learned from another sample of the corpus. Of `request.settings`, nothing is read."""
    draw, source = np.random.default_rng(request.seed), request.source
    for given, fewest, most in _RECIPES:
        seed, extends = int(draw.integers(2**31)), given.get("mode") == "extend"
        if extends and source.family not in EXTENDABLE:
            continue
        train = within_budget(request.texts.train, _SAMPLE_BYTES, seed)
        room = min(1.0, sum(map(len, train)) / _BYTES_PER_LEARNED_TOKEN / _RECIPES[0][2])
        learned = round(room * np.exp(draw.uniform(np.log(fewest), np.log(most))))
        size = learned + 512 + (len(source) if extends else len(source.added))
        settings = TokenizerSettings.model_validate({"mode": "replace"} | given | {"vocab_size": size})
        # Its model's type would only narrow the choice of pre-tokenizers, and these are never loaded beside it.
        asked = replace(request, texts=replace(request.texts, train=train), settings=settings, model_config={})
        yield MODES[settings.mode](replace(asked, seed=seed)).target
