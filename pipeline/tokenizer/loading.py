"""What AutoTokenizer does to a saved tokenizer."""


def overrides_pretokenizer(model_type: str) -> bool:
    """Whether AutoTokenizer forces the model's own tokenizer class on any folder of this model type."""
    if not model_type:
        return False
    from transformers.models.auto import tokenization_auto as auto

    forced = model_type in getattr(auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    generic = (None, "TokenizersBackend", "PreTrainedTokenizerFast")
    return forced and auto.TOKENIZER_MAPPING_NAMES.get(model_type) not in generic
