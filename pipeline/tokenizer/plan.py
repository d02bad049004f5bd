"""What can be refused before any stage runs. Imports neither torch nor transformers."""

from pathlib import Path

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.blank import blank_bpe, check_room
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE, check_extendable, extension_base
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer
from tokengraft.pipeline.tokenizer.prune import check_prunable, pruning_base
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_FAMILIES = {
    "extend": EXTENDABLE,
    "prune": (*EXTENDABLE, "Unigram", "WordPiece"),
}


def check_tokenizer_plan(source_folder: Path, adopted_folder: Path | None, workflow: Workflow) -> None:
    """Raises InputError. Reading a tokenizer takes a good part of a second, so skip this for a cached stage."""
    # Only transformers can read a folder without tokenizer.json; the stage makes the same checks.
    if all((folder / "tokenizer.json").exists() for folder in (source_folder, adopted_folder) if folder):
        adopted = read_vocabulary(adopted_folder) if adopted_folder else None
        check_tokenizers(read_vocabulary(source_folder), adopted, workflow)


def check_tokenizers(source: Vocabulary, adopted: Vocabulary | None, workflow: Workflow) -> None:
    settings = workflow.tokenizer
    if source.family not in _FAMILIES.get(settings.mode, (source.family,)):
        raise InputError(
            f"tokenizer.mode {settings.mode} cannot work on this model's {source.family} tokenizer, only on "
            f"{' or '.join(_FAMILIES[settings.mode])}; set it to replace."
        )
    if settings.mode == "replace":
        check_room(source, settings.size)
        start = blank_bpe(source, choose_pretokenizer(source, settings.pretokenizer))
    elif settings.mode == "extend":
        if not source.spelling.byte_level and (settings.supertokens or settings.pretokenizer not in ("auto", "source")):
            key = "supertokens" if settings.supertokens else "pretokenizer"
            raise InputError(
                f"tokenizer.{key} cannot change how {source.family} cuts text in mode extend; "
                "remove it, or set tokenizer.mode to replace."
            )
        start = extension_base(source, settings.pretokenizer)
        check_extendable(source, start, settings.size)
    elif settings.mode == "prune":
        start = pruning_base(source)
        check_prunable(start, settings.size)
        if settings.size is not None and settings.size > len(source):
            raise InputError(
                f"tokenizer.vocab_size is {settings.size}, but the source has only {len(source)} tokens to prune; "
                "lower it, or set tokenizer.mode to extend."
            )
    elif adopted is None:
        raise InputError("tokenizer.mode adopt has no tokenizer to adopt; set tokenizer.from.")
    else:
        start = adopted
    if "gguf" in workflow.export:
        _check_gguf(start, settings)


def _check_gguf(start: Vocabulary, settings: TokenizerSettings) -> None:
    if settings.supertokens:
        cause, mend = "supertokens", "turn tokenizer.supertokens off"
    elif settings.algorithm != "bpe":
        cause, mend = f"a new {settings.algorithm} tokenizer", "set tokenizer.algorithm to bpe"
    elif llama_cpp_pretokenizer(start.definition) or (settings.mode, settings.pretokenizer) == ("replace", "auto"):
        return
    elif settings.pretokenizer != "auto":
        cause, mend = f"tokenizer.pretokenizer {settings.pretokenizer} here", "set it to auto or qwen35"
    else:
        cause, mend = f"this {start.family} tokenizer in mode {settings.mode}", "set tokenizer.mode to replace"
    raise InputError(f"export names gguf, but llama.cpp has no pre-tokenizer for {cause}; {mend}, or drop gguf.")
