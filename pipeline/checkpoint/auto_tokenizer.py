"""Making sure that AutoTokenizer, with a model's config.json beside it, does what tokenizer.json says."""

import json
from pathlib import Path

from tokenizers import Tokenizer

from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.json_files import Json, read_json, write_json

PLAIN_TOKENIZER_FILE = "tokenization_plain.py"
_PLAIN_TOKENIZER = '''"""Loads tokenizer.json as it is. Read only with trust_remote_code=True."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizerFast(PreTrainedTokenizerFast):
    pass
'''
# The class that some transformers 5 forces on a model type. The installed version may know of more, or of none.
_OVERRULED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
}
PROBES = (
    "The cat's owner DIDN'T pay $1234567.89 for 12 books...",
    "  def f(x):\n\treturn x**2  # two spaces\r\n\n1. next\n",
    "Кіт бачить зелене дерево, а річка згадує п'ять міст.",
    "नमस्ते दुनिया தமிழ் மொழி สวัสดีที่นี่",
    "歯を磨く 한국어 العَرَبِيَّة می\u200cخواهم 🦙👩\u200d🔬",
    "caf\u00e9 cafe\u0301 \u095c ﬁ Größe",
)
_SAMPLED_TOKENS = 2000
_TOKENS_PER_TEXT = 20


def keep_pipeline(folder: Path) -> None:
    """Stop AutoTokenizer from swapping in the model type's own pipeline, if that differs from tokenizer.json's.

    For qwen2 it does so whatever class is declared, unless tokenizer_config.json has an `auto_map`. Given one,
    transformers 4 and 5 both use the declared class, and read the mapped file only under trust_remote_code=True.
    """
    from transformers.models.auto import tokenization_auto

    overruled = {*_OVERRULED, *getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())}
    kind = read_json(folder / "config.json").get("model_type")
    if kind in overruled and _difference(folder, _OVERRULED.get(kind, "AutoTokenizer"), strictly=True)[0]:
        (folder / PLAIN_TOKENIZER_FILE).write_text(_PLAIN_TOKENIZER)
        mapped = {"auto_map": {"AutoTokenizer": [None, f"{Path(PLAIN_TOKENIZER_FILE).stem}.PlainTokenizerFast"]}}
        write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | mapped)


def check_loads_faithfully(model_folder: Path) -> Json:
    """AutoTokenizer gives tokenizer.json's length and ids, on mixed scripts and on text made of its own tokens."""
    from transformers import __version__

    difference, report = _difference(model_folder)
    if difference:
        raise InputError(
            f"AutoTokenizer of transformers {__version__} does not load the new tokenizer as it was saved "
            f"({difference}); install another version of transformers, or set tokenizer.pretokenizer to source."
        )
    return {"transformers": __version__} | report


def _difference(folder: Path, loader: str = "AutoTokenizer", strictly: bool = False) -> tuple[str | None, Json]:
    import transformers

    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.no_padding()
    saved.no_truncation()
    saved.encode_special_tokens = bool(read_json(folder / "tokenizer_config.json").get("split_special_tokens"))
    size = saved.get_vocab_size()
    try:
        loaded = getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a model's own class fails in its own way on a foreign vocabulary
        return first_line(error), {}
    sample = list(range(0, size, max(1, size // _SAMPLED_TOKENS)))
    groups = [sample[start : start + _TOKENS_PER_TEXT] for start in range(0, len(sample), _TOKENS_PER_TEXT)]
    texts = [*PROBES, *saved.decode_batch(groups, skip_special_tokens=False)]
    report = {"tokenizer_class": type(loaded).__name__, "tokens": size, "texts_compared": len(texts)}
    if len(loaded) != size:
        return f"it has {len(loaded)} tokens, not {size}", report
    for text, encoding, ids in zip(
        texts, saved.encode_batch(texts), loaded(texts, verbose=False).input_ids, strict=True
    ):
        if ids != encoding.ids:
            return f"it encodes {text[:30]!r} differently", report
    if strictly and _pipeline(loaded.backend_tokenizer) != _pipeline(saved):
        return "its pipeline differs", report
    return None, report


def _pipeline(tokenizer: Tokenizer) -> list[object]:
    """What decides the ids; offsets do not."""
    definition = json.loads(tokenizer.to_str())
    cuts = json.dumps(definition["pre_tokenizer"]).replace('"trim_offsets": false', '"trim_offsets": true')
    return [definition["normalizer"], cuts, definition["model"].get("ignore_merges")]
