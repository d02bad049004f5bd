"""A sample of what a model knows, in its own words. A chat model also asks itself questions and answers them."""

import logging
import math
import re

import numpy as np
from transformers import PreTrainedModel

from tokengraft.pipeline.model.decoding import Decoder
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.vocab.chat import ChatEncoder, Conversation
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_LENGTH = 128
_FEWEST_DOCUMENTS = 8
_FEWEST_ENDED = 0.1
_QUESTION_TOKENS = 48
CHAT_TEMPERATURE = 0.7
_PLACEHOLDER = "PLACEHOLDER"


def generate_documents(
    model: PreTrainedModel, vocabulary: Vocabulary, tokens: int, seed: int
) -> list[str | Conversation]:
    """Text is sampled at temperature 1 with no cut-off, so that its words are as varied as the model's."""
    length = min(_LENGTH, context_limit(model) - 1, tokens // _FEWEST_DOCUMENTS)
    decoder, chat = Decoder(model, vocabulary, seed), ChatEncoder(vocabulary)
    wanted = math.ceil(tokens / 2 / length) if chat.has_template else 0
    conversing, continuing = parts(2 * wanted, tokens / length - wanted / 2)
    with conversing:
        conversations = _converse(decoder, chat, wanted, length) if wanted else []
    if len(conversations) < _FEWEST_ENDED * wanted:
        log.warning(
            "The model ended only %d of %d conversations in time, so little chat is replayed; "
            "give some as corpus.retain.",
            *(len(conversations), wanted),
        )
    starts = [np.array([vocabulary.start])] * (math.ceil(tokens / length) - len(conversations))
    with continuing:
        texts = _texts(decoder, starts, length, 1.0, until_marker=False)
    return [*conversations, *filter(None, map(whole_sentences, texts))]


def whole_sentences(text: str) -> str:
    """A sample is cut off at its length. Replayed like that, it would teach the model to stop in mid-sentence."""
    whole = re.match(r".*[.!?。\n]", text, re.DOTALL)
    return whole[0].strip() if whole else text


def _converse(decoder: Decoder, chat: ChatEncoder, count: int, length: int) -> list[Conversation]:
    """Given only a user turn's opening, a chat model writes a user's message (Magpie, Xu et al. 2024).

    Turns that the model does not end itself are dropped: replaying them would teach it to stop in mid-sentence.
    """
    try:
        opening = chat.encode_rendered(chat.render([{"role": "user", "content": _PLACEHOLDER}]).split(_PLACEHOLDER)[0])
    except InputError:
        return []
    if not len(opening) or len(opening) + 2 * _QUESTION_TOKENS + length > context_limit(decoder.model):
        return []
    asking, answering = parts(2 * _QUESTION_TOKENS, _QUESTION_TOKENS + length)
    with asking:
        questions = _texts(decoder, [opening] * 2 * count, _QUESTION_TOKENS, 1.0, until_marker=True)
    asked = [[{"role": "user", "content": question}] for question in questions if question][:count]
    prompts = [chat.encode(messages, prompt=True) for messages in asked]
    with answering:
        answers = _texts(decoder, prompts, length, CHAT_TEMPERATURE, until_marker=True)
    return [
        [*turn, {"role": "assistant", "content": answer}] for turn, answer in zip(asked, answers, strict=True) if answer
    ]


def _texts(
    decoder: Decoder, prompts: list[np.ndarray], length: int, temperature: float, until_marker: bool
) -> list[str]:
    """Empty for a text that should have ended at a special token and did not."""
    special = decoder.vocabulary.special
    written = decoder.write(prompts, length, temperature, special if until_marker else None)
    return [plain_text(decoder.vocabulary, ids) if special[ids].any() or not until_marker else "" for ids in written]


def plain_text(vocabulary: Vocabulary, ids: np.ndarray) -> str:
    return vocabulary.decode(ids).replace("\ufffd", "").replace("\0", "").strip()
