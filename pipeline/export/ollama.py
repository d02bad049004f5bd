"""The Modelfile that lets Ollama serve a GGUF export, with the chat template in Go's language."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.gguf_pretokenizers import puts_space_first
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# From this version on, Ollama runs llama.cpp as published, and can use the GGUF file's own chat template.
_WITH_LLAMA_CPP = "0.30.0"
# Before that, its copy of llama.cpp knew only these, and silently took a default for any other name.
_OLDER_PRETOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "default")

_Gaps = dict[tuple[str, str], str]
"""The text between two marks."""

_MARK = re.compile(r"@@(\w+)@@")
_ARGUMENTS = {"@@key@@": "@@value@@"}
_CALL = {"type": "function", "function": {"name": "@@name@@", "arguments": _ARGUMENTS}}
_TURNS: dict[str, Json] = {role: {"role": role, "content": f"@@{role}@@"} for role in ("system", "user", "assistant")}
_TURNS["tool"] = {"role": "tool", "content": "@@tool@@"}
_TURNS["call"] = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_TURNS["calls"] = _TURNS["call"] | {"tool_calls": [_CALL, _CALL]}
_TURNS["reasoned_call"] = _TURNS["call"] | _TURNS["assistant"]
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [
    {"type": "function", "function": {"name": f"@@{name}@@", "description": "A tool", "parameters": _PARAMETERS}}
    for name in ("one", "other")
]
# What a template may write as JSON, each with the mark that then stands for it.
_VALUES = [(_ARGUMENTS, "arguments"), *((tool["function"], "function") for tool in _TOOLS)]
_PLAIN_CHATS = ("user", "user assistant user assistant user")
_TOOL_CHATS = (
    "user call tool call tool assistant user",
    "user call tool",
    "user calls tool tool",
    "user reasoned_call tool user",
)
# For a template that leaves a call to the text of the reply.
_RESULT_CHATS = ("user assistant tool tool assistant tool", "user assistant tool user")
_SPOKEN = ("user", "assistant", "tool", "name", "arguments", "end")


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
    if not vocabulary.is_chat:
        return "{{ .Prompt }}", []
    template = _GoTemplate(vocabulary)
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


class _GoTemplate:
    """A chat template as Ollama takes it: in Go's language, not Jinja.

    The Jinja one is run on marked turns, to see what it puts before the first, between any two and after the last.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.chat, framed = ChatEncoder(vocabulary), vocabulary.tokenizer.encode("a")
        self.added_by_ollama = framed.tokens[0] if framed.special_tokens_mask[0] else ""
        self.takes_tools = self._marked("user", True) not in ("", self._marked("user", False))

    def text(self, tools: bool) -> str | None:
        """None unless the template puts the same text around every turn, and writes tools and their calls as JSON."""
        gaps = self._gaps(_PLAIN_CHATS, False, {})
        if gaps and tools:
            writes_calls = "@@name@@" in self._marked("user call tool", True)
            gaps = self._gaps([*_PLAIN_CHATS, *(_TOOL_CHATS if writes_calls else _RESULT_CHATS)], True, gaps)
        openings = [self._opening(listed) for listed in ((True, False) if tools else (False,))]
        needed = {("user", "assistant"), ("assistant", "user"), ("tool" if tools else "user", "end")}
        if not gaps or None in openings or not needed <= gaps.keys():
            return None
        lines = [f"{{{{- if .Tools }}}}{openings[0]}{{{{ else }}}}{openings[1]}{{{{ end }}}}" if tools else openings[0]]
        calls = _calls(gaps) if ("name", "arguments") in gaps else []
        lines += ['{{- $last := "" }}', "{{- range $turn := .Messages }}", '{{- if ne .Role "system" }}']
        lines += [
            f'{{{{- if and (eq $last "{last}") (eq .Role "{role}") }}}}{_quoted(text)}{{{{ end }}}}'
            for (last, role), text in gaps.items()
            if role in ("user", "assistant", "tool")
        ]
        lines += ["{{- .Content }}{{ $last = .Role }}", *calls, "{{- end }}", "{{- end }}"]
        lines += [
            f'{{{{- if eq $last "{last}" }}}}{_quoted(text)}{{{{ end }}}}'
            for (last, role), text in gaps.items()
            if role == "end"
        ]
        return "\n".join(map(str, lines))

    def _marked(self, turns: str, tools: bool) -> str:
        """Empty if the template refuses these turns."""
        messages = [_TURNS[turn] for turn in turns.split()]
        try:
            text = self.chat.apply_template(messages, tools=_TOOLS if tools else None, add_generation_prompt=True)
        except Exception:  # a template may raise anything
            return ""
        for start in reversed([brace.start() for brace in re.finditer("{", text)]):
            with suppress(ValueError, StopIteration):
                value, end = json.JSONDecoder().raw_decode(text, start)
                text = f"{text[:start]}@@{next(mark for known, mark in _VALUES if known == value)}@@{text[end:]}"
        return text.removeprefix(self.added_by_ollama) + "@@end@@"

    def _gaps(self, chats: Sequence[str], tools: bool, known: _Gaps) -> _Gaps | None:
        """From the first turn on. None if two chats disagree, or if one has more than turns there."""
        gaps, opening = dict(known), self._marked("user", tools).partition("@@user@@")[0]
        for text in filter(None, (self._marked(turns, tools) for turns in chats)):
            head, first, rest = text.partition("@@user@@")
            parts = _MARK.split(first + rest)
            if head != opening or not set(parts[1::2]) <= set(_SPOKEN):
                return None
            for pair, between in zip(pairwise(parts[1::2]), parts[2::2], strict=False):
                if gaps.setdefault(pair, between) != between:
                    return None
        return gaps

    def _opening(self, tools: bool) -> str | None:
        bare, instructed = (self._marked(turns, tools).partition("@@user@@")[0] for turns in ("user", "system user"))
        if "@@system@@" not in instructed:  # a model with no system role gets those words at the head of the first turn
            instructed = f"{bare}@@system@@\n\n"
        texts = _head(instructed), _head(bare)
        return None if None in texts else f"{{{{ if .System }}}}{texts[0]}{{{{ else }}}}{texts[1]}{{{{ end }}}}"


