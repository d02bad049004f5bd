"""Whether AutoTokenizer will give users the tokenizer that was saved."""

import logging
from pathlib import Path

from tokengraft.pipeline.errors import first_line
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_PROBE = "Two  words:\n\n1. नमस्ते दुनिया, 12345 cafe\u0301 歯"


def overrides_pretokenizer(model_type: str) -> bool:
    """Whether AutoTokenizer forces the model's own tokenizer class on any folder of this model type."""
    if not model_type:
        return False
    from transformers.models.auto import tokenization_auto as auto

    forced = model_type in getattr(auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    generic = (None, "TokenizersBackend", "PreTrainedTokenizerFast")
    return forced and auto.TOKENIZER_MAPPING_NAMES.get(model_type) not in generic


def warn_if_loaded_differently(folder: Path, model_folder: Path, target: Vocabulary, text: str) -> None:
    """Load the saved tokenizer as users will: beside the model's config, which may choose another class."""
    from transformers import AutoConfig, AutoTokenizer

    probe, mend = _PROBE + text[:2000], "load it with PreTrainedTokenizerFast"
    try:
        config = AutoConfig.from_pretrained(model_folder, trust_remote_code=False)
        loaded = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        ids = loaded(probe, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    except Exception as error:  # a model's own class fails in its own way on another family's files
        log.warning("AutoTokenizer cannot load this tokenizer beside this model (%s); %s.", first_line(error), mend)
        return
    if ids != target.encode([probe])[0].tolist():
        log.warning("AutoTokenizer will replace this tokenizer's pipeline with %s's; %s.", type(loaded).__name__, mend)
