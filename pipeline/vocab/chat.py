"""Conversations as token ids, through the tokenizer's chat template."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

Conversation = list[dict[str, str]]
"""Messages, each with a `role` and a `content`."""
EMPTY_TURNS: Conversation = [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]
"""What renders as a template's own words alone."""
# Noncharacters, which no template holds, stand in for a marker's spelling inside a message.
_ESCAPE = "\ufdd0"
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


def template_markers(vocabulary: Vocabulary) -> list[str]:
    """The added tokens that the chat template writes, spelled out or by a name such as `eot_token`."""
    template = str(vocabulary.options.get("chat_template") or "")
    named = {name for key, name in vocabulary.named_tokens.items() if key in template}
    names = (vocabulary.names[i] for i in sorted(vocabulary.added))
    return [name for name in names if name in named or (name.strip() and name in template)]


def on_day(vocabulary: Vocabulary, day: date) -> Vocabulary:
    """With a template that writes this day where it would write today."""
    dated, template = copy.copy(vocabulary), vocabulary.options.get("chat_template")
    if isinstance(template, str):
        fixed = _TODAY.sub(lambda call: repr(day.strftime(call[2])), template)
        dated.options = vocabulary.options | {"chat_template": fixed}
    return dated


class ChatEncoder:
    """The template's markers become special tokens. A marker spelled inside a message stays text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.markers = {vocabulary.names[i]: int(i) for i in np.flatnonzero(vocabulary.special)}
        self.pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self.markers, key=len, reverse=True))) or '$^'})")

    @cached_property
    def _renderer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(
            tokenizer_object=self.vocabulary.marker_reader(),
            chat_template=self.vocabulary.options["chat_template"],
            extra_special_tokens=self.vocabulary.named_tokens,
            **{f"{role}_token": name for role, name in self.vocabulary.role_names.items()},
        )

    @cached_property
    def _wants_parts(self) -> bool:
        """A processor's template may read only a list of texts and images, and pass over a plain string."""

        def shows(content: object) -> bool:
            with suppress(Exception):  # a template may raise anything
                turn = {"role": "user", "content": content}
                return _ESCAPE in self._renderer.apply_chat_template([turn], tokenize=False)
            return False

        return not shows(_ESCAPE) and shows([{"type": "text", "text": _ESCAPE}])

    def apply_template(self, messages: Sequence[Json], **options: Any) -> str:
        """With nothing escaped. It raises whatever the template does."""
        if self._wants_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        return self._renderer.apply_chat_template(messages, tokenize=False, **options)

    def render(self, messages: Conversation, prompt: bool = False, tools: list[Json] | None = None) -> str:
        """A model that can think aloud is asked not to, since its replies are kept short."""
        if not self.vocabulary.is_chat:
            return "\n".join(message["content"] for message in messages)
        escaped = [
            message | {"content": self.pattern.sub(lambda m: m[0][0] + _ESCAPE + m[0][1:], message["content"])}
            for message in messages
        ]
        try:
            return self.apply_template(escaped, tools=tools, add_generation_prompt=prompt, enable_thinking=False)
        except Exception as error:  # a template may raise anything
            raise InputError(
                f"The model's chat template refuses a conversation ({first_line(error)}); change its roles to suit."
            ) from error

    def encode(self, messages: Conversation, prompt: bool = False) -> np.ndarray:
        """With `prompt`, up to where the assistant's next answer would begin."""
        if not self.vocabulary.is_chat:
            return self.vocabulary.encode([self.render(messages)])[0]
        return self.encode_rendered(self.render(messages, prompt))

    def encode_rendered(self, text: str) -> np.ndarray:
        if _ESCAPE not in text:  # in one piece, as it will be served: some tokenizers put a space before each piece
            return np.array(self._renderer.backend_tokenizer.encode(text, add_special_tokens=False).ids, np.int64)
        parts = self.pattern.split(text)
        plain = self.vocabulary.encode([part.replace(_ESCAPE, "") for part in parts[::2]])
        pieces = [[self.markers[part]] if i % 2 else plain[i // 2] for i, part in enumerate(parts)]
        return np.concatenate(pieces).astype(np.int64)
