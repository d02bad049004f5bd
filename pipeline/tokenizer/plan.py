"""What can be refused before any stage runs. Imports neither torch nor transformers."""

from collections.abc import Sequence

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE, extension_base
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer
from tokengraft.pipeline.tokenizer.prune import least_size, pruning_base
from tokengraft.pipeline.tokenizer.replace import carried_markers, initial_bpe
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_FAMILIES = {"extend": EXTENDABLE, "prune": EXTENDABLE}


def usable_modes(
    modes: Sequence[str], source: Vocabulary, adopted: Vocabulary | None, settings: TokenizerSettings, for_gguf: bool
) -> list[str]:
    """Those that `check_tokenizers` lets pass. If it lets none, the first one's refusal is raised."""
    refusals = {}
    for mode in modes:
        try:
            check_tokenizers(source, adopted, settings.in_mode(mode), for_gguf)
        except InputError as error:
            refusals[mode] = error
    if len(refusals) == len(modes):
        raise refusals[modes[0]]
    return [mode for mode in modes if mode not in refusals]


def check_tokenizers(
    source: Vocabulary, adopted: Vocabulary | None, settings: TokenizerSettings, for_gguf: bool
) -> None:
    """Raises InputError if the settings cannot work on these tokenizers. Each mode relies on it."""
    if source.family not in _FAMILIES.get(settings.mode, (source.family,)):
        raise InputError(
            f"tokenizer.mode {settings.mode} cannot work on this model's {source.family} tokenizer, only on "
            f"{' or '.join(_FAMILIES[settings.mode])}; set it to replace."
        )
    if settings.mode == "replace":
        start = initial_bpe(source, choose_pretokenizer(source, settings.pretokenizer))
    elif settings.mode == "extend":
        if source.family != "byte-level BPE" and (
            settings.supertokens or settings.pretokenizer not in ("auto", "source")
        ):
            key = "supertokens" if settings.supertokens else "pretokenizer"
            raise InputError(
                f"tokenizer.{key} cannot change how {source.family} cuts text in mode extend; "
                "remove it, or set tokenizer.mode to replace."
            )
        start = extension_base(source, settings.pretokenizer)
    elif settings.mode == "prune":
        start = pruning_base(source)
    else:
        start = adopted or source
    if settings.size is not None:
        _check_size(source, start, settings, settings.size)
    if for_gguf:
        _check_gguf(start, settings)


def _check_size(source: Vocabulary, start: Vocabulary, settings: TokenizerSettings, size: int) -> None:
    mode, example = settings.mode, ""
    if mode == "replace":
        markers = len(carried_markers(source))
        least, reason = 256 + markers, f"256 bytes and {markers} special tokens must fit"
    elif mode == "extend":
        least, example = max(len(start), len(source) + 1), f", such as {len(source) + 4096}"
        reason = f"it counts the source's {len(source)} tokens and the {len(start) - len(source)} bytes that those lack"
    else:
        least = least_size(start, settings.keep_characters)
        reason = f"pruning must keep {least} special tokens, bytes and single characters to lose no text"
    if size < least:
        raise InputError(f"tokenizer.vocab_size is {size}, but {reason}; set it to {least} or more{example}.")
    if mode == "prune" and size > len(source):
        raise InputError(
            f"tokenizer.vocab_size is {size}, but the source has only {len(source)} tokens to prune; "
            "lower it, or set tokenizer.mode to extend."
        )


def _check_gguf(start: Vocabulary, settings: TokenizerSettings) -> None:
    if settings.supertokens:
        cause, fix = "supertokens", "turn tokenizer.supertokens off"
    elif settings.words_file:
        cause, fix = "a glossary's terms", "list plain words in tokenizer.words instead"
    elif settings.algorithm != "bpe":
        cause, fix = f"a new {settings.algorithm} tokenizer", "set tokenizer.algorithm to bpe"
    elif llama_cpp_pretokenizer(start.definition) or (settings.mode, settings.pretokenizer) == ("replace", "auto"):
        return
    elif settings.pretokenizer != "auto":
        cause, fix = f"tokenizer.pretokenizer {settings.pretokenizer} here", "set it to auto or qwen35"
    else:
        cause, fix = f"this {start.family} tokenizer in mode {settings.mode}", "set tokenizer.mode to replace"
    raise InputError(f"export names gguf, but llama.cpp has no pre-tokenizer for {cause}; {fix}, or drop gguf.")
