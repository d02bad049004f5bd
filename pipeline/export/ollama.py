"""The Modelfile that lets Ollama serve a GGUF export, and the oldest Ollama that serves it rightly."""

import logging
from pathlib import Path

from tokengraft.pipeline.export.ollama_template import GoTemplate
from tokengraft.pipeline.vocab.gguf_pretokenizers import puts_space_first
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# From this one on it runs llama.cpp as published, and can use the GGUF file's own chat template.
_WITH_LLAMA_CPP = "0.30.0"
# Before that, its copy of llama.cpp knew only these, and silently took a default for any other name.
_OLDER_PRETOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "default")


def write_modelfile(vocabulary: Vocabulary, stops: list[int], gguf_file: Path, architecture: str, cut: str) -> str:
    """`cut` is llama.cpp's name for the pre-tokenizer. Returns what Ollama it needs, as a sentence, or nothing."""
    template, faults = _template(vocabulary)
    if not _older_cuts_alike(vocabulary, architecture, cut):
        faults.insert(0, "cuts text into other tokens than the model was trained on")
    lines, needs = ["# In this folder: ollama create NAME", f"FROM ./{gguf_file.name}"], ""
    if faults:
        needs = f"It needs Ollama {_WITH_LLAMA_CPP} or later: an older one {' and '.join(faults)}."
        lines += [f"# {needs}", f"REQUIRES {_WITH_LLAMA_CPP}"]
        log.warning("%s", needs)
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    lines += [f'PARAMETER stop "{vocabulary.names[i]}"' for i in dict.fromkeys([vocabulary.end, *stops])]
    gguf_file.with_name("Modelfile").write_text("\n".join(lines) + "\n", "utf-8")
    return needs


def _template(vocabulary: Vocabulary) -> tuple[str | None, list[str]]:
    """With what an Ollama that has only this template gets wrong."""
    if not vocabulary.options.get("chat_template"):
        return "{{ .Prompt }}", []
    template = GoTemplate(vocabulary)
    if whole := template.text(template.takes_tools):
        return whole, []
    plain = template.text(tools=False)
    return plain, ["refuses tools" if plain else "cannot use its chat template"]


def _older_cuts_alike(vocabulary: Vocabulary, architecture: str, cut: str) -> bool:
    """It ran Qwen3, Qwen3.5 and Gemma 3 in an engine of its own, which has one way for each whatever the file says."""
    if architecture.startswith("qwen3"):
        return cut == "qwen2"
    if architecture == "gemma3":
        return not vocabulary.spelling.byte_level and not puts_space_first(vocabulary.definition)
    return cut in _OLDER_PRETOKENIZERS
