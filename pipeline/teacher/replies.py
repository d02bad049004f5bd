"""A chat model's replies to prompts made from the corpus, so that training meets the new tokens inside its template."""

from itertools import cycle
from textwrap import shorten

from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.data.sentences import spread_sentences
from tokengraft.pipeline.model.decoding import Decoder, stop_tokens
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.teacher.generated_text import CHAT_TEMPERATURE, plain_text, whole_sentences
from tokengraft.pipeline.vocab.chat import ChatEncoder, Conversation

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


def write_replies(decoder: Decoder, texts: CorpusSample, count: int, short: bool) -> list[Conversation]:
    """Some of the prompts quote retained text. The conversations that the retained text holds are added.

    `short` keeps only replies that end soon, for a head that must learn again how to stop.
    """
    chat = ChatEncoder(decoder.vocabulary)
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
    stops = stop_tokens(decoder.model, decoder.vocabulary) | decoder.vocabulary.special
    conversations = [texts.conversations[text] for text in texts.retain if text in texts.conversations][: count // 3]
    with parts(1)[0]:
        written = decoder.write(prompts, _SHORT_REPLY_TOKENS if short else _REPLY_TOKENS, CHAT_TEMPERATURE, stops)
    for message, ids in zip(asked, written, strict=True):
        if (reply := plain_text(decoder.vocabulary, ids)) and (stops[ids[-1]] or not short):
            reply = reply if stops[ids[-1]] else whole_sentences(reply)
            conversations.append([message, {"role": "assistant", "content": reply}])
    return conversations
