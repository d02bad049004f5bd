"""llama.cpp reads no regex from a GGUF file, only the name of one that it has built in."""

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.spelling import components

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", _DIGIT)
QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}\p{N}]", r"[^\s\p{L}\p{M}\p{N}]")

PRETOKENIZERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((_DIGIT, _GPT2), False),
    "llama-bpe": ((_LLAMA3,), True),
    "smaug-bpe": ((_LLAMA3,), False),
    "qwen2": ((_QWEN2,), False),
    "qwen35": ((QWEN35,), False),
}
"""Each name's patterns in order, and whether it takes a whole word from the vocabulary before trying merges."""


def llama_cpp_pretokenizer(definition: Json) -> str | None:
    """The name under which llama.cpp gives this tokenizer.json's ids, or None if there is none.

    llama.cpp does not normalize. NFC is let through all the same, as Qwen needs, since most text is in that form.
    """
    model = definition.get("model") or {}
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return None
    if any(part["type"] not in ("Sequence", "NFC") for part in components(definition.get("normalizer"))):
        return None
    steps = [part for part in components(definition.get("pre_tokenizer")) if part["type"] != "Sequence"]
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    patterns = (*map(_pattern, steps[:-1]), *([_GPT2] if steps[-1].get("use_regex", True) else []))
    wanted = (patterns, bool(model.get("ignore_merges")))
    return next((name for name, known in PRETOKENIZERS.items() if known == wanted), None)


def _pattern(step: Json) -> str | None:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        return step["pattern"].get("Regex")
    return None
