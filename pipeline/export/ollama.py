"""The Modelfile that lets Ollama serve a GGUF export.

Ollama's templates are Go's, not Jinja's. So the chat template is run on marked turns, to see what it puts around them.
"""

import json
import logging
import re
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_MARK = "\ue000{}\ue001"
_PLAIN = "{{ .Prompt }}"
_CHAT = """\
{{- if .System }}<before_system>{{ .System }}<after_system>{{ else }}<opening>{{ end }}
{{- range $i, $turn := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}<cue>{{ else }}<after_user>{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<after_reply>{{ end }}
{{- end }}
{{- end }}"""


def write_modelfile(model_folder: Path, vocabulary: Vocabulary, stops: list[int], gguf_file: Path) -> None:
    template = _chat_template(model_folder, vocabulary) if vocabulary.options.get("chat_template") else _PLAIN
    lines = ["# In this folder: ollama create NAME", f"FROM ./{gguf_file.name}"]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    else:
        log.warning("The chat template has no simple form for Ollama; add a TEMPLATE to the Modelfile.")
    lines += [f'PARAMETER stop "{vocabulary.names[i]}"' for i in dict.fromkeys([vocabulary.end, *stops])]
    gguf_file.with_name("Modelfile").write_text("\n".join(lines) + "\n", "utf-8")


def _chat_template(folder: Path, vocabulary: Vocabulary) -> str | None:
    """None unless the template puts the same text around every turn."""
    tokenizer, framed = AutoTokenizer.from_pretrained(folder), vocabulary.tokenizer.encode("a")
    added_by_ollama = framed.tokens[0] if framed.special_tokens_mask[0] else ""

    def around(*roles: str) -> list[str]:
        """The text before, between and after the turns; nothing if it refuses, drops or moves any."""
        turns = [{"role": role, "content": _MARK.format(i)} for i, role in enumerate(roles)]
        try:
            text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except (TemplateError, TypeError):
            return []
        parts = re.split(_MARK.format(r"(\d)"), text.removeprefix(added_by_ollama))
        return parts[::2] if parts[1::2] == [str(i) for i in range(len(roles))] else []

    if not (long := around("user", "assistant", "user", "assistant", "user")):
        return None
    opening, after_user, after_reply, *repeated, cue = long
    if repeated != [after_user, after_reply] or around("user") != [opening, cue]:
        return None
    # A model with no system role gets those words at the head of the first turn.
    before_system, after_system, _ = around("system", "user") or (opening, "\n\n", cue)
    texts = {"before_system": before_system, "after_system": after_system, "opening": opening}
    texts |= {"after_user": after_user, "after_reply": after_reply, "cue": cue}
    # As Go strings, in which braces, quotes and line ends mean nothing to the template or the Modelfile.
    return re.sub(r"<(\w+)>", lambda name: "{{ " + json.dumps(texts[name[1]], ensure_ascii=False) + " }}", _CHAT)
