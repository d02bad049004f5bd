"""A sample of what a model knows, in its own words. A chat model also asks itself questions and answers them."""

import inspect
import logging
import math
import re

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.chat import ChatEncoder, Conversation
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_LENGTH = 128
_BATCH = 64
_FEWEST_DOCUMENTS = 8
_FEWEST_ENDED = 0.1
_QUESTION_TOKENS = 48
_CHAT_TEMPERATURE = 0.7
_PLACEHOLDER = "PLACEHOLDER"


@torch.inference_mode()
def generate_documents(
    model: PreTrainedModel, vocabulary: Vocabulary, tokens: int, seed: int
) -> list[str | Conversation]:
    """Text is sampled at temperature 1 with no cut-off, so that its words are as varied as the model's."""
    length = min(_LENGTH, context_limit(model) - 1, tokens // _FEWEST_DOCUMENTS)
    sampler, chat = _Sampler(model, vocabulary, seed), ChatEncoder(vocabulary)
    wanted = math.ceil(tokens / 2 / length) if chat.has_template else 0
    conversations = _converse(sampler, chat, wanted, length) if wanted else []
    if len(conversations) < _FEWEST_ENDED * wanted:
        log.warning(
            "The model ended only %d of %d conversations in time, so little chat is replayed; "
            "give some as corpus.retain.",
            *(len(conversations), wanted),
        )
    starts = [np.array([vocabulary.start])] * (math.ceil(tokens / length) - len(conversations))
    return [
        *conversations,
        *filter(None, map(_whole_sentences, sampler.continuations(starts, length, 1.0, until_marker=False))),
    ]


def _whole_sentences(text: str) -> str:
    """A sample is cut off at its length. Replayed like that, it would teach the model to stop in mid-sentence."""
    whole = re.match(r".*[.!?。\n]", text, re.DOTALL)
    return whole[0].strip() if whole else text


def _converse(sampler: "_Sampler", chat: ChatEncoder, count: int, length: int) -> list[Conversation]:
    """Given only a user turn's opening, a chat model writes a user's message (Magpie, Xu et al. 2024).

    Turns that the model does not end itself are dropped: replaying them would teach it to stop in mid-sentence.
    """
    try:
        opening = chat.encode_rendered(chat.render([{"role": "user", "content": _PLACEHOLDER}]).split(_PLACEHOLDER)[0])
    except InputError:
        return []
    if not len(opening) or len(opening) + 2 * _QUESTION_TOKENS + length > context_limit(sampler.model):
        return []
    questions = sampler.continuations([opening] * 2 * count, _QUESTION_TOKENS, 1.0, until_marker=True)
    asked = [[{"role": "user", "content": question}] for question in questions if question][:count]
    prompts = [chat.encode(messages, prompt=True) for messages in asked]
    answers = sampler.continuations(prompts, length, _CHAT_TEMPERATURE, until_marker=True)
    return [
        [*turn, {"role": "assistant", "content": answer}] for turn, answer in zip(asked, answers, strict=True) if answer
    ]


def _contiguous(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
    """Given a slice of each row's states, torch would copy the whole head once for every row."""
    return (inputs[0].contiguous(),)


class _Sampler:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, seed: int) -> None:
        self.model, self.vocabulary, self.generator = model, vocabulary, torch.Generator().manual_seed(seed)

    def continuations(
        self, prompts: list[np.ndarray], length: int, temperature: float, until_marker: bool
    ) -> list[str]:
        """Empty for a continuation that should have ended at a special token and did not."""
        texts = []
        for first in range(0, len(prompts), _BATCH):
            for ids in self._sample(prompts[first : first + _BATCH], length, temperature, until_marker):
                ends = np.flatnonzero(self.vocabulary.special[ids]) if until_marker else [len(ids)]
                text = self.vocabulary.decode(ids[: ends[0]]) if len(ends) else ""
                texts.append(text.replace("\ufffd", "").replace("\0", "").strip())
        return texts

    def _sample(self, prompts: list[np.ndarray], length: int, temperature: float, markers: bool) -> list[np.ndarray]:
        """All rows move in step, and a row that is still inside its prompt reads that. So none needs padding."""
        model, device, sizes = self.model, self.model.device, [len(prompt) for prompt in prompts]
        ids = torch.full((len(prompts), max(sizes) + length), -1, device=device)
        for row, prompt in zip(ids, prompts, strict=True):
            row[: len(prompt)] = torch.from_numpy(prompt)
        banned = torch.from_numpy(self.vocabulary.special & (not markers)).to(device)
        keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        cache, read = None, 0
        for place in track(range(min(sizes), ids.shape[1]), "generating text"):
            # A model that keeps no such cache reads the whole prefix again.
            memory: dict[str, object] = {keyword: cache} if cache else {}
            with model.get_output_embeddings().register_forward_pre_hook(_contiguous):
                unread = ids[:, read if cache else 0 : place]
                output = model(input_ids=unread, use_cache=True, logits_to_keep=1, **memory)
            cache, read = getattr(output, keyword, None), place
            logits = output.logits[:, -1, : len(banned)].float().to(device) / temperature
            cumulative = logits.masked_fill_(banned[: logits.shape[1]], -math.inf).softmax(-1).cumsum_(-1)
            draws = torch.rand(len(ids), 1, generator=self.generator).to(device) * cumulative[:, -1:]
            drawn = torch.searchsorted(cumulative, draws)[:, 0].clamp(max=logits.shape[1] - 1)
            ids[:, place] = torch.where(ids[:, place] < 0, drawn, ids[:, place])
        return [row[size : size + length] for row, size in zip(ids.cpu().numpy(), sizes, strict=True)]
