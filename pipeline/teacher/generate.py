"""Text that the source generates: for replay, as chat replies, and around a glossary's terms."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from itertools import cycle
from textwrap import shorten

import numpy as np
from transformers import PreTrainedModel

from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.data.token_files import sentences_in, spread_sentences
from tokengraft.pipeline.model.generation import TextGenerator, stop_tokens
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

_REPLY_TOKENS, _SHORT_REPLY_TOKENS = 80, 48
_PROMPT_BYTES = 80
# Half call for a short answer, so that replies are seen to end. None is among the instructions that `eval` gives.
_REQUESTS = (
    "{}",
    "What is this about? Answer briefly. {}",
    "{}\n\nIs that true? Reply in its language, in one sentence.",
    "Translate this: {}",
    "{}",
    "Mend the spelling, and give me just the text: {}",
    "Give this a title of three words: {}",
)

_MOST_PER_TERM, _FEWEST_PER_TERM = 8, 2
_USUAL_TOTAL = 512
_WRITTEN_TOKENS = 24
_OPENING_CHARACTERS = 60
# The second is how the term's token without a space is met.
_JOINTS = ("{} {}", "{}\n{}", "{} {}", "{} {}")


def generate_documents(
    model: PreTrainedModel, vocabulary: Vocabulary, tokens: int, seed: int
) -> list[str | Conversation]:
    """Text is sampled at temperature 1 with no cut-off, so that its words are as varied as the model's."""
    length = min(_LENGTH, context_limit(model) - 1, tokens // _FEWEST_DOCUMENTS)
    generator, chat = TextGenerator(model, vocabulary, seed), ChatEncoder(vocabulary)
    wanted = math.ceil(tokens / 2 / length) if vocabulary.is_chat else 0
    conversing, continuing = parts(2 * wanted, tokens / length - wanted / 2)
    with conversing:
        conversations = _converse(generator, chat, wanted, length) if wanted else []
    if len(conversations) < _FEWEST_ENDED * wanted:
        log.warning(
            "The model ended only %d of %d conversations in time, so little chat is replayed; "
            "give some as corpus.retain.",
            *(len(conversations), wanted),
        )
    starts = [np.array([vocabulary.start])] * (math.ceil(tokens / length) - len(conversations))
    with continuing:
        texts = _texts(generator, starts, length, 1.0, until_marker=False)
    return [*conversations, *filter(None, map(whole_sentences, texts))]


def whole_sentences(text: str) -> str:
    """A sample is cut off at its length. Replayed like that, it would teach the model to stop in mid-sentence."""
    whole = re.match(r".*[.!?。\n]", text, re.DOTALL)
    return whole[0].strip() if whole else text


def _converse(generator: TextGenerator, chat: ChatEncoder, count: int, length: int) -> list[Conversation]:
    """Given only a user turn's opening, a chat model writes a user's message (Magpie, Xu et al. 2024).

    Turns that the model does not end itself are dropped: replaying them would teach it to stop in mid-sentence.
    """
    try:
        opening = chat.encode_rendered(chat.render([{"role": "user", "content": _PLACEHOLDER}]).split(_PLACEHOLDER)[0])
    except InputError:
        return []
    if not len(opening) or len(opening) + 2 * _QUESTION_TOKENS + length > context_limit(generator.model):
        return []
    asking, answering = parts(2 * _QUESTION_TOKENS, _QUESTION_TOKENS + length)
    with asking:
        questions = _texts(generator, [opening] * 2 * count, _QUESTION_TOKENS, 1.0, until_marker=True)
    asked = [[{"role": "user", "content": question}] for question in questions if question][:count]
    prompts = [chat.encode(messages, prompt=True) for messages in asked]
    with answering:
        answers = _texts(generator, prompts, length, CHAT_TEMPERATURE, until_marker=True)
    return [
        [*turn, {"role": "assistant", "content": answer}] for turn, answer in zip(asked, answers, strict=True) if answer
    ]


def _texts(
    generator: TextGenerator, prompts: list[np.ndarray], length: int, temperature: float, until_marker: bool
) -> list[str]:
    """Empty for a text that should have ended at a special token and did not."""
    special = generator.vocabulary.special
    generated = generator.generate(prompts, length, temperature, special if until_marker else None)
    return [
        plain_text(generator.vocabulary, ids) if special[ids].any() or not until_marker else "" for ids in generated
    ]


def plain_text(vocabulary: Vocabulary, ids: np.ndarray) -> str:
    return vocabulary.decode(ids).replace("\ufffd", "").replace("\0", "").strip()


def write_replies(generator: TextGenerator, texts: CorpusSample, count: int, short: bool) -> list[Conversation]:
    """To prompts made from the corpus, so that training meets the new tokens inside the chat template.

    Some of the prompts quote retained text. The conversations that the retained text holds are added.

    `short` keeps only replies that end soon, for a head that must learn again how to stop.
    """
    chat = ChatEncoder(generator.vocabulary)
    retained = [text for text in texts.retain if text not in texts.conversations]
    old = spread_sentences(retained, count // (2 if short else 3), run=1) if count >= 3 else []
    sentences = [*spread_sentences(texts.train, count - len(old), run=1), *old]
    # In bytes, so that in a script of many tokens a training window still has room for the reply.
    cut = ((text, text.encode()[:_PROMPT_BYTES].decode(errors="ignore")) for text in sentences)
    quoted = (shorten(text, len(opening), placeholder="") or opening for text, opening in cut)
    asked = [{"role": "user", "content": form.format(text)} for form, text in zip(cycle(_REQUESTS), quoted)]
    try:
        prompts = [chat.encode([message], prompt=True) for message in asked]
    except InputError:
        return []
    stops = stop_tokens(generator.model, generator.vocabulary) | generator.vocabulary.special
    conversations = [texts.conversations[text] for text in texts.retain if text in texts.conversations][: count // 3]
    with parts(1)[0]:
        generated = generator.generate(
            prompts, _SHORT_REPLY_TOKENS if short else _REPLY_TOKENS, CHAT_TEMPERATURE, stops
        )
    for message, ids in zip(asked, generated, strict=True):
        if (reply := plain_text(generator.vocabulary, ids)) and (stops[ids[-1]] or not short):
            reply = reply if stops[ids[-1]] else whole_sentences(reply)
            conversations.append([message, {"role": "assistant", "content": reply}])
    return conversations


def gather_contexts(
    target: Vocabulary, terms: Sequence[str], texts: CorpusSample, generator: Callable[[], TextGenerator] | None
) -> tuple[list[str], dict[str, int]]:
    """The contexts, and for each term how many of its own had to be made up.

    A causal source writes on from a sentence's opening and the term. For any other, the sentence goes on as it was.
    """
    wanted = int(np.clip(_USUAL_TOTAL // max(1, len(terms)), _FEWEST_PER_TERM, _MOST_PER_TERM))
    found = _in_corpus(target, terms, texts.train, wanted)
    lacking = [(term, joint) for term in terms for joint, _ in zip(cycle(_JOINTS), range(wanted - len(found[term])))]
    hosts = spread_sentences(texts.train, max(1, len(lacking)), run=1)
    openings, endings = [], []
    for (term, joint), host in zip(lacking, cycle(hosts)):
        cut = host[:_OPENING_CHARACTERS].rfind(" ", 0, len(host) // 2 + 1)
        openings.append(joint.format(host[:cut] if cut > 0 else host[:_OPENING_CHARACTERS], term))
        endings.append(host[cut:] if cut > 0 else "")
    if generator and openings:
        generating = generator()
        source = generating.vocabulary
        prompts = [np.append(source.start, ids) for ids in source.encode(openings)]
        generated = generating.generate(prompts, _WRITTEN_TOKENS, CHAT_TEMPERATURE)
        # Decoded together, since some decoders drop a text's first space.
        made = [plain_text(source, np.append(prompt[1:], ids)) for prompt, ids in zip(prompts, generated, strict=True)]
    else:
        made = [opening + ending for opening, ending in zip(openings, endings, strict=True)]
    contexts = [*(sentence for own in found.values() for sentence in own), *made]
    return contexts, {term: wanted - len(own) for term, own in found.items()}


def _in_corpus(target: Vocabulary, terms: Sequence[str], texts: Sequence[str], most: int) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {term: [] for term in terms}
    # Where a script has no spaces, running text holds the term's token without one.
    spaced = [int(ids[-1]) for ids in target.encode([f"a {term}" for term in terms])]
    named = {
        i: term
        for term, own in zip(terms, spaced, strict=True)
        for i in (target.index.get(target.tokens[own].lstrip(), own), own)
    }
    sentences = list(sentences_in(texts))
    encoded = target.encode(sentences)
    ids, owners = np.concatenate(encoded), np.repeat(np.arange(len(encoded)), list(map(len, encoded)))
    hits = np.isin(ids, list(named))
    pairs = np.unique(np.stack([ids[hits], owners[hits]], 1), axis=0)
    for token, owner in pairs[np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0]) < most].tolist():
        found[named[token]].append(sentences[owner])
    return {term: list(dict.fromkeys(own))[:most] for term, own in found.items()}