def _head(marked: str) -> str | None:
    """The text before the first turn, with the system's words and the list of tools in their places."""
    parts = _MARK.split(marked)
    marks = [mark for mark in parts[1::2] if mark != "system"]
    if marks not in ([], ["function"] * 2):
        return None
    # What lies between the two marked tools goes between any two.
    listing = iter(["{{ range $i, $tool := .Tools }}{{ if $i }}", "{{ end }}{{ json $tool.Function }}{{ end }}"])
    actions = ["{{ .System }}" if mark == "system" else next(listing) for mark in parts[1::2]]
    return "".join(_quoted(text) + action for text, action in zip(parts[::2], [*actions, ""], strict=True))


def _calls(gaps: _Gaps) -> list[str]:
    """Ollama finds a reply's calls by the plain text that follows `if .ToolCalls`, up to its first brace."""
    opening = gaps.get(("user", "name"), "").removeprefix(gaps["user", "assistant"])
    tag, brace, rest = opening.partition("{")
    after_content = gaps.get(("assistant", "name"), "").removesuffix(opening)
    between = gaps.get(("arguments", "name"), f"}}\n{opening}")
    return [
        f"{{{{- if and .Content $turn.ToolCalls }}}}{_quoted(after_content)}{{{{ end }}}}",
        f"{{{{- if .ToolCalls }}}}{tag}{_quoted(brace + rest)}",
        f"{{{{- range $i, $call := .ToolCalls }}}}{{{{ if $i }}}}{_quoted(between)}{{{{ end }}}}",
        f"{{{{- .Function.Name }}}}{_quoted(gaps['name', 'arguments'])}{{{{ json .Function.Arguments }}}}",
        '{{- end }}{{ $last = "arguments" }}',
        "{{- end }}",
    ]


def _quoted(text: str) -> str:
    """As a Go string, in which braces, quotes and line ends mean nothing to the template or the Modelfile."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
