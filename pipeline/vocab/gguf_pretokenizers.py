"""llama.cpp reads no regex from a GGUF file, only the name of one that it has built in."""

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.spelling import Spelling, components

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", _DIGIT)
QWEN35 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}\p{N}]", r"[^\s\p{L}\p{M}\p{N}]")

PRETOKENIZERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((GPT2,), False),
    "smollm": ((_DIGIT, GPT2), False),
    "llama-bpe": ((_LLAMA3,), True),
    "smaug-bpe": ((_LLAMA3,), False),
    "qwen2": ((QWEN2,), False),
    "qwen35": ((QWEN35,), False),
}
"""Each name's patterns in order, and whether it takes a whole word from the vocabulary before trying merges."""
# The family has no patterns, and this is the name that its files give.
_SENTENCEPIECE = "default"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_SPACE_FIRST = {"type": "Prepend", "prepend": "▁"}


def llama_cpp_pretokenizer(definition: Json) -> str | None:
    """The name under which llama.cpp gives this tokenizer.json's ids, or None if there is none.

    llama.cpp does not normalize. NFC is let through all the same, as Qwen needs, since most text is in that form.
    """
    model = definition.get("model") or {}
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return None
    if model.get("byte_fallback") and not Spelling.of(definition).byte_level:
        return _SENTENCEPIECE if _is_plain_sentencepiece(definition) else None
    if any(part["type"] not in ("Sequence", "NFC") for part in components(definition.get("normalizer"))):
        return None
    steps = _steps(definition.get("pre_tokenizer"))
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1].get("add_prefix_space"):
        return None
    patterns = (*map(_pattern, steps[:-1]), *([GPT2] if steps[-1].get("use_regex", True) else []))
    wanted = (patterns, bool(model.get("ignore_merges")))
    return next((name for name, known in PRETOKENIZERS.items() if known == wanted), None)


def puts_space_first(definition: Json) -> bool:
    """Of a SentencePiece-style tokenizer: Llama 2's does, and Gemma's does not."""
    steps = _steps([definition.get("normalizer"), definition.get("pre_tokenizer")])
    return any(step == _SPACE_FIRST or step.get("prepend_scheme", "never") != "never" for step in steps)


def _is_plain_sentencepiece(definition: Json) -> bool:
    """Whether it only marks spaces and merges, and can spell every byte."""
    model, marks = definition["model"], False
    for step in _steps([definition.get("normalizer"), definition.get("pre_tokenizer")]):
        if step["type"] == "Metaspace" and step["replacement"] == "▁":
            # llama.cpp never cuts before a word, which is the same so long as no token reaches across.
            if step.get("split", True) and any("▁" in name[1:] for name in model["vocab"]):
                return False
            marks = True
        elif step == _MARK_SPACES:
            marks = True
        # Gemma's cuts at spaces, when none is left.
        elif step != _SPACE_FIRST and not (marks and step["type"] == "Split" and step["pattern"] == {"String": " "}):
            return False
    lacking = [byte for byte in range(256) if f"<0x{byte:02X}>" not in model["vocab"]]
    has_bytes = all(byte < 128 and chr(byte) in model["vocab"] for byte in lacking)
    return marks and has_bytes and not model.get("ignore_merges")


def _steps(part: object) -> list[Json]:
    return [step for step in components(part) if step["type"] != "Sequence"]


def _pattern(step: Json) -> str | None:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        return step["pattern"].get("Regex")
    # Granite 4 keeps only what matches, which is everything for a pattern that ends by taking any space.
    if step["type"] == "Split" and step["behavior"] == "Removed" and step.get("invert"):
        return pattern if (pattern := step["pattern"].get("Regex")) != _DIGIT else None
    return None
