"""`replace`: a new tokenizer trained on the corpus."""

import logging
from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.texts import Texts
from tokengraft.pipeline.tokenizer.bpe import train_bpe
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer, keeps_marks
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def overrides_pretokenizer(model_type: str) -> bool:
    """Whether AutoTokenizer forces the model's own tokenizer class on any folder of this model type."""
    from transformers.models.auto import tokenization_auto as auto

    forced = model_type in getattr(auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    generic = (None, "TokenizersBackend", "PreTrainedTokenizerFast")
    return forced and auto.TOKENIZER_MAPPING_NAMES.get(model_type) not in generic


def replace_tokenizer(
    source: Vocabulary, texts: Texts, settings: TokenizerSettings, retain_share: float, model_type: str
) -> Vocabulary:
    documents = [*texts.train, *_repeated_to_share(texts.retain, texts.train, retain_share)]
    forced = overrides_pretokenizer(model_type)

    def train(preset: str) -> Vocabulary:
        normalizer = source.definition["normalizer"] if forced and preset == "source" else None
        return train_bpe(source, documents, settings.size, choose_pretokenizer(source, preset), normalizer)

    target = train(settings.pretokenizer)
    if forced and settings.pretokenizer == "auto" and source.spelling.byte_level:
        ours, target = target, train("source")
        log.warning(
            "AutoTokenizer forces its own pre-tokenizer on %s models, so the source's is kept: "
            "%.2f bytes per token, where ours would give %.2f.",
            model_type,
            bytes_per_token(target, texts.validation),
            bytes_per_token(ours, texts.validation),
        )
    elif settings.pretokenizer == "source" and not keeps_marks(target.definition["pre_tokenizer"]):
        log.warning("The source's pre-tokenizer cuts words at combining marks, as in Hindi, Tamil and Thai.")
    if len(target) < settings.size:
        log.warning("The corpus has merges for only %d of the %d tokens asked for.", len(target), settings.size)
    return target


def _repeated_to_share(retain: Sequence[str], train: Sequence[str], share: float) -> list[str]:
    """Retain documents, repeated or cut short to be `share` of all the bytes."""
    if not retain or not share:
        return []
    wanted = sum(len(text.encode()) for text in train) * share / (1 - share)
    ends = np.cumsum([len(text.encode()) for text in retain])
    rounds, rest = divmod(wanted, ends[-1])
    return [*retain] * int(rounds) + [*retain[: int(np.searchsorted(ends, rest)) + 1]]
