"""How well a tokenizer suits a text, and what to warn of."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tokengraft.pipeline.json_files import Json
from tokengraft.pipeline.tokenizer.pretokenizers import digit_groups
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_PROBE = "Two  words:\n\n1. नमस्ते दुनिया, 12345 cafe\u0301 歯"


def bytes_per_token(vocabulary: Vocabulary, texts: Sequence[str]) -> float:
    return sum(len(text.encode()) for text in texts) / max(1, sum(map(len, vocabulary.encode(texts))))


def count_lossy(vocabulary: Vocabulary, texts: Sequence[str]) -> int:
    """Texts that do not come back from their ids, a space in front aside."""
    decoded = map(vocabulary.decode, vocabulary.encode(texts))
    return sum(back.lstrip(" ") != text.lstrip(" ") for back, text in zip(decoded, texts, strict=True))


def compare_tokenizers(source: Vocabulary, target: Vocabulary, texts: Sequence[str]) -> Json:
    report = {
        name: {
            "vocab_size": len(vocabulary),
            "bytes_per_token": round(bytes_per_token(vocabulary, texts), 3),
            "lossy_documents": count_lossy(vocabulary, texts),
            "digit_groups": digit_groups(vocabulary),
        }
        for name, vocabulary in (("source", source), ("target", target))
    }
    if report["source"]["digit_groups"] != report["target"]["digit_groups"]:
        log.warning("The two tokenizers group digits differently, which is known to damage arithmetic.")
    if lossy := report["target"]["lossy_documents"]:
        log.warning("The target tokenizer changes or drops text in %d of %d validation documents.", lossy, len(texts))
    return report


def warn_if_loaded_differently(folder: Path, model_config: Path, target: Vocabulary) -> None:
    """Load the saved tokenizer as users will: beside the model's config, which may choose another class."""
    from transformers import AutoConfig, AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, config=AutoConfig.from_pretrained(model_config))
    if loaded(_PROBE, add_special_tokens=False)["input_ids"] != target.encode([_PROBE])[0].tolist():
        log.warning(
            "AutoTokenizer will replace this tokenizer's pipeline with %s's; load it with PreTrainedTokenizerFast.",
            type(loaded).__name__,
        )
